"""The server side of one `StreamEvidence` call: issues rounds, enforces the budget and stores observations."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from prometheus_client import Counter

from markprobe_analysis.budget import describe_exceeded_limit, get_charged_token_counts
from markprobe_analysis.evaluator import AuditEvaluator
from markprobe_analysis.store import Store
from markprobe_api import limits
from markprobe_api.errors import UnusableError, UsageError
from markprobe_api.rpc.server import log
from markprobe_api.v1 import analysis_pb2 as pb
from markprobe_api.v1.audit_pb2 import Usage
from markprobe_api.v1.evidence_pb2 import Observation

OBSERVATION_COUNTER = Counter("markprobe_observations", "Observations stored.")
EVIDENCE_BYTE_COUNTER = Counter("markprobe_evidence_bytes", "Total size of the stored observations.")
VERDICT_COUNTER = Counter("markprobe_verdicts", "Finished audits.", ["verdict"])


class EvidenceSession:
    """The in-memory state of an open audit. Any error ends the session; the next session is rebuilt from the store."""

    def __init__(self, store: Store, open_request: pb.Open) -> None:
        audit = store.get_audit(open_request.id).audit
        if open_request.fingerprint != audit.target.fingerprint:
            raise UsageError(
                f"Audit {audit.id} was created with another target or other settings; "
                "resume it with the original target and settings."
            )
        self._writer = store.acquire_writer(audit.id)
        # An older session could write until `acquire_writer` returned, so the audit is read again.
        self.audit, self._charge, _ = store.get_audit(audit.id)
        self._has_untrusted_usage = False
        self._max_stored_token_counts = (0, 0)
        """The maximum input and output charges of earlier runs. Reset by this run's first response."""
        self._evaluator = AuditEvaluator(self.audit, self._track_stored_usage(store.read_evidence(audit.id)))
        self._reservations: dict[int, pb.Attempt] = {}
        """The attempts in flight, by sample number."""
        self._has_saved_progress = False
        log.info("audit opened", id=audit.id, samples_done=self._evaluator.observed_sample_count)

    def handle_request(self, request: pb.StreamEvidenceRequest) -> pb.StreamEvidenceResponse:
        """Apply `request`, and commit its effect to the store before returning."""
        response = pb.StreamEvidenceResponse()
        match request.WhichOneof("step"):
            case "next":
                self._advance_round()
                response.samples.extend(self._evaluator.get_pending_samples())
            case "reserve":
                response.granted, response.cap = self._reserve_attempts(request.reserve.attempts)
            case "release":
                self._release_attempts(request.release.spent)
            case "submit":
                self._add_observations(request.submit.observations)
            case "stop":
                self.audit.stopped = request.stop.reason[: limits.MAX_LABEL_CHARACTERS]
                self.audit.budget_exhausted = request.stop.budget_exhausted
                self._save_progress({})
            case _:
                raise UsageError("After `open`, each request must set next, reserve, release, submit or stop.")
        response.progress.CopyFrom(self.get_progress())
        return response

    def get_progress(self) -> pb.Progress:
        """Return the current experiment and the counts of observed and scheduled samples."""
        scheduler = self._evaluator.scheduler
        return pb.Progress(
            experiment=str(scheduler.current_round[0].WhichOneof("experiment")) if scheduler.current_round else "",
            samples_done=self._evaluator.observed_sample_count,
            samples_planned=scheduler.sample_count + len(scheduler.current_round),
        )

    def _advance_round(self) -> None:
        self.audit.stopped, self.audit.budget_exhausted = "", False
        if self._evaluator.advance_round() or not self._has_saved_progress:
            self._save_progress({})
        if self._evaluator.error_message:
            raise UnusableError(self._evaluator.error_message)

    def _track_stored_usage(self, observations: Iterable[Observation]) -> Iterator[Observation]:
        for observation in observations:
            input_tokens, output_tokens = get_charged_token_counts(observation.usage)
            max_input_tokens, max_output_tokens = self._max_stored_token_counts
            self._max_stored_token_counts = max(max_input_tokens, input_tokens), max(max_output_tokens, output_tokens)
            self._has_untrusted_usage |= bool(observation.usage.max_output_tokens)
            yield observation

    def _reserve_attempts(self, attempts: Sequence[pb.Attempt]) -> tuple[int, str]:
        """Return the number of leading `attempts` that were reserved, and a description of any exceeded limit."""
        granted_count, exceeded_limit, target = 0, None, self.audit.target
        in_flight_count = len(self._reservations.keys() - {attempt.number for attempt in attempts})
        with self._writer.begin_reservation() as (shared_budget, save_charge):
            for attempt in attempts:
                charge = self._charge.add_usage(1, attempt.input_tokens, attempt.output_tokens)
                token_margins = (0, 0) if target.local else self._get_token_margins(attempt, in_flight_count)
                required_charge = charge.add_usage(0, *token_margins)
                if shared_budget:
                    exceeded_limit = shared_budget.describe_exceeded_limit(required_charge, target)
                exceeded_limit = exceeded_limit or describe_exceeded_limit(
                    required_charge, self.audit.caps, target, is_upper_bound=self._has_untrusted_usage
                )
                if exceeded_limit:
                    break
                # This overwrites any earlier reservation for the sample, which therefore remains charged.
                self._charge, self._reservations[attempt.number] = charge, attempt
                granted_count += 1
            save_charge(self._charge, self._get_in_flight_margin())
        return granted_count, exceeded_limit or ""

    def _get_token_margins(self, attempt: pb.Attempt, in_flight_count: int) -> tuple[int, int]:
        """Return the input and output tokens that must remain in the budget after `attempt`. They are not charged.

        Any response may be the first to exceed its requested length, so concurrency drops to 1 near a budget limit.
        After a resume, estimates exclude the hidden prompt and the overrun, so the margin uses the stored responses.
        """
        max_input_tokens, max_output_tokens = self._max_stored_token_counts
        return (
            max_input_tokens if max_input_tokens > attempt.input_tokens else 0,
            max(0, max_output_tokens - attempt.output_tokens) + in_flight_count * limits.OVERRUN_TOKENS,
        )

    def _get_in_flight_margin(self) -> int:
        """Return the tokens that the other audits of a group must reserve for overruns of this audit's requests."""
        if self.audit.target.local or self.audit.stopped:
            return 0
        return len(self._reservations) * limits.OVERRUN_TOKENS

    def _reconcile_reservation(self, sample_number: int, usage: Usage) -> None:
        """Replace the sample's worst-case reservation with its actual usage, or with that usage's upper bound."""
        charged_tokens = get_charged_token_counts(usage)
        if max(charged_tokens) >= 2**32:
            raise UsageError(
                f"The token counts of sample {sample_number} must be below 2**32, got {max(charged_tokens):,}."
            )
        if attempt := self._reservations.pop(sample_number, None):
            self._charge = self._charge.add_usage(-1, -attempt.input_tokens, -attempt.output_tokens)
        self._charge = self._charge.add_usage(1, *charged_tokens)
        if usage.requests:
            self._max_stored_token_counts = (0, 0)
            self._has_untrusted_usage |= bool(usage.max_output_tokens)

    def _release_attempts(self, usage_by_sample: Mapping[int, Usage]) -> None:
        for sample_number in usage_by_sample.keys() & self._reservations.keys():
            usage = usage_by_sample[sample_number]
            self._reconcile_reservation(sample_number, usage)
            if usage.requests:
                discarded_usage = self.audit.discarded[sample_number]
                discarded_usage.requests += 1
                discarded_usage.input_tokens += usage.input_tokens
                discarded_usage.output_tokens += usage.output_tokens
        self._save_progress({})

    def _add_observations(self, observations: Sequence[Observation]) -> None:
        serialized_observations = {}
        for observation in observations:
            if (serialized_observation := self._evaluator.add_observation(observation)) is None:
                continue
            serialized_observations[observation.number] = serialized_observation
            if observation.usage.requests:
                self._reconcile_reservation(observation.number, observation.usage)
        if serialized_observations:
            self.audit.update_time.GetCurrentTime()
            self._save_progress(serialized_observations)
            OBSERVATION_COUNTER.inc(len(serialized_observations))
            EVIDENCE_BYTE_COUNTER.inc(sum(map(len, serialized_observations.values())))

    def _save_progress(self, serialized_observations: dict[int, bytes]) -> None:
        report = self._evaluator.build_report()
        self._writer.save_progress(
            self.audit, report, self._charge, self._get_in_flight_margin(), serialized_observations
        )
        self._has_saved_progress = True
        if report.finished:
            VERDICT_COUNTER.labels(report.verdict).inc()
            log.info("audit finished", id=report.id, verdict=report.verdict, requests=report.usage.requests)
