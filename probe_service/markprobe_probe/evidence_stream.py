"""The probe's stream to the analysis service, for one audit."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from markprobe_api.errors import MarkprobeError, ServiceError
from markprobe_api.rpc.channel import Connection
from markprobe_api.v1.analysis_pb2 import StreamEvidenceRequest, StreamEvidenceResponse

CLOSE_TIMEOUT_SECONDS = 2


class EvidenceStream:
    """Sends one step at a time and awaits its response, so a slow analysis service applies backpressure.

    It uses the synchronous gRPC API in a worker thread. On a bidirectional call, `grpc.aio` replaces the server's
    status with INTERNAL when a write fails (grpc/grpc#36066), which would hide the service's error.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._requests: SimpleQueue[StreamEvidenceRequest | None] = SimpleQueue()
        self._responses = connection.stub.StreamEvidence(iter(self._requests.get, None), metadata=connection.metadata)
        self._executor = ThreadPoolExecutor(1, "evidence-stream")

    async def send_step(self, **request_fields: Any) -> StreamEvidenceResponse:
        """Send one step. It is sent even if the caller is cancelled, so that no received response is lost."""
        return await asyncio.shield(self._enqueue_request(StreamEvidenceRequest(**request_fields)))

    async def aclose(self) -> None:
        """Wait up to `CLOSE_TIMEOUT_SECONDS` for pending steps, and close the stream."""
        try:
            with suppress(TimeoutError, MarkprobeError):
                await asyncio.wait_for(self._enqueue_request(None), CLOSE_TIMEOUT_SECONDS)
        finally:
            self._responses.cancel()
            self._requests.put(None)
            self._executor.shutdown(wait=False, cancel_futures=True)

    def _enqueue_request(self, request: StreamEvidenceRequest | None) -> asyncio.Future[StreamEvidenceResponse]:
        future = asyncio.wrap_future(self._executor.submit(self._exchange_messages, request))
        # Mark the exception of a step whose caller was cancelled as retrieved. The next step re-raises it.
        future.add_done_callback(lambda done_future: done_future.cancelled() or done_future.exception())
        return future

    def _exchange_messages(self, request: StreamEvidenceRequest | None) -> StreamEvidenceResponse:
        self._requests.put(request)
        with self._connection.translate_errors():
            response = next(self._responses, None)
        if response is None:
            raise ServiceError(f"The {self._connection.name} has ended the stream.")
        return response
