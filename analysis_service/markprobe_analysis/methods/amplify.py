"""Linear combinations of logit vectors that preserve a green list and minimize the remaining variance.

Within a group of vectors that share a green list, any weights with a fixed sum preserve that list exactly. The
remaining degrees of freedom minimize the variance over the vocabulary (equality-constrained least squares).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from markprobe_analysis.methods.dip import DipResult, compute_dip_bound
from markprobe_analysis.methods.precision import estimate_rounding_step

LogitVectors = Sequence[NDArray[np.float32]]


@dataclass(frozen=True)
class AmplificationParameters:
    """Numerical settings of the linear combination."""

    min_token_count: int = 1_000
    """With fewer than `min_token_count` tokens, up to several hundred weights would overfit and cancel a green list."""
    chunk_token_count: int = 8_192
    """`chunk_token_count` tokens are converted to double precision at a time, which bounds memory."""
    untrained_variance_ratio: float = 0.1
    """Adjacent tokens are untrained if their difference's variance is below `untrained_variance_ratio` times the
    upper quartile."""
    dither_std_per_rounding_step: float = 0.6
    """The dither's standard deviation, in rounding steps. It smooths the multimodal lattice of half-precision
    logits."""
    min_dither_std: float = 1e-3
    """The dither's minimum standard deviation, which breaks exact ties in single-precision logits."""


PARAMETERS = AmplificationParameters()


@dataclass(frozen=True)
class LogitResiduals:
    """Two linear combinations of logit vectors. All arrays have shape (tokens,)."""

    token_ids: NDArray[np.intp]
    """The analyzed tokens, whose logits are finite in every vector."""
    values: NDArray[np.float64]
    """The combination in which a green list creates modes."""
    auxiliary_values: NDArray[np.float64]
    """A second combination, used to interpret the modes."""
    rounding_step: float
    vocabulary_fraction: float
    """The fraction of the vocabulary whose logits are finite in every vector."""


def amplify_pair(first_vectors: LogitVectors, second_vectors: LogitVectors, seed: int) -> LogitResiduals | None:
    """Combine the logits after two suffixes, each of shape (prefixes, vocabulary).

    With green-list indicators A and B, `values` contains δ·(A − B), with modes at −δ, 0 and +δ, and `auxiliary_values`
    contains δ·(A + B). Returns None if fewer than `min_token_count` tokens are finite in every vector.
    """
    return _combine_groups([first_vectors, second_vectors], np.array([[1, 1], [-1, 1]]), seed)


def amplify_shared_bias(vectors: LogitVectors, seed: int) -> LogitResiduals | None:
    """Combine logits of shape (contexts, vocabulary) after unrelated contexts, without blocks of untrained tokens.

    `values` contains any bias that all contexts share, and `auxiliary_values` contains none of it. Returns None if
    fewer than `min_token_count` tokens remain.
    """
    residuals = _combine_groups([vectors], np.array([[1, 0]]), seed, should_drop_untrained=True)
    if residuals is None:
        return None
    contrast = (vectors[0][residuals.token_ids] - vectors[-1][residuals.token_ids]).astype(np.float64)
    return replace(residuals, auxiliary_values=contrast - contrast.mean())


def run_three_mode_test(values: NDArray[np.float64]) -> DipResult:
    """Test `values`, of shape (tokens,), for an additional mode on each side of the median.

    The null hypothesis is that at least one half is unimodal, so the result is the dip test with the larger p-value
    (an intersection-union test; Berger, 1982). Two green lists create both modes; a natural cluster creates one.
    """
    half_results = map(compute_dip_bound, np.array_split(np.sort(values), 2))
    return max(half_results, key=lambda result: (result.pvalue, -result.statistic))


def _combine_groups(
    groups: Sequence[LogitVectors], weight_sums: NDArray[np.int64], seed: int, *, should_drop_untrained: bool = False
) -> LogitResiduals | None:
    """`weight_sums` has shape (groups, 2): each group's total weight in `values` and in `auxiliary_values`."""
    vectors = [vector for group in groups for vector in group]
    token_ids = np.flatnonzero(np.logical_and.reduce([np.isfinite(vector) for vector in vectors]))
    vocabulary_fraction = len(token_ids) / len(vectors[0])
    if should_drop_untrained and len(token_ids) >= PARAMETERS.min_token_count:
        token_ids = token_ids[~find_untrained_tokens(vectors, token_ids)]
    if len(token_ids) < PARAMETERS.min_token_count:
        return None
    vector_means = np.array([[vector[token_ids].mean(dtype=np.float64)] for vector in vectors])
    token_id_chunks = np.array_split(token_ids, -(-len(token_ids) // PARAMETERS.chunk_token_count))

    def center_chunk(chunk_token_ids: NDArray[np.intp]) -> NDArray[np.float64]:
        return np.array([vector[chunk_token_ids] for vector in vectors]) - vector_means

    gram_matrix = sum(centered_chunk @ centered_chunk.T for centered_chunk in map(center_chunk, token_id_chunks))
    membership_matrix = linalg.block_diag(*(np.ones(len(group)) for group in groups))
    weights, null_space = linalg.pinv(membership_matrix) @ weight_sums, linalg.null_space(membership_matrix)
    inverse_gram_matrix, fitted_rank = linalg.pinvh(
        null_space.T @ gram_matrix @ null_space, rtol=1e-12, return_rank=True
    )
    weights -= null_space @ inverse_gram_matrix @ null_space.T @ gram_matrix @ weights
    # In expectation, each fitted direction removes the fraction `1 / len(token_ids)` of a green list's bias.
    weights *= len(token_ids) / (len(token_ids) - fitted_rank)
    values, auxiliary_values = np.hstack(
        [weights.T @ center_chunk(chunk_token_ids) for chunk_token_ids in token_id_chunks]
    )

    rounding_step = max(estimate_rounding_step(group[0]) for group in groups)
    dither_std = (
        PARAMETERS.dither_std_per_rounding_step * rounding_step * np.abs(weights[:, 0]).max()
        + PARAMETERS.min_dither_std
    )
    values += np.random.default_rng(seed).normal(0, dither_std, len(token_ids))
    return LogitResiduals(token_ids, values - np.median(values), auxiliary_values, rounding_step, vocabulary_fraction)


def find_untrained_tokens(vectors: LogitVectors, token_ids: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Return a mask of the tokens whose logit is correlated with an adjacent token's, as in untrained blocks.

    The criterion is the variance over contexts of the difference between the two logits, which is invariant to a
    fixed bias.
    """
    mean_differences = sum(np.diff(vector[token_ids]).astype(np.float64) for vector in vectors) / len(vectors)
    difference_variances = sum((np.diff(vector[token_ids]) - mean_differences) ** 2 for vector in vectors)
    is_correlated = np.less(
        difference_variances, PARAMETERS.untrained_variance_ratio * np.quantile(difference_variances, 0.75)
    )
    return np.append(is_correlated, False) | np.append(False, is_correlated)
