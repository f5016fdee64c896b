"""OpenAI's Responses API."""

from collections.abc import Sequence
from typing import ClassVar

from markprobe_api.request_file import get_system_messages
from markprobe_api.settings import ReasoningLevel
from markprobe_probe.targets.formatting import mask_reasoning_tags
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
from markprobe_probe.targets.remote.chat import (
    FUNCTION_DEFINITION,
    JSON_SCHEMA,
    OTHER_VENDOR_FIELDS,
    get_format_fallback_patterns,
    is_tool_forced,
    parse_model_and_provider,
    parse_tokens,
)
from markprobe_probe.targets.remote.failures import ApiError

MIN_OUTPUT_TOKENS = 16
"""The API rejects a lower `max_output_tokens`."""


class ResponsesCodec(ApiCodec):
    """The codec for `/responses`."""

    name = "Responses"
    replaced_fields: ClassVar = {
        "input",
        "previous_response_id",
        "conversation",
        "background",
        "background_options",
        "max_output_tokens",
        "store",
    }
    other_api_fields: ClassVar = {"messages", *OTHER_VENDOR_FIELDS}

    def parse_fields(self, fields: Json) -> None:
        self._system_messages = get_system_messages(fields.get("input"))
        system_prompts = [fields.get("instructions"), *(message.get("content") for message in self._system_messages)]
        self.system_text = "\n".join(join_text(prompt) for prompt in system_prompts if prompt)
        self.reasoning_budget = MIN_OUTPUT_TOKENS
        if is_tool_forced(fields.get("tool_choice")):
            self.output_format = "tool"
        elif get_nested_value(fields, "text", "format", "type") in ("json_object", "json_schema"):
            self.output_format = "json"

    def build_body(self, request: ApiRequest) -> Json:
        body: Json = self.fields | {
            "model": self.model,
            # llama.cpp does not recognize an assistant message without `type`.
            "input": self._system_messages + [{"type": "message", **message} for message in request.messages],
            "max_output_tokens": request.max_tokens,
            "store": False,
        }
        if request.top_logprobs:
            body["include"] = sorted({*body.get("include", []), "message.output_text.logprobs"})
            body["top_logprobs"] = request.top_logprobs
        if request.output_format == "json":
            should_omit_schema = (
                "json_schema" in request.rejected_features
                or get_nested_value(body, "text", "format", "type") == "json_object"
            )
            format_spec = {"type": "json_object"} if should_omit_schema else {"type": "json_schema", **JSON_SCHEMA}
            body["text"] = body.get("text", {}) | {"format": format_spec}
        if request.output_format == "tool":
            body["tools"] = [{"type": "function", **FUNCTION_DEFINITION}]
            body["tool_choice"] = "auto" if "tool_choice" in request.rejected_features else "required"
        return omit_fields(self.add_reasoning_fields(body, request) | {"stream": request.stream or None})

    def build_reasoning_fields(self, level: ReasoningLevel, request: ApiRequest) -> Json:
        return {"reasoning": {"effort": EFFORT_BY_LEVEL[level]}}

    def get_fallback_patterns(self, request: ApiRequest) -> dict[str, str]:
        return get_format_fallback_patterns(request)

    def parse_response(self, events: Sequence[Json]) -> ApiResponse:
        response = get_last_value(events, "response") or events[-1]  # The last event has the full response.
        if response.get("error"):
            raise ApiError(200, response)
        output_items = response["output"]
        parts = [
            part for output_item in output_items if output_item["type"] == "message" for part in output_item["content"]
        ]
        reasoning_contents = [
            output_item.get("content") for output_item in output_items if output_item["type"] == "reasoning"
        ]
        refusal = "".join(part.get("refusal") or "" for part in parts)
        api_response = ApiResponse(
            text=refusal or join_text(parts),
            tool_arguments=next(
                (output_item["arguments"] for output_item in output_items if output_item["type"] == "function_call"),
                None,
            ),
            reasoning_text=mask_reasoning_tags("".join(map(join_text, reasoning_contents))),
            finish_reason="refusal" if refusal else _parse_finish_reason(response),
            input_tokens=get_nested_value(response, "usage", "input_tokens"),
            output_tokens=get_nested_value(response, "usage", "output_tokens"),
            reasoning_tokens=get_nested_value(response, "usage", "output_tokens_details", "reasoning_tokens"),
            tokens=[token for part in parts for token in parse_tokens(part.get("logprobs"))],
            **parse_model_and_provider([*events, response]),
        )
        self.check_output_field(api_response, "a reasoning item")
        return api_response


def _parse_finish_reason(response: Json) -> FinishReason | None:
    if response.get("status") == "incomplete":
        return "refusal" if get_nested_value(response, "incomplete_details", "reason") == "content_filter" else "length"
    return "stop" if response.get("status") == "completed" else None
