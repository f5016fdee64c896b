"""`hf/MODEL`: a lab model in this process."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from markprobe_api.settings import TargetSettings
from markprobe_probe.lab.model import LabModel, get_model
from markprobe_probe.lab.requests import LogitsRequest, LogitsResult, TextRequest, TextResult
from markprobe_probe.targets.base import Target
from markprobe_probe.targets.lab import LabTarget, validate_target_settings

BATCH_SIZE = 256

ResultT = TypeVar("ResultT")


class LocalTarget(LabTarget):
    """Runs the model in a worker thread."""

    def __init__(self, model: LabModel, settings: TargetSettings) -> None:
        super().__init__(model.info, model.runtime, settings, batch_size=BATCH_SIZE)
        self._model = model

    async def send_text_requests(self, requests: Sequence[TextRequest]) -> list[TextResult]:
        return await _run_in_thread(self._model.generate_responses, requests)

    async def send_logits_requests(self, requests: Sequence[LogitsRequest]) -> list[LogitsResult]:
        return await _run_in_thread(self._model.compute_logits, requests)


async def _run_in_thread(method: Callable[..., ResultT], requests: Sequence[Any]) -> ResultT:
    cancellation_event = threading.Event()
    try:
        return await asyncio.to_thread(method, requests, is_cancelled=cancellation_event.is_set)
    finally:
        cancellation_event.set()


async def create_target(model_name: str, settings: TargetSettings) -> Target:
    """Load the tokenizer. The weights load on the first request, so a dry run does not load them."""
    validate_target_settings(settings)
    return LocalTarget(await asyncio.to_thread(get_model, model_name, settings.dtype), settings)
