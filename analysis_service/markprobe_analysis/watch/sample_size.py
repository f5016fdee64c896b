"""The sample size of a check's `rng-divergence` test. Each integer is one request, and reasoning adds to its cost."""

from contextlib import suppress

from markprobe_analysis.store import Store
from markprobe_api.errors import NotFoundError
from markprobe_api.results.report import Report
from markprobe_api.v1.audit_pb2 import TargetInfo

MAX_INTEGER_COUNT = 1_000
MIN_INTEGER_COUNT = 100
"""With fewer integers, the comparison could not detect even a large shift at a check's significance level."""
TOKENS_PER_INTEGER = 60
"""Input and output tokens of one request without reasoning."""


def compute_integer_count(reasoning_token_count: float) -> int:
    """Return the sample size that costs as many tokens as `MAX_INTEGER_COUNT` does without reasoning."""
    token_budget = MAX_INTEGER_COUNT * TOKENS_PER_INTEGER
    return max(MIN_INTEGER_COUNT, round(token_budget / (TOKENS_PER_INTEGER + reasoning_token_count)))


def compute_mean_reasoning_tokens(store: Store, audit_id: str) -> float:
    """Return an audit's output tokens per request, counting only responses with reasoning; 0 if it is not stored."""
    token_counts: list[int] = []
    with suppress(NotFoundError):
        token_counts = [
            observation.usage.output_tokens * observation.thought for observation in store.read_evidence(audit_id)
        ]
    return sum(token_counts) / max(len(token_counts), 1)


def get_declared_reasoning_tokens(target: TargetInfo) -> int:
    """Return `target.extra_output_tokens`, or 0 for structured output, which also reserves extra tokens."""
    return target.extra_output_tokens if target.settings.get("reply_format", "text").startswith("text") else 0


def get_baseline_integer_count(baseline: Report) -> int:
    """Return the number of integers that `baseline` requested; 0 if it has no `rng-divergence` result."""
    result = baseline.test("rng-divergence")
    return result.details.get("samples", 0) + result.details.get("unusable", 0) if result else 0
