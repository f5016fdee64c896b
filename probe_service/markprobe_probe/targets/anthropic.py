"""Anthropic's Messages API: `anthropic/MODEL`, `anthropic/bedrock/MODEL` and `anthropic/vertex/MODEL`."""

import json
from collections.abc import Sequence
from typing import Any, ClassVar

from anthropic import AsyncAnthropic, AsyncAnthropicBedrock, AsyncAnthropicVertex, AsyncStream

from markprobe_api.request_file import get_system_messages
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
        r"https://api\.anthropic\.com", "ANTHROPIC_BASE_URL", ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
    ),
    "bedrock": VendorConfig(
        r"https://([\w-]+\.)?bedrock-runtime(-fips)?\.[\w-]+\.(vpce\.)?amazonaws\.com",
        "ANTHROPIC_BEDROCK_BASE_URL",
        ("AWS_BEARER_TOKEN_BEDROCK",),
    ),
    "vertex": VendorConfig(VERTEX_ORIGINS, "ANTHROPIC_VERTEX_BASE_URL"),
}
SAMPLING_API_VERSIONS = {"": "2023-06-01", "bedrock": "bedrock-2023-05-31", "vertex": "vertex-2023-10-16"}
"""The latest API versions that accept `temperature`, `top_p` and `top_k`."""
FINISH_REASONS: dict[str, FinishReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
}
INPUT_USAGE_FIELDS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")

Client = AsyncAnthropic | AsyncAnthropicBedrock | AsyncAnthropicVertex


async def create_target(model: str, settings: TargetSettings) -> Target:
    """Create a target for Anthropic's API, Bedrock or Vertex."""
    cloud_provider, _, model_name = model.partition("/")
    cloud_provider, model_name = (
        (cloud_provider, model_name) if cloud_provider in VENDORS and model_name else ("", model)
    )
    codec = MessagesCodec(model_name, settings.request_fields, settings.reasoning)
    connection = Connection(settings, VENDORS[cloud_provider])
    api_version = codec.fields.pop("anthropic_version", None)
    # The SDK defaults to a newer version, which Bedrock's older models may reject.
    if codec.fields.keys() & {"temperature", "top_p", "top_k"} or (cloud_provider == "bedrock" and not api_version):
        api_version = SAMPLING_API_VERSIONS[cloud_provider]
    if api_version and cloud_provider:
        codec.fields["anthropic_version"] = api_version
    elif api_version:
        connection.headers.setdefault("anthropic-version", SAMPLING_API_VERSIONS[""])
    target = AnthropicTarget(codec, connection, settings, requires_api_key=not cloud_provider)
    target.client = _create_client(cloud_provider, connection)
    return target


def _create_client(cloud_provider: str, connection: Connection) -> Client:
    client_options: dict[str, Any] = {
        "base_url": connection.base_url,
        "default_headers": connection.headers,
        "http_client": connection.http_client,
        "max_retries": 0,
        "timeout": None,
    }
    # Without a key, a cloud client uses the machine's default credentials.
    api_key = None if connection.is_vendor_origin and not connection.has_credentials else connection.sdk_api_key
    if cloud_provider == "bedrock":
        return AsyncAnthropicBedrock(
            api_key=api_key,
            aws_region=require_environment_variable("AWS_REGION", "AWS_DEFAULT_REGION"),
            **client_options,
        )
    if cloud_provider == "vertex":
        project_id = require_environment_variable("ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT")
        region = require_environment_variable("CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION", default="global")
        if connection.is_vendor_origin and connection.base_url == connection.origin:
            client_options["base_url"] = f"{connection.origin}/v1"  # The SDK's paths on Vertex omit the API version.
        return AsyncAnthropicVertex(access_token=api_key, project_id=project_id, region=region, **client_options)
    return AsyncAnthropic(api_key=connection.sdk_api_key, **client_options)


