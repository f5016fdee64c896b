"""The gRPC server of both services: authentication, TLS, health checks, reflection, error statuses and metrics."""

import hmac
import logging
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import grpc
import structlog
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import Counter, Gauge, Histogram

from markprobe_api.errors import LimitError, MarkprobeError, NotFoundError, ServiceError, TargetError, UsageError
from markprobe_api.files import read_text
from markprobe_api.rpc.channel import CHANNEL_OPTIONS, ERROR_METADATA_KEY, format_bearer_token
from markprobe_api.settings import Settings

EXTRA_THREAD_COUNT = 64
"""Threads beyond `max_audits`, so that a service at its audit limit still handles unary calls."""
CLEANUP_TIMEOUT_SECONDS = 5
"""The time that the handlers of cancelled calls have to return at shutdown."""

STATUS_CODES: dict[type, grpc.StatusCode] = {
    UsageError: grpc.StatusCode.INVALID_ARGUMENT,
    NotFoundError: grpc.StatusCode.NOT_FOUND,
    TargetError: grpc.StatusCode.FAILED_PRECONDITION,
    LimitError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    ServiceError: grpc.StatusCode.UNAVAILABLE,
    MarkprobeError: grpc.StatusCode.ABORTED,
}

RPC_COUNTER = Counter("markprobe_rpc", "Finished calls.", ["method", "code"])
RPC_DURATION = Histogram("markprobe_rpc_seconds", "The duration of calls.", ["method"])
RUNNING_AUDITS = Gauge("markprobe_running_audits", "Audits that are running.", ["service"])

# Wrapping a `logging` logger lets the host program configure the output of an embedded service.
log = structlog.wrap_logger(
    logging.getLogger("markprobe"),
    [
        structlog.stdlib.filter_by_level,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("iso"),
        structlog.processors.JSONRenderer(),
    ],
    structlog.stdlib.BoundLogger,
)


