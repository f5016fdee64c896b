"""The `ApiCodec` interface, its request and response types, and JSON helpers."""

import json
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, FiniteFloat

from markprobe_api.errors import TargetError, UsageError
from markprobe_api.settings import ReasoningLevel
from markprobe_probe.targets.formatting import OutputFormat, replace_surrogates
from markprobe_probe.targets.reasoning import check_reasoning_conflicts

Json = dict[str, Any]
FinishReason = Literal["stop", "length", "refusal"]

MALFORMED_JSON_ERRORS = (LookupError, TypeError, ValueError, AttributeError, RecursionError)
"""The exceptions that accessing JSON of an unexpected shape raises."""
MAX_REASONING_ONLY_RESPONSES = 3
"""The number of reasoning-only responses, before any output text, at which `check_output_field` raises."""


@dataclass(frozen=True)
class ApiRequest:
    """The part of an API request that the probe controls."""

    messages: list[dict[str, str]]
    max_tokens: int
    """Output token limit, including reasoning."""
    top_logprobs: int = 0
    output_format: OutputFormat = "text"
    stream: bool = False
    rejected_features: frozenset[str] = frozenset()
    """The keys of `ApiCodec.get_fallback_patterns` that the endpoint has rejected."""


class ApiResponse(BaseModel):
    """A response of any API. Validation excludes malformed values from the evidence."""

    text: str = ""
    tool_arguments: str | None = None
    """The JSON arguments of a tool call."""
    reasoning_text: str = ""
    finish_reason: FinishReason | None = None
    """None if the response has no finish reason."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    reasoning_tokens: int | None = None
    tokens: list[tuple[str, list[tuple[str, FiniteFloat]]]] = []
    model: str | None = None
    provider: str | None = None
    is_routed: bool = False
    """True if OpenRouter selected the provider."""


class ApiCodec(ABC):
    """One API's wire format: builds request bodies from the production request, and parses responses."""

    name: ClassVar[str]
    is_chat: ClassVar[bool] = True
    supports_logprobs: ClassVar[bool] = True
    replaced_fields: ClassVar[set[str]]
    """Fields that contain the conversation, or set the length or number of responses."""
    other_api_fields: ClassVar[set[str]]
    """Fields that identify a request as belonging to another API."""

    def __init__(self, model: str, fields: Json, reasoning: ReasoningLevel | None = None) -> None:
        if other_api_field_names := sorted(self.other_api_fields & fields.keys()):
            raise UsageError(
                f"The request has the field {other_api_field_names[0]!r}, which is not part of the {self.name} API."
            )
        self.model = model
        self.reasoning = reasoning
        self.fields = omit_fields(fields, {"model", "stream", "stream_options", *self.replaced_fields})
        self.system_text = ""
        """The text of the production request's system prompt."""
        self.output_format: OutputFormat = "text"
        """The output format that the production request forces."""
        self.reasoning_budget = 0
        self._has_output_text = False
        self._reasoning_only_response_count = 0
        try:
            self.parse_fields(fields)
            if reasoning:
                check_reasoning_conflicts(reasoning, self.fields)
            self.system_text, self.reasoning_budget = (
                replace_surrogates(self.system_text),
                max(0, operator.index(self.reasoning_budget)),
            )
            json.dumps(
                self.build_body(ApiRequest([{"role": "user", "content": ""}], 1, 1, self.output_format)),
                allow_nan=False,
            )
        except MALFORMED_JSON_ERRORS:
            raise UsageError(f"A field of the request has the wrong type for the {self.name} API.") from None

    def parse_fields(self, fields: Json) -> None:  # noqa: B027
        """Extract the system prompt, output format and reasoning budget from the request's `fields`."""

    @abstractmethod
    def build_body(self, request: ApiRequest) -> Json:
        """Return the JSON body for `request`."""

    @abstractmethod
    def parse_response(self, events: Sequence[Json]) -> ApiResponse:
        """Parse the events of a stream, or a complete response passed as the only event."""

    def get_fallback_patterns(self, request: ApiRequest) -> dict[str, str]:
        """Map each optional feature that `build_body` added to a regular expression that matches its rejection."""
        return {}

    def build_reasoning_fields(self, level: ReasoningLevel, request: ApiRequest) -> Json:
        """Return the vendor's request fields for `level`."""
        raise UsageError(f"--reasoning does not apply to the {self.name} API, which has no request field for it.")

    def add_reasoning_fields(self, body: Json, request: ApiRequest) -> Json:
        """Return `body` with the fields for the `reasoning` setting. Values that are already in `body` are kept."""
        return _merge_fields(self.build_reasoning_fields(self.reasoning, request), body) if self.reasoning else body

    def explain_rejection(self, matches_error: Callable[[str], bool]) -> str:
        """Return a sentence to append to a rejection that the `reasoning` setting may have caused, or ''."""
        if not self.reasoning or not matches_error("reasoning|thinking|effort|requested parameters"):
            return ""
        suggestion = "use --reasoning low, or omit the option" if self.reasoning == "off" else "omit the option"
        return f" The model may not support --reasoning {self.reasoning}; {suggestion}."

    def check_output_field(self, api_response: ApiResponse, reasoning_field: str) -> None:
        """Raise `TargetError` if every complete response so far has had its text in `reasoning_field` only."""
        if api_response.text.strip() or api_response.tool_arguments:
            self._has_output_text = True
        elif api_response.finish_reason == "stop" and api_response.reasoning_text.strip():
            self._reasoning_only_response_count += 1
            if not self._has_output_text and self._reasoning_only_response_count >= MAX_REASONING_ONLY_RESPONSES:
                raise TargetError(
                    f"The endpoint returns its text in {reasoning_field}, and content is empty; start the server "
                    "with the --reasoning-parser that matches the model (llama.cpp: --reasoning-format), "
                    "or without a parser."
                )


def _merge_fields(defaults: Json, overrides: Json) -> Json:
    """Merge nested objects recursively. A null in `overrides` does not replace a default."""
    merged_fields = dict(overrides)
    for name, default in defaults.items():
        if merged_fields.get(name) is None:
            merged_fields[name] = default
        elif isinstance(default, dict):
            merged_fields[name] = _merge_fields(default, merged_fields[name])
    return merged_fields


def omit_fields(fields: Mapping[str, Any], names: Iterable[str] = ()) -> Json:
    """Return `fields` without the keys in `names` and without null values."""
    return {name: value for name, value in fields.items() if name not in names and value is not None}


def get_nested_value(value: Any, *path: str) -> Any:
    """Return the value at `path`, or None if any key on the path is missing."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def get_last_value(events: Sequence[Any], *path: str) -> Any:
    """Return the value at `path` in the last event where it is not empty."""
    return next((value for event in reversed(events) if (value := get_nested_value(event, *path))), None)


def join_text(content: Any) -> str:
    """Return `content` if it is a string, or the concatenated text of a list of parts."""
    if isinstance(content, list):
        return "".join(part if isinstance(part, str) else get_nested_value(part, "text") or "" for part in content)
    return content or ""
