"""Two-sample tests of integers (section 3.1 of the paper)."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from markprobe_analysis.methods.multiplicity import MIN_PVALUE, adjust_pvalue

MIN_EXPECTED_COUNT = 5
"""Cochran's (1954) rule for the chi-square approximation."""
MAX_EXACT_SAMPLE_COUNT = 100
"""Above `MAX_EXACT_SAMPLE_COUNT` values, the exact Kolmogorov-Smirnov test is slow.

The asymptotic test is undefined for the smallest samples.
"""


@dataclass(frozen=True)
class DivergenceResult:
    """The Kolmogorov-Smirnov test, and Pearson's test, which also detects a bias that cancels in the CDF."""

    ks_statistic: float
    ks_pvalue: float
    chi2_statistic: float
    chi2_pvalue: float
    chi2_df: int

    @property
    def pvalue(self) -> float:
        """The Bonferroni combination of the two tests."""
        return adjust_pvalue(min(self.ks_pvalue, self.chi2_pvalue), 2)


def compare_distributions(first_counts: Mapping[int, int], second_counts: Mapping[int, int]) -> DivergenceResult:
    """Test the null hypothesis that two non-empty samples, each a count per value, have one distribution.

    The tests are `scipy.stats.ks_2samp`, which is conservative for discrete data, and `scipy.stats.chi2_contingency`.
    """
    values = sorted(Counter(first_counts) + Counter(second_counts))
    contingency_table = np.array(
        [[counts.get(value, 0) for value in values] for counts in (first_counts, second_counts)]
    )
    ks_method = "exact" if contingency_table.sum(axis=1).max() <= MAX_EXACT_SAMPLE_COUNT else "asymp"
    # Both tests depend only on the ranks of the values.
    ks_result = stats.ks_2samp(*(np.repeat(np.arange(len(values)), row) for row in contingency_table), method=ks_method)
    chi2_result = stats.chi2_contingency(_pool_rare_values(contingency_table), correction=False)
    return DivergenceResult(
        float(ks_result.statistic),
        max(float(ks_result.pvalue), MIN_PVALUE),
        float(chi2_result.statistic),
        max(float(chi2_result.pvalue), MIN_PVALUE),
        int(chi2_result.dof),
    )


def _pool_rare_values(contingency_table: NDArray[np.int64]) -> NDArray[np.int64]:
    """Merge adjacent rare columns of a (2, values) table until every expected count is `MIN_EXPECTED_COUNT`."""
    min_column_total = MIN_EXPECTED_COUNT * contingency_table.sum() / contingency_table.sum(axis=1).min()
    is_frequent = contingency_table.sum(axis=0) >= min_column_total
    columns = list(contingency_table[:, is_frequent].T)
    pooled_column = np.zeros(2, np.int64)
    for column in contingency_table[:, ~is_frequent].T:
        pooled_column = pooled_column + column
        if pooled_column.sum() >= min_column_total:
            columns.append(pooled_column)
            pooled_column = np.zeros(2, np.int64)
    return np.array([*columns[:-1], columns[-1] + pooled_column] if columns else [pooled_column]).T
