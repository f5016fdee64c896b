"""The gRPC client: opens a channel, and converts failed calls to `MarkprobeError`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc
from pydantic import SecretStr

from markprobe_api import errors, limits
from markprobe_api.files import read_text
from markprobe_api.v1.analysis_pb2_grpc import AnalysisServiceStub
from markprobe_api.v1.probe_pb2_grpc import ProbeServiceStub

TLS_SCHEME = "grpcs://"
CALL_TIMEOUT_SECONDS = 120
STUB_CLASSES = {"analysis": AnalysisServiceStub, "probe": ProbeServiceStub}
ERROR_METADATA_KEY = "markprobe-error"
"""The trailing metadata key of the error's class name. Errors that gRPC itself generates lack it."""
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", limits.MAX_MESSAGE_BYTES),
    # Without keepalive pings, a stream to an unreachable host would never close.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def format_bearer_token(token: SecretStr) -> str:
    """Return the `authorization` value. Strips whitespace, since tokens read from files often end in a newline."""
    token_text = token.get_secret_value().strip()
    if not (token_text and token_text.isascii() and token_text.isprintable()):
        raise errors.UsageError("The access token must be printable ASCII.")
    return f"Bearer {token_text}"


class Connection:
    """A channel to one service, with the authorization metadata for its calls."""

    def __init__(self, service: str, address: str, token: SecretStr | None, ca_path: Path | None = None) -> None:
        self.address = address
        self.name = f"{service} service" + ("" if address.startswith("unix:") else f" at {address}")
        self.metadata = (("authorization", format_bearer_token(token)),) if token else ()
        options = [
            *CHANNEL_OPTIONS,
            # An HTTP proxy from the environment is for requests to targets, and must not receive the token.
            ("grpc.enable_http_proxy", 0),
            # A new channel connects immediately instead of inheriting the backoff of a failed channel.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.max_reconnect_backoff_ms", 1_000),
        ]
        if ca_path or address.startswith(TLS_SCHEME):
            credentials = grpc.ssl_channel_credentials(read_text(ca_path).encode() if ca_path else None)
            self.channel = grpc.secure_channel(address.removeprefix(TLS_SCHEME), credentials, options)
        else:
            self.channel = grpc.insecure_channel(address, options)
        self.stub: Any = STUB_CLASSES[service](self.channel)

    def call_unary(self, method: str, request: Any) -> Any:
        """Call the unary RPC `method` with a timeout of `CALL_TIMEOUT_SECONDS`."""
        with self.translate_errors():
            return getattr(self.stub, method)(request, CALL_TIMEOUT_SECONDS, self.metadata)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert `grpc.RpcError` to the service's own error, or to `ServiceError` for a transport failure."""
        try:
            yield
        except grpc.RpcError as error:
            raise self._convert_error(error) from None

    def close(self) -> None:
        """Cancel active calls and close the channel."""
        self.channel.close()

    def _convert_error(self, error: grpc.RpcError) -> errors.MarkprobeError:
        code, details = error.code(), error.details()
        trailers: Any = error.trailing_metadata()  # The type stubs do not declare the metadata as pairs.
        if class_name := dict(trailers or ()).get(ERROR_METADATA_KEY):
            error_class = vars(errors).get(str(class_name))
            return error_class(details) if isinstance(error_class, type) else errors.ServiceError(details)
        cause = {
            grpc.StatusCode.UNAVAILABLE: "cannot be reached; check its status, address and TLS settings",
            grpc.StatusCode.CANCELLED: "has stopped",
            grpc.StatusCode.UNAUTHENTICATED: "rejected the token; set MARKPROBE_TOKEN to the service's token",
            grpc.StatusCode.DEADLINE_EXCEEDED: "did not finish before the deadline",
            grpc.StatusCode.UNIMPLEMENTED: "is another service, or an older version; check the address",
        }.get(code, f"rejected the call: {details}")
        return errors.ServiceError(f"The {self.name} {cause}.")
