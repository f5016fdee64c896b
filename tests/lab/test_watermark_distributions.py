"""Tests that the sampling distribution of each lab watermark matches its definition."""

import itertools

import numpy as np
import pytest
import torch
from scipy import optimize, special, stats

from markprobe_probe.lab.requests import SamplingParams
from markprobe_probe.lab.sampler import sample_next_tokens
from markprobe_probe.lab.watermarks import SCHEMES, CustomProcessor, parse_spec
from markprobe_probe.lab.watermarks.base import DecodingStep, SequenceState
from markprobe_probe.lab.watermarks.textgrain import MAX_REGULARIZATION, MIN_REGULARIZATION, solve_coupling

MODEL_PROBS = np.array([0.4, 0.25, 0.15, 0.1, 0.06, 0.03, 0.01])
BUILT_IN_SCHEMES = [scheme_name for scheme_name, scheme in SCHEMES.items() if not issubclass(scheme, CustomProcessor)]


def sample_tokens(spec, probs, context_count, sampling_seeds=None):
    """Sample once after each of `context_count` contexts, or after the first context with each of `sampling_seeds`."""
    watermark = parse_spec(f"{spec},logprobs=after")
    token_seed_pairs = (
        [(0, seed) for seed in sampling_seeds]
        if sampling_seeds
        else [(context_token, context_token) for context_token in range(context_count)]
    )
    sequences = [
        SequenceState([], [context_token], SamplingParams(), watermark, seed)
        for context_token, seed in token_seed_pairs
    ]
    logits = torch.tensor(probs).log().expand(len(sequences), -1)
    return sample_next_tokens(logits, sequences, len(probs), return_logprobs=True)


def compute_probs(spec, probs, context_count):
    """Return `probs` after the watermark `spec` is applied, with shape [context_count, tokens]."""
    return sample_tokens(spec, probs, context_count).logprobs.double().exp().numpy()


@pytest.mark.parametrize(
    "spec",
    [
        *("textgrain:beta=0.25", "textgrain:blocks=4,columns=3,beta=1", "dipmark:alpha=0.45", "dipmark:alpha=0.2"),
        *("its:window=4", "fixed-its:length=1000000", "gumbel:token_fraction=0.4"),
    ],
)
def test_scheme_is_unbiased_over_contexts(spec):
    token_counts = sample_tokens(spec, MODEL_PROBS, 6000).tokens.bincount(minlength=len(MODEL_PROBS))
    assert stats.chisquare(token_counts, MODEL_PROBS * 6000).pvalue > 0.001


@pytest.mark.parametrize("spec", ["textgrain:", "dipmark:", "its:", "fixed-its:"])
def test_scheme_is_unbiased_over_keys_but_not_for_one_key(spec):
    key_count = 300
    probs = np.concatenate([compute_probs(f"{spec}key={key}", MODEL_PROBS, 1) for key in range(key_count)])
    standard_errors = probs.std(0) / key_count**0.5
    assert (abs(probs.mean(0) - MODEL_PROBS) < 3.8 * standard_errors).all()
    assert abs(probs - MODEL_PROBS).sum(1).mean() / 2 > 0.2


@pytest.mark.parametrize("scheme_name", BUILT_IN_SCHEMES)
def test_truncated_tokens_are_never_sampled(scheme_name):
    for top_k in (1, 3):
        sequences = [
            SequenceState([], [context_token], SamplingParams(top_k=top_k), parse_spec(scheme_name), context_token)
            for context_token in range(50)
        ]
        tokens = sample_next_tokens(torch.tensor(MODEL_PROBS).log().expand(50, -1), sequences, len(MODEL_PROBS)).tokens
        assert tokens.max() < top_k


def test_textgrain_removes_the_requested_fraction_of_entropy():
    model_probs = special.softmax(np.random.default_rng(0).normal(size=30))
    for beta in (0, 0.1, 0.25):
        entropies = stats.entropy(compute_probs(f"textgrain:beta={beta}", model_probs, 1500), axis=1)
        assert 1 - entropies.mean() / stats.entropy(model_probs) == pytest.approx(beta, abs=0.01)


