"""Classifies a watermark's family from the responses to identical requests.

Gumbel sampling produces one word per key, and therefore two with a dual key. A tournament produces several words, one
of them dominant. A family is reported only if the word counts match it, since some schemes belong to no family.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from markprobe_analysis.methods.agreement import estimate_agreement
from markprobe_analysis.methods.intervals import estimate_mean
from markprobe_analysis.plan.codes import Measure
from markprobe_analysis.plan.sampling.choices import ChoiceSampler, build_tagged_requests
from markprobe_analysis.plan.sampling.groups import create_group
from markprobe_analysis.plan.state import Stage
from markprobe_analysis.plan.text_parameters import FAMILY, GROUPS
from markprobe_api.results.report import Estimate, SchemeFamily
from markprobe_api.v1.evidence_pb2 import WordChoices


class RepeatedRequest(NamedTuple):
    """A single-line request, and the counts of the words in its responses."""

    request: WordChoices
    word_counts: Counter[str]


class RepeatDesign:
    """Sets of single-line requests that differ in their last token only, each repeated several times."""

    def __init__(self, sampler: ChoiceSampler) -> None:
        self._sampler = sampler
        self._request_sets: list[list[RepeatedRequest]] = []

    def identify_family(self) -> Stage[SchemeFamily]:
        """Return `gumbel`, `tournament` or `unknown`."""
        yield from self._add_requests()
        if (diversity_loss := self.estimate_diversity_loss()) and diversity_loss.value < FAMILY.max_weak_diversity_loss:
            return "unknown"
        yield from self._add_requests()
        if not (diversity_loss := self.estimate_diversity_loss()):
            return "unknown"
        min_diversity_loss = np.interp(
            self._between_agreement, FAMILY.between_context_agreements, FAMILY.min_strong_diversity_losses
        )
        varying_requests = sorted(
            (repeated_request for repeated_request in self._requests if len(repeated_request.word_counts) > 1),
            key=_compute_top_word_fraction,
        )
        if not varying_requests:
            return "gumbel" if (yield from self._check_agreement_without_cache()) else "unknown"
        remaining_request_count = FAMILY.max_request_count - FAMILY.repeat_count * len(self._requests)
        resampled_requests = varying_requests[: FAMILY.max_resampled_request_count]
        yield from self._repeat_requests(resampled_requests, remaining_request_count // len(resampled_requests))
        # Batching occasionally changes a choice, so a single third word is insufficient evidence of a tournament.
        if extra_word_count := sum(
            max(len(repeated_request.word_counts) - 2, 0) for repeated_request in varying_requests
        ):
            return "tournament" if extra_word_count > 1 and diversity_loss.value >= min_diversity_loss else "unknown"
        return "gumbel" if len(resampled_requests) >= FAMILY.min_resampled_request_count else "unknown"

    def estimate_diversity_loss(self) -> Estimate | None:
        """Return the relative reduction in disagreement within one request, compared with different contexts."""
        count_vectors = [
            np.array([*repeated_request.word_counts.values()])
            for repeated_request in self._requests
            if repeated_request.word_counts.total() > 1
        ]
        within_agreement = estimate_mean(
            [
                word_counts @ (word_counts - 1) / (word_counts.sum() * (word_counts.sum() - 1))
                for word_counts in count_vectors
            ]
        )
        between_agreement = self._between_agreement
        if not within_agreement or between_agreement > FAMILY.max_between_context_agreement:
            return None
        value, low, high = np.clip(
            (np.array([within_agreement.value, within_agreement.low, within_agreement.high]) - between_agreement)
            / (1 - between_agreement),
            0,
            1,
        )
        return Estimate(value=value, low=low, high=high, measure=Measure.CHOICE_DIVERSITY_LOSS)

    @property
    def _requests(self) -> list[RepeatedRequest]:
        return [repeated_request for requests in self._request_sets for repeated_request in requests]

    @property
    def _between_agreement(self) -> float:
        estimates = []
        for requests in self._request_sets:
            words = sorted({word for repeated_request in requests for word in repeated_request.word_counts})
            word_counts = np.array(
                [[repeated_request.word_counts[word] for word in words] for repeated_request in requests], np.intp
            )
            estimates.append(estimate_agreement(word_counts))
        return float(np.mean([estimate.between_contexts for estimate in estimates if estimate] or [1]))

    def _add_requests(self) -> Stage[None]:
        sampler, new_requests = self._sampler, []
        for _ in range(FAMILY.request_count // GROUPS.level_count):
            group = create_group(sampler, len(self._request_sets), sampler.draw_base_template_id(), 1)
            requests = [sampler.build_request([group.build_line(index)]) for index in range(GROUPS.level_count)]
            for request in requests:
                request.example_seed = requests[0].example_seed
            self._request_sets.append([RepeatedRequest(request, Counter()) for request in requests])
            new_requests += self._request_sets[-1]
        yield from self._repeat_requests(new_requests, FAMILY.repeat_count)

    def _repeat_requests(self, requests: Sequence[RepeatedRequest], repeat_count: int) -> Stage[None]:
        batch = [*requests] * repeat_count
        responses = yield from self._sampler.request_choices([repeated_request.request for repeated_request in batch])
        for repeated_request, response in zip(batch, responses, strict=True):
            repeated_request.word_counts.update(choice.word for choice in response.choices)

    def _check_agreement_without_cache(self) -> Stage[bool]:
        """Return whether words recur with a new tag, as under Gumbel sampling and not under a response cache."""
        original_requests = [repeated_request for repeated_request in self._requests if repeated_request.word_counts]
        tagged_requests = build_tagged_requests([repeated_request.request for repeated_request in original_requests])
        responses = yield from self._sampler.request_choices(tagged_requests)
        pairs = zip(original_requests, responses, strict=True)
        match_flags = [
            choice.word in repeated_request.word_counts
            for repeated_request, response in pairs
            for choice in response.choices
        ]
        return len(match_flags) >= FAMILY.request_count and np.mean(match_flags).item() >= FAMILY.min_tagged_agreement


def _compute_top_word_fraction(request: RepeatedRequest) -> float:
    return max(request.word_counts.values()) / request.word_counts.total()
