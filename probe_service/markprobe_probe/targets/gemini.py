"""Google's generateContent API: `gemini/MODEL` and `gemini/vertex/MODEL`."""

import json
import os
import re
from collections.abc import Sequence
from typing import Any, ClassVar

from google import genai
from google.genai import types
from google.oauth2.credentials import Credentials
from pydantic.alias_generators import to_camel

from markprobe_api.settings import ReasoningLevel, TargetSettings
from markprobe_probe.targets.base import Target
from markprobe_probe.targets.formatting import OUTPUT_SCHEMA, TOOL_DESCRIPTION, TOOL_NAME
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
from markprobe_probe.targets.remote.connection import (
    VERTEX_ORIGINS,
    Connection,
    VendorConfig,
    require_environment_variable,
)
from markprobe_probe.targets.remote.endpoint import EndpointTarget
from markprobe_probe.targets.remote.google_auth import translate_credential_errors

VENDORS = {
    "": VendorConfig(
        r"https://generativelanguage\.googleapis\.com",
        "GOOGLE_GEMINI_BASE_URL",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        key_header="x-goog-api-key",
    ),
    "vertex": VendorConfig(VERTEX_ORIGINS, "GOOGLE_VERTEX_BASE_URL"),
}
GENERATION_FIELDS = {to_camel(name) for name in types.GenerationConfig.model_fields}
"""The fields that are nested under `generationConfig`."""
FINISH_REASONS: dict[str, FinishReason] = {"STOP": "stop", "MAX_TOKENS": "length", "CONTINUATION": "length"}
"""Any other finish reason is a refusal."""
LOW_REASONING_BUDGET = 512
"""The `thinkingBudget` that replaces `thinkingLevel: LOW` on Gemini 2.5 models: the lowest that all of them accept."""
_VERSION_SUFFIX_PATTERN = re.compile(r"/(v1(?:(?:alpha|beta)\d*)?)(?:/models)?$")


async def create_target(model: str, settings: TargetSettings) -> Target:
    """Create a target for the Gemini API or Vertex."""
    cloud_provider = "vertex" if model.startswith("vertex/") else ""
    codec = GenerateContentCodec(model.removeprefix("vertex/"), settings.request_fields, settings.reasoning)
    connection = Connection(settings, VENDORS[cloud_provider])
    base_url, api_version = _split_api_version(connection.base_url)
    # The `-latest` aliases exist only in v1beta, and the SDK defaults to v1.
    if not (api_version or cloud_provider or os.environ.get("GOOGLE_GENAI_API_VERSION")) and model.endswith("-latest"):
        api_version = "v1beta"
    # Passing an HTTP client prevents the SDK from using aiohttp, with which it retries automatically.
    http_options = types.HttpOptions(
        base_url=base_url, api_version=api_version, httpx_async_client=connection.http_client
    )
    target = GeminiTarget(codec, connection, settings, requires_api_key=not cloud_provider)
    if cloud_provider:
        uses_default_credentials = connection.is_vendor_origin and not connection.has_credentials
        target.client = genai.Client(
            vertexai=True,
            project=require_environment_variable("GOOGLE_CLOUD_PROJECT"),
            location=require_environment_variable("GOOGLE_CLOUD_LOCATION", default="global"),
            credentials=None if uses_default_credentials else Credentials(connection.sdk_api_key),
            http_options=http_options,
        )
    else:
        target.client = genai.Client(vertexai=False, api_key=connection.sdk_api_key, http_options=http_options)
    return target


def _split_api_version(base_url: str | None) -> tuple[str | None, str | None]:
    """Return `base_url` without a trailing API version, and that version. The SDK appends the version itself."""
    if base_url and (suffix := _VERSION_SUFFIX_PATTERN.search(base_url)):
        return base_url[: suffix.start()], suffix[1]
    return base_url, None


class GeminiTarget(EndpointTarget):
    """Passes `contents` to the SDK, and every other field unchanged through `extra_body`."""

    client: genai.Client

    async def send_request(self, body: Json, *, stream: bool) -> list[Json]:
        config = types.GenerateContentConfig(
            http_options=types.HttpOptions(extra_body=omit_fields(body, {"contents"})),
            # Both features would send additional requests outside the budget.
            automatic_continuation=False,
            automatic_function_calling=types.AutomaticFunctionCallingConfig(disable=True),
        )
        models = self.client.aio.models
        generate_content = models.generate_content_stream if stream else models.generate_content
        with translate_credential_errors(self.connection.redactor.format_error_detail):
            events = await self.collect_events(
                await generate_content(model=self.codec.model, contents=body["contents"], config=config)
            )
        return [event.model_dump(mode="json", by_alias=True, exclude_none=True) for event in events]

    async def aclose(self) -> None:
        self.client.close()
        await super().aclose()


