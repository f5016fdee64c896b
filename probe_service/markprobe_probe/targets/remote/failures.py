"""Classifies the errors that endpoints return."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from markprobe_probe.targets.remote.api import get_nested_value

_AUTHENTICATION_PATTERN = "API_KEY_INVALID|invalid_api_key|authentication_error|API key (not valid|expired)"
_QUOTA_PATTERN = (
    "insufficient_quota|billing_error|billing_hard_limit|credit balance|spend(ing)?[ _](cap|limit)"
    "|API usage limits|budget_exceeded|Budget limit exceeded|PerDay"
)
UNSUPPORTED_PARAMETERS_PATTERN = "No endpoints found that (can handle|support)"
"""Matches OpenRouter's HTTP 404 when the model exists but no provider accepts every request parameter."""
_TGI_STREAM_STATUSES = {"Input validation error": 422, "Template error": 422, "Model is overloaded": 429}
"""TGI's stream errors have no code. These are the statuses of the same errors outside a stream."""
_CONTENT_FILTER_PATTERN = "content_filter|content_policy_violation|invalid_prompt|flagged|Request blocked"


class ApiError(Exception):
    """An error returned as an HTTP status or inside a response body.

    It may contain secrets, so it is never displayed.
    """

    def __init__(self, status: int, body: Any, headers: Mapping[str, str] | None = None) -> None:
        super().__init__()
        error = _parse_error(body)
        # Streams, and all OpenRouter responses, send status 200 before generation starts.
        self.status = status if status >= 300 else _infer_status(error)
        self.is_in_response_body = status < 300
        self.headers = headers or {}
        self.message = _extract_message(error)
        if provider_error := get_nested_value(error, "metadata", "raw"):  # OpenRouter's own message omits the cause.
            provider = get_nested_value(error, "metadata", "provider_name") or "provider"
            self.message += f" ({_format_single_line(provider)}: {_extract_message(_parse_error(provider_error))})"
        self._body_text = _format_single_line(_parse_body(body))[:4000]

    def matches_pattern(self, pattern: str) -> bool:
        """Return whether `pattern` matches any part of the error body."""
        return re.search(pattern, self._body_text, re.IGNORECASE) is not None

    @property
    def is_authentication_error(self) -> bool:
        """Whether the credentials were rejected. Gemini reports this as HTTP 400."""
        return self.status == 401 or self.matches_pattern(_AUTHENTICATION_PATTERN)

    @property
    def is_quota_exhausted(self) -> bool:
        """Whether the quota is exhausted. OpenAI and Gemini report this as HTTP 429, and Anthropic as 400 or 429."""
        return not self._is_in_flight_budget_exceeded and (self.status == 402 or self.matches_pattern(_QUOTA_PATTERN))

    @property
    def _is_in_flight_budget_exceeded(self) -> bool:
        """Whether this is OpenRouter's HTTP 402 for too many concurrent paid requests, which is a rate limit."""
        return self.status == 402 and self.matches_pattern("openrouter_in_flight_budget")

    @property
    def is_billed(self) -> bool:
        """Whether the model may have generated tokens before a transient failure."""
        return self.is_in_response_body or not (self.status in (429, 503, 529) or self._is_in_flight_budget_exceeded)

    @property
    def is_content_filtered(self) -> bool:
        """Whether a content filter blocked the prompt."""
        return self.status in (400, 403) and self.matches_pattern(_CONTENT_FILTER_PATTERN)

    @property
    def is_length_exceeded(self) -> bool:
        """Whether the output limit was reached. OpenAI's reasoning models may report this as HTTP 400."""
        return self.matches_pattern("Could not finish the message")

    @property
    def is_rejection(self) -> bool:
        """Whether the endpoint rejected the request's content or parameters."""
        return self.status in (400, 403, 422) or (
            self.status == 404 and self.matches_pattern(UNSUPPORTED_PARAMETERS_PATTERN)
        )

    @property
    def is_transient(self) -> bool:
        """Whether the same request may succeed later."""
        if self._is_in_flight_budget_exceeded:
            return True
        # TGI reports a failure of its model server, such as a failed allocation, as HTTP 424.
        return self.status in (408, 409, 424, 429) or (self.status >= 500 and self.status != 501)

    @property
    def retry_after_seconds(self) -> float | None:
        """The requested retry delay in seconds, or None."""
        with suppress(KeyError, ValueError):
            return max(0, float(self.headers["retry-after-ms"]) / 1000)
        with suppress(KeyError, ValueError):
            return max(0, float(self.headers["retry-after"]))
        with suppress(KeyError, ValueError):
            return max(0, parsedate_to_datetime(self.headers["retry-after"]).timestamp() - time.time())
        delay_match = re.search(r'"retryDelay": "(\d+(\.\d+)?)s"', self._body_text)
        return float(delay_match[1]) if delay_match else None


def _parse_body(body: Any) -> Any:
    if isinstance(body, str):
        with suppress(ValueError, RecursionError):
            body = json.loads(body)
    # Vertex wraps the error of a streaming method in an array.
    return body[0] if isinstance(body, list) and len(body) == 1 else body


def _parse_error(body: Any) -> Any:
    body = _parse_body(body)
    return get_nested_value(body, "error") or body


def _extract_message(error: Any) -> str:
    return _format_single_line(get_nested_value(error, "message") or get_nested_value(error, "detail") or error)


def _infer_status(error: Any) -> int:
    """Return the HTTP status that corresponds to an error inside an HTTP 200 response."""
    code = get_nested_value(error, "code")
    if isinstance(code, int) and code >= 400:
        return code
    message = _extract_message(error)
    return next((status for prefix, status in _TGI_STREAM_STATUSES.items() if message.startswith(prefix)), 500)


def _format_single_line(value: Any) -> str:
    return " ".join((value if isinstance(value, str) else json.dumps(value, default=str)).split())
