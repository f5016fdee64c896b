"""Evaluates a report against an expectation. Exit codes, coverage results and baselines depend on the result."""

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from markprobe_api.results.report import Report

GateResult = Literal["passed", "failed", "inconclusive"]
EXPECTED_VERDICTS = {"watermarked": "watermarked", "unmarked": "not_detected"}
EXPECTATIONS = (*EXPECTED_VERDICTS, "key")
"""`key` depends on the outcome of `KEYED_TEST_NAME` instead of the verdict."""
KEYED_TEST_NAME = "keyed-z"


def evaluate_gate(report: "Report", expect: str | None = None) -> GateResult:
    """Evaluate `report` against `expect`, which is one of `EXPECTATIONS`, and against `report.min_strength`."""
    if report.strong_enough is False:  # A partially applied watermark can fail `min_strength` without being detected.
        return "failed"
    if expect == "key":
        return _evaluate_key_gate(report)
    if report.verdict == "inconclusive" and (report.verdict_sought or expect or not report.finished):
        return "inconclusive"
    if expect and report.verdict != EXPECTED_VERDICTS[expect]:
        return "failed"
    if not report.verified and (expect or report.min_strength is not None):
        return "inconclusive"
    if report.min_strength is not None and report.strong_enough is None:
        return "inconclusive"
    if not report.verdict_sought and any(test.outcome == "unsure" for test in report.tests):
        return "inconclusive"
    return "passed"


def attach_expectation(report: "Report", expect: str | None = None) -> "Report":
    """Return a copy of `report` with `expectation` evaluated for `expect` (default: `expectation.expected`)."""
    from markprobe_api.results.report import ExpectationResult

    if not (expect := expect or (report.expectation.expected if report.expectation else None)):
        return report
    is_passed = {"passed": True, "failed": False}.get(evaluate_gate(report, expect))
    return report.model_copy(update={"expectation": ExpectationResult(expected=expect, passed=is_passed)})


def _evaluate_key_gate(report: "Report") -> GateResult:
    keyed_test = report.test(KEYED_TEST_NAME)
    outcome = keyed_test.outcome if keyed_test else None
    if outcome == "clear":
        return "failed"
    is_strength_unknown = report.min_strength is not None and report.strong_enough is None
    return "passed" if outcome == "found" and report.verified and not is_strength_unknown else "inconclusive"
