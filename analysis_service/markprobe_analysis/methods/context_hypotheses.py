"""Evidence for and against a watermark, from the effect-size likelihoods of several groups.

A hypothesis specifies a typical effect size, around which the effect sizes of the groups vary independently. Each
statistic is the logarithm of a mixture likelihood over one set of hypotheses, divided by the maximum likelihood over
the other set (Wasserman, Ramdas and Balakrishnan, 2020). This is an exact e-process against the absence of any effect.
Against a positive effect size it is approximate, since the likelihood then comes from a model, so error rates are
calibrated.

Every `log_likelihoods` argument stacks one result of `compute_log_likelihoods` per group along its first axis.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from markprobe_analysis.methods.arrays import FloatArray
from markprobe_analysis.methods.context_effect import EFFECT_SIZES, SHARED_EFFECT_SIZES


@dataclass(frozen=True)
class NullAssumptions:
    """Bounds on the effect of a context token in an unwatermarked model, at any temperature."""

    max_effect_size: float = 1.4
    """The maximum effect size of the second-last token.

    Recorded models reach an effect size of 0.13 at temperature 0.3, and 0.8 under greedy decoding.
    """
    max_control_ratio: float = 2
    control_margin: float = 0.03
    """The second-last token's effect is at most `max_control_ratio * (control effect + control_margin)`."""
    max_last_token_effect_size: float = 5.6
    """The maximum effect size of the last token.

    A Gaussian bias with a standard deviation of 0.7 on each (last token, word) has effect size 3.8 at temperature 0.3.
    """
    log2_std: float = 1
    """The standard deviation of the groups' effect sizes, in powers of 2."""
    outlier_probability: float = 0.03
    outlier_factor: float = 8
    """A letter's semantic effect may be an outlier in one category, so one group is insufficient for a detection."""


@dataclass(frozen=True)
class WatermarkAssumptions:
    """The assumed effect of a watermark.

    These values affect the power of detection, and the error rate of ruling out.
    """

    effect_sizes: tuple[float, ...] = (0.7, 1.4, 4, 16, 32)
    """Typical effect sizes, from a green list with δ = 2 to Gumbel sampling."""
    winner_take_all_effect_sizes: tuple[float, ...] = (16, 32)
    log2_std: float = 0.6
    unaffected_probability: float = 0.05
    """The probability that a group has no effect, because one word has the highest score at all of its levels."""
    sparse_effect_size: float = 2.3
    sparse_unaffected_probability: float = 0.6
    """Under a min-hash of four tokens with δ = 4, the varied letter is often not the selected token at any level."""
    dilution_factor: float = 0.15
    """The ratio of effect size to odds of disagreement, for a sampling watermark on 40% of the choices."""
    control_prior: tuple[float, ...] = (0.5, 0.2, 0.2, 0.1)
    """The probabilities of the smallest `NATURAL_EFFECT_SIZES` for the control, which is not an input of any hash."""


NULL_ASSUMPTIONS = NullAssumptions()
WATERMARK_ASSUMPTIONS = WatermarkAssumptions()
MAX_ALTERNATIVE_RATIO = 0.65
SHARED_EFFECT_PRIOR = (0.45, 0.4, 0.1, 0.05)
"""The probabilities of `SHARED_EFFECT_SIZES` in an unwatermarked model."""
NATURAL_EFFECT_SIZES = np.array([0, 0.03, 0.06, 0.125, 0.18, 0.25, 0.35, 0.5, 0.7, 1, 1.4, 2, 2.8, 4, 5.6])


