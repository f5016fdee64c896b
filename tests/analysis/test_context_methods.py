"""The statistics of the `window` test, on samples from specified distributions."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from markprobe_analysis.methods import context_hypotheses as hypotheses
from markprobe_analysis.methods.agreement import estimate_agreement
from markprobe_analysis.methods.bias_shape import compute_shape_likelihoods, fit_green_list
from markprobe_analysis.methods.context_effect import EFFECT_SIZES, compute_log_likelihoods

HYPOTHESIS_SETTINGS = settings(max_examples=40, derandomize=True, deadline=None)
BASE_LOGITS = -np.log1p(np.arange(16))
CHOICE_LIST_STRATEGY = st.lists(
    st.tuples(st.integers(0, 2), st.integers(0, 3), st.integers(0, 1)), min_size=2, max_size=12
)


def draw_biases(rng, effect_size):
    shape = (4, len(BASE_LOGITS))
    return np.log(rng.gamma(1 / effect_size, size=shape) + 1e-30) if effect_size else np.zeros(shape)


def sample_likelihoods(seed, effect_size, control_effect_size=0, group_count=16, choice_count=100):
    """Return per-group log-likelihoods for the tested factor and for the control factor."""
    rng, likelihoods = np.random.default_rng(seed), []
    for _ in range(group_count):
        levels, labels = rng.integers(4, size=(2, choice_count))
        logits = BASE_LOGITS + draw_biases(rng, effect_size)[levels] + draw_biases(rng, control_effect_size)[labels]
        words = (logits + rng.gumbel(size=logits.shape)).argmax(1)
        likelihoods.append([compute_log_likelihoods(factor, words, 4) for factor in (levels, labels)])
    return np.array(likelihoods).transpose(1, 0, 2)


@HYPOTHESIS_SETTINGS
@given(CHOICE_LIST_STRATEGY)
def test_likelihood_ratio_has_mean_one_over_the_random_level(choices):
    levels, words, spellings = np.array(choices).T
    likelihood_ratios = []
    for levels[-1] in range(3):
        likelihood_ratios.append(
            np.exp(compute_log_likelihoods(levels, words, 3, start_index=len(words) - 1, spelling_indices=spellings))
        )
    np.testing.assert_allclose(np.mean(likelihood_ratios, axis=0), 1, rtol=1e-4)


@HYPOTHESIS_SETTINGS
@given(CHOICE_LIST_STRATEGY, st.integers(1, 11))
def test_likelihood_does_not_depend_on_the_round_boundaries(choices, split_index):
    levels, words, _ = np.array(choices).T
    split_index = min(split_index, len(words) - 1)
    prefix_log_likelihoods, suffix_log_likelihoods = (
        compute_log_likelihoods(levels[:split_index], words[:split_index], 3),
        compute_log_likelihoods(levels, words, 3, start_index=split_index),
    )
    np.testing.assert_allclose(
        prefix_log_likelihoods + suffix_log_likelihoods, compute_log_likelihoods(levels, words, 3), atol=1e-3
    )


@pytest.mark.parametrize("effect_size", [0.5, 2])
def test_maximum_likelihood_is_within_one_grid_step_of_the_effect_size(effect_size):
    estimate = EFFECT_SIZES[sample_likelihoods(0, effect_size)[0].sum(0).argmax()]
    assert effect_size / 2 <= estimate <= effect_size * 2


def test_constant_word_is_not_evidence_of_absence():
    rng = np.random.default_rng(0)
    likelihoods = [compute_log_likelihoods(rng.integers(4, size=200), np.zeros(200, int), 4) for _ in range(16)]
    assert hypotheses.compute_absence_evidence(np.array(likelihoods), 0.65) < math.log(100)


@pytest.mark.parametrize(
    ("effect_size", "control_effect_size", "is_detected"), [(1, 0, True), (16, 0, True), (1, 1, False), (0, 0, False)]
)
def test_step_evidence_requires_a_larger_effect_than_the_control(effect_size, control_effect_size, is_detected):
    log_evidence = hypotheses.compute_step_evidence(*sample_likelihoods(1, effect_size, control_effect_size))
    assert (log_evidence > math.log(1000)) == is_detected


def test_step_evidence_of_a_single_affected_group_is_negative():
    likelihoods = np.concatenate([sample_likelihoods(0, 32, group_count=1), sample_likelihoods(1, 0, group_count=3)], 1)
    assert hypotheses.compute_step_evidence(*likelihoods) < 0


@pytest.mark.parametrize(("effect_size", "is_absent"), [(0, True), (0.1, True), (0.7, False), (16, False)])
def test_absence_evidence_exceeds_threshold_only_below_the_bound(effect_size, is_absent):
    log_evidence = hypotheses.compute_absence_evidence(sample_likelihoods(2, effect_size)[0], 0.65)
    assert (log_evidence > math.log(100)) == is_absent


@pytest.mark.parametrize(
    ("draw_bias", "is_green_list"),
    [
        (lambda rng, shape: 3 * (rng.random(shape) < 0.25), True),
        (lambda rng, shape: 1.3 * rng.normal(size=shape), False),
        (lambda rng, shape: rng.gumbel(size=shape), False),
        (lambda rng, shape: rng.laplace(size=shape), False),
    ],
    ids=["green list", "normal", "gumbel", "laplace"],
)
def test_green_list_mixture_is_distinguished_from_a_unimodal_bias(draw_bias, is_green_list):
    rng, group_likelihoods = np.random.default_rng(0), []
    for _ in range(3):
        weights = np.exp(BASE_LOGITS / 2 + draw_bias(rng, (12, len(BASE_LOGITS))))
        group_likelihoods.append(
            compute_shape_likelihoods(rng.multinomial(60, weights / weights.sum(1, keepdims=True)))
        )
    fit = fit_green_list(group_likelihoods)
    assert (fit.log_evidence > math.log(1000)) == is_green_list
    if is_green_list:
        assert fit.delta.low <= 3 <= fit.delta.high
        assert fit.gamma.low <= 0.25 <= fit.gamma.high


@HYPOTHESIS_SETTINGS
@given(CHOICE_LIST_STRATEGY)
def test_agreement_matches_enumeration_of_all_pairs(choices):
    word_counts, matches_by_level_equality = np.zeros((3, 4), int), {True: [], False: []}
    for level, word, _ in choices:
        word_counts[level, word] += 1
    for left_choice, right_choice in itertools.combinations(choices, 2):
        matches_by_level_equality[left_choice[0] == right_choice[0]].append(left_choice[1] == right_choice[1])
    expected_agreement = (
        (np.mean(matches_by_level_equality[True]), np.mean(matches_by_level_equality[False]))
        if all(matches_by_level_equality.values())
        else None
    )
    assert estimate_agreement(word_counts) == (expected_agreement and pytest.approx(expected_agreement))
