"""Estimates with 95% confidence intervals: means, ratios and products with a proportion."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from scipy import stats

MIN_CLUSTER_COUNT = 3


class HasInterval(Protocol):
    """A point estimate and the bounds of its interval."""

    @property
    def value(self) -> float: ...
    @property
    def low(self) -> float: ...
    @property
    def high(self) -> float: ...


class IntervalResult(NamedTuple):
    """A point estimate with its 95% interval."""

    value: float
    low: float
    high: float


class MeanResult(NamedTuple):
    """A mean with its standard error and 95% interval."""

    value: float
    standard_error: float
    low: float
    high: float


def estimate_mean(values: Sequence[float]) -> MeanResult | None:
    """Return the mean of independent `values` of shape (n,); see `estimate_clustered_mean`."""
    return estimate_clustered_mean([[value] for value in values])


def estimate_clustered_mean(clusters: Sequence[Sequence[float]]) -> MeanResult | None:
    """Return the mean of all values with Student's interval, or None for fewer than `MIN_CLUSTER_COUNT` clusters.

    Only clusters are assumed independent, and they may differ in length. The variance is the cluster-robust one (Liang
    and Zeger, 1986) plus one pseudo-observation at distance 1/2, so that equal values give an interval of positive
    width. The values are assumed to be probabilities or differences of probabilities.
    """
    clusters = [cluster for cluster in clusters if cluster]
    if (cluster_count := len(clusters)) < MIN_CLUSTER_COUNT:
        return None
    value_count = sum(map(len, clusters))
    mean = sum(map(sum, clusters)) / value_count
    sum_of_squares = sum((sum(cluster) - mean * len(cluster)) ** 2 for cluster in clusters)
    standard_error = math.sqrt(sum_of_squares * cluster_count / (cluster_count - 1) + 0.25) / value_count
    margin = float(stats.t.ppf(0.975, cluster_count - 1)) * standard_error
    return MeanResult(mean, standard_error, mean - margin, mean + margin)


def estimate_ratio(numerator: HasInterval, denominator: HasInterval) -> IntervalResult:
    """Return the ratio of two independent non-negative estimates. Requires `denominator.value > 0`.

    Each bound of the interval comes from the delta method, applied to the corresponding half-widths.
    """
    ratio = numerator.value / denominator.value
    lower_margin = math.hypot(numerator.value - numerator.low, ratio * (denominator.high - denominator.value))
    upper_margin = math.hypot(numerator.high - numerator.value, ratio * (denominator.value - denominator.low))
    return IntervalResult(
        ratio, max(ratio - lower_margin / denominator.value, 0), ratio + upper_margin / denominator.value
    )


def scale_estimate_by_proportion(estimate: HasInterval, success_count: int, trial_count: int) -> IntervalResult:
    """Multiply a non-negative `estimate` by a binomial proportion, and its bounds by Clopper-Pearson (1934) bounds."""
    binomial_result = stats.binomtest(success_count, trial_count)
    interval = binomial_result.proportion_ci()
    return IntervalResult(
        estimate.value * binomial_result.statistic, estimate.low * interval.low, estimate.high * interval.high
    )
