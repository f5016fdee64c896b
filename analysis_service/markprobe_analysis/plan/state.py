"""The stage interface: what a stage may read, and the results that it publishes."""

import random
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from markprobe_analysis.plan.codes import ReasonCode
from markprobe_api.results.report import Estimate, Report, Scheme, SchemeBound, TestResult
from markprobe_api.v1.audit_pb2 import AuditOptions, TargetInfo
from markprobe_api.v1.evidence_pb2 import Observation, Sample

T = TypeVar("T")


class Reason(NamedTuple):
    """A reason code, and a lower-case clause with the explanation and the suggested action."""

    code: ReasonCode
    clause: str


class InconclusiveError(Exception):
    """No further request can produce a verdict. The scheduler skips the remaining detectors and all estimators."""

    def __init__(self, code: ReasonCode, clause: str) -> None:
        super().__init__(clause)
        self.reason = Reason(code, clause)


class Confirmation(NamedTuple):
    """A check that a detection must pass before it is reported."""

    run_check: Callable[[], "Stage[bool]"]
    unconfirmed_reason: Reason
    """Reported in place of the detection until the check has passed."""


@dataclass(frozen=True)
class StageResult:
    """The current cumulative result of one stage. It replaces the earlier result with the same `name`."""

    name: str
    test: TestResult | None = None
    """The entry in the report's `tests`."""
    reason_code: ReasonCode | None = None
    """Explains `test.summary`. It may be None if the outcome is `found` or `clear`, or if the test is unfinished."""
    ruled_out: Sequence[SchemeBound] = ()
    """Required if a detector's outcome is `clear`, and limited to its `TestSpec.ruled_out_schemes`."""
    not_ruled_out: Sequence[SchemeBound] = ()
    """Explicit exceptions to `ruled_out`. The verdict adds every scheme that no result lists."""
    scheme: Scheme | None = None
    strength: Estimate | None = None
    diversity_loss: Estimate | None = None
    """The report takes `scheme`, `strength` and `diversity_loss` each from the last-started stage that sets it."""
    confirmation: Confirmation | None = None
    """Set while a detection is pending. The scheduler runs the check when the stage returns."""
    rule_out_blocker: Reason | None = None
    """The reason why more evidence can still detect a watermark, but cannot rule out a watermark."""

    @property
    def outcome(self) -> str | None:
        """The test's outcome, or None for a result without a test."""
        return self.test.outcome if self.test else None


Stage = Generator[list[Sample] | StageResult, Sequence[Observation], T]
"""A generator that yields values of two types.

- A round of samples. The generator is sent their observations, in the same order.
- A `StageResult`, which the scheduler copies and merges immediately. The budget may end the audit at any round, so a
  stage publishes its partial result before each round.

A stage that a `TestSpec` names returns its final `StageResult`, or None. Every stage must be deterministic, because
resuming and reporting replay it over the stored evidence.
"""


@dataclass(frozen=True)
class AuditProgress:
    """A snapshot of the merged results."""

    results: Mapping[str, StageResult] = field(default_factory=dict)
    """The results by `StageResult.name`, in order of first publication."""
    sample_count: int = 0
    are_detectors_finished: bool = False
    inconclusive_reason: Reason | None = None
    """The `reason` of an `InconclusiveError` that a detector raised."""

    @property
    def scheme(self) -> Scheme | None:
        """The merged scheme."""
        return self._get_last_value("scheme")

    @property
    def strength(self) -> Estimate | None:
        """The merged strength. None if inconclusive: without entropy, semantic effects would bias the estimate."""
        return None if self.inconclusive_reason else self._get_last_value("strength")

    @property
    def diversity_loss(self) -> Estimate | None:
        """The merged diversity loss."""
        return self._get_last_value("diversity_loss")

    @property
    def tests(self) -> list[TestResult]:
        """The report's `tests`."""
        return [result.test for result in self.results.values() if result.test]

    def _get_last_value(self, field_name: str) -> Any:
        return next(filter(None, (getattr(result, field_name) for result in reversed([*self.results.values()]))), None)


@dataclass(frozen=True)
class AuditState:
    """A stage's read-only view of one audit."""

    options: AuditOptions
    target: TargetInfo
    baseline: Report | None
    test_alphas: Mapping[str, float]
    """Each detector's allocation of α, fixed before sampling."""
    get_progress: Callable[[], AuditProgress]
    _instances: dict[Callable[..., Any], Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def sample_count(self) -> int:
        """The number of samples in all completed rounds."""
        return self.get_progress().sample_count

    @property
    def is_detected(self) -> bool:
        """Whether any detector has published the outcome `found`, confirmed or not."""
        results = self.get_progress().results
        return any(results[name].outcome == "found" for name in self.test_alphas if name in results)

    def create_rng(self, label: str) -> random.Random:
        """Return a generator that depends only on the audit's seed and `label`."""
        return random.Random(f"{self.options.seed}/{label}")

    def get_instance(self, factory: Callable[["AuditState"], T]) -> T:
        """Return the cached `factory(self)`: a test with several stages, or a sampler that tests share."""
        if factory not in self._instances:
            self._instances[factory] = factory(self)
        return self._instances[factory]


def build_inconclusive_result(test: TestResult, reason: Reason) -> StageResult:
    """Return a copy of `test` with the outcome `unsure` and `reason` as its summary."""
    return StageResult(test.name, test.model_copy(update={"outcome": "unsure", "summary": reason.clause}), reason.code)
