"""Classifies audits against the baseline as events, and confirms events, at an annual false-alarm rate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from markprobe_analysis.methods.monitoring import compute_comparison_alpha, compute_two_of_n_alpha, compute_upper_bound
from markprobe_analysis.plan.parameters import AUDIT, DIVERSITY
from markprobe_analysis.plan.registry import has_comparison
from markprobe_api.errors import format_as_clause
from markprobe_api.results.report import Report
from markprobe_api.results.watch import Event

MAX_AUDITS_PER_CHECK = 3
TESTS_PER_CHECK = 5
"""1 test for a new watermark, and 2 each for strength and model, since either of two audits may trigger an alarm."""
MAX_NEW_NAME_FRACTION = 0.1
"""The model has changed if a larger fraction of responses has a model name that is absent from the baseline."""
MAX_RESIDUAL_STRENGTH = 0.6
"""An undetected watermark gives the event `mark_gone` only if its estimated relative strength is at most this value.

The value is not near 0, because an unwatermarked model's choices also depend on the context.
"""
DELTA_TOLERANCE_FACTOR = 1.05
"""The smallest δ that an audit rules out may exceed the baseline's estimate of δ by this factor."""
WATERMARK_EVENTS = ("mark_gone", "mark_weaker", "mark_appeared")


@dataclass(frozen=True)
class CheckThresholds:
    """The thresholds of a check, and the significance levels that follow from them."""

    alpha: float = 0.01
    """The probability of any false alarm in a year."""
    checks_per_year: int = 365
    min_strength: float = 0.9
    variant_count: int = 0
    """The number of request variants that share `alpha` with the default request."""

    @property
    def comparison_alpha(self) -> float:
        """The α of a test against the baseline. Confirmation does not reduce it: the baseline is shared."""
        return compute_comparison_alpha(self.alpha, self.checks_per_year, TESTS_PER_CHECK * (1 + self.variant_count))

    @property
    def audit_alpha(self) -> float:
        """The α of one verdict. A false `mark_appeared` requires two false verdicts from independent audits."""
        return min(AUDIT.default_alpha, compute_two_of_n_alpha(self.comparison_alpha, MAX_AUDITS_PER_CHECK))


class Classification(NamedTuple):
    """The event that one audit indicates."""

    event: Event
    reason: str
    """A lower-case clause."""
    report: Report


def classify_audit(baseline: Report | None, report: Report, thresholds: CheckThresholds) -> Classification:
    """Compare `report` with `baseline`. Watermark events take precedence: they also shift integers and logits."""
    if not report.finished or _is_inconclusive(report):
        # A weakened watermark is often inconclusive. Its strength estimate can still confirm `mark_weaker`.
        is_weaker = report.finished and _is_significantly_weaker(report, thresholds)
        return Classification(
            "mark_weaker" if is_weaker else "could_not_check", format_as_clause(report.reason), report
        )
    if baseline is None:
        verdict_clauses = {
            "watermarked": ", which detected a watermark",
            "not_detected": ", which detected no watermark",
        }
        reason = f"later checks will be compared with this audit{verdict_clauses.get(report.verdict, '')}"
        return Classification("first", reason, report)
    name_change = _describe_model_name_change(baseline, report)
    if report.verdict_sought and (watermark_change := _classify_watermark_change(baseline, report, thresholds)):
        event, reason = watermark_change
        return Classification(event, reason + (f"; also, {name_change}" if name_change else ""), report)
    if name_change:
        return Classification("model_changed", name_change, report)
    return Classification(*_classify_distribution_change(report, thresholds), report)


def confirm_event(classifications: Sequence[Classification]) -> Classification | None:
    """Return a check's result, or None if it requires another audit. Two audits must agree on any change."""
    *previous_classifications, latest_classification = classifications
    if latest_classification.event == "unchanged" or not latest_classification.report.finished:
        return latest_classification
    # A first audit without a verdict requires no confirmation.
    if latest_classification.event == "first" and not latest_classification.report.verdict_sought:
        return latest_classification
    # Without this rule, a watermark that only one of three audits detects would be reported as `model_changed`.
    is_ambiguous = latest_classification.event == "model_changed" and any(
        classification.event in WATERMARK_EVENTS for classification in previous_classifications
    )
    matching_classifications = [
        classification for classification in classifications if classification.event == latest_classification.event
    ]
    if latest_classification.event == "first":
        matching_classifications = [
            classification
            for classification in matching_classifications
            if classification.report.verdict == latest_classification.report.verdict
        ]
    conclusive_classifications = [
        classification for classification in matching_classifications if not _is_inconclusive(classification.report)
    ]
    if (
        len(matching_classifications) > 1
        and conclusive_classifications
        and not is_ambiguous
        and latest_classification.event != "could_not_check"
    ):
        return conclusive_classifications[-1]
    if len(classifications) < MAX_AUDITS_PER_CHECK:
        return None
    reasons = [
        classification.reason
        for classification in classifications
        if classification.event == "could_not_check" or classification.report.verdict == "inconclusive"
    ]
    return Classification(
        "could_not_check",
        reasons[-1] if reasons else "three audits gave inconsistent results",
        latest_classification.report,
    )


