"""Token accounting for targets whose reported usage may be absent or wrong.

A response has a token count, which the report shows, and a charge, which counts against the limits. They are equal
while the reported counts are consistent with the text. Otherwise the charge is an upper bound.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from markprobe_api import limits
from markprobe_probe.targets.base import Response
from markprobe_probe.targets.formatting import estimate_token_count

MESSAGE_OVERHEAD_TOKENS = 8
PROMPT_OVERHEAD_TOKENS = 256
"""Tokens for the roles and the default system prompt that a chat template may add."""
MAX_REPORTED_TOKENS = 2**24
"""The maximum valid token count, above any context length. A larger count is a sentinel or an overflow."""
MIN_REPORTED_COUNT_RATIO = 0.9
"""A reported count below this fraction of a lower bound is underreported. Tokenizers have different merge rules."""
OVERRUN_TOLERANCE_TOKENS = 8
"""Tokens above `Exchange.max_output_tokens` that are attributed to special tokens."""

# BPE tokenizers first split text into similar pretokens, and never merge across them. A tag may be one special token.
_PRETOKEN_PATTERN = re.compile(r"</?[\w|]{1,30}>|[^\w\s]?\w+(?:'\w+)?|[^\w\s]+")


@dataclass(frozen=True)
class Exchange:
    """The texts and token counts of one request and its response."""

    prompt_texts: Sequence[str]
    output_text: str
    """Visible output, including reasoning."""
    max_output_tokens: int
    """The request's output token limit."""
    reported_input_tokens: int | None = None
    reported_output_tokens: int | None = None
    min_output_tokens: int = 0
    """A lower bound on the output tokens that is independent of `output_text`, such as the log-probability count."""
    system_text: str = ""
    """The system prompt. The meter's `extra_input_tokens` already bounds it."""


class UsageMeter:
    """Validates one target's reported usage, and tracks the extra tokens that later requests must reserve."""

    def __init__(self, extra_input_tokens: int) -> None:
        self.extra_input_tokens = extra_input_tokens
        """Upper bound on the tokens that the target adds to a prompt."""
        self.overrun_tokens = 0
        """Tokens to reserve beyond `Exchange.max_output_tokens`."""
        self._has_underreported_usage = False
        self._is_length_enforced = False

    def measure_usage(self, response: Response, exchange: Exchange) -> Response:
        """Return `response` with its token counts, and with upper bounds if the reported counts are untrusted."""
        prompt, output_token_limit = "\n".join(exchange.prompt_texts), exchange.max_output_tokens
        reported_input_count = sanitize_token_count(exchange.reported_input_tokens)
        reported_output_count = sanitize_token_count(exchange.reported_output_tokens)
        min_output_count = max(_count_pretokens(exchange.output_text), exchange.min_output_tokens)
        is_within_limit = max(min_output_count, reported_output_count) <= output_token_limit + OVERRUN_TOLERANCE_TOKENS
        if response.finish_reason == "length":
            min_output_count = max(min_output_count, output_token_limit)
            self._is_length_enforced = is_within_limit
        elif not is_within_limit:
            self._is_length_enforced = False

        # A filter may generate a refusal's text. The underreporting flag is never reset, as detection is partial.
        is_output_underreported = (
            response.finish_reason != "refusal" and reported_output_count < MIN_REPORTED_COUNT_RATIO * min_output_count
        )
        is_input_underreported = reported_input_count < MIN_REPORTED_COUNT_RATIO * _count_pretokens(
            exchange.system_text + prompt
        )
        self._has_underreported_usage |= bool(
            (is_output_underreported and reported_output_count) or (is_input_underreported and reported_input_count)
        )

        if reported_input_count > _count_bytes(prompt) + self.extra_input_tokens:
            self.extra_input_tokens = reported_input_count
        input_tokens = _correct_token_count(reported_input_count, exchange.system_text + prompt)
        output_tokens = _correct_token_count(reported_output_count, exchange.output_text)
        if not reported_output_count or (response.finish_reason == "length" and is_output_underreported):
            output_tokens = max(output_tokens, min_output_count)
        if is_within_limit:
            output_tokens = max(reported_output_count, min(output_tokens, output_token_limit))
        response = replace(response, input_tokens=input_tokens, output_tokens=output_tokens)

        max_output_count = output_tokens
        if (
            self._has_underreported_usage
            or is_input_underreported
            or is_output_underreported
            or not reported_output_count
        ):
            # Hidden reasoning can reach `output_token_limit`, and a tokenizer can emit one token per byte.
            max_visible_tokens = 0 if self._is_length_enforced else _count_bytes(exchange.output_text)
            max_output_count = max(output_tokens, output_token_limit, max_visible_tokens)
            max_input_count = max(input_tokens, get_max_prompt_tokens(exchange.prompt_texts) + self.extra_input_tokens)
            response = replace(response, max_input_tokens=max_input_count, max_output_tokens=max_output_count)
        self.overrun_tokens = max(
            self.overrun_tokens,
            2 * (max_output_count - output_token_limit),
            0 if is_within_limit else limits.OVERRUN_TOKENS,
        )
        return response


def get_max_prompt_tokens(texts: Sequence[str]) -> int:
    """Return an upper bound on a prompt of `texts`, in tokens. No tokenizer emits more than one token per byte."""
    return PROMPT_OVERHEAD_TOKENS + sum(_count_bytes(text) + MESSAGE_OVERHEAD_TOKENS for text in texts)


def sanitize_token_count(count: int | None) -> int:
    """Return `count`, or 0 if it is None or outside [0, `MAX_REPORTED_TOKENS`]."""
    return count if count is not None and 0 <= count <= MAX_REPORTED_TOKENS else 0


def _correct_token_count(reported_count: int, text: str) -> int:
    """Return `reported_count`, or an estimate if it is 0 or below the word count of `text`."""
    word_count = len(text.split())
    if reported_count and reported_count >= word_count:
        return reported_count
    return max(word_count, estimate_token_count(text))


def _count_pretokens(text: str) -> int:
    return sum(1 for _ in _PRETOKEN_PATTERN.finditer(text))


def _count_bytes(text: str) -> int:
    return len(text.encode(errors="replace"))
