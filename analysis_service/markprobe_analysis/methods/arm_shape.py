"""The shape of a difference between two arms: two narrow modes, as under a green list, or another distribution.

Given the total count of word w after context c, its count in the target is binomial with log-odds
`offset[c] + slope * log(total[c, w]) + bias[c, w]`. The biases are independent draws from the hypothesized
distribution, and each offset has a flat prior. A green list has slope 0 and two narrow modes. The null family covers
other causes of a difference:

- temperature: a slope;
- precision, a system prompt or another model: unimodal or broadly bimodal biases;
- top-k, top-p, min-p and penalties: one narrow mode, with a tail or a distant second mode.

That family is an assumption about models, so the evidence is calibrated, not exact.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy import stats
from scipy.special import log_expit, logsumexp

from markprobe_analysis.methods.arrays import FloatArray

GRID_STEP = 0.125
LOG_ODDS = np.arange(-9, 9 + GRID_STEP, GRID_STEP)
OFFSETS = np.arange(-4, 4 + GRID_STEP, 2 * GRID_STEP)
SLOPES = np.array([0, -1, -0.5, -0.25, 0.25, 0.5, 1, 2])
"""Index 0 is the slope of a green list."""
MIN_WORD_COUNT = 8
"""A word whose total count is below `MIN_WORD_COUNT` contains almost no information about the shape."""
MIN_LOG_LIKELIHOOD = -30
"""The lower bound on a word's log-likelihood minus its maximum. It limits one word's influence and avoids underflow."""

DELTAS = (1, 1.4, 1.8, 2.2, 2.7, 3.3, 4)
GAMMAS = (0.25, 0.45, 0.65)
"""The green fraction among frequent words, which exceeds that of the vocabulary."""
MODE_STD = 0.15
"""The standard deviation within a mode: the earlier words of a response also differ between the arms."""
OUTLIER_FRACTION, OUTLIER_STD = 0.04, 1.5
"""The bias of a multi-token word may differ from both modes."""

UNIMODAL_STDS = (0.15, 0.3, 0.45, 0.65, 0.9, 1.25, 1.7, 2.4, 3.3)
UNIMODAL_SKEWS = (-4, 0, 4)
BIMODAL_DISTANCES = (2, 3, 4.5, 7)
BIMODAL_RELATIVE_STD = 0.29
"""Selecting the words that are frequent in either of two models splits a wide unimodal bias into two broad modes."""
TAIL_FRACTIONS = (0.1, 0.25, 0.5)
TAIL_SCALES = (1, 2, 5)
TRUNCATED_FRACTIONS = (0.15, 0.35, 0.6)
TRUNCATED_BIAS = 6


def compute_mixture_evidence(count_tables: Sequence[NDArray[np.integer]]) -> float:
    """Return the log-likelihood ratio of a mixture of green lists against the most likely member of the null family.

    Each of `count_tables` is [words, 2], with one context's word counts in the target and in the reference.
    """
    kernels, green_list_count = _build_kernels()
    log_likelihoods = np.zeros((len(SLOPES), kernels.shape[1]))
    for count_table in count_tables:
        frequent_word_counts = count_table[count_table.sum(1) >= MIN_WORD_COUNT]
        if len(frequent_word_counts) > 1:
            log_likelihoods += _compute_log_likelihoods(frequent_word_counts, kernels)
    green_list_log_likelihood = logsumexp(log_likelihoods[0, :green_list_count]) - np.log(green_list_count)
    return float(green_list_log_likelihood - log_likelihoods[:, green_list_count:].max())


def _compute_log_likelihoods(count_table: NDArray[np.integer], kernels: NDArray[np.float32]) -> FloatArray:
    """Return one context's log-likelihoods as [slopes, hypotheses], up to a common constant."""
    log_totals, (target_total, reference_total) = np.log(count_table.sum(1)), count_table.sum(0) + 1
    base_log_odds = np.log(target_total / reference_total) + SLOPES[:, None] * (log_totals - log_totals.mean())
    log_odds = base_log_odds[..., None] + LOG_ODDS
    word_log_likelihoods = count_table[:, :1] * log_expit(log_odds) + count_table[:, 1:] * log_expit(-log_odds)
    word_log_likelihoods -= word_log_likelihoods.max(axis=(0, 2), keepdims=True)
    word_likelihoods = np.exp(word_log_likelihoods.clip(MIN_LOG_LIKELIHOOD)).astype(np.float32)
    return logsumexp(np.log(np.tensordot(word_likelihoods, kernels, 1)).sum(1), axis=2)


@cache
def _build_kernels() -> tuple[NDArray[np.float32], int]:
    """Return P(log-odds | hypothesis, offset) as [log-odds, hypotheses, offsets], and the number of green lists."""
    biases = LOG_ODDS[:, None] - OFFSETS

    def compute_normal_density(mean: float, std: float = MODE_STD) -> FloatArray:
        return stats.norm.pdf(biases, mean, std)

    densities = [
        (1 - OUTLIER_FRACTION)
        * (gamma * compute_normal_density(delta * (1 - gamma)) + (1 - gamma) * compute_normal_density(-delta * gamma))
        + OUTLIER_FRACTION * compute_normal_density(0, OUTLIER_STD)
        for delta in DELTAS
        for gamma in GAMMAS
    ]
    green_list_count = len(densities)
    for distribution in map(stats.skewnorm, UNIMODAL_SKEWS):
        densities += [
            distribution.pdf(biases / std * distribution.std() + distribution.mean()) for std in UNIMODAL_STDS
        ]
    for distance in BIMODAL_DISTANCES:
        std = BIMODAL_RELATIVE_STD * distance
        densities.append(compute_normal_density(distance / 2, std) + compute_normal_density(-distance / 2, std))
    central_density = compute_normal_density(0)
    for scale in TAIL_SCALES:
        for tail_density in (
            stats.expon.pdf(biases, scale=scale),
            stats.expon.pdf(-biases, scale=scale),
            compute_normal_density(0, scale),
        ):
            densities += [(1 - fraction) * central_density + fraction * tail_density for fraction in TAIL_FRACTIONS]
    for mean in (TRUNCATED_BIAS, -TRUNCATED_BIAS):
        tail_density = compute_normal_density(mean, 1)
        densities += [(1 - fraction) * central_density + fraction * tail_density for fraction in TRUNCATED_FRACTIONS]
    kernels = np.stack(densities, axis=1)
    return (kernels / kernels.sum(0)).astype(np.float32), green_list_count
