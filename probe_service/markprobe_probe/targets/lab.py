"""The transport-independent base class of the `hf/` and `triton/` lab targets."""

from abc import abstractmethod
from collections.abc import Sequence

from markprobe_api.errors import TargetError
from markprobe_api.settings import TargetSettings
from markprobe_api.v1.audit_pb2 import ACCESS_LOGITS
from markprobe_probe.lab import watermarks
from markprobe_probe.lab.requests import (
    LogitsRequest,
    LogitsResult,
    ModelInfo,
    RuntimeInfo,
    SamplingParams,
    TextRequest,
    TextResult,
    validate_settings,
)
from markprobe_probe.targets.base import LogitsPrompt, Prompt, Response, Target, Token
from markprobe_probe.targets.formatting import PROMPT_PLACEHOLDER, PromptFormatter


def validate_target_settings(settings: TargetSettings) -> SamplingParams:
    """Validate `settings` without loading a model, and return the sampling parameters."""
    if settings.reply_format != "text":
        raise TargetError(f"reply_format must be 'text' for a lab model, got {settings.reply_format!r}.")
    watermarks.parse_spec(settings.watermark)
    return validate_settings(SamplingParams, settings.request_fields, "A lab model's request")


class LabTarget(Target):
    """A lab model. Subclasses implement the transport."""

    def __init__(
        self, info: ModelInfo, runtime: RuntimeInfo, settings: TargetSettings, *, batch_size: int, concurrency: int = 1
    ) -> None:
        self._sampling = validate_target_settings(settings)
        self._name = info.name
        self._watermark = settings.watermark if self._sampling.watermarking else None
        self._formatter = PromptFormatter(settings.prompt_template or PROMPT_PLACEHOLDER)
        super().__init__(
            access=ACCESS_LOGITS,
            is_chat=info.chat,
            is_local=True,
            public_settings=runtime.model_dump(exclude_defaults=True),
            batch_size=batch_size,
            concurrency=concurrency,
            extra_input_tokens=len(info.context_text.encode()) + self._formatter.max_added_tokens,
            context_text=info.context_text + self._formatter.added_text,
        )

    @abstractmethod
    async def send_text_requests(self, requests: Sequence[TextRequest]) -> list[TextResult]:
        """Send `requests` to `LabModel.generate_responses`."""

    @abstractmethod
    async def send_logits_requests(self, requests: Sequence[LogitsRequest]) -> list[LogitsResult]:
        """Send `requests` to `LabModel.compute_logits`."""

    async def generate_responses(self, prompts: Sequence[Prompt]) -> list[Response]:
        results = await self.send_text_requests([self._build_text_request(prompt) for prompt in prompts])
        return [
            Response(
                text=result.text,
                finish_reason=result.finish,
                input_tokens=result.input_tokens,
                output_tokens=result.output_tokens,
                tokens=[Token(text, top_logprobs) for text, top_logprobs in result.tokens],
                model=self._name,
            )
            for result in results
        ]

    async def compute_logits(self, prompts: Sequence[LogitsPrompt]) -> list[Response]:
        results = await self.send_logits_requests(
            [LogitsRequest(prefix=prompt.prefix, ending=prompt.suffix, watermark=self._watermark) for prompt in prompts]
        )
        return [
            Response(logits=result.logits, input_tokens=result.input_tokens, model=self._name) for result in results
        ]

    def _build_text_request(self, prompt: Prompt) -> TextRequest:
        return TextRequest(
            messages=self._formatter.format_messages(prompt.messages),
            max_tokens=prompt.max_tokens,
            top_logprobs=prompt.top_logprobs,
            max_lines=prompt.max_lines,
            noise=prompt.sampling_seed,
            sampling=self._sampling,
            watermark=self._watermark,
        )
