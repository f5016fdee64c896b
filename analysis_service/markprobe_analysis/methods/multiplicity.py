"""Corrections for multiple testing."""

from collections.abc import Iterable

MIN_PVALUE = 1e-300
"""Replaces p-values that underflow, since no p-value is zero."""


def adjust_pvalue(pvalue: float, test_count: int) -> float:
    """Return the Bonferroni-adjusted p-value of one of `test_count` tests."""
    return min(1.0, pvalue * test_count)


def combine_weighted_pvalues(pvalues_and_alphas: Iterable[tuple[float, float]], alpha: float) -> float | None:
    """Return the weighted Bonferroni p-value of tests given as (p-value, test_alpha), or None if there are none.

    The null hypothesis is that every test's null holds; the tests may be dependent. The test alphas must be fixed in
    advance and sum to at most `alpha`. The result is at most `alpha` exactly when some p-value is at most its α.
    """
    scaled_pvalues = [pvalue * alpha / test_alpha for pvalue, test_alpha in pvalues_and_alphas]
    return min(1, *scaled_pvalues) if scaled_pvalues else None
