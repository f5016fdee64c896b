"""The lab model served by Triton. Each request and each text result is one JSON string in a tensor row."""

import asyncio
from collections.abc import Sequence
from typing import Any

from markprobe_api.settings import TargetSettings
from markprobe_probe.lab.requests import (
    LogitsRequest,
    LogitsResult,
    ModelInfo,
    RuntimeInfo,
    StrictModel,
    TextRequest,
    TextResult,
)
from markprobe_probe.targets.lab import LabTarget
from markprobe_probe.targets.triton.replica import Tensors
from markprobe_probe.targets.triton.replica_pool import ReplicaPool

BATCH_SIZE = 256
"""Half of the model's `max_batch_size`, so that maximum-size calls of two audits fit in one batch."""


class TritonLabTarget(LabTarget):
    """Splits each call evenly across the available replicas."""

    def __init__(self, pool: ReplicaPool, settings: TargetSettings) -> None:
        info_fields: dict[str, Any] = dict(pool.signature.lab_info or {}, device_name=pool.signature.device_name)
        runtime = RuntimeInfo(
            **{name: info_fields.pop(name) for name in RuntimeInfo.model_fields if name in info_fields}
        )
        super().__init__(ModelInfo(**info_fields), runtime, settings, batch_size=BATCH_SIZE)
        self._pool = pool

    async def send_text_requests(self, requests: Sequence[TextRequest]) -> list[TextResult]:
        responses = await self._send_requests("text_request", requests)
        return [TextResult.model_validate_json(row) for response in responses for row in response["result"].flat]

    async def send_logits_requests(self, requests: Sequence[LogitsRequest]) -> list[LogitsResult]:
        return [
            LogitsResult(logits, int(input_tokens))
            for response in await self._send_requests("logits_request", requests)
            for logits, input_tokens in zip(response["logits"], response["input_tokens"].flat, strict=True)
        ]

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _send_requests(self, tensor_name: str, requests: Sequence[StrictModel]) -> list[Tensors]:
        serialized_requests = [request.model_dump_json() for request in requests]
        # Chunks are contiguous because adjacent requests usually have a common prefix.
        chunk_size = -(-len(serialized_requests) // self._pool.available_replica_count) or 1
        tasks = [
            asyncio.create_task(
                self._pool.run_inference({tensor_name: serialized_requests[start_index : start_index + chunk_size]})
            )
            for start_index in range(0, len(serialized_requests), chunk_size)
        ]
        try:
            return [response for [response] in await asyncio.gather(*tasks)]
        finally:
            for task in tasks:
                task.cancel()
