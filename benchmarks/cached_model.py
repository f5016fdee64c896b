"""Runs audits on a lab model in this process, and caches each unwatermarked logit vector."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode

from markprobe_api.results.report import Report, TestResult
from markprobe_probe.lab import watermarks
from markprobe_probe.lab.model import get_model
from markprobe_probe.lab.requests import LogitsRequest, SamplingParams, TextRequest
from markprobe_probe.lab.watermarks.base import DecodingStep, SequenceState
from markprobe_probe.targets.base import LogitsPrompt, Prompt, Response
from tests.support.audit import run_audit

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "google/flan-t5-small")

LogitVector = NDArray[np.float32]


class Float32MatmulMode(TorchFunctionMode):
    """Computes half-precision matrix products in float32, then rounds the result.

    The half-precision kernels also accumulate in float32, but are much slower on most CPUs.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.addmm, torch.nn.functional.linear) and args[0].is_cpu:
            float_args = (None if tensor is None else tensor.float() for tensor in args)
            return func(*float_args, **kwargs or {}).to(args[0].dtype)
        return func(*args, **kwargs or {})


class CachedModel:
    """Applies the lab's watermarks to cached logits, which gives the same result as applying them during inference."""

    def __init__(self, model_name: str, dtype: str = "float32") -> None:
        self._model = get_model(model_name, dtype)
        self._logits_cache: dict[LogitsPrompt, LogitVector] = {}

    def compute_logits(self, prompts: Sequence[LogitsPrompt], watermark: str | None = None) -> list[LogitVector]:
        """Return the next-token logits of each prompt."""
        uncached_prompts = [prompt for prompt in dict.fromkeys(prompts) if prompt not in self._logits_cache]
        requests = [LogitsRequest(prefix=prompt.prefix, ending=prompt.suffix) for prompt in uncached_prompts]
        with Float32MatmulMode():
            results = self._model.compute_logits(requests)
        self._logits_cache.update(zip(uncached_prompts, (result.logits for result in results), strict=True))
        return [self._apply_watermark(prompt, watermark) for prompt in prompts]

    def run_audit(
        self,
        watermark: str | None = None,
        transform_logits: Callable[[LogitVector], LogitVector] = np.asarray,
        **options: Any,
    ) -> Report:
        """Run an audit with logit access. `transform_logits` simulates a server's postprocessing."""

        def generate_responses(requests: Sequence[Prompt | LogitsPrompt]) -> list[Response]:
            logits_prompts = [request for request in requests if isinstance(request, LogitsPrompt)]
            text_prompts = [request for request in requests if isinstance(request, Prompt)]
            logit_vectors = self.compute_logits(logits_prompts, watermark)
            responses = [Response(logits=transform_logits(logits)) for logits in logit_vectors]
            return responses + self._generate_text(text_prompts, watermark)

        return run_audit(generate_responses, "logits", is_chat=self._model.info.chat, **options)

    def run_test(self, test_name: str, watermark: str | None = None, **options: Any) -> TestResult:
        """Run an audit with the single test `test_name`, and return that test's result."""
        test = self.run_audit(watermark, tests=[test_name], **options).test(test_name)
        assert test
        return test

    def _generate_text(self, prompts: Sequence[Prompt], watermark: str | None) -> list[Response]:
        requests = [
            TextRequest(
                messages=list(prompt.messages),
                max_tokens=prompt.max_tokens,
                max_lines=prompt.max_lines,
                noise=prompt.sampling_seed,
                watermark=watermark,
            )
            for prompt in prompts
        ]
        return [Response(result.text, result.finish) for result in self._model.generate_responses(requests)]

    def _apply_watermark(self, prompt: LogitsPrompt, watermark_spec: str | None) -> LogitVector:
        watermark = watermarks.parse_spec(watermark_spec)
        if watermark is None:
            return self._logits_cache[prompt]
        logits = torch.tensor(self._logits_cache[prompt])[None]
        token_ids = self._model.codec.encode_context(prompt.prefix, prompt.suffix).tokens
        sequence = SequenceState(token_ids, [], SamplingParams(), watermark, 0)
        step = DecodingStep([sequence], [watermark.get_last_tokens(token_ids)], logits.shape[1])
        return watermark.apply_bias(logits, step)[0].to(self._model.dtype).float().numpy()
