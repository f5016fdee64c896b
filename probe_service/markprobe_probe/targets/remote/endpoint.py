"""The base class of HTTP API targets. It adapts later requests to the endpoint's rejections."""

import asyncio
import json
from abc import abstractmethod
from collections.abc import AsyncIterable, Sequence
from dataclasses import replace
from typing import Any

import httpx2

from markprobe_api.errors import MarkprobeError, RejectedError, TargetError, UsageError
from markprobe_api.settings import TargetSettings
from markprobe_api.v1.audit_pb2 import ACCESS_LOGPROBS, ACCESS_TEXT
from markprobe_probe.targets.base import PUBLIC_FIELDS, Prompt, Response, Target, TransientError, get_public_fields
from markprobe_probe.targets.formatting import PROMPT_PLACEHOLDER, OutputFormat, PromptFormatter
from markprobe_probe.targets.remote.api import (
    MALFORMED_JSON_ERRORS,
    ApiCodec,
    ApiRequest,
    ApiResponse,
    Json,
    omit_fields,
)
from markprobe_probe.targets.remote.capabilities import INITIAL_REASONING_BUDGET, EndpointCapabilities
from markprobe_probe.targets.remote.connection import Connection
from markprobe_probe.targets.remote.failures import ApiError
from markprobe_probe.targets.remote.logprobs_fallback import LogprobsFallback
from markprobe_probe.targets.remote.response_parsing import build_response
from markprobe_probe.targets.remote.response_size import ResponseTooLargeError
from markprobe_probe.targets.usage import UsageMeter

MIN_OUTPUT_TOKENS = 16
"""Some of OpenRouter's providers reject a lower `max_tokens`."""
FORMAT_OUTPUT_TOKENS = 160
"""Output tokens for the JSON syntax around the response text."""
FORMAT_INPUT_TOKENS = 800
"""Input tokens for a schema, and for the instructions that servers add to describe the schema."""


