"""The shape of a context's logit bias: a two-component green-list mixture, or a unimodal distribution.

The count of word w after context c is Poisson with log-rate `offset[c] + base[w] + bias[c, w]`, and the biases are
independent draws from the hypothesized distribution. Unconstrained offsets make this the multinomial likelihood.
Offsets are integrated on a grid, and each word's base is integrated around the joint maximum. A temperature scales the
biases and preserves their shape, so the comparison is invariant to the temperature.
"""

from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import stats

from markprobe_analysis.methods.arrays import FloatArray
from markprobe_analysis.methods.intervals import IntervalResult

GRID_STEP = 0.25
LOG_RATES = np.arange(-16, 10, GRID_STEP)
OFFSET_COUNT = 40
"""The sum of an offset's index and a base's index is an index into `LOG_RATES`."""
ZERO_OFFSET_INDEX = 24
BASE_RADIUS = 7
"""A base is optimized within `BASE_RADIUS` grid steps of its initial value."""
SWEEP_COUNT = 2
"""The number of coordinate-ascent iterations over the bases."""
MAX_WORD_COUNT = 16
MISSING_COUNT = -1

DELTAS = np.array([1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 8])
"""The last value represents any bias under which red words do not occur."""
GAMMAS = np.array([0.125, 0.25, 0.375, 0.5, 0.625])
NATURAL_STD = 0.35
"""The standard deviation of a context's effect on a logit, in addition to a green list's bias."""
UNIMODAL_STDS = (0.3, 0.45, 0.65, 0.9, 1.25, 1.7, 2.4, 3.3)
UNIMODAL_SKEWS = (-3, 0, 3)
HEAVY_TAIL_DEGREES_OF_FREEDOM = 4
TRUNCATED_STDS = (0.3, 0.45, 0.65, 0.9)
TRUNCATION_LOG_RATES = (0, 0.4, 0.8, 1.2, 1.6, 2)
"""Top-k, top-p and min-p remove a word whose log-rate is below one of these thresholds."""
TRUNCATION_NOISE_STDS = (0.05, 0.12, 0.25)
"""The standard deviation of a logit between prompts, which makes the threshold gradual."""
MAX_GROUP_LOG_EVIDENCE = 8
"""A natural effect may fit a mixture in one category, so one group is insufficient for a detection."""


class ShapeLikelihoods(NamedTuple):
    """The log-likelihoods of one table of counts, up to a common constant."""

    green_list_mixture: FloatArray
    """Has shape [len(DELTAS), len(GAMMAS)]."""
    unimodal: FloatArray
    """One log-likelihood for each unimodal distribution and standard deviation."""


class GreenListFit(NamedTuple):
    """The evidence for a green-list mixture, and the posterior medians of its parameters with 95% intervals."""

    log_evidence: float
    delta: IntervalResult
    gamma: IntervalResult


def fit_green_list(group_likelihoods: Sequence[ShapeLikelihoods]) -> GreenListFit:
    """Fit a green-list mixture to `group_likelihoods`, which must be from independent groups.

    Under the null hypothesis the biases are skew-normal or Student's t, with any scale. `log_evidence` is the mean
    mixture likelihood divided by the maximum null likelihood (Wasserman, Ramdas and Balakrishnan, 2020). The
    likelihoods are approximate, so its error rate is calibrated and not proved.
    """
    mixture_log_likelihoods = np.sum([likelihoods.green_list_mixture for likelihoods in group_likelihoods], axis=0)
    unimodal_log_likelihoods = np.sum([likelihoods.unimodal for likelihoods in group_likelihoods], axis=0)
    posterior = np.exp(mixture_log_likelihoods - mixture_log_likelihoods.max())
    log_evidence = float(mixture_log_likelihoods.max() + np.log(posterior.mean()) - unimodal_log_likelihoods.max())
    return GreenListFit(
        log_evidence, _summarize_posterior(DELTAS, posterior.sum(1)), _summarize_posterior(GAMMAS, posterior.sum(0))
    )


def compute_detection_evidence(count_tables: Sequence[NDArray[np.integer]]) -> float:
    """Return the log evidence of `fit_green_list` under a wider null hypothesis, and with a bound on each group.

    Each of `count_tables` is one group's [contexts, words]. Truncation turns a unimodal bias into words that either
    occur after a context or do not, so the null also includes truncated normal biases, with any threshold per group.
    """
    # The axes are [groups, hypotheses].
    group_likelihoods = list(map(compute_shape_likelihoods, count_tables))
    alternative_log_likelihoods = np.array([group.green_list_mixture.ravel() for group in group_likelihoods])
    truncated_log_likelihoods = [
        _compute_log_likelihoods(word_counts, _build_truncated_kernels()).reshape(len(TRUNCATION_LOG_RATES), -1).max(0)
        for word_counts in count_tables
    ]
    null_log_likelihoods = np.hstack([[group.unimodal for group in group_likelihoods], truncated_log_likelihoods])
    upper_bounds = null_log_likelihoods.max(1, keepdims=True) + MAX_GROUP_LOG_EVIDENCE
    total_log_likelihoods = np.minimum(alternative_log_likelihoods, upper_bounds).sum(0)
    mean_log_likelihood = np.logaddexp.reduce(total_log_likelihoods) - np.log(len(total_log_likelihoods))
    return float(mean_log_likelihood - null_log_likelihoods.sum(0).max())