def test_textgrain_has_one_weight_per_block_bounded_by_the_column_count():
    model_probs = special.softmax(np.random.default_rng(0).normal(size=60))
    weights = compute_probs("textgrain:blocks=4,columns=3,beta=0.05", model_probs, 50) / model_probs
    distinct_weight_counts = 1 + (np.diff(np.sort(np.log(weights))) > 1e-4).sum(1)
    assert distinct_weight_counts.max() == np.median(distinct_weight_counts) == 4
    assert weights.max() < 3.001


def test_textgrain_samples_from_a_constant_distribution_for_a_fixed_context():
    sampler_output = sample_tokens("textgrain:beta=0.05", MODEL_PROBS, 1, sampling_seeds=range(2000))
    probs = sampler_output.logprobs.double().softmax(-1).numpy()
    np.testing.assert_allclose(probs, np.broadcast_to(probs[0], probs.shape), atol=1e-6)
    assert stats.chisquare(sampler_output.tokens.bincount(minlength=len(MODEL_PROBS)), probs[0] * 2000).pvalue > 0.001


def solve_coupling_exactly(block_probs, rewards, target_information):
    """Solve the dual problem with BFGS, inside a root search for the regularization that gives `target_information`."""
    column_count = rewards.shape[1]

    def compute_conditionals(regularization):
        def evaluate_dual(potentials):
            logits = (rewards + potentials) / regularization
            dual_value = regularization * block_probs @ special.logsumexp(logits, 1) - potentials.mean()
            return dual_value, block_probs @ special.softmax(logits, 1) - 1 / column_count

        potentials = optimize.minimize(evaluate_dual, np.zeros(column_count), jac=True, tol=1e-9).x
        return special.softmax((rewards + potentials) / regularization, 1)

    def compute_excess_information(regularization):
        conditionals = compute_conditionals(regularization)
        return block_probs @ special.rel_entr(conditionals, 1 / column_count).sum(1) - target_information

    if compute_excess_information(MIN_REGULARIZATION) < 0:
        return compute_conditionals(MIN_REGULARIZATION)
    return compute_conditionals(optimize.brentq(compute_excess_information, MIN_REGULARIZATION, MAX_REGULARIZATION))


# With 6 columns, `target_information=2` nats is infeasible, which maximizes the fixed-iteration solver's error.
@pytest.mark.parametrize(("target_information", "max_distance"), [(0.05, 0.001), (0.5, 0.001), (2, 0.1)])
def test_textgrain_coupling_has_exact_marginals_and_is_nearly_optimal(target_information, max_distance):
    rng = np.random.default_rng(0)
    block_probs, rewards = rng.dirichlet(np.ones(8), 4), rng.gumbel(size=(4, 8, 6)) / 1.28
    information_targets = np.full(4, float(target_information))
    conditionals = solve_coupling(*map(torch.tensor, (block_probs, rewards, information_targets))).numpy()
    np.testing.assert_allclose(conditionals.sum(2), 1, atol=1e-12)
    np.testing.assert_allclose(block_probs[:, None] @ conditionals, 1 / 6, atol=1e-12)
    expected_conditionals = np.array(list(map(solve_coupling_exactly, block_probs, rewards, information_targets)))
    total_variation = (block_probs * abs(conditionals - expected_conditionals).sum(2)).sum(1) / 2
    assert total_variation.max() < max_distance


@pytest.mark.parametrize("alpha", [0.2, 0.45, 0.5])
def test_dipmark_applies_the_published_formula_to_a_uniform_permutation(alpha):
    model_probs, expected_distributions = np.array([0.55, 0.3, 0.15]), []
    for permutation in map(list, itertools.permutations(range(3))):
        cdf = model_probs[permutation].cumsum()
        reweighted_cdf = np.maximum(cdf - alpha, 0) + np.maximum(cdf - (1 - alpha), 0)
        expected_distributions.append(np.diff(reweighted_cdf, prepend=0)[np.argsort(permutation)])
    distributions, permutation_counts = np.unique(np.round(expected_distributions, 9), axis=0, return_counts=True)
    distances = abs(compute_probs(f"dipmark:alpha={alpha}", model_probs, 1200)[:, None] - distributions).max(2)
    assert distances.min(1).max() < 1e-6
    assert stats.chisquare(np.bincount(distances.argmin(1)), permutation_counts * 200).pvalue > 0.001


