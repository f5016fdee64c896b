"""The sampler's distributions and parameters."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from markprobe_probe.lab import devices
from markprobe_probe.lab.requests import SamplingParams
from markprobe_probe.lab.sampler import sample_next_tokens
from markprobe_probe.lab.watermarks import SCHEMES, parse_spec
from markprobe_probe.lab.watermarks.base import SequenceState

DEVICE = devices.resolve_device()
VOCAB_SIZE = 5000
PROBABILITIES = np.array([0.4, 0.25, 0.15, 0.1, 0.06, 0.03, 0.01])


def make_random_logits(row_count, scale=3):
    return (torch.randn(row_count, VOCAB_SIZE, generator=torch.Generator().manual_seed(0)) * scale).to(DEVICE)


def sample_distinct_tokens(sampling, spec, response=(1, 2, 3, 4)):
    sequences = [SequenceState([seed], list(response), sampling, parse_spec(spec), seed) for seed in range(30)]
    return set(sample_next_tokens(make_random_logits(1, scale=1).expand(30, -1), sequences, VOCAB_SIZE).tokens.tolist())


@pytest.mark.parametrize("spec", [None, "gumbel", "dual-gumbel", "synthid", "fixed:length=1000000", "textseal2"])
def test_tokens_follow_the_model_distribution_over_many_contexts(spec):
    sample_count = 6000
    sequences = [
        SequenceState([], [seed % 97, seed // 97], SamplingParams(), parse_spec(spec), seed)
        for seed in range(sample_count)
    ]
    logits = torch.tensor(PROBABILITIES, device=DEVICE).log().expand(sample_count, -1)
    tokens = sample_next_tokens(
        logits, sequences, VOCAB_SIZE, torch.arange(7, device=DEVICE).expand(sample_count, -1)
    ).tokens
    assert stats.chisquare(tokens.bincount(minlength=7).cpu(), PROBABILITIES * sample_count).pvalue > 0.001


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    temperature=st.floats(0.3, 2),
    top_k=st.sampled_from([0, 1, 40, 9999]),
    top_p=st.sampled_from([0.1, 0.9, 0.99, 1]),
    min_p=st.sampled_from([0, 0.05]),
    repetition_penalty=st.sampled_from([1, 1.3]),
)
def test_sampling_parameters_match_transformers(**fields):
    sampling, logits = SamplingParams(**fields, logit_bias={7: 9.0}), make_random_logits(2)
    input_ids = logits.topk(3).indices
    processors = [
        transformers.SequenceBiasLogitsProcessor([[[7], 9.0]]),
        transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)),
        transformers.TemperatureLogitsWarper(sampling.temperature),
        transformers.TopKLogitsWarper(sampling.top_k or VOCAB_SIZE),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ]
    watermark = parse_spec("kgw:delta=0,logprobs=after")
    sequences = [
        SequenceState(token_ids[:2], token_ids[2:], sampling, watermark, 0) for token_ids in input_ids.tolist()
    ]
    actual = sample_next_tokens(logits, sequences, VOCAB_SIZE, return_logprobs=True).logprobs.exp()
    expected = transformers.LogitsProcessorList(processors)(input_ids, logits).softmax(-1)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("spec", [None, *SCHEMES, "kgw:window=3", "kgw:window=3,hashing=min"])
def test_candidate_subset_samples_the_same_tokens_as_the_full_vocabulary(spec):
    logits = make_random_logits(40, scale=6)
    sampling = SamplingParams(temperature=1.2, repetition_penalty=1.2, logit_bias={3: 1})
    sequences = [
        SequenceState([1, 2], [int(row_logits.argmax()), seed], sampling, parse_spec(spec), seed)
        for seed, row_logits in enumerate(logits)
    ]
    candidate_logits, candidate_ids = logits.topk(2000)
    full_logits = torch.full_like(logits, -torch.inf).scatter(1, candidate_ids, candidate_logits)
    original_logits = full_logits.clone()
    expected = sample_next_tokens(full_logits, sequences, VOCAB_SIZE).tokens
    assert sample_next_tokens(candidate_logits, sequences, VOCAB_SIZE, candidate_ids).tokens.equal(expected)
    assert full_logits.equal(original_logits)


def test_fixed_seed_determines_the_gumbel_noise_at_each_position():
    seeded_sampling = SamplingParams(seed=1)
    assert len(sample_distinct_tokens(SamplingParams(), None)) > 20
    assert len(sample_distinct_tokens(seeded_sampling, None)) == 1
    assert sample_distinct_tokens(seeded_sampling, None) == sample_distinct_tokens(
        seeded_sampling, None, response=(5, 6, 7, 8)
    )
    assert sample_distinct_tokens(seeded_sampling, None) != sample_distinct_tokens(
        seeded_sampling, None, response=(1, 2, 3)
    )
    assert sample_distinct_tokens(seeded_sampling, None) != sample_distinct_tokens(SamplingParams(seed=2), None)


def test_watermarking_false_disables_the_watermark():
    assert len(sample_distinct_tokens(SamplingParams(), "gumbel")) == 1
    expected = sample_distinct_tokens(SamplingParams(), None)
    assert sample_distinct_tokens(SamplingParams(watermarking=False), "gumbel") == expected


def test_greedy_decoding_applies_only_bias_watermarks():
    greedy_sampling, expected = SamplingParams(temperature=0), {int(make_random_logits(1).argmax())}
    assert (
        sample_distinct_tokens(greedy_sampling, "gumbel")
        == sample_distinct_tokens(greedy_sampling, "synthid")
        == expected
    )
    assert sample_distinct_tokens(SamplingParams(temperature=1e-40), None) == expected
    assert sample_distinct_tokens(greedy_sampling, "kgw:delta=50,gamma=0.01") != expected