def compute_shape_likelihoods(word_counts: NDArray[np.integer]) -> ShapeLikelihoods:
    """Evaluate every hypothesis on `word_counts` of shape [contexts, words]. Entries of `MISSING_COUNT` are ignored.

    Only the `MAX_WORD_COUNT` most frequent words are used.
    """
    log_likelihoods, mixture_count = _compute_log_likelihoods(word_counts, _build_kernels()), DELTAS.size * GAMMAS.size
    return ShapeLikelihoods(
        log_likelihoods[:mixture_count].reshape(len(DELTAS), len(GAMMAS)), log_likelihoods[mixture_count:]
    )


def _compute_log_likelihoods(word_counts: NDArray[np.integer], kernels: FloatArray) -> FloatArray:
    """Return the log-likelihood of `word_counts` for each of `kernels`."""
    word_counts = word_counts[:, np.argsort(-word_counts.clip(0).sum(0), kind="stable")[:MAX_WORD_COUNT]]
    distinct_counts, count_indices = np.unique(word_counts, return_inverse=True)
    poisson_probabilities = stats.poisson.pmf(distinct_counts[:, None], np.exp(LOG_RATES))
    poisson_probabilities[distinct_counts == MISSING_COUNT] = 1
    # The axes are [hypothesis, count, base, offset].
    likelihood_table = sliding_window_view(poisson_probabilities @ kernels + 1e-12, OFFSET_COUNT, axis=2)
    count_indices = count_indices.reshape(word_counts.shape).T
    log_means = 2 * np.log(np.sqrt(word_counts.clip(0) + 0.1).mean(0))
    base_indices = np.round((log_means - LOG_RATES[ZERO_OFFSET_INDEX]) / GRID_STEP).astype(int)
    base_indices = base_indices.clip(BASE_RADIUS, likelihood_table.shape[2] - BASE_RADIUS - 1)

    # A word's factor has shape [hypotheses, contexts, offsets]. The first word's base is fixed, since only differences
    # are identifiable.
    factors = [
        likelihood_table[:, word_count_indices, base_index]
        for word_count_indices, base_index in zip(count_indices, base_indices, strict=True)
    ]
    factor_product, log_widths = np.prod(factors, axis=0), np.zeros((len(base_indices), len(kernels)))
    for word_index in [*range(1, len(base_indices))] * SWEEP_COUNT:
        factor_product /= factors[word_index]
        candidate_factors = likelihood_table[
            :,
            count_indices[word_index],
            base_indices[word_index] - BASE_RADIUS : base_indices[word_index] + BASE_RADIUS + 1,
        ]
        profile_log_likelihoods = np.log(candidate_factors @ factor_product[..., None]).sum(1)[..., 0]
        factors[word_index] = candidate_factors[np.arange(len(kernels)), :, profile_log_likelihoods.argmax(1)]
        log_widths[word_index] = np.log(
            np.exp(profile_log_likelihoods - profile_log_likelihoods.max(1, keepdims=True)).sum(1)
        )
        factor_product *= factors[word_index]
    return np.log(factor_product.sum(2)).sum(1) + log_widths.sum(0)


@cache
def _build_kernels() -> FloatArray:
    """Return the probability of each bias, with shape [hypotheses, biased log-rate, unbiased log-rate]."""
    biases, natural_noise = LOG_RATES[:, None] - LOG_RATES, stats.norm(0, NATURAL_STD)
    densities = [
        gamma * natural_noise.pdf(biases - delta * (1 - gamma))
        + (1 - gamma) * natural_noise.pdf(biases + delta * gamma)
        for delta in DELTAS
        for gamma in GAMMAS
    ]
    for distribution in (*map(stats.skewnorm, UNIMODAL_SKEWS), stats.t(HEAVY_TAIL_DEGREES_OF_FREEDOM)):
        scales = distribution.std() / np.array(UNIMODAL_STDS)
        densities += [scale * distribution.pdf(scale * biases + distribution.mean()) for scale in scales]
    return np.array(densities) * GRID_STEP


@cache
def _build_truncated_kernels() -> FloatArray:
    """Return `_build_kernels` for truncated normal biases, ordered by threshold."""
    fine_log_rates = np.arange(LOG_RATES[0], LOG_RATES[-1], GRID_STEP / 8)
    kernels = []
    for threshold, noise_std, bias_std in product(TRUNCATION_LOG_RATES, TRUNCATION_NOISE_STDS, TRUNCATED_STDS):
        truncated_log_rates = fine_log_rates + stats.norm.logcdf(fine_log_rates, threshold, noise_std)
        grid_indices = np.rint((truncated_log_rates - LOG_RATES[0]) / GRID_STEP).clip(0)
        probabilities = stats.norm.pdf(fine_log_rates[:, None], LOG_RATES, bias_std) * GRID_STEP / 8
        kernels.append((grid_indices == np.arange(len(LOG_RATES))[:, None]) @ probabilities)
    return np.array(kernels)


def _summarize_posterior(grid: FloatArray, weights: FloatArray) -> IntervalResult:
    """Return the posterior median and 95% interval.

    Each weight is distributed uniformly between its two neighbors in `grid`, so no interval is narrower than the grid
    spacing.
    """
    padded_grid = np.concatenate([[2 * grid[0] - grid[1]], grid, [2 * grid[-1] - grid[-2]]])
    fractions = (padded_grid[:, None] - padded_grid[:-2]) / (padded_grid[2:] - padded_grid[:-2])
    cumulative_probabilities = fractions.clip(0, 1) @ weights / weights.sum()
    return IntervalResult(
        *(float(np.interp(quantile, cumulative_probabilities, padded_grid)) for quantile in (0.5, 0.025, 0.975))
    )
