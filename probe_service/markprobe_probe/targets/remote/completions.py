"""OpenAI's Completions API, for models that continue plain text."""

from collections.abc import Sequence
from typing import Any, ClassVar

from markprobe_probe.targets.remote.api import ApiCodec, ApiRequest, ApiResponse, Json, omit_fields
from markprobe_probe.targets.remote.chat import (
    LENGTH_FIELDS,
    OTHER_VENDOR_FIELDS,
    build_stream_fields,
    parse_finish_reason,
    parse_model_and_provider,
    parse_tokens,
    parse_usage,
)


class CompletionsCodec(ApiCodec):
    """The codec for `/completions`."""

    name = "Completions"
    is_chat = False
    replaced_fields: ClassVar = {"prompt", "suffix", "echo", *LENGTH_FIELDS}
    other_api_fields: ClassVar = {"messages", "input", "instructions", *OTHER_VENDOR_FIELDS}

    def build_body(self, request: ApiRequest) -> Json:
        body = {
            **self.fields,
            "model": self.model,
            "prompt": request.messages[-1]["content"],
            "max_tokens": request.max_tokens,
        }
        body = self.add_reasoning_fields(body, request)
        return (
            body | ({"logprobs": request.top_logprobs} if request.top_logprobs else {}) | build_stream_fields(request)
        )

    def get_fallback_patterns(self, request: ApiRequest) -> dict[str, str]:
        return {"stream_options": "stream_options"} if request.stream else {}

    def parse_response(self, events: Sequence[Json]) -> ApiResponse:
        choices = [event["choices"][0] for event in events if event.get("choices")]
        return ApiResponse(
            text="".join(choice.get("text") or "" for choice in choices),
            finish_reason=parse_finish_reason(choices),
            tokens=[token for choice in choices for token in _parse_logprobs(choice.get("logprobs") or {})],
            **parse_usage(events),
            **parse_model_and_provider(events),
        )


def _parse_logprobs(logprobs: Json) -> list[Any]:
    if "content" in logprobs:  # llama.cpp uses the chat format here too.
        return parse_tokens(logprobs["content"])
    positions = zip(logprobs.get("tokens") or [], logprobs.get("top_logprobs") or [], strict=False)
    return [(token, list(omit_fields(top_logprobs or {}).items())) for token, top_logprobs in positions]
