"""OpenAI's Chat Completions API, which most engines and gateways implement."""

import json
from collections.abc import Sequence
from typing import Any, ClassVar

from markprobe_api.request_file import get_system_messages
from markprobe_api.settings import ReasoningLevel
from markprobe_probe.targets.formatting import (
    OUTPUT_SCHEMA,
    TOOL_DESCRIPTION,
    TOOL_NAME,
    mask_reasoning_tags,
    split_reasoning,
)
from markprobe_probe.targets.reasoning import EFFORT_BY_LEVEL
from markprobe_probe.targets.remote.api import (
    ApiCodec,
    ApiRequest,
    ApiResponse,
    FinishReason,
    Json,
    get_last_value,
    get_nested_value,
    join_text,
    omit_fields,
)
from markprobe_probe.targets.remote.failures import UNSUPPORTED_PARAMETERS_PATTERN

FUNCTION_DEFINITION = {"name": TOOL_NAME, "description": TOOL_DESCRIPTION, "parameters": OUTPUT_SCHEMA}
JSON_SCHEMA = {"name": "answer", "schema": OUTPUT_SCHEMA, "strict": True}
FINISH_REASONS: dict[str, FinishReason] = {"length": "length", "model_length": "length", "content_filter": "refusal"}
LENGTH_FIELDS = {"max_tokens", "max_completion_tokens", "n_predict", "min_tokens", "n", "best_of"}
OTHER_VENDOR_FIELDS = {"system", "anthropic_version", "contents", "generationConfig", "systemInstruction"}
_UNKNOWN_FIELD_PATTERN = "unsupported|not supported|unknown|unrecognized|unexpected|extra|deprecated"
EMPTY_REASONING_TOKENS = 4
"""The token count of an empty reasoning block's tags and line breaks, which `reasoning_tokens` may include."""


class ChatCodec(ApiCodec):
    """The codec for `/chat/completions`."""

    name = "Chat Completions"
    replaced_fields: ClassVar = {
        "messages",
        "prediction",
        "continue_final_message",
        "add_generation_prompt",
        "echo",
        *LENGTH_FIELDS,
    }
    other_api_fields: ClassVar = {"input", "instructions", "prompt", *OTHER_VENDOR_FIELDS}

    def __init__(
        self,
        model: str,
        fields: Json,
        reasoning: ReasoningLevel | None = None,
        *,
        is_openai: bool = False,
        is_openrouter: bool = False,
    ) -> None:
        self._is_openrouter = is_openrouter
        # Every engine supports `max_tokens`, and Ollama ignores `max_completion_tokens`. OpenAI's newer models accept
        # only `max_completion_tokens`.
        self._length_fields = ["max_tokens", "max_completion_tokens"][:: -1 if is_openai else 1]
        # Mistral rejects unknown fields.
        super().__init__(model, fields | ({"store": False} if is_openai or "store" in fields else {}), reasoning)

    def parse_fields(self, fields: Json) -> None:
        self._system_messages = get_system_messages(fields.get("messages"))
        self.system_text = "\n".join(join_text(message.get("content")) for message in self._system_messages)
        self.reasoning_budget = get_nested_value(fields, "reasoning", "max_tokens") or 0
        if is_tool_forced(fields.get("tool_choice")):
            self.output_format = "tool"
        elif get_nested_value(fields, "response_format", "type") in ("json", "json_object", "json_schema"):
            self.output_format = "json"

    def build_body(self, request: ApiRequest) -> Json:
        length_field = self._length_fields[self._length_fields[0] in request.rejected_features]
        body = {
            **self.fields,
            "model": self.model,
            "messages": self._system_messages + request.messages,
            length_field: request.max_tokens,
        }
        if request.top_logprobs:
            body |= {"logprobs": True, "top_logprobs": request.top_logprobs}
        if request.output_format == "json":
            body["response_format"] = self._build_response_format(request)
        if request.output_format == "tool":
            body = omit_fields(body, {"response_format"})
            body["tools"] = [{"type": "function", "function": FUNCTION_DEFINITION}]
            body["tool_choice"] = "auto" if "tool_choice" in request.rejected_features else "required"
        return self.add_reasoning_fields(body, request) | build_stream_fields(request)

    def build_reasoning_fields(self, level: ReasoningLevel, request: ApiRequest) -> Json:
        effort = EFFORT_BY_LEVEL[level]
        return {"reasoning": {"effort": effort}} if self._is_openrouter else {"reasoning_effort": effort}

    def _build_response_format(self, request: ApiRequest) -> Json:
        requested_format = self.fields.get("response_format", {})
        if (
            "schema_value" in request.rejected_features or "value" in requested_format
        ):  # TGI requires the schema in `value`.
            return {"type": "json_object", "value": OUTPUT_SCHEMA}
        if "json_schema" in request.rejected_features or requested_format.get("type") == "json_object":
            return {"type": "json_object"}
        return {"type": "json_schema", "json_schema": JSON_SCHEMA}

    def get_fallback_patterns(self, request: ApiRequest) -> dict[str, str]:
        return {
            self._length_fields[0]: rf"^(?=.*{self._length_fields[0]})(?=.*({_UNKNOWN_FIELD_PATTERN}))",
            **({"stream_options": "stream_options"} if request.stream else {}),
            **({"schema_value": "missing field `value`"} if request.output_format == "json" else {}),
            **get_format_fallback_patterns(request),
        }

    def parse_response(self, events: Sequence[Json]) -> ApiResponse:
        choices = [event["choices"][0] for event in events if event.get("choices")]
        parts = [choice.get("message") or choice.get("delta") or {} for choice in choices]
        tool_arguments = [
            get_nested_value(call, "function", "arguments") for part in parts for call in part.get("tool_calls") or []
        ]
        refusal = "".join(part.get("refusal") or "" for part in parts)
        api_response = ApiResponse(
            text=refusal or "".join(join_text(part.get("content")) for part in parts),
            tool_arguments="".join(map(_serialize_arguments, tool_arguments)) if tool_arguments else None,
            reasoning_text=mask_reasoning_tags("".join(map(_extract_reasoning, parts))),
            finish_reason="refusal" if refusal else parse_finish_reason(choices),
            tokens=[
                token for choice in choices for token in parse_tokens(get_nested_value(choice, "logprobs", "content"))
            ],
            **parse_usage(events),
            **parse_model_and_provider(events),
        )
        is_reasoning_blank = not (api_response.reasoning_text + split_reasoning(api_response.text)[0]).strip()
        if is_reasoning_blank and (api_response.reasoning_tokens or 0) <= EMPTY_REASONING_TOKENS:
            api_response.reasoning_tokens = None
        self.check_output_field(
            api_response, "reasoning" if get_last_value(parts, "reasoning") else "reasoning_content"
        )
        return api_response


