"""Finds a position in a response's log-probabilities. Several experiments use this; it is not an experiment itself."""

from markprobe_api.v1.evidence_pb2 import Candidate
from markprobe_probe.targets.base import Response, Token

TOP_LOGPROB_COUNT = 20
MIN_LOGPROB = -1000
"""Servers encode the logarithm of zero as a large negative number."""


def find_token_after(text: str, response: Response) -> tuple[Token, str] | None:
    """Return the token that starts exactly where `text` first ends, and the response text before that token."""
    preceding_text = ""
    for token in response.tokens:
        if text in preceding_text:
            return (token, preceding_text) if preceding_text.endswith(text) else None
        preceding_text += token.text
    return None


def get_candidates(token: Token, context_text: str) -> list[Candidate]:
    """Return the top tokens at the position of `token`, deduplicated by text with the highest log-probability."""
    logprobs = dict(sorted(token.top_logprobs, key=lambda pair: pair[1]))
    return [
        Candidate(token=text, logprob=logprob, in_context=text in context_text)
        for text, logprob in logprobs.items()
        if MIN_LOGPROB < logprob <= 1
    ]
