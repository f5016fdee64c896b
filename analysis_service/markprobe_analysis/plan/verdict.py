"""Combines the stages' results into one verdict, with its p-value, reason and bounds."""

from collections.abc import Sequence
from dataclasses import dataclass

from markprobe_analysis.methods.intervals import estimate_ratio
from markprobe_analysis.methods.multiplicity import combine_weighted_pvalues
from markprobe_analysis.plan import messages
from markprobe_analysis.plan.codes import ReasonCode, SchemeName
from markprobe_analysis.plan.registry import TESTS
from markprobe_analysis.plan.state import AuditProgress, AuditState, Reason, StageResult
from markprobe_api.results.report import Estimate, SchemeBound, Verdict


@dataclass(frozen=True)
class Conclusion:
    """The verdict for the current evidence. Each field matches the `Report` field of the same name."""

    verdict: Verdict
    reason_code: ReasonCode
    reason: str
    p_value: float | None
    ruled_out: list[SchemeBound]
    not_ruled_out: list[SchemeBound]
    changed: bool | None
    relative_strength: Estimate | None
    strong_enough: bool | None


def build_conclusion(state: AuditState, progress: AuditProgress, stop_reason: Reason | None = None) -> Conclusion:
    """Evaluate an audit. `stop_reason` is set if the audit stopped before its plan was complete."""
    detector_results = [result for name, result in progress.results.items() if name in state.test_alphas]
    verdict, reason = _select_verdict(progress, detector_results, stop_reason)
    ruled_out, not_ruled_out = (
        ([], []) if verdict == "watermarked" or not detector_results else _merge_bounds(detector_results)
    )
    weighted_pvalues = [
        (test.p_value, state.test_alphas[test.name])
        for test in progress.tests
        if test.name in state.test_alphas and test.p_value is not None
    ]
    change_flags = [test.changed for test in progress.tests if test.changed is not None]
    relative_strength = compute_relative_strength(
        progress.strength, state.baseline.strength if state.baseline else None
    )
    return Conclusion(
        verdict=verdict,
        reason_code=reason.code,
        reason=messages.format_sentence(reason.clause),
        p_value=combine_weighted_pvalues(weighted_pvalues, state.options.alpha),
        ruled_out=ruled_out,
        not_ruled_out=not_ruled_out,
        changed=any(change_flags) if change_flags else None,
        relative_strength=relative_strength,
        strong_enough=None
        if stop_reason
        else _evaluate_min_strength(state.options.min_strength, verdict, relative_strength),
    )


def compute_relative_strength(strength: Estimate | None, baseline_strength: Estimate | None) -> Estimate | None:
    """Return the ratio of two strengths; None if their measures differ or the baseline's interval includes 0."""
    if not strength or not baseline_strength:
        return None
    if strength.measure != baseline_strength.measure or baseline_strength.low <= 0:
        return None
    return Estimate(**estimate_ratio(strength, baseline_strength)._asdict(), measure=f"relative {strength.measure}")


def _evaluate_min_strength(min_strength: float, verdict: Verdict, relative_strength: Estimate | None) -> bool | None:
    """Return whether `relative_strength` reaches `min_strength`.

    The result is False if `verdict` is `not_detected` or the upper bound is below `min_strength`, True for a detection
    whose point estimate is at least `min_strength`, and otherwise None.
    """
    if not min_strength:
        return None
    if verdict == "not_detected" or (relative_strength and relative_strength.high < min_strength):
        return False
    return True if verdict == "watermarked" and relative_strength and relative_strength.value >= min_strength else None


def _select_verdict(
    progress: AuditProgress, results: Sequence[StageResult], stop_reason: Reason | None
) -> tuple[Verdict, Reason]:
    """Return the verdict and its reason, given the detectors' `results`."""

    def get_summaries(outcome: str) -> list[str]:
        return [result.test.summary for result in results if result.test and result.outcome == outcome]

    if summaries := get_summaries("found"):
        return "watermarked", Reason(ReasonCode.WATERMARK_DETECTED, summaries[0])
    if progress.inconclusive_reason:
        return "inconclusive", progress.inconclusive_reason
    if not progress.are_detectors_finished:
        blocker = next((result.rule_out_blocker for result in results if result.rule_out_blocker), None)
        if stop_reason and blocker:
            return "inconclusive", Reason(blocker.code, messages.describe_early_stop(blocker.clause))
        key_summaries = [
            test.summary for test in progress.tests if test.name in TESTS and TESTS[test.name].requires_key
        ]
        no_verdict_reason = Reason(ReasonCode.NO_VERDICT_SOUGHT, messages.describe_missing_verdict(key_summaries))
        return "inconclusive", stop_reason or no_verdict_reason
    for result in results:
        if result.test and result.outcome == "unsure":
            return "inconclusive", Reason(result.reason_code or ReasonCode.AMBIGUOUS_EFFECT, result.test.summary)
    ruled_out = {scheme_bound.scheme for result in results for scheme_bound in result.ruled_out}
    if not ruled_out:
        return "inconclusive", Reason(ReasonCode.NO_VERDICT_SOUGHT, messages.describe_missing_verdict([]))
    return "not_detected", Reason(ReasonCode.SCHEMES_RULED_OUT, messages.NOT_DETECTED_REASON)


def _merge_bounds(results: Sequence[StageResult]) -> tuple[list[SchemeBound], list[SchemeBound]]:
    """Return `ruled_out` and `not_ruled_out`. A scheme that no result lists is added to `not_ruled_out`."""
    ruled_out = list(dict.fromkeys(scheme_bound for result in results for scheme_bound in result.ruled_out))
    scheme_exceptions = list(dict.fromkeys(scheme_bound for result in results for scheme_bound in result.not_ruled_out))
    listed_schemes = {scheme_bound.scheme for scheme_bound in (*ruled_out, *scheme_exceptions)}
    return ruled_out, scheme_exceptions + [
        SchemeBound(scheme=name) for name in SchemeName if name not in listed_schemes
    ]
