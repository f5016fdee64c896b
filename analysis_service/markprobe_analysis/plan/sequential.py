"""Converts the e-processes of a sequential test to its `TestResult`."""

import math
from collections.abc import Sequence
from typing import Protocol

from markprobe_analysis.methods.betting import compute_anytime_pvalue
from markprobe_analysis.plan.state import AuditState
from markprobe_api.results.report import TestResult


class LogEProcess(Protocol):
    """The natural logarithm of an e-process: its current value and its maximum so far."""

    log_value: float
    max_log_value: float


class SequentialTest:
    """A test whose `process_count` e-processes share its α equally. The caller publishes `result`."""

    def __init__(self, state: AuditState, name: str, process_count: int = 1) -> None:
        self._state, self._process_count = state, process_count
        self._log_threshold = math.log(process_count / state.test_alphas[name])
        details = {"trace": [], "threshold": self._log_threshold / math.log(10)}
        summary = f"the {name} test did not finish, because another test set the verdict or the audit stopped"
        self.result = TestResult(name=name, summary=summary, details=details)

    def update_result(self, processes: Sequence[LogEProcess]) -> TestResult:
        """Update and return `result`. Its statistic is the base-10 logarithm of the largest e-value so far."""
        max_log_value = max(process.max_log_value for process in processes)
        is_significant = max_log_value >= self._log_threshold
        self.result.statistic = max_log_value / math.log(10)
        self.result.p_value = compute_anytime_pvalue(max_log_value, self._process_count)
        log_value = max_log_value if is_significant else max(process.log_value for process in processes)
        trace = self.result.details["trace"]
        if trace and trace[-1][0] == self._state.sample_count:
            trace.pop()
        trace.append([self._state.sample_count, round(log_value / math.log(10), 3)])
        if is_significant:
            self.result.outcome = "found"
        return self.result