class AnthropicTarget(EndpointTarget):
    """Posts raw request bodies, so that the production request's fields are sent with any SDK version."""

    client: Client

    async def send_request(self, body: Json, *, stream: bool) -> list[Json]:
        with translate_credential_errors(self.connection.redactor.format_error_detail):
            response = await self.client.post(
                "/v1/messages", body=body, cast_to=object, stream=stream, stream_cls=AsyncStream[object]
            )
        return await self.collect_events(response)


class MessagesCodec(ApiCodec):
    """The codec for `/v1/messages`."""

    name = "Messages"
    supports_logprobs = False
    replaced_fields: ClassVar = {"messages", "max_tokens"}
    other_api_fields: ClassVar = {
        "input",
        "prompt",
        "contents",
        "generationConfig",
        "max_completion_tokens",
        "response_format",
    }

    def parse_fields(self, fields: Json) -> None:
        if messages := get_system_messages(fields.get("messages")):
            self.fields.setdefault("system", "\n".join(join_text(message.get("content")) for message in messages))
        self.system_text = join_text(self.fields.get("system"))
        self.reasoning_budget = get_nested_value(fields, "thinking", "budget_tokens") or 0
        if get_nested_value(fields, "tool_choice", "type") in ("any", "tool"):
            self.output_format = "tool"
        elif get_nested_value(fields, "output_config", "format"):
            self.output_format = "json"

    def build_body(self, request: ApiRequest) -> Json:
        body: Json = self.fields | {"model": self.model, "messages": request.messages, "max_tokens": request.max_tokens}
        if request.output_format == "json":
            format_spec = {"type": "json_schema", "schema": OUTPUT_SCHEMA}
            body["output_config"] = body.get("output_config", {}) | {"format": format_spec}
        if request.output_format == "tool":
            body["tools"] = [{"name": TOOL_NAME, "description": TOOL_DESCRIPTION, "input_schema": OUTPUT_SCHEMA}]
            body["tool_choice"] = {"type": "auto" if "tool_choice" in request.rejected_features else "any"}
        return omit_fields(self.add_reasoning_fields(body, request) | {"stream": request.stream or None})

    def build_reasoning_fields(self, level: ReasoningLevel, request: ApiRequest) -> Json:
        if level == "low":
            return {"output_config": {"effort": "low"}}
        # Some models accept only `between_tools`, which disables reasoning before the first tool call.
        return {
            "thinking": {"type": "between_tools" if "thinking_disabled" in request.rejected_features else "disabled"}
        }

    def get_fallback_patterns(self, request: ApiRequest) -> dict[str, str]:
        # A tool call cannot be forced while reasoning is enabled.
        patterns = {"tool_choice": "tool_choice|forced tool"} if request.output_format == "tool" else {}
        return patterns | ({"thinking_disabled": "thinking"} if self.reasoning == "off" else {})

    def parse_response(self, events: Sequence[Json]) -> ApiResponse:
        message = get_last_value(events, "message") or events[0]
        deltas = [event["delta"] for event in events if "delta" in event]
        blocks = [*message["content"], *(event["content_block"] for event in events if "content_block" in event)]
        tool_calls = [block for block in blocks if block["type"] == "tool_use"]
        streamed_arguments = "".join(delta.get("partial_json", "") for delta in deltas)
        usage = {
            name: count for part in (message, *events) for name, count in omit_fields(part.get("usage") or {}).items()
        }
        stop_reason = get_last_value([message, *deltas], "stop_reason")
        return ApiResponse(
            text="".join(part.get("text", "") for part in (*blocks, *deltas)),
            tool_arguments=streamed_arguments or json.dumps(tool_calls[0]["input"]) if tool_calls else None,
            reasoning_text="".join(part.get("thinking", "") for part in (*blocks, *deltas)),
            finish_reason=FINISH_REASONS.get(stop_reason, "stop") if stop_reason else None,
            input_tokens=sum(usage.get(name, 0) for name in INPUT_USAGE_FIELDS),
            output_tokens=usage.get("output_tokens"),
            reasoning_tokens=get_nested_value(usage, "output_tokens_details", "thinking_tokens"),
            model=message.get("model"),
        )
