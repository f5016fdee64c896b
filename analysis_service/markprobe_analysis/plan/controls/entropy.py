"""The entropy control.

A watermark requires sampling entropy, so no watermark can be ruled out on a deterministic target.
"""

from collections.abc import Sequence
from copy import deepcopy

from markprobe_analysis.methods.agreement import compute_bernoulli_log_ratio
from markprobe_analysis.plan.codes import ReasonCode
from markprobe_analysis.plan.sampling.choices import (
    ChoiceResponse,
    ChoiceSampler,
    build_tagged_requests,
    count_agreements,
)
from markprobe_analysis.plan.sampling.groups import create_group
from markprobe_analysis.plan.state import AuditState, Reason, Stage, StageResult
from markprobe_analysis.plan.text_parameters import ENTROPY
from markprobe_api.results.report import TestResult

NAME = "controls"
DETERMINISM_CLAUSE = "identical requests returned identical responses"


class EntropyControl:
    """Repeats recent requests exactly, once per audit."""

    def __init__(self, state: AuditState) -> None:
        self._sampler = state.get_instance(ChoiceSampler)
        self._is_random: bool | None = None
        self._equal_choice_count = self._compared_choice_count = 0

    @property
    def is_random(self) -> bool:
        """Whether `check_randomness` has finished and classified the target's sampling as random."""
        return bool(self._is_random)

    def check_randomness(self) -> Stage[bool]:
        """Return whether identical requests return different responses, by Wald's sequential test."""
        original_responses, request_count = list(self._sampler.recent_responses), 0
        while self._is_random is None and original_responses:
            indices = range(request_count, request_count + ENTROPY.round_request_count)
            batch = [original_responses[-1 - index % len(original_responses)] for index in indices]
            request_count += len(batch)
            repeated_responses = yield from self._sampler.request_choices([response.request for response in batch])
            for original_response, repeated_response in zip(batch, repeated_responses, strict=True):
                equal_choice_count, compared_choice_count = count_agreements(original_response, repeated_response)
                max_choice_count = ENTROPY.max_choices_per_response
                self._equal_choice_count += min(equal_choice_count, max_choice_count)
                self._compared_choice_count += min(compared_choice_count, max_choice_count)
            yield self._build_result()
            log_ratio = compute_bernoulli_log_ratio(
                self._equal_choice_count,
                self._compared_choice_count,
                ENTROPY.deterministic_agreement,
                ENTROPY.random_agreement,
            )
            # An incorrect classification as deterministic ends the audit, so its log threshold is doubled.
            is_decided = not -ENTROPY.log_threshold < log_ratio < 2 * ENTROPY.log_threshold
            if is_decided or request_count >= ENTROPY.max_request_count:
                self._is_random = log_ratio < 0
        return self.is_random

    def diagnose_determinism(self) -> Stage[Reason]:
        """Return why `check_randomness` failed, from single lines that are repeated, tagged or shifted."""
        sampler, agreement = self._sampler, self._equal_choice_count / max(self._compared_choice_count, 1)
        base_template_id = sampler.draw_base_template_id()
        groups = [
            create_group(sampler, index % 4, base_template_id, 2) for index in range(ENTROPY.diagnosis_request_count)
        ]
        requests = [sampler.build_request([group.build_line(0)]) for group in groups]
        tagged_requests, shifted_requests = build_tagged_requests(requests), deepcopy(requests)
        for shifted_request in shifted_requests:
            shifted_request.lines[0].suffix = shifted_request.lines[0].suffix[1:]
        responses = yield from sampler.request_choices([*requests, *requests, *tagged_requests, *shifted_requests])
        original_responses, *response_sets = (
            responses[start_index : start_index + len(groups)] for start_index in range(0, len(responses), len(groups))
        )
        repeated_agreement, tagged_agreement, shifted_agreement = (
            _estimate_agreement(original_responses, variant_responses) for variant_responses in response_sets
        )
        if repeated_agreement is not None and repeated_agreement < ENTROPY.deterministic_agreement:
            return Reason(
                ReasonCode.LOW_ENTROPY,
                f"the target has too little entropy for watermark detection: it repeated {agreement:.0%} of its "
                "choices; audit it at a higher --temperature",
            )
        if tagged_agreement is None or shifted_agreement is None:
            return Reason(
                ReasonCode.DETERMINISTIC_RESPONSES,
                f"{DETERMINISM_CLAUSE}, from greedy decoding, a pinned seed or a response cache; disable it and "
                "audit again",
            )
        if tagged_agreement < ENTROPY.max_cached_agreement:
            return Reason(
                ReasonCode.RESPONSE_CACHE,
                f"{DETERMINISM_CLAUSE} while responses to similar requests varied, which indicates a response "
                "cache; bypass the cache",
            )
        if shifted_agreement < ENTROPY.max_shifted_agreement:
            return Reason(
                ReasonCode.PINNED_SEED,
                f"{DETERMINISM_CLAUSE}, and choices depended on their position in the response. This indicates a "
                "pinned seed, though a fixed-sequence watermark with one key is indistinguishable. Remove the seed",
            )
        return Reason(
            ReasonCode.GREEDY_DECODING,
            f"{DETERMINISM_CLAUSE}, and so did similar requests. This indicates greedy decoding, where most "
            "watermarks have no effect. Gumbel sampling at a very low temperature can produce the same result. "
            "Enable sampling, as with --temperature 1",
        )

    def _build_result(self) -> StageResult:
        summary = (
            f"a repeated request gave the same choice {self._equal_choice_count} times in {self._compared_choice_count}"
        )
        statistic = self._equal_choice_count / max(self._compared_choice_count, 1)
        return StageResult(NAME, TestResult(name=NAME, statistic=statistic, outcome="described", summary=summary))


def _estimate_agreement(
    left_responses: Sequence[ChoiceResponse], right_responses: Sequence[ChoiceResponse]
) -> float | None:
    """Return the fraction of equal choices, or None if fewer than a quarter of the pairs were usable."""
    agreement_counts = [
        count_agreements(*response_pair) for response_pair in zip(left_responses, right_responses, strict=True)
    ]
    compared_choice_count = sum(pair_count for _, pair_count in agreement_counts)
    return (
        sum(equal_choice_count for equal_choice_count, _ in agreement_counts) / compared_choice_count
        if 4 * compared_choice_count >= len(left_responses)
        else None
    )