def test_inverse_transform_uses_the_same_quantile_when_the_distribution_changes():
    # The sampled token changes only if the quantile lies between the two CDFs, which has probability 0.6 - 0.5.
    tokens, shifted_tokens = (sample_tokens("its:key=1", probs, 2000).tokens for probs in ([0.5, 0.5], [0.6, 0.4]))
    assert (shifted_tokens <= tokens).all()
    assert stats.binomtest(int((shifted_tokens != tokens).sum()), 2000, 0.1).pvalue > 0.001


def test_fixed_inverse_transform_cycles_from_a_random_offset():
    watermark = parse_spec("fixed-its:length=4")
    sequences = [SequenceState([], [], SamplingParams(), watermark, seed) for seed in range(40)]
    for _ in range(8):
        tokens = sample_next_tokens(torch.zeros(40, 500), sequences, 500).tokens
        for sequence, token in zip(sequences, tokens.tolist(), strict=True):
            sequence.response.append(token)
    cycle = sequences[0].response[:4]
    expected_responses = {tuple(cycle[offset:] + cycle[:offset]) * 2 for offset in range(4)}
    assert {tuple(sequence.response) for sequence in sequences} == expected_responses
    assert len(expected_responses) == 4


@pytest.mark.parametrize("sigma", [0.3, 2])
def test_gaussian_bias_is_normal_and_determined_by_key_and_context(sigma):
    def compute_biases(key):
        step = DecodingStep([], [(1,), (2,), (1,)], 5000)
        return parse_spec(f"gaussian:sigma={sigma},key={key}").apply_bias(torch.ones(3, 5000), step).numpy() - 1

    biases = compute_biases(1)
    assert stats.kstest(biases[0], stats.norm(scale=sigma).cdf).pvalue > 0.001
    assert (biases[0] == biases[2]).all()
    assert stats.pearsonr(biases[0], biases[1]).pvalue > 0.001
    assert stats.pearsonr(biases[0], compute_biases(2)[0]).pvalue > 0.001


def compute_watermarked_mask(spec):
    """Return whether `spec` watermarks each token of 200 responses, with shape [responses, positions]."""
    watermark = parse_spec(spec)
    states_by_response = [
        [
            SequenceState([], list(range(response_length)), SamplingParams(), watermark, seed)
            for response_length in range(10)
        ]
        for seed in range(200)
    ]
    return np.array(
        [
            [watermark.get_context(sequence) is not None for sequence in position_states]
            for position_states in states_by_response
        ]
    )


@pytest.mark.parametrize("scheme_name", ["gumbel", "kgw", "fixed"])
def test_token_fraction_dilutes_each_position_independently(scheme_name):
    is_watermarked = compute_watermarked_mask(f"{scheme_name}:token_fraction=0.4")
    assert stats.binomtest(is_watermarked.sum(), is_watermarked.size, 0.4).pvalue > 0.001
    assert stats.pearsonr(is_watermarked[:, ::2].ravel(), is_watermarked[:, 1::2].ravel()).pvalue > 0.001


def test_response_fraction_dilutes_whole_responses():
    is_watermarked = compute_watermarked_mask("gumbel:response_fraction=0.25")
    assert (is_watermarked == is_watermarked[:, :1]).all()
    assert stats.binomtest(is_watermarked[:, 0].sum(), 200, 0.25).pvalue > 0.001


def test_diluted_tokens_equal_either_the_watermarked_or_the_unwatermarked_sample():
    watermarked_tokens, diluted_tokens, unwatermarked_tokens = (
        sample_tokens(f"gumbel:token_fraction={fraction}", np.full(1000, 0.001), 300).tokens for fraction in (1, 0.4, 0)
    )
    assert ((diluted_tokens == watermarked_tokens) | (diluted_tokens == unwatermarked_tokens)).all()
    assert stats.binomtest(int((diluted_tokens == watermarked_tokens).sum()), 300, 0.4).pvalue > 0.001
