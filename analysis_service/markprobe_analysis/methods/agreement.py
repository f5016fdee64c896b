"""Estimates the probability that two word choices are equal, within one context and between contexts."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class AgreementResult(NamedTuple):
    """Unbiased estimates of collision probabilities (Simpson, 1949)."""

    within_context: float
    between_contexts: float


def estimate_agreement(word_counts: NDArray[np.integer]) -> AgreementResult | None:
    """Return the fractions of pairs with equal words in `word_counts` of shape [contexts, words].

    Both fractions have equal means under the null hypothesis that all contexts have one word distribution. The result
    is None if there is no pair within a context, or none between contexts.
    """
    within_pair_count, within_match_count = _count_pairs(word_counts.sum(1)), _count_pairs(word_counts)
    between_pair_count, between_match_count = (
        _count_pairs(word_counts.sum()) - within_pair_count,
        _count_pairs(word_counts.sum(0)) - within_match_count,
    )
    if not within_pair_count or not between_pair_count:
        return None
    return AgreementResult(within_match_count / within_pair_count, between_match_count / between_pair_count)


def compute_bernoulli_log_ratio(
    success_count: float, trial_count: int, high_probability: float, low_probability: float
) -> float:
    """Return the log likelihood ratio of `high_probability` to `low_probability` of success (Wald, 1945)."""
    failure_count = trial_count - success_count
    return success_count * math.log(high_probability / low_probability) + failure_count * math.log(
        (1 - high_probability) / (1 - low_probability)
    )


def _count_pairs(counts: NDArray[np.integer]) -> int:
    return int(np.sum(counts * (counts - 1)))