def compute_step_evidence(log_likelihoods: FloatArray, control_log_likelihoods: FloatArray) -> float:
    """Return the log e-value that a token's effect exceeds the bound set by a control token outside the context.

    Both arguments have shape [groups, effect sizes]. Under the null hypothesis, the token's typical effect size is at
    most `NULL_ASSUMPTIONS.max_effect_size`, and is also bounded by a multiple of the control's, which is a free
    parameter. A low temperature increases both effects, so rejecting the null requires both a large effect and a large
    difference (step) from the control.
    """
    natural_log_likelihoods, natural_control_log_likelihoods = (
        _compute_natural_log_likelihoods(log_likelihoods),
        _compute_natural_log_likelihoods(control_log_likelihoods),
    )
    max_effect_sizes = np.minimum(
        NULL_ASSUMPTIONS.max_control_ratio * (NATURAL_EFFECT_SIZES + NULL_ASSUMPTIONS.control_margin),
        NULL_ASSUMPTIONS.max_effect_size,
    )
    is_null = NATURAL_EFFECT_SIZES[:, None] <= max_effect_sizes
    watermark_priors = np.concatenate(
        [_build_watermark_priors(WATERMARK_ASSUMPTIONS.effect_sizes), _build_sparse_prior()]
    )
    alternative_log_likelihood = _compute_log_mean(_sum_group_log_likelihoods(log_likelihoods, watermark_priors))
    control_log_prior = np.log(WATERMARK_ASSUMPTIONS.control_prior)
    alternative_log_likelihood += np.logaddexp.reduce(
        natural_control_log_likelihoods[: len(control_log_prior)] + control_log_prior
    )
    return float(
        alternative_log_likelihood - (natural_log_likelihoods[:, None] + natural_control_log_likelihoods)[is_null].max()
    )


def compute_winner_take_all_evidence(log_likelihoods: FloatArray) -> float:
    """Return the log e-value that a token almost completely determines the word.

    `log_likelihoods` has shape [groups, effect sizes]. Under the null hypothesis the typical effect size is at most
    `NULL_ASSUMPTIONS.max_last_token_effect_size`.
    """
    null_log_likelihoods = _compute_natural_log_likelihoods(log_likelihoods)[
        NULL_ASSUMPTIONS.max_last_token_effect_size >= NATURAL_EFFECT_SIZES
    ]
    alternative_log_likelihoods = _compute_watermark_log_likelihoods(
        log_likelihoods, WATERMARK_ASSUMPTIONS.winner_take_all_effect_sizes
    )
    return _compute_log_mean(alternative_log_likelihoods) - float(null_log_likelihoods.max())


def compute_absence_evidence(log_likelihoods: FloatArray, min_effect_size: float) -> float:
    """Return the log e-value against a watermark. `log_likelihoods` has shape [groups, effect sizes, ...].

    Under the null hypothesis there is a watermark whose typical effect size is at least `min_effect_size`. Further axes
    are nuisance parameters. The alternative is a natural effect of at most `MAX_ALTERNATIVE_RATIO` times
    `min_effect_size`.
    """
    watermark_effect_sizes = tuple(min_effect_size * 2.0**exponent for exponent in range(6))
    natural_log_likelihoods = _compute_natural_log_likelihoods(log_likelihoods)[
        MAX_ALTERNATIVE_RATIO * min_effect_size >= NATURAL_EFFECT_SIZES
    ]
    if natural_log_likelihoods.ndim > 1:
        natural_log_likelihoods = np.logaddexp.reduce(natural_log_likelihoods + np.log(SHARED_EFFECT_PRIOR), axis=1)
    return _compute_log_mean(natural_log_likelihoods) - float(
        _compute_watermark_log_likelihoods(log_likelihoods, watermark_effect_sizes).max()
    )


def compute_diluted_effect_size(agreement: float) -> float:
    """Return the effect size of a sampling watermark on 40% of the choices, rounded to a power of 2 ** (1 / 4).

    `agreement` is the probability that two choices after different contexts are equal. A watermark that determines a
    fraction f of the choices raises `agreement` by f² (1 - agreement), so the effect is small if there are few
    candidate words.
    """
    odds = np.clip((1 - agreement) / max(agreement, 0.01), 1, None)
    return float(2 ** (np.round(4 * np.log2(WATERMARK_ASSUMPTIONS.dilution_factor * odds)) / 4))


def compute_carryover_log_ratio(log_likelihoods: FloatArray, new_log_likelihoods: FloatArray) -> float:
    """Return the log likelihood ratio that an effect is shared between spellings, and not independent in each.

    `log_likelihoods` is [groups, effect sizes] for one spelling, and sets the size of the effect under both hypotheses.
    `new_log_likelihoods` is [groups, effect sizes, shared effect sizes], for later choices in the other spelling.
    """
    effect_size_index = max(int(log_likelihoods.sum(0).argmax()), 1)
    shared_effect_size_index = 1 + np.abs(np.log(SHARED_EFFECT_SIZES[1:] / EFFECT_SIZES[effect_size_index])).argmin()
    total_log_likelihoods = new_log_likelihoods.sum(0)
    return float(total_log_likelihoods[0, shared_effect_size_index] - total_log_likelihoods[effect_size_index, 0])


