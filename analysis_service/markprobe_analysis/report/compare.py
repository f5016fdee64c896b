"""Compares two finished reports, using the details that their descriptive tests recorded."""

from markprobe_analysis.plan.comparison import apply_comparison, remove_comparison
from markprobe_analysis.plan.registry import TESTS
from markprobe_analysis.plan.verdict import compute_relative_strength
from markprobe_analysis.report.verify import reject_malformed_details
from markprobe_api.errors import UsageError
from markprobe_api.results.report import Report, TestResult

UPLOAD_PROMPT_FINGERPRINT = "the user's own"
"""The prompt fingerprint of an uploaded file. It matches any fingerprint, since the file records no prompts."""


def compare_reports(baseline: Report, report: Report, baseline_name: str, alpha: float) -> Report:
    """Return a copy of `report`, compared with `baseline`."""
    report = report.model_copy(deep=True)
    with reject_malformed_details("One of the two files"):
        results = _compare_tests(baseline, report, alpha)
    if not results and not (baseline.verdict_sought and report.verdict_sought):
        raise UsageError("The two files are not comparable: both must contain integers, logits or a verdict.")
    change_flags = [result.changed for result in results if result.changed is not None]
    report.baseline, report.changed = baseline_name, any(change_flags) if change_flags else None
    report.relative_strength = compute_relative_strength(report.strength, baseline.strength)
    report.strong_enough = report.min_strength = None
    if change_flags and not report.verdict_sought:
        predicate = (
            "differ, which a watermark or any other change may cause" if report.changed else "show no difference"
        )
        report.reason = f"The two samples {predicate}."
    return report


def validate_baseline_details(baseline: Report, baseline_name: str) -> None:
    """Raise `UsageError` if comparing with `baseline` would fail, before an audit sends any request."""
    with reject_malformed_details(f"The baseline {baseline_name!r}"):
        _compare_tests(baseline, baseline.model_copy(deep=True), baseline.alpha)


def _compare_tests(baseline: Report, report: Report, alpha: float) -> list[TestResult]:
    """Update the descriptive results of `report` in place, and return the results that `baseline` also has."""
    comparisons = {name: spec.comparison for name, spec in TESTS.items() if spec.comparison}
    shared_names = [name for name in comparisons if baseline.test(name) and report.test(name)]
    for index, result in enumerate(report.tests):
        if result.name not in comparisons or not result.details.get("samples"):
            continue
        report.tests[index] = result = remove_comparison(comparisons[result.name], result)
        if baseline_result := baseline.test(result.name):
            baseline_result = baseline_result.model_copy(deep=True)
            if UPLOAD_PROMPT_FINGERPRINT in (baseline_result.details.get("prompts"), result.details["prompts"]):
                baseline_result.details["prompts"] = result.details["prompts"]
            test_alpha = alpha / len(shared_names)
            report.tests[index] = apply_comparison(comparisons[result.name], result, baseline_result, test_alpha)
    return [result for result in report.tests if result.name in shared_names]
