"""Compares a descriptive test's result with the baseline's result of the same test."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from markprobe_api.results.report import TestResult

COMPARISON_DETAIL_PREFIXES = ("baseline_", "change_", "not_compared", "ks_", "chi2_")
"""The keys of `TestResult.details` that a comparison adds."""


@dataclass(frozen=True)
class ComparisonResult:
    """The result of one comparison. Exactly one of the first three fields is set."""

    pvalue: float | None = None
    change_description: str | None = None
    """A clause that describes a change which requires no statistical test."""
    skip_reason: str | None = None
    """A clause that explains why the results cannot be compared."""
    details: dict[str, Any] = field(default_factory=dict)
    """The entries to add to `TestResult.details`."""
    test_fields: dict[str, float] = field(default_factory=dict)
    """The `TestResult` fields to replace, for a test whose only statistic is the comparison's."""


class Comparison(NamedTuple):
    """The callbacks that compare and summarize one test's results."""

    compare_results: Callable[[TestResult, TestResult], ComparisonResult]
    """Takes the baseline's result and the current result, which used the same prompts."""
    summarize_result: Callable[[TestResult], str]
    """Renders the summary from the result's fields, without any comparison."""


def compute_prompt_digest(*settings: object) -> str:
    """Return a short digest of the settings that determine a test's prompts."""
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:16]


def remove_comparison(comparison: Comparison, result: TestResult) -> TestResult:
    """Return a copy of `result` without the fields that an earlier comparison added."""
    details = {key: value for key, value in result.details.items() if not key.startswith(COMPARISON_DETAIL_PREFIXES)}
    summary = comparison.summarize_result(result)
    return result.model_copy(update={"changed": None, "summary": summary, "details": details})


def apply_comparison(
    comparison: Comparison, result: TestResult, baseline_result: TestResult | None, test_alpha: float
) -> TestResult:
    """Return a copy of `result` that is compared with `baseline_result`, or that states why it is not compared."""
    if baseline_result is None or not baseline_result.details.get("samples"):
        comparison_result = ComparisonResult(skip_reason="the baseline lacks this test")
    elif baseline_result.details["prompts"] != result.details["prompts"]:
        comparison_result = ComparisonResult(skip_reason="the baseline used other prompts")
    else:
        comparison_result = comparison.compare_results(baseline_result, result)
    result = result.model_copy(
        update={**comparison_result.test_fields, "details": result.details | comparison_result.details}
    )
    if comparison_result.pvalue is not None:
        result.details["change_p_value"], result.changed = (
            comparison_result.pvalue,
            comparison_result.pvalue <= test_alpha,
        )
        result.summary += "; changed since the baseline" if result.changed else "; no change found since the baseline"
    elif comparison_result.change_description:
        result.changed, result.summary = True, f"{result.summary}; {comparison_result.change_description}"
    else:
        result.details["not_compared"] = comparison_result.skip_reason
        result.summary += f"; not compared, since {comparison_result.skip_reason}"
    return result
