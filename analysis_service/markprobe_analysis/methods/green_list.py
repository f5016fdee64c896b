"""Estimates of δ and γ from the modes of amplified logits."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from markprobe_analysis.methods.amplify import LogitResiduals, run_three_mode_test
from markprobe_analysis.methods.dip import compute_dip_bound, find_two_peaks

Z_95 = 1.96


@dataclass(frozen=True)
class GreenListAssumptions:
    """The criteria that distinguish the modes of a green list from natural clusters of tokens."""

    degrees_of_freedom: int = 5
    """The degrees of freedom of each mode's Student distribution: unwatermarked logit differences have heavy tails."""
    block_count: int = 8
    min_uniform_block_count: int = 6
    """A hash distributes its modes over all blocks of the vocabulary; untrained tokens are contiguous."""
    max_outer_mass_ratio: float = 3 / 2
    """The two outer modes of a pair of lists both have expected mass γ(1 − γ)."""
    max_sensitivity_difference: float = 0.1
    """A hash is independent of the tokens, so red and green tokens are equally sensitive to a change of context."""


@dataclass(frozen=True)
class GreenListFitParameters:
    """Settings of the fit and of its intervals."""

    iteration_count: int = 30
    standard_error_inflation: float = 1.3
    """Multiplies the standard error of δ, to account for the heavy tails."""
    relative_delta_error: float = 0.005
    gamma_error: float = 0.002
    """Systematic errors that remain with any number of tokens."""
    injected_deltas: tuple[float, ...] = (
        0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.75, 1.0, 1.25, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0,
    )  # fmt: skip
    max_recovery_error: float = 0.25
    """An injected bias counts as detected only if its δ is recovered within `max_recovery_error` · δ."""
    injected_pair_gamma: float = 0.1
    """The γ with the lowest power in the supported range [0.1, 0.9]. Power is symmetric in γ and 1 − γ."""
    injected_fixed_gamma: float = 0.5


ASSUMPTIONS, PARAMETERS = GreenListAssumptions(), GreenListFitParameters()


@dataclass(frozen=True)
class GreenListResult:
    """The parameters of a red-green watermark, with 95% intervals."""

    delta: float
    delta_interval: tuple[float, float]
    gamma: float
    gamma_interval: tuple[float, float]
    outer_token_ids: tuple[NDArray[np.intp], NDArray[np.intp]]
    """The tokens of the highest and of the lowest mode: for a pair, those that are green after only one suffix."""

    def has_same_green_list(
        self, suffix_index: int, original_logits: NDArray[np.float32], modified_logits: NDArray[np.float32]
    ) -> bool:
        """Return whether `modified_logits` has the green list of `original_logits`. Both have shape (vocabulary,).

        `original_logits` follows the suffix at `suffix_index`. If its list is absent, its tokens decrease by δ
        relative to those of the other list; the decision threshold is δ/2.
        """
        is_finite = np.isfinite(original_logits) & np.isfinite(modified_logits)
        green_ids, red_ids = (self.outer_token_ids[index] for index in (suffix_index, 1 - suffix_index))
        green_ids, red_ids = green_ids[is_finite[green_ids]], red_ids[is_finite[red_ids]]
        if not len(green_ids) or not len(red_ids):
            return False
        green_decrease, red_decrease = (
            (original_logits[mode_token_ids] - modified_logits[mode_token_ids]).mean()
            for mode_token_ids in (green_ids, red_ids)
        )
        return bool(green_decrease - red_decrease < self.delta / 2)