def _serialize_arguments(arguments: Json | str | None) -> str:
    """Return a tool call's `arguments` as a JSON string. Mistral may return them as an object."""
    return json.dumps(arguments) if isinstance(arguments, dict) else arguments or ""


def _extract_reasoning(part: Json) -> str:
    chunks = part["content"] if isinstance(part.get("content"), list) else []  # Mistral's format.
    chunk_text = "".join(join_text(get_nested_value(chunk, "thinking")) for chunk in chunks)
    return chunk_text or part.get("reasoning_content") or part.get("reasoning") or ""


def is_tool_forced(tool_choice: Any) -> bool:
    """Return whether `tool_choice` forbids a text response."""
    return tool_choice in ("required", "any") or (
        isinstance(tool_choice, dict) and tool_choice.get("type") != "allowed_tools"
    )


def get_format_fallback_patterns(request: ApiRequest) -> dict[str, str]:
    """Return rejection patterns for constrained output. Without the constraint, the prompt requests the format."""
    return {
        "text": {},
        "json": {"json_schema": rf"json_schema|response_format|text\.format|{UNSUPPORTED_PARAMETERS_PATTERN}"},
        "tool": {"tool_choice": f"tool_choice|{UNSUPPORTED_PARAMETERS_PATTERN}"},
    }[request.output_format]


def build_stream_fields(request: ApiRequest) -> Json:
    """Return the fields that request a stream with a final usage event."""
    if not request.stream:
        return {}
    return {"stream": True} | (
        {} if "stream_options" in request.rejected_features else {"stream_options": {"include_usage": True}}
    )


def parse_finish_reason(choices: Sequence[Json]) -> FinishReason | None:
    """Return the finish reason, or None if there is none. Raises `ValueError` for a failed generation."""
    finish_reason = get_last_value(choices, "finish_reason")
    if not choices or finish_reason in ("error", "abort"):
        raise ValueError("the response has no finished choice")
    return FINISH_REASONS.get(finish_reason, "stop") if finish_reason else None


def parse_tokens(content: Sequence[Json] | None) -> list[tuple[str, list[tuple[str, float]]]]:
    """Return each token with its candidates. A null log-probability encodes minus infinity, and is skipped."""
    return [
        (
            position["token"],
            [
                (candidate["token"], candidate["logprob"])
                for candidate in candidates
                if candidate["logprob"] is not None
            ],
        )
        for position in content or []
        for candidates in [position.get("top_logprobs") or []]
    ]


def parse_usage(events: Sequence[Json]) -> Json:
    """Return the reported token counts. Some servers include reasoning in `total_tokens` only."""
    usage = get_last_value(events, "usage") or {}
    input_tokens, output_tokens, total_tokens = (
        usage.get(f"{kind}_tokens") for kind in ("prompt", "completion", "total")
    )
    return {
        "input_tokens": input_tokens,
        "output_tokens": max(output_tokens or 0, total_tokens - input_tokens)
        if total_tokens and input_tokens
        else output_tokens,
        "reasoning_tokens": get_nested_value(usage, "completion_tokens_details", "reasoning_tokens"),
    }


def parse_model_and_provider(events: Sequence[Json]) -> Json:
    """Return the model and provider that the response reports."""
    endpoints = get_last_value(events, "openrouter_metadata", "endpoints", "available") or []
    selected_provider = next((endpoint["provider"] for endpoint in endpoints if endpoint["selected"]), None)
    reported_provider = get_last_value(events, "provider")
    return {
        "model": get_last_value(events, "model"),
        "provider": selected_provider or (reported_provider if isinstance(reported_provider, str) else None),
        "is_routed": bool(selected_provider),
    }
