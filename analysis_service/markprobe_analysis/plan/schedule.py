"""The scheduler: runs the stages in order, numbers their samples and merges their results."""

from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from markprobe_analysis.plan.comparison import apply_comparison
from markprobe_analysis.plan.options import split_alpha
from markprobe_analysis.plan.registry import ESTIMATORS, TESTS, has_comparison
from markprobe_analysis.plan.spec import Phase, TestSpec
from markprobe_analysis.plan.state import AuditProgress, AuditState, InconclusiveError, Stage, StageResult
from markprobe_api.results.report import Report, TestResult
from markprobe_api.v1.audit_pb2 import AuditOptions, TargetInfo
from markprobe_api.v1.evidence_pb2 import Observation, Sample

T = TypeVar("T")
Rounds = Generator[list[Sample], Sequence[Observation], T]

VERSION = 3
"""`VERSION` must increase whenever the same options and evidence would produce different samples or prompts."""


class Scheduler:
    """The plan's state: a pure function of the resolved options and the observations so far."""

    def __init__(self, options: AuditOptions, target: TargetInfo, baseline: Report | None = None) -> None:
        self._progress = AuditProgress()
        self.state = AuditState(options, target, baseline, split_alpha(options), lambda: self._progress)
        self.sample_count_at_verdict: int | None = None
        self._rounds = self._run_audit()
        self.current_round: list[Sample] = self._assign_sample_numbers(next(self._rounds, []))
        """The samples to observe next; empty when the audit is finished."""

    @property
    def sample_count(self) -> int:
        """The number of samples in all completed rounds."""
        return self._progress.sample_count

    @property
    def progress(self) -> AuditProgress:
        """The results to report. A detection that is pending confirmation appears as inconclusive."""
        results = {name: _mask_pending_detection(result) for name, result in self._progress.results.items()}
        return replace(self._progress, results=results)

    def advance_round(self, observations: Sequence[Observation]) -> None:
        """Send one observation for each sample of `current_round`, in order, and compute the next round."""
        self._progress = replace(self._progress, sample_count=self.sample_count + len(observations))
        try:
            self.current_round = self._assign_sample_numbers(self._rounds.send(observations))
        except StopIteration:
            self.current_round = []
        if self.sample_count_at_verdict is None and self._progress.are_detectors_finished:
            self.sample_count_at_verdict = self.sample_count
        if self.sample_count_at_verdict is None and self.state.is_detected and not self._get_pending_results():
            self.sample_count_at_verdict = self.sample_count

    def _run_audit(self) -> Rounds[None]:
        try:
            yield from self._run_detectors()
        except InconclusiveError as error:
            self._progress = replace(self._progress, inconclusive_reason=error.reason)
        self._progress = replace(self._progress, are_detectors_finished=bool(self.state.test_alphas))
        for spec in self._get_specs(Phase.AFTER_VERDICT):
            yield from self._run_test_stage(spec, Phase.AFTER_VERDICT)
        # The verdict is final, so an `InconclusiveError` only skips the remaining estimators.
        with suppress(InconclusiveError):
            for estimator in () if self._progress.inconclusive_reason else ESTIMATORS:
                if result := (yield from self._run_stage(estimator(self.state))):
                    self._merge_result(result)

    def _run_detectors(self) -> Rounds[None]:
        for phase in (Phase.FAST, Phase.MEDIUM, Phase.SLOW, Phase.FINAL):
            for spec in self._get_specs(phase):
                yield from self._run_test_stage(spec, phase)
                yield from self._confirm_detections()
                if self.state.is_detected:
                    return

    def _run_test_stage(self, spec: TestSpec, phase: Phase) -> Rounds[None]:
        result = yield from self._run_stage(spec.stages[phase](self.state))
        if result and result.test and spec.comparison and self.state.baseline:
            # A change in any test sets the report's `changed`, so α is split among the compared tests.
            test_alpha = self.state.options.alpha / sum(map(has_comparison, self.state.options.tests))
            test = apply_comparison(spec.comparison, result.test, self.state.baseline.test(spec.name), test_alpha)
            result = replace(result, test=test)
        if result:
            self._merge_result(result)

    def _confirm_detections(self) -> Rounds[None]:
        """Run one confirmation check for all pending detections, since they share one stage's samples."""
        pending_results = self._get_pending_results()
        if pending_results and (confirmation := pending_results[0].confirmation):
            is_confirmed = yield from self._run_stage(confirmation.run_check())
            for result in pending_results:
                self._merge_result(
                    replace(result, confirmation=None) if is_confirmed else _mask_pending_detection(result)
                )

    def _run_stage(self, stage: Stage[T]) -> Rounds[T]:
        """Forward the rounds of `stage`, and merge the results that it publishes."""
        try:
            yielded_value = next(stage)
            while True:
                if isinstance(yielded_value, StageResult):
                    self._merge_result(yielded_value)
                    yielded_value = stage.send(())
                else:
                    yielded_value = stage.send((yield yielded_value))
        except StopIteration as stop_iteration:
            return stop_iteration.value

    def _merge_result(self, result: StageResult) -> None:
        if result.name in self.state.test_alphas:
            _validate_ruled_out_schemes(TESTS[result.name], result)
        # A stage may mutate its objects after publishing them.
        test, scheme = (model and model.model_copy(deep=True) for model in (result.test, result.scheme))
        result = replace(result, test=test, scheme=scheme)  # type: ignore[arg-type]
        self._progress = replace(self._progress, results={**self._progress.results, result.name: result})

    def _get_specs(self, phase: Phase) -> list[TestSpec]:
        return [TESTS[name] for name in self.state.options.tests if phase in TESTS[name].stages]

    def _get_pending_results(self) -> list[StageResult]:
        return [result for result in self._progress.results.values() if result.confirmation]

    def _assign_sample_numbers(self, samples: list[Sample]) -> list[Sample]:
        for number, sample in enumerate(samples, self.sample_count):
            sample.number = number
        return samples


def _mask_pending_detection(result: StageResult) -> StageResult:
    if not result.confirmation or not result.test:
        return result
    reason = result.confirmation.unconfirmed_reason
    test = TestResult(name=result.test.name, summary=reason.clause, details=result.test.details)
    return StageResult(result.name, test, reason.code)


def _validate_ruled_out_schemes(spec: TestSpec, result: StageResult) -> None:
    if result.outcome == "clear" and not result.ruled_out:
        raise ValueError(f"The test {spec.name} has the outcome 'clear' with an empty ruled_out.")
    if undeclared_schemes := {scheme_bound.scheme for scheme_bound in result.ruled_out} - set(spec.ruled_out_schemes):
        raise ValueError(
            f"The test {spec.name} rules out {sorted(undeclared_schemes)}, which its TestSpec does not declare."
        )