def compute_excess_evidence(log_likelihoods: FloatArray, effect_size: float) -> float:
    """Return the log ratio of the maximum likelihoods above and below a typical `effect_size`.

    `log_likelihoods` has shape [groups, effect sizes, ...]. The result is not an e-value, and only controls sampling.
    """
    total_log_likelihoods = _compute_natural_log_likelihoods(log_likelihoods)
    is_below_threshold = effect_size > NATURAL_EFFECT_SIZES
    return float(total_log_likelihoods[~is_below_threshold].max() - total_log_likelihoods[is_below_threshold].max())


def _compute_natural_log_likelihoods(log_likelihoods: FloatArray) -> FloatArray:
    return _sum_group_log_likelihoods(log_likelihoods, _build_natural_priors())


def _compute_watermark_log_likelihoods(
    log_likelihoods: FloatArray, typical_effect_sizes: tuple[float, ...]
) -> FloatArray:
    return _sum_group_log_likelihoods(log_likelihoods, _build_watermark_priors(typical_effect_sizes))


def _sum_group_log_likelihoods(log_likelihoods: FloatArray, priors: FloatArray) -> FloatArray:
    """Return each hypothesis's log-likelihood over all groups. `priors` is [hypotheses, effect sizes]."""
    group_maxima = log_likelihoods.max(1, keepdims=True)
    likelihoods = np.einsum("he,ge...->gh...", priors, np.exp(log_likelihoods - group_maxima))
    return (np.log(likelihoods + 1e-300) + group_maxima).sum(0)


@cache
def _build_natural_priors() -> FloatArray:
    outlier_priors = _build_log_normal_priors(
        np.maximum(NULL_ASSUMPTIONS.outlier_factor * NATURAL_EFFECT_SIZES, 1), 1.5 * NULL_ASSUMPTIONS.log2_std
    )
    typical_priors = _build_log_normal_priors(NATURAL_EFFECT_SIZES, NULL_ASSUMPTIONS.log2_std)
    return typical_priors + NULL_ASSUMPTIONS.outlier_probability * (outlier_priors - typical_priors)


@cache
def _build_watermark_priors(typical_effect_sizes: tuple[float, ...]) -> FloatArray:
    typical_priors = _build_log_normal_priors(typical_effect_sizes, WATERMARK_ASSUMPTIONS.log2_std)
    return typical_priors + WATERMARK_ASSUMPTIONS.unaffected_probability * (
        _build_log_normal_priors([0], NULL_ASSUMPTIONS.log2_std) - typical_priors
    )


@cache
def _build_sparse_prior() -> FloatArray:
    affected_prior, unaffected_prior = _build_log_normal_priors(
        [WATERMARK_ASSUMPTIONS.sparse_effect_size, 0], NULL_ASSUMPTIONS.log2_std
    )
    return (affected_prior + WATERMARK_ASSUMPTIONS.sparse_unaffected_probability * (unaffected_prior - affected_prior))[
        None
    ]


def _build_log_normal_priors(typical_effect_sizes: Sequence[float] | FloatArray, log2_std: float) -> FloatArray:
    """Return priors of shape [sizes, effect sizes].

    An effect size of 0 is mapped to one grid step below the smallest positive effect size.
    """
    zero_substitute = EFFECT_SIZES[1] / 2
    centers = np.log2(np.clip(typical_effect_sizes, zero_substitute / 2, EFFECT_SIZES[-1]))
    weights = np.exp(-(((np.log2(np.maximum(EFFECT_SIZES, zero_substitute)) - centers[:, None]) / log2_std) ** 2) / 2)
    return weights / weights.sum(1, keepdims=True)


def _compute_log_mean(log_values: FloatArray) -> float:
    return float(np.logaddexp.reduce(log_values, axis=None) - np.log(log_values.size))
