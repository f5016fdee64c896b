"""Runs an audit's rounds. Each call reserves budget, queries the target and submits the observations."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from prometheus_client import Counter, Histogram

from markprobe_api import limits
from markprobe_api.errors import MarkprobeError, TargetError, UsageError, format_as_clause
from markprobe_api.v1 import analysis_pb2 as pb
from markprobe_api.v1.audit_pb2 import AuditOptions, Usage
from markprobe_api.v1.evidence_pb2 import OUTCOME_FAILED, Observation, Sample
from markprobe_probe import experiments, retries
from markprobe_probe.arms import AuditArms, attribute_errors_to_reference
from markprobe_probe.evidence_stream import EvidenceStream
from markprobe_probe.experiments.base import ExperimentContext, ProbeRequest
from markprobe_probe.targets.base import LogitsPrompt, Prompt, Response, Target, TransientError
from markprobe_probe.targets.usage import get_max_prompt_tokens

MAX_CONSECUTIVE_FAILURES = 3
MAX_ATTEMPT_TOKENS = 2**32 - 1
"""The maximum of `Attempt.input_tokens` and `Attempt.output_tokens`."""

REQUEST_COUNTER = Counter("markprobe_target_requests", "Requests to targets.", ["result"])
TOKEN_COUNTER = Counter("markprobe_target_tokens", "Tokens of successful requests.", ["kind"])
CALL_DURATION = Histogram("markprobe_target_call_seconds", "The duration of calls to targets.")


class ArmState:
    """The target or the reference, with its concurrency limit and failure state for this run."""

    def __init__(self, target: Target, name: str) -> None:
        self.target, self.name = target, name
        self.call_semaphore = asyncio.Semaphore(target.concurrency)
        self.is_usage_known = target.is_local
        self.has_responded = False
        self.consecutive_failure_count = 0
        self.failed_observations: list[Observation] = []


class Job(NamedTuple):
    """A sample, the request built from it, and the arm that receives it."""

    sample: Sample
    probe_request: ProbeRequest
    arm: ArmState


class AuditRunner:
    """Executes one run of one audit."""

    def __init__(self, arms: AuditArms, stream: EvidenceStream, on_progress: Callable[[pb.Progress], None]) -> None:
        self._stream, self._on_progress, self._fingerprint = stream, on_progress, arms.info.fingerprint
        self._arms = [ArmState(arms.target, "target")]
        """Indexed by `Sample.reference`."""
        if arms.reference:
            self._arms.append(ArmState(arms.reference, "reference"))
        self._pending_jobs: deque[Job] = deque()
        self._call_count = 0
        self._limit_message = ""

    async def run_audit(self, audit_id: str) -> None:
        """Run rounds until the plan finishes, a budget limit is reached or an arm fails."""
        open_response = await self._stream.send_step(open=pb.Open(id=audit_id, fingerprint=self._fingerprint))
        try:
            while samples := (step_response := await self._stream.send_step(next=pb.Next())).samples:
                self._on_progress(step_response.progress)
                self._pending_jobs.extend(self._build_job(sample, open_response.options) for sample in samples)
                if not await self._run_round(step_response.progress.samples_done):
                    await self._stream.send_step(stop=pb.Stop(reason=self._limit_message, budget_exhausted=True))
                    return
        except MarkprobeError as error:
            with suppress(MarkprobeError):
                await self._stream.send_step(stop=pb.Stop(reason=format_as_clause(error)))
            raise

    def _build_job(self, sample: Sample, options: AuditOptions) -> Job:
        if sample.reference and len(self._arms) == 1:
            raise UsageError("The audit requests a sample from a reference, but the target has none.")
        arm = self._arms[sample.reference]
        context = ExperimentContext(options, arm.target.is_chat, arm.target.context_text)
        return Job(sample, experiments.build_probe_request(sample, context), arm)

    async def _run_round(self, previous_sample_count: int) -> bool:
        # Near a limit, reservations of in-flight calls can exclude jobs that fit the budget after those calls complete.
        while self._pending_jobs:
            call_count = self._call_count
            await self._run_workers()
            if self._call_count == call_count:
                return False
        # Failures are submitted only at the end of a round, so a resumed run retries the samples of an outage.
        for arm in self._arms:
            if arm.failed_observations and not (arm.has_responded or previous_sample_count):
                raise _create_failure_error(arm, arm.failed_observations[-1].text)
        for arm in self._arms:
            if failed_observations := arm.failed_observations:
                arm.failed_observations = []
                await self._submit_observations(failed_observations)
        return True

    async def _run_workers(self) -> None:
        # Only a response reveals an injected prompt or an ignored `max_tokens`, so an arm's first call is serial.
        arms = {job.arm for job in self._pending_jobs}
        await self._run_worker(is_stop_condition_met=lambda: all(arm.is_usage_known for arm in arms))
        if not all(arm.is_usage_known for arm in arms):
            return
        try:
            async with asyncio.TaskGroup() as task_group:
                for _ in range(max(arm.target.concurrency for arm in arms)):
                    task_group.create_task(self._run_worker())
        except ExceptionGroup as error_group:
            raise error_group.exceptions[0] from error_group.exceptions[0].__cause__

    async def _run_worker(self, is_stop_condition_met: Callable[[], bool] = lambda: False) -> None:
        while not is_stop_condition_met() and (jobs := self._dequeue_batch()):
            arm = jobs[0].arm
            try:
                async with arm.call_semaphore:
                    retry_policy = retries.create_retry_policy(partial(attrgetter("has_responded"), arm))
                    responses: list[Response] = await retry_policy(self._attempt_batch, jobs)
            except TransientError as error:
                self._record_failure(jobs, error)
                continue
            if not jobs:
                return
            arm.has_responded, arm.consecutive_failure_count = True, 0
            await self._submit_observations(
                [_build_observation(job, response) for job, response in zip(jobs, responses, strict=True)]
            )

    def _dequeue_batch(self) -> list[Job]:
        """Remove and return the jobs of the next call, which all have the same arm and request type."""
        if not self._pending_jobs:
            return []
        jobs = [first_job := self._pending_jobs.popleft()]
        skipped_jobs: list[Job] = []
        while self._pending_jobs and len(jobs) < first_job.arm.target.batch_size:
            job = self._pending_jobs.popleft()
            is_compatible = job.arm is first_job.arm and type(job.probe_request.request) is type(
                first_job.probe_request.request
            )
            (jobs if is_compatible else skipped_jobs).append(job)
        self._pending_jobs.extendleft(reversed(skipped_jobs))
        return jobs

    async def _attempt_batch(self, jobs: list[Job]) -> list[Response]:
        """Attempt the jobs that fit the budget once, and move the remaining `jobs` to `_pending_jobs`."""
        arm = jobs[0].arm
        extra_output_tokens = arm.target.extra_output_tokens
        attempts = [_build_reservation(job) for job in jobs]
        reserve_response = await self._stream.send_step(reserve=pb.Reserve(attempts=attempts))
        self._pending_jobs.extendleft(reversed(jobs[reserve_response.granted :]))
        del jobs[reserve_response.granted :]
        self._limit_message = reserve_response.cap or self._limit_message
        if not jobs:
            return []
        self._call_count += 1
        requests: list[Any] = [job.probe_request.request for job in jobs]
        if isinstance(requests[0], LogitsPrompt):
            pending_call = arm.target.compute_logits(requests)
        else:
            pending_call = arm.target.generate_responses(
                [replace(request, reserved_extra_tokens=extra_output_tokens) for request in requests]
            )
        try:
            with CALL_DURATION.time():
                responses = await pending_call
        except TransientError as error:
            REQUEST_COUNTER.labels("failed").inc(len(jobs))
            usage_by_sample = {attempt.number: _get_failure_usage(attempt, error) for attempt in attempts[: len(jobs)]}
            await self._stream.send_step(release=pb.Release(spent=usage_by_sample))
            raise
        except TargetError:
            REQUEST_COUNTER.labels("failed").inc(len(jobs))
            with attribute_errors_to_reference() if jobs[0].sample.reference else nullcontext():
                raise
        arm.is_usage_known |= any(response.input_tokens for response in responses)
        REQUEST_COUNTER.labels("answered").inc(len(jobs))
        TOKEN_COUNTER.labels("input").inc(sum(response.input_tokens for response in responses))
        TOKEN_COUNTER.labels("output").inc(sum(response.output_tokens for response in responses))
        return responses

    def _record_failure(self, jobs: Sequence[Job], error: TransientError) -> None:
        arm = jobs[0].arm
        if (error.retry_after_seconds or 0) > retries.MAX_RETRY_AFTER_SECONDS:
            raise TargetError(
                f"The {arm.name} requested a retry delay of {error.retry_after_seconds:,.0f} seconds; "
                "resume the audit later."
            )
        arm.consecutive_failure_count += 1
        # A failed batch indicates a server fault, not an invalid sample.
        if arm.consecutive_failure_count >= MAX_CONSECUTIVE_FAILURES or arm.target.batch_size > 1:
            raise _create_failure_error(arm, error) from error
        text = str(error)[: experiments.MAX_STORED_CHARACTERS]
        arm.failed_observations += [
            Observation(number=job.sample.number, outcome=OUTCOME_FAILED, text=text) for job in jobs
        ]

    async def _submit_observations(self, observations: Sequence[Observation]) -> None:
        max_bytes = max(len(observation.logits.data) or observation.ByteSize() for observation in observations)
        chunk_size = max(1, limits.MAX_MESSAGE_BYTES // 4 // (max_bytes + 1))
        for start_index in range(0, len(observations), chunk_size):
            try:
                # A dict initializes the field in place, whereas a `Submit` message would be one more copy.
                step_response = await self._stream.send_step(
                    submit={"observations": observations[start_index : start_index + chunk_size]}
                )
            except UsageError as error:
                raise TargetError(f"The target's response was rejected: {format_as_clause(error)}.") from None
            self._on_progress(step_response.progress)


def _build_reservation(job: Job) -> pb.Attempt:
    request, target = job.probe_request.request, job.arm.target
    if isinstance(request, Prompt):
        texts, max_tokens = [message["content"] for message in request.messages], request.max_tokens
    else:
        texts, max_tokens = [request.prefix, request.suffix], 0
    return pb.Attempt(
        number=job.sample.number,
        input_tokens=min(get_max_prompt_tokens(texts) + target.extra_input_tokens, MAX_ATTEMPT_TOKENS),
        output_tokens=min(max(max_tokens + target.extra_output_tokens, target.min_output_tokens), MAX_ATTEMPT_TOKENS),
    )


def _build_observation(job: Job, response: Response) -> Observation:
    observation = experiments.build_observation(job.sample, job.probe_request, response)
    observation.usage.CopyFrom(_get_usage(response))
    return observation


def _get_usage(response: Response) -> Usage:
    return Usage(
        requests=1,
        input_tokens=response.input_tokens,
        output_tokens=response.output_tokens,
        max_input_tokens=response.max_input_tokens,
        max_output_tokens=response.max_output_tokens,
    )


def _get_failure_usage(attempt: pb.Attempt, error: TransientError) -> Usage:
    """Return the charge for a failed attempt: the entire reservation, unless its usage is known."""
    if error.discarded_response:
        return _get_usage(error.discarded_response)
    if error.is_billed:
        return Usage(max_input_tokens=attempt.input_tokens, max_output_tokens=attempt.output_tokens)
    return Usage()


def _create_failure_error(arm: ArmState, cause: object) -> TargetError:
    return TargetError(f"The {arm.name} failed repeatedly: {format_as_clause(cause)}.")