@dataclass(frozen=True)
class _ModeMixture:
    """A mixture of equally spaced modes with one shape."""

    spacing: float
    scale: float
    positions: NDArray[np.float64]
    """Shape (tokens,): the distance from the lowest mode, in units of `spacing`."""
    responsibilities: NDArray[np.float64]
    """Shape (modes, tokens): the posterior probability of each mode, from the lowest."""

    @property
    def overlap(self) -> float:
        """The relative misclassification rate. It widens the intervals, since overlap adds model error."""
        return float((1 - self.responsibilities.max(axis=0)).mean() / (1 - self.responsibilities.mean(axis=1).max()))

    @property
    def is_uniform_over_vocabulary(self) -> bool:
        """Whether the modes are separated and have similar masses in `min_uniform_block_count` vocabulary blocks."""
        half_steps = np.arange(2 * len(self.responsibilities) - 1)[:, None] / 2
        is_near_half_step = np.abs(self.positions - half_steps) < 1 / 6
        masses = np.array(
            [block.mean(axis=1) for block in np.array_split(is_near_half_step, ASSUMPTIONS.block_count, axis=1)]
        )
        peak_masses, trough_masses = masses[:, ::2], masses[:, 1::2]
        is_separated = (np.minimum(peak_masses[:, 1:], peak_masses[:, :-1]) > trough_masses).all(axis=1)
        is_balanced = (peak_masses > peak_masses.mean(axis=0) / 2).all(axis=1)
        return bool((is_separated & is_balanced).sum() >= ASSUMPTIONS.min_uniform_block_count)

    def build_result(
        self, token_ids: NDArray[np.intp], gamma: float, gamma_interval: tuple[float, float]
    ) -> GreenListResult:
        """Combine an estimate of γ with this mixture's estimate of δ."""
        top_mode_index, outer_counts = len(self.responsibilities) - 1, self.responsibilities[[0, -1]].sum(axis=1)
        standard_error = (
            PARAMETERS.standard_error_inflation * self.scale * np.sqrt((1 / outer_counts).sum()) / top_mode_index
        )
        margin = float(Z_95 * standard_error + self.spacing * (PARAMETERS.relative_delta_error + self.overlap / 2))
        mode_indices = self.responsibilities.argmax(axis=0)
        delta_interval = self.spacing - margin, self.spacing + margin
        outer_token_ids = token_ids[mode_indices == top_mode_index], token_ids[mode_indices == 0]
        return GreenListResult(self.spacing, delta_interval, gamma, gamma_interval, outer_token_ids)


def fit_paired_lists(residuals: LogitResiduals) -> GreenListResult | None:
    """Fit three modes to the result of `amplify_pair`. Returns None if they violate `GreenListAssumptions`."""
    peaks = find_two_peaks(np.abs(residuals.values))
    if peaks is None:
        return None
    mixture = _fit_mixture(residuals.values, -peaks.high_location, peaks.high_location, [0.2, 0.6, 0.2])
    lower_weights, _, upper_weights = mixture.responsibilities
    max_ratio = ASSUMPTIONS.max_outer_mass_ratio
    if (
        not mixture.is_uniform_over_vocabulary
        or not 1 / max_ratio < lower_weights.sum() / upper_weights.sum() < max_ratio
    ):
        return None
    gamma, gamma_interval = _estimate_gamma(
        lower_weights + upper_weights, residuals.auxiliary_values / mixture.spacing, mixture.overlap
    )
    return mixture.build_result(residuals.token_ids, gamma, gamma_interval)


def fit_fixed_list(residuals: LogitResiduals) -> GreenListResult | None:
    """Fit two modes to the result of `amplify_shared_bias`. Returns None if they violate `GreenListAssumptions`."""
    peaks = find_two_peaks(residuals.values)
    if peaks is None:
        return None
    masses = [1 - peaks.upper_mass, peaks.upper_mass]
    mixture = _fit_mixture(residuals.values, peaks.low_location, peaks.high_location - peaks.low_location, masses)
    red_sensitivity, green_sensitivity = (
        np.average(np.abs(residuals.auxiliary_values), weights=mode_weights)
        for mode_weights in mixture.responsibilities
    )
    is_sensitivity_unequal = abs(red_sensitivity - green_sensitivity) > ASSUMPTIONS.max_sensitivity_difference * max(
        red_sensitivity, green_sensitivity
    )
    if not mixture.is_uniform_over_vocabulary or is_sensitivity_unequal:
        return None
    gamma = float(mixture.responsibilities[1].mean())
    standard_error = np.sqrt(gamma * (1 - gamma) / len(residuals.token_ids))
    margin = float(Z_95 * standard_error + PARAMETERS.gamma_error + mixture.overlap / 4)
    return mixture.build_result(residuals.token_ids, gamma, (max(gamma - margin, 0), min(gamma + margin, 1)))


def find_min_paired_delta(residuals: LogitResiduals, test_alpha: float, seed: int) -> float | None:
    """Return the smallest δ at which a pair of random green lists, added to `residuals`, is detected and recovered."""
    is_green = np.random.default_rng(seed).random((2, len(residuals.values))) < PARAMETERS.injected_pair_gamma

    def detect_paired_lists(injected_residuals: LogitResiduals) -> GreenListResult | None:
        return (
            fit_paired_lists(injected_residuals)
            if run_three_mode_test(injected_residuals.values).pvalue <= test_alpha
            else None
        )

    return _find_min_delta(residuals, 1.0 * is_green[0] - is_green[1], detect_paired_lists)