class GenerateContentCodec(ApiCodec):
    """The codec for `models/MODEL:generateContent`."""

    name = "generateContent"
    replaced_fields: ClassVar = {"contents", "continuationToken", "generationConfig", "httpOptions", *GENERATION_FIELDS}
    other_api_fields: ClassVar = {"messages", "input", "prompt"}

    def parse_fields(self, fields: Json) -> None:
        # The API also accepts snake_case, and the SDK's `config` mixes top-level and generation fields.
        fields = _convert_keys_to_camel_case(fields.get("config")) | _convert_keys_to_camel_case(
            omit_fields(fields, {"config"})
        )
        self.fields = omit_fields(fields, {"model", "stream", *self.replaced_fields})
        config = _convert_keys_to_camel_case(fields.get("generationConfig")) | {
            name: fields[name] for name in fields.keys() & GENERATION_FIELDS
        }
        self.fields["generationConfig"] = config = omit_fields(config, {"candidateCount"})
        if isinstance(system_instruction := fields.get("systemInstruction"), str):
            self.fields["systemInstruction"] = {"parts": [{"text": system_instruction}]}
        parts = get_nested_value(self.fields, "systemInstruction", "parts")
        self.system_text = join_text([parts] if isinstance(parts, dict) else parts)
        if "thinkingConfig" in config:
            config["thinkingConfig"] = _convert_keys_to_camel_case(config["thinkingConfig"])
        self.reasoning_budget = get_nested_value(config, "thinkingConfig", "thinkingBudget") or 0
        if _convert_keys_to_camel_case(
            _convert_keys_to_camel_case(fields.get("toolConfig")).get("functionCallingConfig")
        ).get("mode") in ("ANY", "any"):
            self.output_format = "tool"
        elif config.get("responseMimeType") == "application/json":
            self.output_format = "json"

    def build_body(self, request: ApiRequest) -> Json:
        gemini_roles = {"user": "user", "assistant": "model"}
        contents = [
            {"role": gemini_roles[message["role"]], "parts": [{"text": message["content"]}]}
            for message in request.messages
        ]
        body: Json = self.fields | {"contents": contents}
        config = body["generationConfig"] | {"maxOutputTokens": request.max_tokens}
        if request.top_logprobs:
            config |= {"responseLogprobs": True, "logprobs": request.top_logprobs}
        if request.output_format != "text":
            config = omit_fields(config, {"responseMimeType", "responseSchema", "responseJsonSchema"})
        if request.output_format == "json":
            config |= {"responseMimeType": "application/json", "responseJsonSchema": OUTPUT_SCHEMA}
        if request.output_format == "tool":
            function_declaration = {
                "name": TOOL_NAME,
                "description": TOOL_DESCRIPTION,
                "parametersJsonSchema": OUTPUT_SCHEMA,
            }
            body["tools"] = [{"functionDeclarations": [function_declaration]}]
            body["toolConfig"] = {"functionCallingConfig": {"mode": "ANY"}}
        return self.add_reasoning_fields(body | {"generationConfig": config}, request)

    def build_reasoning_fields(self, level: ReasoningLevel, request: ApiRequest) -> Json:
        config: Json = {"thinkingBudget": 0}
        if level == "low":
            config = (
                {"thinkingBudget": LOW_REASONING_BUDGET}
                if "thinkingLevel" in request.rejected_features
                else {"thinkingLevel": "LOW"}
            )
        return {"generationConfig": {"thinkingConfig": config}}

    def get_fallback_patterns(self, request: ApiRequest) -> dict[str, str]:
        return {"thinkingLevel": "thinking.?level"} if self.reasoning == "low" else {}

    def parse_response(self, events: Sequence[Json]) -> ApiResponse:
        candidates = [event["candidates"][0] for event in events if event.get("candidates")]
        parts = [part for candidate in candidates for part in get_nested_value(candidate, "content", "parts") or []]
        tool_calls = [part["functionCall"] for part in parts if "functionCall" in part]
        usage = get_last_value(events, "usageMetadata") or {}
        finish_reason = get_last_value(candidates, "finishReason") or get_last_value(
            events, "promptFeedback", "blockReason"
        )
        if not (candidates or finish_reason):
            raise ValueError("the response has no candidate")
        return ApiResponse(
            text=join_text([part for part in parts if not part.get("thought")]),
            tool_arguments=json.dumps(tool_calls[0].get("args", {})) if tool_calls else None,
            reasoning_text=join_text([part for part in parts if part.get("thought")]),
            finish_reason=FINISH_REASONS.get(finish_reason, "refusal") if finish_reason else None,
            input_tokens=usage.get("promptTokenCount", 0) + usage.get("toolUsePromptTokenCount", 0),
            output_tokens=usage.get("candidatesTokenCount", 0) + usage.get("thoughtsTokenCount", 0) if usage else None,
            reasoning_tokens=usage.get("thoughtsTokenCount"),
            tokens=[
                token for candidate in candidates for token in _parse_logprobs(candidate.get("logprobsResult", {}))
            ],
            model=get_last_value(events, "modelVersion"),
        )


def _parse_logprobs(logprobs: Json) -> list[Any]:
    positions = zip(logprobs.get("chosenCandidates", []), logprobs.get("topCandidates", []), strict=False)
    return [
        (
            chosen_token.get("token", ""),
            [(candidate.get("token", ""), candidate.get("logProbability", 0)) for candidate in position["candidates"]],
        )
        for chosen_token, position in positions
    ]


def _convert_keys_to_camel_case(fields: Json | None) -> Json:
    return {to_camel(name): value for name, value in omit_fields(fields or {}).items()}
