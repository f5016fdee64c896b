"""Adapter for a Triton model that maps text or token IDs to logits, and has no sampler."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from markprobe_api.errors import TargetError, UsageError
from markprobe_api.settings import TargetSettings
from markprobe_api.v1.audit_pb2 import ACCESS_LOGITS
from markprobe_probe.targets.base import LogitsPrompt, Prompt, Response, Target
from markprobe_probe.targets.formatting import estimate_token_count
from markprobe_probe.targets.triton.replica_pool import ReplicaPool


class TritonLogitsTarget(Target):
    """Sends one prompt per request, which avoids padding. The server batches the requests."""

    def __init__(self, pool: ReplicaPool, settings: TargetSettings, tokenizer: Any) -> None:
        super().__init__(
            access=ACCESS_LOGITS,
            is_logits_only=True,
            is_chat=False,
            is_local=True,
            concurrency=settings.concurrency * len(pool.replicas),
        )
        self._pool, self._tokenizer, self._fields = pool, tokenizer, settings.request_fields
        self._inputs = pool.signature.inputs
        if "text_input" not in self._inputs and tokenizer is None:
            raise UsageError(f"Triton's model {pool.model!r} has token IDs as input, so it requires --tokenizer.")
        pool.require_inputs(self._fields)

    async def generate_responses(self, prompts: Sequence[Prompt]) -> list[Response]:
        # Sampling in the probe would bypass a watermark in the user's sampler, and cause a false negative.
        raise TargetError(f"Triton's model {self._pool.model!r} returns logits and no text.")

    async def compute_logits(self, prompts: Sequence[LogitsPrompt]) -> list[Response]:
        return [await self._compute_last_logits(prompt) for prompt in prompts]

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _compute_last_logits(self, prompt: LogitsPrompt) -> Response:
        text = prompt.prefix + prompt.suffix
        token_ids = [] if self._tokenizer is None else self._tokenize_prompt(prompt)
        input_values: dict[str, Any] = {"text_input": text}
        if "text_input" not in self._inputs:
            input_values = {
                "input_ids": token_ids,
                "attention_mask": [1] * len(token_ids),
                "position_ids": list(range(len(token_ids))),
            }
        inputs = {name: value for name, value in input_values.items() if name in self._inputs}
        responses = await self._pool.run_inference({**self._fields, **inputs})
        logit_arrays = [response["logits"] for response in responses if "logits" in response]
        if (
            not logit_arrays
            or not logit_arrays[-1].size
            or not logit_arrays[-1].ndim
            or logit_arrays[-1].dtype == object
        ):
            raise TargetError(f"Triton's model {self._pool.model!r} returned no logits.")
        last_logits = logit_arrays[-1].reshape(-1, logit_arrays[-1].shape[-1])[-1]
        return Response(
            logits=last_logits.astype(np.float32),
            input_tokens=len(token_ids) or estimate_token_count(text),
            model=self._pool.model,
        )

    def _tokenize_prompt(self, prompt: LogitsPrompt) -> list[int]:
        """Tokenize `prompt.suffix` separately, so that its tokens are the same after every prefix."""
        suffix_ids = self._tokenizer(prompt.suffix, add_special_tokens=False).input_ids
        return [*self._tokenizer(prompt.prefix).input_ids, *suffix_ids]