def find_min_fixed_delta(residuals: LogitResiduals, test_alpha: float, seed: int) -> float | None:
    """Return the smallest δ at which one random green list, added to `residuals`, is detected and recovered."""
    is_green = np.random.default_rng(seed).random(len(residuals.values)) < PARAMETERS.injected_fixed_gamma

    def detect_fixed_list(injected_residuals: LogitResiduals) -> GreenListResult | None:
        return (
            fit_fixed_list(injected_residuals)
            if compute_dip_bound(injected_residuals.values).pvalue <= test_alpha
            else None
        )

    return _find_min_delta(residuals, is_green.astype(float), detect_fixed_list)


def _find_min_delta(
    residuals: LogitResiduals,
    bias: NDArray[np.float64],
    detect_bias: Callable[[LogitResiduals], GreenListResult | None],
) -> float | None:
    """Return the smallest injected δ that is detected and estimated within `max_recovery_error`, or None.

    Detection alone is insufficient, since any bias can make natural clusters or an existing weak list significant.
    """
    for delta in PARAMETERS.injected_deltas:
        fit = detect_bias(replace(residuals, values=residuals.values + delta * bias))
        if fit and abs(fit.delta - delta) < delta * PARAMETERS.max_recovery_error:
            return delta
    return None


def _fit_mixture(
    values: NDArray[np.float64], lowest_center: float, spacing: float, initial_masses: list[float]
) -> _ModeMixture:
    """Run expectation-maximization for a Student mixture (Peel and McLachlan, 2000) with equally spaced centers."""
    df = ASSUMPTIONS.degrees_of_freedom
    mode_indices, masses, scale = (
        np.arange(len(initial_masses))[:, None],
        np.array(initial_masses)[:, None],
        spacing / 6,
    )
    for _ in range(PARAMETERS.iteration_count):
        distances = 1 + ((values - lowest_center - spacing * mode_indices) / scale) ** 2 / df
        responsibilities = masses / distances ** ((df + 1) // 2)
        responsibilities /= responsibilities.sum(axis=0)
        masses = responsibilities.mean(axis=1, keepdims=True)
        weights = responsibilities / distances * (df + 1) / df
        weight_totals = weights.sum(axis=1)
        spacing, lowest_center = np.polyfit(
            mode_indices[:, 0], weights @ values / weight_totals, 1, w=np.sqrt(weight_totals)
        )
        scale = np.sqrt((weights * (values - lowest_center - spacing * mode_indices) ** 2).sum() / len(values))
    return _ModeMixture(float(spacing), float(scale), (values - lowest_center) / spacing, responsibilities)


def _estimate_gamma(
    outer_weights: NDArray[np.float64], indicator_sums: NDArray[np.float64], overlap: float
) -> tuple[float, tuple[float, float]]:
    """Combine two estimates of γ by minimum chi-square on a grid with step 0.001.

    The outer modes' mass is 2γ(1 − γ), which is precise but symmetric in γ and 1 − γ. Their tokens are in one list and
    the expected list count of a token is 2γ, so in `indicator_sums` they exceed the mean by 1 − 2γ.
    """
    token_count, outer_mass = len(outer_weights), outer_weights.mean()
    mass_error = np.hypot(
        np.sqrt(outer_mass * (1 - outer_mass) / token_count), outer_mass * (PARAMETERS.gamma_error + overlap / 3)
    )
    indicator_sums = np.clip(indicator_sums, *np.quantile(indicator_sums, [0.001, 0.999]))
    mean_excess = np.average(indicator_sums, weights=outer_weights) - indicator_sums.mean()
    sampling_error = indicator_sums.std() * np.sqrt((1 - outer_mass) / (outer_mass * token_count))
    excess_error = np.hypot(sampling_error, PARAMETERS.gamma_error + overlap)
    grid = np.arange(1, 1000)
    chi2 = ((2 * grid * (1000 - grid) / 1e6 - outer_mass) / mass_error) ** 2 + (
        (1 - grid / 500 - mean_excess) / excess_error
    ) ** 2
    accepted_grid_points = grid[chi2 <= chi2.min() + Z_95**2]
    return int(grid[chi2.argmin()]) / 1000, (
        int(accepted_grid_points[0] - 1) / 1000,
        int(accepted_grid_points[-1] + 1) / 1000,
    )
