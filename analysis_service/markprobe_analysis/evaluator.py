"""Evaluates an audit's evidence. The report is a pure function of the audit's record and its observations."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable
from datetime import UTC
from typing import Any

from markprobe_analysis import plan
from markprobe_analysis.baseline import explain_incomparable_strength, find_baseline_rejection
from markprobe_analysis.budget import compute_cost
from markprobe_analysis.method import build_example, describe_method, get_example_priority
from markprobe_analysis.plan.codes import ReasonCode
from markprobe_analysis.plan.state import Reason
from markprobe_analysis.validation import validate_observation
from markprobe_api import limits
from markprobe_api.errors import TargetError, UsageError, format_as_clause
from markprobe_api.results.gate import attach_expectation
from markprobe_api.results.report import Report, ResponseSummary, Usage, UsageCounts
from markprobe_api.v1.analysis_pb2 import Audit
from markprobe_api.v1.audit_pb2 import ACCESS_LOGPROBS, ACCESS_TEXT, Access
from markprobe_api.v1.evidence_pb2 import OUTCOME_OK, Observation, Outcome, Sample

MAX_EXAMPLE_COUNT = 5
MAX_REPORTED_NAME_COUNT = 50
UNFINISHED_REASON = "the audit is still running or was interrupted, and can be resumed"


def evaluate_evidence(audit: Audit, observations: Iterable[Observation]) -> Report:
    """Return the report on `observations`, which must be in sample order."""
    return AuditEvaluator(audit, observations).build_report()


def validate_plan_version(audit: Audit) -> None:
    """Raise `UsageError` unless the current plan can replay and continue `audit`."""
    if audit.plan_version != plan.VERSION:
        raise UsageError(
            f"Audit {audit.id} was started by markprobe {audit.version} with plan version {audit.plan_version}, and "
            f"resuming it requires that version; this markprobe has plan version {plan.VERSION}. Start a new audit; "
            f"`markprobe show {audit.id}` still prints its partial results."
        )


class AuditEvaluator:
    """Passes each complete round of observations to the scheduler, and retains only the current round."""

    def __init__(self, audit: Audit, observations: Iterable[Observation] = ()) -> None:
        validate_plan_version(audit)
        self.audit = audit
        self._baseline = Report.model_validate_json(audit.baseline_json) if audit.baseline_json else None
        self.scheduler = plan.Scheduler(audit.options, audit.target, self._baseline)
        self.error_message: str | None = None
        """The message of the `TargetError` that ended the audit, if a stage raised one."""
        self._round_observations: dict[int, Observation] = {}
        self._round_digests: dict[int, bytes] = {}
        self._evidence_hash = hashlib.sha256()
        self._vocabulary_size: int | None = None
        self._usage_counts: Counter[str] = Counter()
        self._usage_to_verdict: UsageCounts | None = None
        self._outcome_counts: Counter[str] = Counter()
        self._model_counts: Counter[str] = Counter()
        self._provider_counts: Counter[str] = Counter()
        self._example_texts: dict[int, str] = {}
        self._example_observation: Observation | None = None
        self._has_requested_logprobs = self._has_received_logprobs = False
        for observation in observations:
            self.add_observation(observation)
            self.advance_round()

    @property
    def observed_sample_count(self) -> int:
        """The number of samples that have an observation."""
        return self.scheduler.sample_count + len(self._round_observations)

    def get_pending_samples(self) -> list[Sample]:
        """Return the samples of the current round that have no observation."""
        return [sample for sample in self.scheduler.current_round if sample.number not in self._round_observations]

    def add_observation(self, observation: Observation) -> bytes | None:
        """Validate and count `observation`. Returns its serialized bytes, or None if it is a duplicate."""
        sample_number, round_index = observation.number, observation.number - self.scheduler.sample_count
        if round_index < 0 or sample_number in self._round_observations:
            return None
        if round_index >= len(self.scheduler.current_round):
            raise UsageError(f"Sample {sample_number} is not in the current round.")
        sample = self.scheduler.current_round[round_index]
        self._vocabulary_size = validate_observation(observation, sample, self._vocabulary_size)
        serialized_observation = observation.SerializeToString(deterministic=True)
        self._round_observations[sample_number], self._round_digests[sample_number] = (
            observation,
            hashlib.sha256(serialized_observation).digest(),
        )
        self._usage_counts.update(_get_usage_counts(observation, sample))
        self._outcome_counts[Outcome.Name(observation.outcome).removeprefix("OUTCOME_").lower()] += 1
        self._model_counts.update(filter(None, [observation.model[: limits.MAX_LABEL_CHARACTERS]]))
        self._provider_counts.update(filter(None, [observation.provider[: limits.MAX_LABEL_CHARACTERS]]))
        self._has_requested_logprobs |= sample.word_choices.logprobs or sample.HasField("numbers")
        self._has_received_logprobs |= bool(observation.followers) or any(
            choice.candidates for choice in observation.choices
        )
        if observation.prompt:
            example_candidates = observation, self._example_observation or observation
            self._example_observation = min(example_candidates, key=get_example_priority)
        if observation.text.strip():
            self._example_texts = dict(
                sorted({**self._example_texts, sample_number: observation.text}.items())[:MAX_EXAMPLE_COUNT]
            )
        return serialized_observation

    def advance_round(self) -> bool:
        """If the current round is complete, evaluate it, compute the next round and return True."""
        samples = self.scheduler.current_round
        if not samples or len(self._round_observations) < len(samples):
            return False
        observations = [self._round_observations[sample.number] for sample in samples]
        try:
            self.scheduler.advance_round(observations)
        except TargetError as error:
            self.error_message, self.scheduler.current_round = str(error), []
            if self.audit.options.save_baseline:
                self.error_message += " The audit is not saved as a baseline; any existing baseline is unchanged."
        self._evidence_hash, self._round_observations, self._round_digests = self._compute_evidence_hash(), {}, {}
        if self._usage_to_verdict is None and self.scheduler.sample_count_at_verdict is not None:
            self._usage_to_verdict = UsageCounts(
                **self._sum_usage(end_sample_number=self.scheduler.sample_count_at_verdict)
            )
        return True

    def build_report(self) -> Report:
        """Return the results of the complete rounds, with the usage of all observations."""
        audit, progress, usage = self.audit, self.scheduler.progress, self._sum_usage()
        is_finished = not (self.scheduler.current_round or self.error_message)
        conclusion = plan.build_conclusion(
            self.scheduler.state, progress, None if is_finished else self._get_stop_reason()
        )
        cost = compute_cost(audit.target, usage["input_tokens"], usage["output_tokens"])
        report = Report(
            id=audit.id,
            target=audit.target.name,
            finished=is_finished,
            verdict=conclusion.verdict,
            verdict_sought=bool(self.scheduler.state.test_alphas),
            reason=conclusion.reason,
            reason_code=conclusion.reason_code,
            ruled_out=conclusion.ruled_out,
            not_ruled_out=conclusion.not_ruled_out,
            p_value=conclusion.p_value,
            alpha=audit.options.alpha,
            strength=progress.strength,
            relative_strength=conclusion.relative_strength,
            min_strength=audit.options.min_strength if audit.options.HasField("min_strength") else None,
            strong_enough=conclusion.strong_enough,
            variety_lost=progress.diversity_loss,
            changed=conclusion.changed,
            scheme=progress.scheme,
            tests=progress.tests,
            usage=Usage(**usage, to_verdict=self._usage_to_verdict, cost=cost),
            replies=ResponseSummary(
                outcomes=dict(sorted(self._outcome_counts.items())),
                models=_select_most_common(self._model_counts),
                providers=_select_most_common(self._provider_counts),
                examples=list(self._example_texts.values()),
            ),
            method=describe_method(progress.tests),
            example=build_example(self._example_observation) if self._example_observation else None,
            request_sha256=audit.target.request_sha256 or None,
            access=Access.Name(self._get_obtained_access()).removeprefix("ACCESS_").lower(),  # type: ignore[arg-type]
            seed=audit.options.seed,
            settings=dict(sorted(audit.target.settings.items())),
            labels=dict(sorted(audit.options.labels.items())),
            baseline=audit.options.baseline or None,
            created=audit.create_time.ToDatetime(UTC),
            updated=audit.update_time.ToDatetime(UTC),
            version=audit.version,
            plan_version=audit.plan_version,
            evidence_sha256=self._compute_evidence_hash().hexdigest(),
        )
        if is_finished:
            self._apply_baseline_rules(report)
        return attach_expectation(report, audit.expect)

    def _get_stop_reason(self) -> Reason:
        if self.error_message:
            return Reason(ReasonCode.UNUSABLE_RESPONSES, format_as_clause(self.error_message))
        reason_code = ReasonCode.BUDGET_EXHAUSTED if self.audit.budget_exhausted else ReasonCode.UNFINISHED
        return Reason(reason_code, self.audit.stopped or UNFINISHED_REASON)

    def _apply_baseline_rules(self, report: Report) -> None:
        baseline = self._baseline
        if baseline and report.min_strength and (explanation := explain_incomparable_strength(report, baseline)):
            report.reason, report.strong_enough = f"{report.reason} {explanation}", None
        if self.audit.options.save_baseline:
            report.baseline_rejection = find_baseline_rejection(report, self.audit.expect or None)

    def _get_obtained_access(self) -> Access.ValueType:
        """Return the target's declared access, or text access if requested log-probabilities were never returned."""
        access = self.audit.target.access
        is_missing_logprobs = self._has_requested_logprobs and not self._has_received_logprobs
        return ACCESS_TEXT if access == ACCESS_LOGPROBS and is_missing_logprobs else access

    def _sum_usage(self, end_sample_number: float = math.inf) -> Counter[str]:
        """Return the usage of all observations, plus discarded responses to samples below `end_sample_number`."""
        total_usage = self._usage_counts.copy()
        for sample_number, usage in self.audit.discarded.items():
            if sample_number < end_sample_number:
                total_usage.update({field.name: count for field, count in usage.ListFields()})
        return total_usage

    def _compute_evidence_hash(self) -> Any:
        """Return the SHA-256 of the per-observation SHA-256 digests, in sample order."""
        evidence_hash = self._evidence_hash.copy()
        evidence_hash.update(
            b"".join(self._round_digests[sample_number] for sample_number in sorted(self._round_digests))
        )
        return evidence_hash


def _select_most_common(name_counts: Counter[str]) -> dict[str, int]:
    return dict(
        sorted(name_counts.items(), key=lambda name_and_count: (-name_and_count[1], name_and_count[0]))[
            :MAX_REPORTED_NAME_COUNT
        ]
    )


def _get_usage_counts(observation: Observation, sample: Sample) -> dict[str, int]:
    is_word_list = sample.HasField("openings") and observation.outcome == OUTCOME_OK
    return {
        "requests": observation.usage.requests,
        "input_tokens": observation.usage.input_tokens,
        "output_tokens": observation.usage.output_tokens,
        "choices": len(observation.choices) + is_word_list,
    }