class EndpointTarget(Target):
    """An HTTP API target. Subclasses send request bodies through their vendor's SDK."""

    def __init__(
        self, codec: ApiCodec, connection: Connection, settings: TargetSettings, *, requires_api_key: bool = True
    ) -> None:
        output_format: OutputFormat = (
            settings.reply_format if settings.reply_format in ("json", "tool") else codec.output_format
        )
        if output_format != "text" and not codec.is_chat:
            raise UsageError(
                f"The {codec.name} API has no {'JSON output' if output_format == 'json' else 'tool calls'}."
            )
        self.codec = codec
        self.connection = connection
        self._redactor = connection.redactor
        self._formatter = PromptFormatter(settings.prompt_template or PROMPT_PLACEHOLDER, output_format)
        self._is_streaming = settings.reply_format == "stream" or settings.request_fields.get("stream") is True
        self._timeout_seconds = settings.timeout
        self._is_key_missing = requires_api_key and connection.is_vendor_origin and not connection.has_credentials
        self._format_output_tokens = FORMAT_OUTPUT_TOKENS if output_format != "text" else 0
        self._logprobs_fallback = LogprobsFallback()
        self._provider: str | None = None
        # Constrained decoding reorders tokens, which would resemble a watermark in the log-probabilities.
        has_logprobs = codec.supports_logprobs and output_format == "text"
        super().__init__(
            access=ACCESS_LOGPROBS if has_logprobs else ACCESS_TEXT,
            is_chat=codec.is_chat,
            concurrency=settings.concurrency,
            extra_input_tokens=_get_max_field_tokens(codec)
            + self._formatter.max_added_tokens
            + (FORMAT_INPUT_TOKENS if output_format != "text" else 0),
            min_output_tokens=MIN_OUTPUT_TOKENS,
            context_text=codec.system_text + self._formatter.added_text,
            public_settings=_build_public_settings(codec, connection, output_format, self._is_streaming),
        )
        self._usage_meter = UsageMeter(self.extra_input_tokens)
        self._set_capabilities(
            EndpointCapabilities(
                reasoning_budget=max(settings.thinking_tokens, codec.reasoning_budget),
                max_top_logprobs=20 * has_logprobs,
            )
        )

    @abstractmethod
    async def send_request(self, body: Json, *, stream: bool) -> list[Json]:
        """Send one request. Return the events of its stream, or the response as the only event."""

    @staticmethod
    async def collect_events(response: Any) -> list[Any]:
        """Convert an SDK response or stream to a list of events."""
        return [event async for event in response] if isinstance(response, AsyncIterable) else [response]

    async def generate_responses(self, prompts: Sequence[Prompt]) -> list[Response]:
        return [await self._generate_response(prompt) for prompt in prompts]

    async def aclose(self) -> None:
        await self.connection.aclose()

    def _limit_capabilities(self, reserved_tokens: int | None) -> EndpointCapabilities:
        """Return the current capabilities, with a reasoning budget that fits in `reserved_tokens`."""
        if (
            reserved_tokens is None
            or reserved_tokens >= self._capabilities.reasoning_budget + self._format_output_tokens
        ):
            return self._capabilities
        return replace(self._capabilities, reasoning_budget=reserved_tokens - self._format_output_tokens)

    async def _generate_response(self, prompt: Prompt) -> Response:
        if self._is_key_missing:
            key_variable = self.connection.key_variable
            raise TargetError(
                f"No API key was found; set {key_variable}, or specify another variable with --api-key-env."
            )
        capabilities = self._limit_capabilities(prompt.reserved_extra_tokens)
        max_top_logprobs = 0 if self._logprobs_fallback.should_omit_logprobs else capabilities.max_top_logprobs
        request = ApiRequest(
            messages=self._formatter.format_messages(prompt.messages),
            max_tokens=max(
                self.min_output_tokens, prompt.max_tokens + self._format_output_tokens + capabilities.reasoning_budget
            ),
            top_logprobs=min(prompt.top_logprobs, max_top_logprobs),
            output_format=self._formatter.output_format,
            stream=self._is_streaming,
            rejected_features=capabilities.rejected_features,
        )
        try:
            api_response = await self._call_api(request)
        except ApiError as api_error:
            if api_error.is_content_filtered:
                return Response(self._redactor.format_error_detail(api_error.message), "refusal")
            raise self._translate_api_error(api_error, request, capabilities) from None
        except ResponseTooLargeError:
            # Some servers return log-probabilities for every reasoning token, at about 2 KB each.
            if (
                request.top_logprobs
                and capabilities.reasoning_budget >= INITIAL_REASONING_BUDGET
                and self._update_capabilities(capabilities, replace(capabilities, max_top_logprobs=0))
            ):
                raise TransientError(
                    "The log-probabilities exceed the response size limit.", retry_after_seconds=0
                ) from None
            raise
        self._logprobs_fallback.record_success(has_logprobs=bool(request.top_logprobs))
        response, estimated_reasoning_tokens = build_response(
            api_response, request, self.codec.system_text, self._usage_meter, self._redactor.redact_text
        )
        self._update_reservation()
        if (
            response.finish_reason == "length"
            and estimated_reasoning_tokens > capabilities.reasoning_budget
            and self._update_capabilities(capabilities, capabilities.increase_reasoning_budget())
        ):
            raise TransientError(
                f"Reasoning exhausted the output token limit of {request.max_tokens:,}.",
                retry_after_seconds=0,
                discarded_response=response,
            )
        if api_response.is_routed and not self._pin_provider(response.provider):
            raise TransientError(
                "The router selected a second provider.", retry_after_seconds=0, discarded_response=response
            )
        return response

    async def _call_api(self, request: ApiRequest) -> ApiResponse:
        body = self.codec.build_body(request)
        try:
            async with asyncio.timeout(self._timeout_seconds):
                events = await self.send_request(body, stream=request.stream)
            for event in events:
                if event.get("error") or event.get("type") == "error":
                    raise ApiError(200, event)
            api_response = self.codec.parse_response(events)
        except (ApiError, MarkprobeError):
            raise
        except Exception as error:
            raise self._translate_exception(error) from None
        if api_response.finish_reason is None and request.stream:
            raise TransientError("The endpoint's stream ended without a finish reason.")
        return api_response

    def _translate_exception(self, error: Exception) -> Exception:
        """Convert an SDK exception. All the SDKs wrap the exceptions of the same HTTP library."""
        if isinstance(error.__cause__, ResponseTooLargeError):
            return error.__cause__
        response = getattr(error, "response", None)
        if isinstance(response, httpx2.Response) and not response.is_success:
            return ApiError(response.status_code, response.text, response.headers)
        if body := getattr(error, "body", None) or getattr(error, "details", None):
            return ApiError(200, body)
        cause = error if isinstance(error, httpx2.RequestError) else error.__cause__
        if isinstance(error, TimeoutError):
            return TransientError(f"The endpoint did not respond within {self._timeout_seconds:g} seconds.")
        if isinstance(cause, httpx2.RequestError):
            reason = self._redactor.format_error_detail(str(cause) or type(cause).__name__)
            if "CERTIFICATE_VERIFY_FAILED" in reason:
                return TargetError("The endpoint's certificate is not trusted; pass its CA certificate in --ca-bundle.")
            is_connect_error = isinstance(cause, httpx2.ConnectError)
            endpoint_description = self.connection.base_url or "the endpoint"
            return TransientError(
                f"The connection to {endpoint_description} failed: {reason}.", is_billed=not is_connect_error
            )
        if isinstance(error, MALFORMED_JSON_ERRORS):
            return TransientError(f"The endpoint's response is not valid for the {self.codec.name} API.")
        return TargetError(f"The request could not be sent: {self._redactor.format_error_detail(str(error))}.")

    def _translate_api_error(
        self, api_error: ApiError, request: ApiRequest, capabilities: EndpointCapabilities
    ) -> TargetError:
        detail = f"(HTTP {api_error.status}): {self._redactor.format_error_detail(api_error.message)}."
        if api_error.is_authentication_error:  # The message is omitted, because vendors include part of the key in it.
            if self.connection.api_key:
                return TargetError(f"The endpoint rejected the API key in {self.connection.key_variable}.")
            return TargetError("The endpoint rejected the credentials; set --api-key-env to the variable of its key.")
        if api_error.is_quota_exhausted:
            return TargetError(f"The account's credit or quota is exhausted {detail}")
        if api_error.is_transient:
            if api_error.status >= 500 and api_error.is_billed:
                self._logprobs_fallback.record_server_error(has_logprobs=bool(request.top_logprobs))
            return TransientError(
                f"The endpoint failed {detail}",
                retry_after_seconds=api_error.retry_after_seconds,
                is_billed=api_error.is_billed,
            )
        if api_error.is_rejection:
            if self._update_capabilities(
                capabilities,
                capabilities.adapt_to_rejection(api_error, request, self.codec.get_fallback_patterns(request)),
            ):
                is_billed = api_error.is_in_response_body or api_error.is_length_exceeded
                return TransientError(
                    f"The endpoint rejected a parameter {detail}", retry_after_seconds=0, is_billed=is_billed
                )
            return RejectedError(
                f"The endpoint rejected the request {detail}{self.codec.explain_rejection(api_error.matches_pattern)}"
            )
        if api_error.status < 400:
            return TargetError(
                "The endpoint returned a redirect, and credentials are never forwarded; "
                "pass the final URL in --base-url."
            )
        hint = "; check the model's name, the base URL and --api" if api_error.status in (404, 405) else ""
        return TargetError(f"The endpoint could not serve the request {detail[:-1]}{hint}.")

    def _update_capabilities(
        self, previous_capabilities: EndpointCapabilities, new_capabilities: EndpointCapabilities
    ) -> bool:
        """Apply `new_capabilities` unless a concurrent call has replaced `previous_capabilities`.

        Return whether a retry would send a different request.
        """
        if self._capabilities is previous_capabilities:
            self._set_capabilities(new_capabilities)
        return self._capabilities != previous_capabilities

    def _set_capabilities(self, capabilities: EndpointCapabilities) -> None:
        self._capabilities = capabilities
        self._update_reservation()

    def _update_reservation(self) -> None:
        """Increase later reservations for a gateway's injected prompt, or a server that ignores `max_tokens`."""
        self.extra_input_tokens = self._usage_meter.extra_input_tokens
        self.extra_output_tokens = (
            self._capabilities.reasoning_budget + self._format_output_tokens + self._usage_meter.overrun_tokens
        )

    def _pin_provider(self, provider: str) -> bool:
        """Pin OpenRouter's first provider, as watermarks differ by provider. Return whether `provider` is allowed."""
        routing = self.codec.fields.get("provider", {})
        if self._provider is None and not routing.keys() & {"order", "only"}:
            self._provider = provider
            self.codec.fields["provider"] = routing | {"order": [provider], "allow_fallbacks": False}
        return self._provider in (None, provider)


def _get_max_field_tokens(codec: ApiCodec) -> int:
    """Return an upper bound on the tokens of the production request's system prompt and tools."""
    nested_values = [value for value in codec.fields.values() if isinstance(value, list | dict) and value]
    return len(codec.system_text.encode(errors="replace")) + sum(
        len(json.dumps(value, ensure_ascii=False).encode(errors="replace")) for value in nested_values
    )


def _build_public_settings(
    codec: ApiCodec, connection: Connection, output_format: OutputFormat, stream: bool
) -> dict[str, str]:
    fields = omit_fields(codec.fields, {"generationConfig"}) | codec.fields.get("generationConfig", {})
    settings = {
        "base_url": connection.base_url,
        "api": codec.name,
        "reply_format": output_format + (", streamed" if stream else ""),
        "headers": ", ".join(connection.custom_header_names),
        "request_fields": ", ".join(sorted(fields.keys() - PUBLIC_FIELDS)),
    }
    return omit_fields({name: value or None for name, value in settings.items()}) | get_public_fields(fields)
