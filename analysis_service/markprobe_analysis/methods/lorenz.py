"""Inequality measures of a next-token distribution (section 3.2 of the paper)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax


@dataclass(frozen=True)
class LorenzResult:
    """The sorted probabilities of one logit vector, and the paper's two summary statistics."""

    probabilities: NDArray[np.float64]
    """Shape (vocabulary,), in ascending order."""
    gini: float
    mean_adjacent_difference: float
    """𝓘, the mean difference between adjacent sorted logits. Banned tokens are excluded."""
    logit_range: float
    """The largest finite logit minus the smallest."""


def compute_lorenz_statistics(logits: NDArray[np.floating]) -> LorenzResult:
    """Return descriptive statistics of `logits`, of shape (vocabulary,), as in section 3.2 of the paper."""
    sorted_logits = np.sort(logits).astype(np.float64)
    probabilities, token_count = softmax(sorted_logits), len(sorted_logits)
    gini = (2 * np.arange(1, token_count + 1) - token_count - 1) @ probabilities / token_count
    finite_logits = sorted_logits[np.isfinite(sorted_logits)]
    # The differences telescope, so a bias of δ changes 𝓘 by at most δ / (token_count − 1).
    logit_range = float(finite_logits[-1] - finite_logits[0])
    return LorenzResult(probabilities, float(gini), logit_range / max(len(finite_logits) - 1, 1), logit_range)
