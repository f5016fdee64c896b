"""Converts an `ApiResponse` to the `Response` that experiments parse."""

from collections.abc import Callable

from markprobe_probe.targets.base import Response, Token
from markprobe_probe.targets.formatting import (
    get_max_reasoning_tokens,
    parse_json_lines,
    replace_surrogates,
    select_output_tokens,
    split_reasoning,
)
from markprobe_probe.targets.remote.api import ApiRequest, ApiResponse
from markprobe_probe.targets.usage import OVERRUN_TOLERANCE_TOKENS, Exchange, UsageMeter, sanitize_token_count

MAX_NAME_LENGTH = 200


def build_response(
    api_response: ApiResponse,
    request: ApiRequest,
    system_text: str,
    usage_meter: UsageMeter,
    redact_text: Callable[[str], str],
) -> tuple[Response, float]:
    """Return the response without reasoning, JSON wrapping or secrets, and an estimate of its reasoning tokens."""
    inline_reasoning, text = split_reasoning(api_response.text)
    reasoning_text, visible_text = (
        api_response.reasoning_text + inline_reasoning,
        text + (api_response.tool_arguments or ""),
    )
    reported_output_tokens = sanitize_token_count(api_response.output_tokens)
    finish_reason = api_response.finish_reason or "stop"
    if finish_reason == "stop" and reported_output_tokens >= request.max_tokens:  # Triton's frontend omits `length`.
        finish_reason = "length"
    exchange = Exchange(
        prompt_texts=[message["content"] for message in request.messages],
        output_text=reasoning_text + text,
        system_text=system_text,
        max_output_tokens=request.max_tokens,
        reported_input_tokens=api_response.input_tokens,
        reported_output_tokens=api_response.output_tokens,
        # Tool arguments are serialized again, so only their words are known to have been generated.
        min_output_tokens=max(len(api_response.tokens), len((api_response.tool_arguments or "").split())),
    )

    # Some endpoints neither return nor count reasoning. Output tokens that exceed the visible bytes indicate it.
    output_tokens = (
        max(reported_output_tokens, request.max_tokens) if finish_reason == "length" else reported_output_tokens
    )
    hidden_token_count = output_tokens - len(visible_text.encode(errors="replace"))
    estimated_reasoning_tokens = max(
        hidden_token_count, output_tokens * len(reasoning_text) / (len(reasoning_text + visible_text) or 1)
    )
    estimated_reasoning_tokens = max(estimated_reasoning_tokens, sanitize_token_count(api_response.reasoning_tokens))

    if request.output_format != "text" and finish_reason != "refusal" and visible_text.strip():
        parsed_text = parse_json_lines((api_response.tool_arguments or "") if request.output_format == "tool" else text)
        if parsed_text is None and finish_reason == "length" and estimated_reasoning_tokens:
            text = ""
        elif parsed_text is None:  # Plain text is not evidence about constrained output.
            text, finish_reason = (
                f"(Not {'a tool call' if request.output_format == 'tool' else 'JSON'}.) {visible_text}",
                "refusal",
            )
        else:
            text = parsed_text

    text = redact_text(text)
    tokens = [
        Token(
            replace_surrogates(token), [(replace_surrogates(candidate), logprob) for candidate, logprob in top_logprobs]
        )
        for token, top_logprobs in api_response.tokens
    ]
    response = Response(
        text=text,
        finish_reason=finish_reason,
        tokens=select_output_tokens(text, tokens) if request.top_logprobs else [],
        model=redact_text(api_response.model or "")[:MAX_NAME_LENGTH],
        provider=redact_text(api_response.provider or "")[:MAX_NAME_LENGTH],
        has_reasoning=bool(api_response.reasoning_tokens or reasoning_text.strip()),
        reasoning_tokens=_get_max_reasoning_tokens(api_response, reasoning_text, visible_text),
    )
    return usage_meter.measure_usage(response, exchange), estimated_reasoning_tokens


def _get_max_reasoning_tokens(api_response: ApiResponse, reasoning_text: str, visible_text: str) -> int | None:
    """Return an upper bound on the reasoning tokens, or None if there was reasoning of unknown length."""
    max_text_tokens = get_max_reasoning_tokens(reasoning_text)
    if reported_count := sanitize_token_count(api_response.reasoning_tokens):
        return max(reported_count, max_text_tokens)
    output_tokens = sanitize_token_count(api_response.output_tokens)
    has_hidden_tokens = output_tokens > len(visible_text.encode(errors="replace")) + OVERRUN_TOLERANCE_TOKENS
    if not (max_text_tokens or has_hidden_tokens or api_response.reasoning_tokens):
        return 0
    if output_tokens:
        return max(max_text_tokens, output_tokens - len(visible_text.split()))
    # Inline reasoning is verbatim, whereas a reasoning field may contain only a summary.
    return None if api_response.reasoning_text.strip() or not max_text_tokens else max_text_tokens
