"""The result of `markprobe audit` with several targets."""

from collections import Counter
from typing import Literal

from pydantic import BaseModel

from markprobe_api.results.gate import attach_expectation, evaluate_gate
from markprobe_api.results.report import Report, Usage

GROUP_ID_PREFIX = "group-"

AuditStatus = Literal["failed", "error", "inconclusive", "passed"]
"""The statuses in descending order of severity. Their exit codes are 3, 1, 4 and 0."""
STATUSES_BY_SEVERITY: tuple[AuditStatus, ...] = ("failed", "error", "inconclusive", "passed")


class MemberReport(Report):
    """The report of one target of a group."""

    status: AuditStatus
    error: str | None = None
    """The message of the error that ended the audit's run."""

    @property
    def has_error_without_verdict(self) -> bool:
        """Whether an error ended the audit before a decisive verdict. The error is then displayed instead."""
        return self.status == "error" and self.verdict == "inconclusive"

    @classmethod
    def from_report(cls, report: Report, expect: str | None, error: str | None = None) -> "MemberReport":
        """Evaluate `report` against `expect`. An `error` overrides any result except `failed`."""
        report, gate_result = attach_expectation(report, expect), evaluate_gate(report, expect)
        return cls(**dict(report), status="error" if error and gate_result != "failed" else gate_result, error=error)


class UnstartedAudit(BaseModel):
    """A target of a group that has no audit, because the target could not be opened or its options were invalid."""

    id: None = None
    target: str
    finished: Literal[False] = False
    verdict: Literal["inconclusive"] = "inconclusive"
    reason: str = "The audit did not start."
    status: Literal["error"] = "error"
    error: str | None = None


class AuditGroup(BaseModel):
    """Audits of several targets under one budget."""

    id: str
    """The id for `--resume`, `show` and `delete`."""
    status: AuditStatus
    """The most severe status of `audits`."""
    expect: str | None = None
    audits: list[MemberReport | UnstartedAudit]
    """One result per target, in the order of the targets. Each audit has its own α."""
    usage: Usage

    def get_audit(self, target: str) -> MemberReport | UnstartedAudit:
        """Return the result of the target with the name `target`."""
        return {audit.target: audit for audit in self.audits}[target]

    def describe_statuses(self) -> str:
        """Return the number of audits per status, such as `1 failed, 9 passed`."""
        counts = Counter(audit.status for audit in self.audits)
        return ", ".join(
            f"{counts[status]} {self.get_status_label(status)}" for status in STATUSES_BY_SEVERITY if counts[status]
        )

    def get_status_label(self, status: AuditStatus) -> str:
        """Return `status` for display. Without `expect`, `passed` is shown as `completed`."""
        return "completed" if status == "passed" and not self.expect else status
