"""The probe service's RPC handlers. Each call has its own event loop, which stops when the call ends."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import aclosing, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import grpc

from markprobe_api.rpc.channel import Connection
from markprobe_api.rpc.server import ConcurrencyLimiter, Server, log
from markprobe_api.settings import DEFAULT_ANALYSIS_ADDRESS, Settings
from markprobe_api.v1 import probe_pb2 as pb
from markprobe_api.v1 import probe_pb2_grpc as rpc
from markprobe_api.v1.analysis_pb2 import Progress
from markprobe_probe.arms import open_arms
from markprobe_probe.evidence_stream import EvidenceStream
from markprobe_probe.runner import AuditRunner

ResultT = TypeVar("ResultT")

MAX_THREADS_PER_AUDIT = 256
"""The thread pool size, equal to the maximum `concurrency`. Threads start on demand."""


class ProbeServer(Server):
    """The probe's gRPC server. With `is_served=False` it is embedded, and accepts any `TargetSpec`."""

    def __init__(self, listen_address: str, settings: Settings, *, is_served: bool = True) -> None:
        add_servicer = partial(rpc.add_ProbeServiceServicer_to_server, ProbeService(settings, is_served=is_served))
        super().__init__(
            pb.DESCRIPTOR.services_by_name["ProbeService"].full_name, add_servicer, listen_address, settings
        )


class ProbeService(rpc.ProbeServiceServicer):
    """Implements `ProbeService` of `probe.proto`."""

    def __init__(self, settings: Settings, *, is_served: bool) -> None:
        self._settings = settings
        self._open_arms = partial(open_arms, settings=settings, is_served=is_served)
        self._limiter = ConcurrencyLimiter("probe", settings.max_audits)

    def DescribeTarget(
        self, request: pb.DescribeTargetRequest, context: grpc.ServicerContext
    ) -> pb.DescribeTargetResponse:
        async def describe_target() -> pb.DescribeTargetResponse:
            async with self._open_arms(request.target) as arms:
                return pb.DescribeTargetResponse(target=arms.info)

        return _start_in_thread(describe_target(), context).result()

    def RunAudit(self, request: pb.RunAuditRequest, context: grpc.ServicerContext) -> Iterator[pb.RunAuditResponse]:
        progress_queue: SimpleQueue[Progress | None] = SimpleQueue()
        future = _start_in_thread(self._run_audit(request, progress_queue.put), context)
        future.add_done_callback(lambda _: progress_queue.put(None))
        try:
            for progress in iter(progress_queue.get, None):
                yield pb.RunAuditResponse(progress=progress)
        finally:
            # A cancelled call closes this generator. The handler must outlast the run, so that shutdown waits for it.
            wait([future])
        future.result()

    async def _run_audit(self, request: pb.RunAuditRequest, on_progress: Callable[[Progress], None]) -> None:
        settings = self._settings
        with self._limiter.acquire_slot():
            log.info("run started", id=request.id[:100], target=request.target.name[:100])
            analysis_connection = Connection(
                "analysis", settings.analysis or DEFAULT_ANALYSIS_ADDRESS, settings.token, settings.tls_ca
            )
            with analysis_connection.channel:
                async with (
                    self._open_arms(request.target) as arms,
                    aclosing(EvidenceStream(analysis_connection)) as stream,
                ):
                    await AuditRunner(arms, stream, on_progress).run_audit(request.id)


def _start_in_thread(coroutine: Coroutine[Any, Any, ResultT], context: grpc.ServicerContext) -> Future[ResultT]:
    """Run `coroutine` in a new thread until it ends, or the RPC of `context` is cancelled or exceeds its deadline."""
    future: Future[ResultT] = Future()

    async def run_coroutine() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(coroutine)
        loop.set_default_executor(ThreadPoolExecutor(MAX_THREADS_PER_AUDIT))

        def cancel_task() -> None:
            with suppress(RuntimeError):  # The loop has already closed.
                loop.call_soon_threadsafe(task.cancel)

        if not context.add_callback(cancel_task):
            cancel_task()
        try:
            future.set_result(await task)
        except asyncio.CancelledError:
            future.set_exception(grpc.RpcError())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=asyncio.run, args=(run_coroutine(),), daemon=True).start()
    return future
