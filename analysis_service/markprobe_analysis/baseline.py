"""Baseline rules: when two strengths are incomparable, and which audit may be saved as a baseline."""

import shlex

from markprobe_analysis.plan.registry import has_comparison
from markprobe_api.results.gate import evaluate_gate
from markprobe_api.results.report import BaselineRejection, Report


def find_baseline_rejection(report: Report, expectation: str | None) -> BaselineRejection | None:
    """Return why a finished audit must not be saved as a baseline, or None if it may be."""
    gate_result = evaluate_gate(report, expectation)
    if gate_result != "passed":
        return "expectation_not_met" if gate_result == "failed" else "inconclusive"
    if any(has_comparison(test.name) and test.outcome == "unsure" for test in report.tests):
        return "not_measured"
    has_strength_measure = not (report.scheme and report.scheme.family == "fixed_sequence")
    if report.verdict == "watermarked" and has_strength_measure and not (report.strength and report.strength.low > 0):
        return "not_measured"
    return None


def explain_incomparable_strength(report: Report, baseline: Report) -> str | None:
    """Return sentences that explain why the two strengths cannot be compared and how to renew `baseline`, or None."""
    if report.verdict != "watermarked" or not report.strength:
        return None
    if baseline.verdict != "watermarked" or not baseline.strength:
        cause = f"The baseline has no watermark strength to compare with (its verdict is {baseline.verdict})"
    elif baseline.strength.measure != report.strength.measure:
        cause = (
            f"The baseline's strength is in the measure {baseline.strength.measure!r} (plan version "
            f"{baseline.plan_version}), which cannot be compared with this audit's {report.strength.measure!r}"
        )
    else:
        return None
    baseline_name = report.baseline if report.baseline and report.baseline != baseline.id else "NAME"
    # A target from the settings file has no slash in its name, and that file supplies its `base_url`.
    base_url = report.settings.get("base_url") if "/" in report.target else None
    target_arguments = [report.target, *(["--base-url", base_url] if base_url else [])]
    command = shlex.join(
        ["markprobe", "audit", *target_arguments, "--expect", "watermarked", "--save-baseline", baseline_name]
    )
    return f"{cause}. To renew the baseline, run `{command}`; for a baseline file, then export the new audit."
