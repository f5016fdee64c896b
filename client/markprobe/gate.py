"""Exit codes, and the messages for a failed gate."""

from enum import IntEnum
from typing import TYPE_CHECKING

from markprobe_api.errors import MarkprobeError
from markprobe_api.results.gate import KEYED_TEST_NAME, evaluate_gate

if TYPE_CHECKING:
    from markprobe_api.results.group import AuditGroup
    from markprobe_api.results.report import Report


class ExitCode(IntEnum):
    """The exit codes of every command."""

    SUCCESS = 0
    ERROR = 1
    USAGE = 2
    EXPECTATION_NOT_MET = 3
    INCONCLUSIVE = 4
    WATERMARK_ADDED = 5
    WATERMARK_REMOVED = 6
    WATERMARK_WEAKENED = 7
    MODEL_CHANGED = 8
    INTERRUPTED = 130


EXIT_CODES: dict[str, ExitCode] = {
    "passed": ExitCode.SUCCESS,
    "failed": ExitCode.EXPECTATION_NOT_MET,
    "error": ExitCode.ERROR,
    "inconclusive": ExitCode.INCONCLUSIVE,
}
UNVERIFIED_MESSAGE = (
    "That verdict is copied from the file and cannot be recomputed, so it cannot pass a gate: analyze an export of the "
    "current plan version, run `markprobe show ID --expect` where the audit is stored, or audit the target again."
)
BASELINE_REJECTION_CAUSES = {
    "expectation_not_met": "did not meet --expect or --min-strength",
    "inconclusive": "is inconclusive",
    "not_measured": "did not measure every value that a baseline requires",
}


class ExpectationError(MarkprobeError):
    """An audit's result does not meet `expect`."""

    def __init__(self, report: "Report", expect: str) -> None:
        super().__init__(describe_unmet_expectation(report, expect))
        self.report = report


class GroupExpectationError(ExpectationError):
    """At least one target of a group does not meet `expect`. Both `group` and `report` are the `AuditGroup`."""

    def __init__(self, group: "AuditGroup") -> None:
        target_statuses = ", ".join(
            f"{audit.target} ({audit.status})" for audit in group.audits if audit.status != "passed"
        )
        MarkprobeError.__init__(self, f"Expected {group.expect}, which is not met for: {target_statuses}.")
        self.group = self.report = group  # type: ignore[assignment]


def describe_unmet_expectation(report: "Report", expect: str) -> str:
    """Return a message that states `expect` and the actual result in `report`."""
    if expect != "key":
        message = f"Expected {expect}, and the verdict is {report.verdict}"
    elif keyed_test := report.test(KEYED_TEST_NAME):
        message = f"Expected the watermark of the key, and {keyed_test.summary}"
    else:
        message = f"Expected the watermark of the key, and {KEYED_TEST_NAME} has no result"
    if report.verdict != "not_detected" and report.min_strength and not report.strong_enough:
        comparison_text = "is below" if report.strong_enough is False else "cannot be compared with"
        message += f"; the relative strength {comparison_text} min_strength {report.min_strength:g}"
    return f"{message}." if report.verified else f"{message}. {UNVERIFIED_MESSAGE}"


def describe_schemes_not_ruled_out(report: "Report") -> str | None:
    """Return a message that lists `report.not_ruled_out`, or None unless the verdict is `not_detected`."""
    if report.verdict != "not_detected" or not report.not_ruled_out:
        return None
    entries = (f"{entry.scheme} ({entry.bound})" if entry.bound else entry.scheme for entry in report.not_ruled_out)
    return f"Not ruled out: {'; '.join(entries)}."


def get_exit_code(report: "Report", expect: str | None = None) -> ExitCode:
    """Return the exit code for `report` under the expectation `expect`."""
    return EXIT_CODES[evaluate_gate(report, expect)]


def describe_baseline_rejection(report: "Report") -> str | None:
    """Return a message that explains why `--save-baseline` was not applied, or None if `report` was not rejected."""
    if not report.baseline_rejection:
        return None
    cause = BASELINE_REJECTION_CAUSES[report.baseline_rejection]
    return f"Audit {report.id} {cause}, so it was not saved as a baseline; any existing baseline is unchanged."