def _is_inconclusive(report: Report) -> bool:
    return report.verdict_sought and report.verdict == "inconclusive"


def _classify_distribution_change(report: Report, thresholds: CheckThresholds) -> tuple[Event, str]:
    tests = [test for test in report.tests if has_comparison(test.name)]
    for test in tests:
        if test.changed and test.details.get("change_p_value", 0) <= thresholds.comparison_alpha / len(tests):
            value_kind = "integers" if test.name == "rng-divergence" else "logits"
            other_causes = ", or a new watermark key or strength" if report.verdict == "watermarked" else ""
            causes = f"a new model or new settings{other_causes}"
            return "model_changed", f"the distribution of {value_kind} has shifted, which indicates {causes}"
    is_compared = any(test.changed is not None for test in tests)
    if not (is_compared or report.verdict_sought):
        return "could_not_check", "no test could be compared with the baseline; set a new baseline with --reset"
    clauses = [f"still {report.verdict.replace('_', ' ')}"] if report.verdict_sought else []
    clauses.append("no change in the model was detected" if is_compared else "the model was compared by name only")
    return "unchanged", "; ".join(clauses)


def _classify_watermark_change(
    baseline: Report, report: Report, thresholds: CheckThresholds
) -> tuple[Event, str] | None:
    """Return the event and its reason, or None if the watermark's state is unchanged."""
    if baseline.verdict == "inconclusive":
        return "could_not_check", "the baseline audit has no verdict; set a new baseline with --reset"
    if baseline.verdict == "not_detected":
        return ("mark_appeared", format_as_clause(report.reason)) if report.verdict == "watermarked" else None
    if report.verdict != "watermarked":
        return _classify_undetected_watermark(baseline, report, thresholds)
    if baseline.strength and report.strength and baseline.strength.measure != report.strength.measure:
        return "could_not_check", (
            f"the baseline's strength is in the measure {baseline.strength.measure!r}, which cannot be compared "
            f"with {report.strength.measure!r}; run `markprobe watch` once with --reset, or pass a new --baseline"
        )
    if (relative_strength := report.relative_strength) and _is_significantly_weaker(report, thresholds):
        return (
            "mark_weaker",
            f"its strength is {relative_strength.value:.0%} ({relative_strength.low:.0%} to "
            f"{relative_strength.high:.0%}) of the baseline's",
        )
    return None


def _classify_undetected_watermark(baseline: Report, report: Report, thresholds: CheckThresholds) -> tuple[Event, str]:
    """Return `mark_gone` only if `report` rules out the watermark of `baseline`, since false negatives occur."""
    if _is_baseline_delta_ruled_out(baseline, report):
        return "mark_gone", "it was not detected, and the logits rule out the baseline's δ"
    key_length, diversity_test = baseline.scheme and baseline.scheme.key_length, report.test("diversity")
    if key_length and key_length <= DIVERSITY.max_key_length and diversity_test and diversity_test.outcome == "clear":
        return (
            "mark_gone",
            f"it was not detected, and the responses rule out the baseline's key length of {key_length}",
        )
    relative_strength = report.relative_strength
    if (
        relative_strength
        and _is_significantly_weaker(report, thresholds)
        and relative_strength.value <= MAX_RESIDUAL_STRENGTH
    ):
        return (
            "mark_gone",
            f"it was not detected, and its strength is at most {relative_strength.high:.0%} of the baseline's",
        )
    return "could_not_check", "the watermark was neither detected nor ruled out; if it was removed, use --reset"


def _is_significantly_weaker(report: Report, thresholds: CheckThresholds) -> bool:
    relative_strength = report.relative_strength
    return (
        relative_strength is not None
        and compute_upper_bound(relative_strength, thresholds.comparison_alpha) < thresholds.min_strength
    )


def _is_baseline_delta_ruled_out(baseline: Report, report: Report) -> bool:
    """Return whether the test that detected a green list in `baseline` rules out the same δ in `report`."""
    for baseline_test in baseline.tests:
        test, delta = report.test(baseline_test.name), baseline_test.details.get("delta")
        if baseline_test.outcome == "found" and test and test.outcome == "clear" and delta:
            is_min_hash = baseline_test.details.get("endings") == "far"
            min_delta = test.details.get("least_delta_min_hash" if is_min_hash else "least_delta")
            return min_delta is not None and min_delta <= delta * DELTA_TOLERANCE_FACTOR
    return False


def _describe_model_name_change(baseline: Report, report: Report) -> str | None:
    baseline_counts, counts = baseline.replies.models, report.replies.models
    new_counts = {name: count for name, count in counts.items() if name not in baseline_counts}
    if not baseline_counts or sum(new_counts.values()) <= MAX_NEW_NAME_FRACTION * sum(counts.values()):
        return None
    old_name, new_name = (
        max(name_counts, key=name_counts.__getitem__) for name_counts in (baseline_counts, new_counts)
    )
    return f"the model name in responses changed from {old_name} to {new_name}"
