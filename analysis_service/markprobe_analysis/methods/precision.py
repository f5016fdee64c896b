"""Rounding and truncation in served logits, and a test for changes that exceed them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from markprobe_analysis.methods.multiplicity import MIN_PVALUE


@dataclass(frozen=True)
class PrecisionAssumptions:
    """Numerical errors and placeholder values that served logits have without a change of model."""

    max_arithmetic_error: float = 0.01
    """`max_arithmetic_error` exceeds the change in a float32 logit between batch shapes or processors."""
    max_logit_range: float = 1_000
    """A logit more than `max_logit_range` below the maximum represents minus infinity."""
    min_floor_fraction: float = 0.01
    """If more than `min_floor_fraction` of the logits equal the minimum, that value represents minus infinity."""


ASSUMPTIONS = PrecisionAssumptions()


def restore_banned_logits(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return `logits`, of shape (vocabulary,), with minus infinity for placeholders such as −10,000 or a floor."""
    is_banned = logits < logits.max() - ASSUMPTIONS.max_logit_range
    is_minimum = logits == logits.min()
    if ASSUMPTIONS.min_floor_fraction < np.count_nonzero(is_minimum) / len(logits) < 1:
        is_banned |= is_minimum
    return np.where(is_banned, np.float32(-np.inf), logits) if is_banned.any() else logits


def estimate_rounding_step(logits: NDArray[np.float32]) -> float:
    """Return the spacing of the lattice that most of `logits`, of shape (vocabulary,), lie on; about 0 for float32.

    It is the 90th percentile of the spacing around tied values, so it is valid for shifted or scaled logits.
    """
    values, counts = np.unique(logits[np.isfinite(logits)], return_counts=True)
    is_tied = counts[1:-1] > 1
    if counts[1:-1][is_tied].sum() < counts.sum() / 2 or len(values) < 3:
        return 0.0
    spacings = (values[2:] - values[:-2]) / 2
    return float(np.quantile(np.repeat(spacings[is_tied], counts[1:-1][is_tied]), 0.9))


def compute_shift_pvalue(baseline_values: ArrayLike, current_values: ArrayLike, rounding_step: float) -> float:
    """Return the two-sided p-value of a paired t-test on measurements of shape (prompts,), in units of logits.

    The null hypothesis is that the absolute mean shift is at most `max_arithmetic_error + 2 * rounding_step`.
    """
    shifts = np.subtract(current_values, baseline_values)
    excess_shift = abs(shifts.mean()) - ASSUMPTIONS.max_arithmetic_error - 2 * rounding_step
    if excess_shift <= 0 or len(shifts) < 2:
        return 1.0
    standard_error = max(stats.sem(shifts), np.finfo(np.float32).eps)
    return max(float(2 * stats.t.sf(excess_shift / standard_error, len(shifts) - 1)), MIN_PVALUE)
