"""Detects a keyed logit bias with any distribution, as the nugget of a variogram over token embeddings.

Natural logits are linear in the output embeddings, so two tokens with similar prefix effects also have similar suffix
effects. A hashed bias differs as much between such neighbors as between any two tokens.
That discontinuity at distance 0 is the nugget (Matheron, 1963; Cressie, *Statistics for Spatial Data*, 1993). Noise
also has a nugget, but it does not repeat on disjoint sets of prefixes.

The null hypothesis is that at least one of two bounds holds, so the p-value is the larger of two binomial p-values (an
intersection-union test; Berger, 1982). The bounds and the independence of token pairs are assumptions about models.

1. Smoothness: the suffix effect's exceedance fraction is within `max_exceedance_margin` of held-out prefix effects'.
2. Noise: its difference between neighbors has the same sign in both sets of prefixes with a probability of at most
   `max_sign_agreement`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, stats

from markprobe_analysis.methods.amplify import LogitVectors, find_untrained_tokens
from markprobe_analysis.methods.multiplicity import MIN_PVALUE
from markprobe_analysis.methods.precision import estimate_rounding_step

PairedVectors = tuple[LogitVectors, LogitVectors]
"""The logits after two suffixes, each of shape (prefixes, vocabulary), with the same prefixes."""


@dataclass(frozen=True)
class NuggetAssumptions:
    """Bounds that logits without a keyed bias are assumed to satisfy."""

    max_exceedance_margin: float = 0.1
    """The maximum by which the exceedance fraction of a suffix effect is above that of the prefix effects."""
    min_exceedance_bound: float = 0.3
    """The minimum of the bound on the exceedance fraction. A hashed bias alone has an exceedance fraction of 0.5."""
    max_sign_agreement: float = 0.85
    """`max_sign_agreement` corresponds to a correlation of 0.89 between the two sets of prefixes."""
    max_neighbor_covariance_ratio: float = 0.6
    """Neighbors are used only if their prefix effects differ by less than `max_neighbor_covariance_ratio` times
    those of distant pairs."""
    min_sigma: float = 0.1
    """A nugget is reported only if its σ is at least `min_sigma` and at least half of the rounding step."""


@dataclass(frozen=True)
class NuggetParameters:
    """Sample sizes of the neighbor search."""

    min_prefix_count: int = 10
    control_prefix_count: int = 4
    """The number of prefixes per suffix pair that are held out of the search."""
    candidate_token_count: int = 4_096
    """The number of least variable tokens in the neighbor search, and of most variable tokens in the distant pairs."""
    chunk_token_count: int = 512
    """The number of rows of the distance matrix that are in memory at a time."""
    neighbor_check_alpha: float = 1e-4
    min_neighbor_pair_count: int = 100
    max_neighbor_pair_count: int = 1_000


ASSUMPTIONS = NuggetAssumptions()
PARAMETERS = NuggetParameters()


@dataclass(frozen=True)
class TokenPairs:
    """Disjoint pairs of tokens. They are selected from differences that contain no keyed bias."""

    token_ids: NDArray[np.intp]
    """Shape (tokens,): the trained tokens whose logits are finite in every vector."""
    neighbor_indices: NDArray[np.intp]
    """Shape (2, pairs): indices into `token_ids` of tokens with similar embeddings."""
    distant_indices: NDArray[np.intp]
    """Shape (2, pairs): indices into `token_ids` of the most variable tokens, paired at random."""
    control_exceedance: float
    """The mean exceedance fraction of the held-out prefix effects."""


@dataclass(frozen=True)
class NuggetResult:
    """The test of one suffix pair."""

    pvalue: float
    exceedance: float
    """The fraction of neighbor pairs whose suffix effects differ by more than the median for distant pairs."""
    sign_agreement: float
    sigma: float
    """The standard deviation of the bias."""
    sigma_interval: tuple[float, float]
    """The interval of `sigma`: the 95% sampling error, and any natural contribution that the null hypothesis allows."""


def select_token_pairs(suffix_pairs: Sequence[PairedVectors], seed: int) -> TokenPairs | None:
    """Find neighbors from the differences between prefixes. Returns None if the logits identify none."""
    groups = [group for suffix_pair in suffix_pairs for group in suffix_pair]
    if min(map(len, groups)) < PARAMETERS.min_prefix_count:
        return None
    token_ids = np.flatnonzero(np.logical_and.reduce([np.isfinite(vector) for group in groups for vector in group]))
    if len(token_ids) >= 2 * PARAMETERS.candidate_token_count:
        token_ids = token_ids[~find_untrained_tokens(groups[0], token_ids)]
    if len(token_ids) < 2 * PARAMETERS.candidate_token_count:
        return None
    control_prefix_count = PARAMETERS.control_prefix_count
    basis = _compute_prefix_basis([group[:-control_prefix_count] for group in groups], token_ids)
    indices_by_leverage = np.argsort(np.einsum("ij,ij->j", basis, basis), kind="stable")
    candidate_indices = indices_by_leverage[: PARAMETERS.candidate_token_count]
    neighbor_indices = candidate_indices[_pair_nearest_neighbors(basis[:, candidate_indices].T)]
    if neighbor_indices.shape[1] < PARAMETERS.min_neighbor_pair_count:
        return None
    high_variance_indices = indices_by_leverage[-PARAMETERS.candidate_token_count :]
    distant_indices = np.random.default_rng(seed).permutation(high_variance_indices).reshape(2, -1)
    if not _has_similar_embeddings(suffix_pairs, token_ids, neighbor_indices, distant_indices):
        return None
    control_exceedances = []
    for suffix_pair in suffix_pairs:
        training_mean = sum(_average_logits(group[:-control_prefix_count], token_ids) for group in suffix_pair) / 2
        for control_vectors in zip(*(group[-control_prefix_count:] for group in suffix_pair), strict=True):
            prefix_effect = _remove_projection(_average_logits(control_vectors, token_ids) - training_mean, basis)
            control_exceedances.append(_compute_exceedance(prefix_effect, neighbor_indices, distant_indices))
    return TokenPairs(token_ids, neighbor_indices, distant_indices, float(np.mean(control_exceedances)))


def run_nugget_test(suffix_pair: PairedVectors, token_pairs: TokenPairs) -> NuggetResult:
    """Test whether the difference between the logits after two suffixes contains a keyed bias."""
    token_ids, neighbor_indices = token_pairs.token_ids, token_pairs.neighbor_indices
    suffix_effects = []
    for offset in (0, 1):
        groups = [group[offset::2] for group in suffix_pair]
        mean_difference = _average_logits(groups[0], token_ids) - _average_logits(groups[1], token_ids)
        suffix_effects.append(_remove_projection(mean_difference, _compute_prefix_basis(groups, token_ids)))
    # Noise is independent between the two sets of prefixes, so it adds nothing to the mean of these products.
    neighbor_products, distant_products = (
        _multiply_differences(suffix_effects, indices) for indices in (neighbor_indices, token_pairs.distant_indices)
    )
    exceedance = _compute_exceedance(np.add(*suffix_effects), neighbor_indices, token_pairs.distant_indices)
    sign_agreement = float(np.mean(neighbor_products > 0))
    exceedance_bound = float(
        np.clip(token_pairs.control_exceedance + ASSUMPTIONS.max_exceedance_margin, ASSUMPTIONS.min_exceedance_bound, 1)
    )
    pair_count = len(neighbor_products)
    pvalue = max(
        stats.binom.sf(round(fraction * pair_count) - 1, pair_count, bound)
        for fraction, bound in ((exceedance, exceedance_bound), (sign_agreement, ASSUMPTIONS.max_sign_agreement))
    )
    sigma, (lower_bound, upper_bound) = _estimate_sigma(
        neighbor_products, distant_products, token_pairs.control_exceedance, exceedance_bound
    )
    # Rounding can make the neighbor selection depend on the bias and reduce `upper_bound`. The variance over all tokens
    # is a valid bound.
    variances = np.multiply(*suffix_effects) / 2
    upper_bound = max(
        upper_bound, float(np.sqrt(max(variances.mean() + stats.norm.isf(0.025) * stats.sem(variances), 0)))
    )
    rounding_step = max(estimate_rounding_step(group[0]) for group in suffix_pair)
    is_above_min_sigma = lower_bound >= max(ASSUMPTIONS.min_sigma, rounding_step / 2)
    return NuggetResult(
        max(float(pvalue), MIN_PVALUE) if is_above_min_sigma else 1.0,
        exceedance,
        sign_agreement,
        sigma,
        (lower_bound, upper_bound),
    )


def _has_similar_embeddings(
    suffix_pairs: Sequence[PairedVectors],
    token_ids: NDArray[np.intp],
    neighbor_indices: NDArray[np.intp],
    distant_indices: NDArray[np.intp],
) -> bool:
    """Return whether neighbors share the part of held-out prefix effects that repeats after both suffixes.

    In an untrained model with rounded logits, neighbors share only the low magnitude of their rounding errors.
    """
    control_prefix_count, effects_by_suffix = PARAMETERS.control_prefix_count, []
    for groups in zip(*suffix_pairs, strict=True):
        basis = _compute_prefix_basis([group[:-control_prefix_count] for group in groups], token_ids)
        effects = []
        for group in groups:
            training_mean = _average_logits(group[:-control_prefix_count], token_ids)
            effects += [
                _average_logits([vector], token_ids) - training_mean for vector in group[-control_prefix_count:]
            ]
        effects_by_suffix.append(np.array([_remove_projection(effect, basis) for effect in effects]).T)
    neighbor_products, distant_products = (
        _multiply_differences(effects_by_suffix, indices).mean(axis=1)
        for indices in (neighbor_indices, distant_indices)
    )
    scaled_products = ASSUMPTIONS.max_neighbor_covariance_ratio * distant_products
    standard_error = np.hypot(stats.sem(neighbor_products), stats.sem(scaled_products))
    margin = stats.norm.isf(PARAMETERS.neighbor_check_alpha) * standard_error
    return bool(neighbor_products.mean() + margin < scaled_products.mean())


def _multiply_differences(effects: Sequence[NDArray[np.float64]], indices: NDArray[np.intp]) -> NDArray[np.float64]:
    """Return the product over two `effects`, of shape (tokens, ...), of the difference within each token pair."""
    return np.prod([effect[indices[0]] - effect[indices[1]] for effect in effects], axis=0)


def _average_logits(vectors: LogitVectors, token_ids: NDArray[np.intp]) -> NDArray[np.float64]:
    """Return the centered mean of `vectors`, of shape (tokens,)."""
    mean_logits = np.asarray(np.mean(vectors, axis=0, dtype=np.float64))[token_ids]
    return mean_logits - mean_logits.mean()


def _compute_prefix_basis(groups: Sequence[LogitVectors], token_ids: NDArray[np.intp]) -> NDArray[np.float64]:
    """Return an orthonormal basis, of shape (rank, tokens), of the centered differences within each group."""
    differences = np.array(
        [vector[token_ids] - group[0][token_ids] for group in groups for vector in group[1:]], np.float64
    )
    differences -= differences.mean(axis=1, keepdims=True)
    eigenvalues, eigenvectors = linalg.eigh(differences @ differences.T)
    is_nonzero = eigenvalues > 1e-12 * eigenvalues[-1]
    return (eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])).T @ differences


def _remove_projection(values: NDArray[np.float64], basis: NDArray[np.float64]) -> NDArray[np.float64]:
    return values - basis @ values @ basis


def _pair_nearest_neighbors(coordinates: NDArray[np.float64]) -> NDArray[np.intp]:
    """Return row indices, of shape (2, pairs), of the closest disjoint pairs in `coordinates` (tokens, rank)."""
    squared_norms = np.square(coordinates).sum(axis=1)
    edges: list[tuple[float, int, int]] = []
    for row_indices in np.array_split(np.arange(len(coordinates)), len(coordinates) // PARAMETERS.chunk_token_count):
        squared_distances = (
            squared_norms[row_indices, None] + squared_norms - 2 * coordinates[row_indices] @ coordinates.T
        )
        squared_distances[np.arange(len(row_indices)), row_indices] = np.inf
        edges += zip(squared_distances.min(axis=1), row_indices, squared_distances.argmin(axis=1), strict=True)
    index_pairs, is_paired = [], np.zeros(len(coordinates), bool)
    for _, index, neighbor_index in sorted(edges):
        if not (is_paired[index] or is_paired[neighbor_index]):
            is_paired[[index, neighbor_index]] = True
            index_pairs.append((index, neighbor_index))
    return np.array(index_pairs[: PARAMETERS.max_neighbor_pair_count]).T


def _compute_exceedance(
    values: NDArray[np.float64], neighbor_indices: NDArray[np.intp], distant_indices: NDArray[np.intp]
) -> float:
    """Return the fraction of neighbor pairs whose `values` differ by more than the median for distant pairs."""
    median_difference = np.median(np.abs(np.subtract(*values[distant_indices])))
    return float(np.mean(np.abs(np.subtract(*values[neighbor_indices])) > median_difference))


def _estimate_sigma(
    neighbor_products: NDArray[np.float64],
    distant_products: NDArray[np.float64],
    control_exceedance: float,
    exceedance_bound: float,
) -> tuple[float, tuple[float, float]]:
    """Return the standard deviation of the bias and its interval, by extrapolating the variogram to distance 0.

    A product has the mean 4σ² plus a natural term. For Gaussian effects, an exceedance fraction determines the ratio
    of that term for neighbors to that for distant pairs; the interval covers each ratio up to `exceedance_bound`.
    """

    def extrapolate_sigma(exceedance: float, standard_error_count: float) -> float:
        # Clamping `exceedance` to 0.45 keeps `variogram_ratio` below 1, at which the extrapolation is undefined.
        variogram_ratio = (stats.norm.isf(0.25) / stats.norm.isf(min(exceedance, 0.45) / 2)) ** 2
        nugget = neighbor_products.mean() - variogram_ratio * distant_products.mean()
        standard_error = np.hypot(stats.sem(neighbor_products), variogram_ratio * stats.sem(distant_products))
        return float(np.sqrt(max(nugget + standard_error_count * standard_error, 0) / (1 - variogram_ratio)) / 2)

    normal_quantile = stats.norm.isf(0.025)
    sigma_bounds = [
        extrapolate_sigma(exceedance, standard_error_count)
        for exceedance in (0, exceedance_bound)
        for standard_error_count in (-normal_quantile, normal_quantile)
    ]
    return extrapolate_sigma(control_exceedance, 0), (min(sigma_bounds), max(sigma_bounds))
