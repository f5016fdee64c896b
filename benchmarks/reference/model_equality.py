"""The two-sample test of Gao, Liang and Guestrin, "Model Equality Testing" (ICLR 2025), from its description.

The statistic is the unbiased squared maximum mean discrepancy (MMD) under a Hamming kernel, which counts the positions
at which two padded responses are equal. The p-value is computed by permuting the arms at a fixed sample size.
"""

import numpy as np
from numpy.typing import NDArray

PERMUTATION_COUNT = 1_999


def compute_mmd_pvalue(is_reference: NDArray[np.bool_], outcomes: NDArray[np.int64], rng: np.random.Generator) -> float:
    """Return the permutation p-value. `is_reference` is [responses], and `outcomes` is [responses, positions]."""
    kernel = (outcomes[:, None] == outcomes).sum(2, dtype=np.float32)
    np.fill_diagonal(kernel, 0)
    arm_assignments = np.vstack([is_reference, rng.permuted(np.tile(is_reference, (PERMUTATION_COUNT, 1)), axis=1)])
    reference_count, target_count = is_reference.sum(), (~is_reference).sum()
    reference_sums = ((arm_assignments.astype(np.float32) @ kernel) * arm_assignments).sum(1, dtype=np.float64)
    cross_sums = arm_assignments @ kernel.sum(1, dtype=np.float64) - reference_sums
    target_sums = kernel.sum(dtype=np.float64) - reference_sums - 2 * cross_sums
    mmd_statistics = (
        reference_sums / (reference_count * (reference_count - 1))
        + target_sums / (target_count * (target_count - 1))
        - 2 * cross_sums / (reference_count * target_count)
    )
    return float((mmd_statistics >= mmd_statistics[0] - 1e-9).mean())
