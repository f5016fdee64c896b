"""The statistics of the text and log-probability tests, checked against null hypotheses and reference values."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from markprobe_analysis.methods.betting import EProcess
from markprobe_analysis.methods.collisions import CollisionProcess, estimate_key_length
from markprobe_analysis.methods.rank import RankProcess, compute_order_e_value
from markprobe_analysis.methods.steps import StepProcess

HYPOTHESIS_SETTINGS = settings(max_examples=60, derandomize=True, deadline=None)
WORDS = [f"word{index}" for index in range(40)]


def test_e_process_averages_its_strategies_and_tracks_its_maximum():
    e_process = EProcess(2)
    e_process.multiply_factors([4, 2])
    e_process.multiply_factors([0.25, 1])
    assert math.exp(e_process.log_value) == pytest.approx((4 * 0.25 + 2 * 1) / 2)
    assert math.exp(e_process.max_log_value) == pytest.approx(3)


@HYPOTHESIS_SETTINGS
@given(st.lists(st.tuples(st.integers(-4, 0), st.floats(0.01, 5)), min_size=1, max_size=6), st.randoms())
def test_order_e_value_has_mean_at_most_one_for_order_preserving_samplers(logprob_weight_pairs, rng):
    logprobs, predicted_weights = (
        dict(zip(WORDS, column, strict=False)) for column in zip(*logprob_weight_pairs, strict=True)
    )
    # An order-preserving sampler mixes uniform draws from the top `top_count` tokens, with arbitrary tie-breaking.
    sorted_tokens = sorted(logprobs, key=lambda token: (-logprobs[token], rng.random()))
    for top_count in range(1, len(sorted_tokens) + 1):
        assert (
            np.mean([compute_order_e_value(logprobs, predicted_weights, token) for token in sorted_tokens[:top_count]])
            <= 1 + 1e-9
        )


def run_rank_process(choose_index, choice_count=150):
    rank_process, rng = RankProcess(), np.random.default_rng(0)
    logprobs = dict(zip(WORDS, np.log(softmax(-0.15 * np.arange(20))), strict=False))
    for choice_index in range(choice_count):
        context_index, line_index = choice_index % 6, rng.integers(4)
        rank_process.observe_choice(
            context_index, line_index, logprobs, WORDS[choose_index(context_index, line_index, rng)], ()
        )
    return rank_process


def test_rank_detects_choices_that_depend_on_their_context():
    assert run_rank_process(lambda context_index, *_: 3 + 2 * context_index).max_log_value > math.log(1e6)


@pytest.mark.parametrize(
    "choose_index",
    [lambda _, line_index, rng: 9 if rng.random() < 0.7 else 0, lambda _, line_index, rng: 9 + line_index],
    ids=["logit bias", "pinned seed"],
)
def test_rank_does_not_detect_a_bias_that_all_contexts_share(choose_index):
    rank_process = run_rank_process(choose_index)
    assert rank_process.uncontrolled_process.max_log_value > math.log(1e6)
    assert rank_process.max_log_value < math.log(100)


@pytest.mark.parametrize(
    ("delta", "noise_std", "is_detected"), [(2, 0.15, True), (5, 0.3, True), (0, 0.3, False), (0, 3, False)]
)
def test_steps_are_distinguished_from_gaussian_noise_of_any_scale(delta, noise_std, is_detected):
    step_process, rng = StepProcess(), np.random.default_rng(1)
    for pair_index in range(12):
        tokens = [f"{pair_index}/{token_index}" for token_index in range(20)]
        shifted_logits = [noise_std * rng.normal(size=20) + delta * (rng.random(20) < 0.5) for _ in range(2)]
        step_process.observe_pair(*(dict(zip(tokens, logits, strict=True)) for logits in shifted_logits))
    assert (step_process.e_process.max_log_value > math.log(1e4)) == is_detected


def run_collision_process(responses):
    collision_process = CollisionProcess()
    for response in responses:
        collision_process.observe_response(tuple(f"w{word}" for word in response))
    return collision_process


def test_collisions_detect_a_fixed_sequence_but_not_a_few_memorized_responses():
    rng = np.random.default_rng(0)
    response_pool = rng.integers(3000, size=(64, 12))
    assert run_collision_process(response_pool[rng.integers(64, size=60)]).e_process.max_log_value > math.log(1e4)
    assert run_collision_process(response_pool[rng.integers(3, size=200)]).e_process.max_log_value < math.log(30)


def test_key_length_interval_covers_the_true_length():
    rng = np.random.default_rng(0)
    fits = [estimate_key_length(200, len(set(rng.integers(256, size=200)))) for _ in range(100)]
    assert sum(fit.interval[0] <= 256 <= fit.interval[1] for fit in fits) >= 90
    assert estimate_key_length(50, 50) is None
