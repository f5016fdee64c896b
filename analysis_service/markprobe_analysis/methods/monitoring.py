"""Significance levels and confidence bounds for repeated checks against one baseline audit."""

import math

from scipy.stats import norm

from markprobe_analysis.methods.intervals import HasInterval


def compute_comparison_alpha(annual_alpha: float, checks_per_year: int, tests_per_check: int) -> float:
    """Return the Bonferroni α of one test, so that a year's familywise error rate is at most `annual_alpha`.

    The null hypothesis is that the target never changes. The tests may be dependent.
    """
    return annual_alpha / checks_per_year / tests_per_check


def compute_two_of_n_alpha(alpha: float, trial_count: int) -> float:
    """Return the α per trial at which two or more of `trial_count` trials reject with probability at most `alpha`.

    The trials must be independent and their null hypotheses true. The bound is the union bound over all pairs.
    """
    return math.sqrt(alpha / math.comb(trial_count, 2))


def compute_upper_bound(estimate: HasInterval, alpha: float) -> float:
    """Return the one-sided upper confidence bound, with coverage 1 − `alpha`, from a two-sided 95% interval.

    The upper half-width is rescaled by the ratio of normal quantiles, which assumes a normal sampling distribution.
    """
    return float(estimate.value + (estimate.high - estimate.value) * norm.isf(alpha) / norm.isf(0.025))