class Server:
    """A gRPC server that starts listening on construction."""

    def __init__(
        self, name: str, register_servicer: Callable[[grpc.Server], None], listen_address: str, settings: Settings
    ) -> None:
        if settings.token is None:
            raise UsageError("A service requires an access token; set MARKPROBE_TOKEN to a long random string.")
        thread_count = settings.max_audits + EXTRA_THREAD_COUNT
        self._executor = ThreadPoolExecutor(thread_count, name)
        self._server = grpc.server(
            self._executor,
            interceptors=[_ServiceInterceptor(format_bearer_token(settings.token))],
            options=[
                *CHANNEL_OPTIONS,
                ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
                # Otherwise a second service on the same port would silently receive half of the calls.
                ("grpc.so_reuseport", 0),
            ],
            maximum_concurrent_rpcs=4 * thread_count,
        )
        register_servicer(self._server)
        self._health = health.HealthServicer()
        self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([name, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        port = self._bind_port(listen_address, settings)
        self.address = (
            listen_address if listen_address.startswith("unix:") else f"{listen_address.rpartition(':')[0]}:{port}"
        )
        self._server.start()

    def stop_serving(self, grace_seconds: float = 0) -> None:
        """Reject new calls, cancel those that are still active after `grace_seconds`, and wait for their handlers."""
        self._health.enter_graceful_shutdown()
        self._server.stop(grace_seconds).wait()
        # gRPC does not wait for the handlers of cancelled calls. They may still be storing responses, which needs an
        # open store and an interpreter that is not exiting.
        shutdown_thread = threading.Thread(target=self._executor.shutdown, daemon=True)
        shutdown_thread.start()
        shutdown_thread.join(CLEANUP_TIMEOUT_SECONDS)

    def _bind_port(self, listen_address: str, settings: Settings) -> int:
        if bool(settings.tls_cert) != bool(settings.tls_key):
            raise UsageError("TLS requires both tls_cert and tls_key.")
        try:
            if settings.tls_cert and settings.tls_key:
                key_pair = read_text(settings.tls_key).encode(), read_text(settings.tls_cert).encode()
                return self._server.add_secure_port(listen_address, grpc.ssl_server_credentials([key_pair]))
            return self._server.add_insecure_port(listen_address)
        except RuntimeError:
            tls_hint = "the certificate and key match, and that " if settings.tls_cert else ""
            message = f"Cannot listen on {listen_address}; check that {tls_hint}it is an unused HOST:PORT."
            raise ServiceError(message) from None


class ConcurrencyLimiter:
    """Limits concurrent audits to `max_audits`."""

    def __init__(self, service: str, max_audits: int) -> None:
        self._service, self._max_audits = service, max_audits
        self._semaphore = threading.Semaphore(max_audits)

    @contextmanager
    def acquire_slot(self) -> Iterator[None]:
        """Acquire a slot without blocking. Raises `LimitError` if none is free."""
        if not self._semaphore.acquire(blocking=False):
            raise LimitError(
                f"The {self._service} service is at its limit of {self._max_audits} audits (max_audits); retry later."
            )
        try:
            with RUNNING_AUDITS.labels(self._service).track_inprogress():
                yield
        finally:
            self._semaphore.release()


class _ServiceInterceptor(grpc.ServerInterceptor):
    """Authenticates every call except the health check, records metrics, and maps errors to status codes."""

    def __init__(self, authorization: str) -> None:
        self._expected_authorization = authorization.encode()

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        method, handler = handler_call_details.method, continuation(handler_call_details)
        if handler is None or method == f"/{health.SERVICE_NAME}/Check":
            return handler
        authorization = dict(handler_call_details.invocation_metadata).get("authorization", "")
        if not hmac.compare_digest(authorization.encode(), self._expected_authorization):
            RPC_COUNTER.labels(method, "UNAUTHENTICATED").inc()
            # A streaming handler starts before any request is read, so an unauthenticated message is never parsed.
            return grpc.stream_stream_rpc_method_handler(
                lambda _, context: context.abort(grpc.StatusCode.UNAUTHENTICATED, "The token is missing or invalid.")
            )
        if method.startswith("/grpc."):
            return handler
        handler_field = "_".join(
            "stream" if is_streaming else "unary"
            for is_streaming in (handler.request_streaming, handler.response_streaming)
        )
        rpc_method = getattr(handler, handler_field)

        def handle_unary(request: Any, context: grpc.ServicerContext) -> Any:
            with _instrument_call(method, context):
                return rpc_method(request, context)

        def handle_stream(request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
            with _instrument_call(method, context):
                yield from rpc_method(request, context)

        return handler._replace(**{handler_field: handle_stream if handler.response_streaming else handle_unary})


@contextmanager
def _instrument_call(method: str, context: grpc.ServicerContext) -> Iterator[None]:
    start_time, code = time.monotonic(), grpc.StatusCode.CANCELLED
    failure: MarkprobeError | None = None
    try:
        yield
        code = grpc.StatusCode.OK
    except grpc.RpcError:
        raise  # The client disconnected.
    except MarkprobeError as error:
        code, failure = next(STATUS_CODES[base] for base in type(error).__mro__ if base in STATUS_CODES), error
        log.info("rejected", method=method, code=code.name, reason=str(error))
    except Exception as error:
        code = grpc.StatusCode.INTERNAL
        failure = ServiceError(
            f"Internal markprobe error: {type(error).__name__}; the service's log has the traceback."
        )
        # In the probe, a library's exception message may contain an API key.
        traceback_lines = (
            traceback.format_tb(error.__traceback__) if "Probe" in method else traceback.format_exception(error)
        )
        log.error("failed", method=method, error=type(error).__name__, trace="".join(traceback_lines))
    finally:
        RPC_COUNTER.labels(method, code.name).inc()
        RPC_DURATION.labels(method).observe(time.monotonic() - start_time)
    if failure:
        context.set_trailing_metadata(((ERROR_METADATA_KEY, type(failure).__name__),))
        # gRPC drops a status whose metadata exceeds 8 KiB, and percent-encodes each non-ASCII byte.
        context.abort(code, str(failure).encode(errors="replace")[:2_000].decode(errors="ignore"))
