"""Compares the lab watermarks with their reference implementations, and tests the options common to all schemes."""

import subprocess
import sys

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from markprobe_api.errors import UsageError
from markprobe_probe.lab import scorers
from markprobe_probe.lab.prng import make_seeded_noise
from markprobe_probe.lab.requests import SamplingParams
from markprobe_probe.lab.sampler import sample_next_tokens
from markprobe_probe.lab.watermarks import parse_spec
from markprobe_probe.lab.watermarks.base import SequenceState
from markprobe_probe.lab.watermarks.dual_gumbel import derive_key_pair
from markprobe_probe.lab.watermarks.gumbel import compute_philox, make_philox_noise
from markprobe_probe.lab.watermarks.synthid import TABLE_SIZE

VOCAB_SIZE, CPU_DEVICE = 1000, torch.device("cpu")
LOGITS = torch.randn(1, VOCAB_SIZE, generator=torch.Generator().manual_seed(0)) * 2


def compute_probs(spec, prompt, response, **sampling_options):
    sequence = SequenceState(
        prompt, list(response), SamplingParams(**sampling_options), parse_spec(f"{spec},logprobs=after"), 0
    )
    return sample_next_tokens(LOGITS, [sequence], VOCAB_SIZE, return_logprobs=True).logprobs.exp()


def generate_tokens(spec, token_count=300):
    sequence = SequenceState([1], [], SamplingParams(), parse_spec(spec), 0)
    for _ in range(token_count):
        sequence.response.append(int(sample_next_tokens(LOGITS / 2, [sequence], VOCAB_SIZE).tokens))
    return sequence.response


@pytest.mark.parametrize("key", [15485863, 7, 2**62 + 1])
def test_kgw_matches_transformers(key):
    input_ids = torch.tensor([[5, 900, 17]])
    reference_processor = transformers.WatermarkLogitsProcessor(VOCAB_SIZE, "cpu", hashing_key=key, context_width=2)
    warpers = [transformers.TemperatureLogitsWarper(0.7), transformers.TopKLogitsWarper(50)]
    for order, processors in (("after", [*warpers, reference_processor]), ("before", [reference_processor, *warpers])):
        expected_probs = transformers.LogitsProcessorList(processors)(input_ids, LOGITS).softmax(-1)
        for spec in (f"kgw:key={key},order={order}", f"kgw:key={key},window=2,hashing=last,order={order}"):
            torch.testing.assert_close(compute_probs(spec, [5, 900], [17], temperature=0.7, top_k=50), expected_probs)


@pytest.mark.parametrize(("key", "context_width"), [(15485863, 1), (15485863, 4), (7, 2), (2**62 + 1, 3)])
def test_selfhash_matches_transformers(key, context_width):
    input_ids = torch.tensor([[5, 900, 17, 3], [8, 8, 999, 0]])
    reference_processor = transformers.WatermarkLogitsProcessor(
        VOCAB_SIZE, "cpu", 0.5, 4.0, key, "selfhash", context_width
    )
    watermark = parse_spec(f"kgw-selfhash:key={key},window={context_width},gamma=0.5,delta=4,logprobs=after")
    sequences = [
        SequenceState(token_ids[:3], token_ids[3:], SamplingParams(), watermark, 0) for token_ids in input_ids.tolist()
    ]
    logits = torch.cat([LOGITS, -LOGITS])
    actual_logprobs = sample_next_tokens(logits, sequences, VOCAB_SIZE, return_logprobs=True).logprobs
    torch.testing.assert_close(actual_logprobs, reference_processor(input_ids, logits).log_softmax(-1))


def test_skip_hash_depends_only_on_the_first_token_of_the_context():
    expected_probs = compute_probs("kgw:window=1", [], [5])
    assert compute_probs("kgw:window=3,hashing=skip", [], [5, 6, 7]).equal(expected_probs)
    assert compute_probs("kgw:window=3,hashing=skip", [], [9, 5, 1, 2]).equal(expected_probs)
    assert not compute_probs("kgw:window=3,hashing=skip", [], [4, 5, 5]).equal(expected_probs)


@pytest.mark.parametrize("spec", ["synthid:key=3", "synthid:keys=654/-400/836,window=2,table_seed=5"])
def test_synthid_matches_transformers_on_a_response_with_repeated_contexts(spec):
    watermark, response = parse_spec(spec), [4, 8, 15, 16, 23, 4, 8, 15, 16, 999]
    reference_processor = transformers.SynthIDTextWatermarkLogitsProcessor(
        watermark.window + 1, list(watermark.layer_keys), TABLE_SIZE, watermark.table_seed, 1024, CPU_DEVICE
    )
    for prefix_length in range(len(response) + 1):
        expected_probs = reference_processor(torch.tensor([[7, *response[:prefix_length]]]), LOGITS).softmax(-1)
        torch.testing.assert_close(
            compute_probs(spec, [7], response[:prefix_length]), expected_probs, atol=1e-5, rtol=1e-3
        )


def test_philox_matches_the_random123_test_vector():
    expected_output = (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    assert compute_philox(0, 0, 0, 0, 0, 0) == expected_output
    assert tuple(map(int, compute_philox(*torch.zeros(6, dtype=torch.long)))) == expected_output


@pytest.mark.parametrize(
    ("key", "context", "tokens", "expected_uniforms"),
    [  # From PhiloxPRF(key).uniform(context, tokens) in vLLM 0.36.0.
        (42, (1, 2, 3, 4), [0, 7, 49151], [0.5361072421073914, 0.09905301779508591, 0.18511854112148285]),
        (2**64 - 1, (-1, -1, 9), [1, 262143], [0.1514473408460617, 0.21216528117656708]),
        (123456789012345, (5, 6, 7, 8, 9, 10), [2, 100], [0.29170873761177063, 0.5125458836555481]),
    ],
)
def test_gumbel_noise_matches_vllm(key, context, tokens, expected_uniforms):
    assert make_philox_noise([key], [context])(torch.tensor([0]), torch.tensor(tokens)).tolist() == expected_uniforms


def test_gumbel_and_dual_key_tokens_match_vllm():
    # From GumbelWatermarker(42) and DualKeyGumbelWatermarker(42, alpha=0 and 1) in vLLM 0.36.0.
    specs = ["gumbel:key=42", "dual-gumbel:key=42,share=0", "dual-gumbel:key=42,share=1"]
    sequences = [SequenceState([], [1, 2, 3, 4], SamplingParams(), parse_spec(spec), 0) for spec in specs]
    logits = -torch.arange(5000.0).expand(3, -1) / 500
    assert sample_next_tokens(logits, sequences, 5000).tokens.tolist() == [18, 1569, 340]


def compute_uniform_z_score(seeds, tokens):
    """Return the z-score of the mean uniform variate of `tokens`, each under its entry in `seeds`."""
    uniforms = make_seeded_noise(seeds)(torch.arange(len(tokens)), torch.tensor(tokens))
    return (uniforms.mean() - 0.5) * (12 * len(tokens)) ** 0.5


def compute_keyed_z_score(watermark, tokens):
    contexts = [watermark.get_last_tokens(tokens[:position]) for position in range(len(tokens))]
    match type(watermark).__name__:
        case "FixedGumbel":
            seeds = watermark.derive_position_seeds(range(watermark.length + len(tokens)))
            return max(
                compute_uniform_z_score(seeds[offset:][: len(tokens)], tokens) for offset in range(watermark.length)
            )
        case "TextSeal2":
            return compute_uniform_z_score(watermark.derive_context_seeds("textseal2", contexts), tokens)
        case "Gumbel":
            scorer = scorers.PhiloxGumbelScorer(watermark.key, watermark.window)
        case "DualGumbel":
            scorer = scorers.PhiloxGumbelScorer(derive_key_pair(watermark.key)[0], watermark.window)
        case "SynthID":
            scorer = scorers.TableSynthIDScorer(watermark, TABLE_SIZE, "cpu")
        case _:
            scorer = scorers.GreenListScorer(watermark, VOCAB_SIZE, CPU_DEVICE)
    mean_score = scorer.score_tokens(contexts, tokens) / len(tokens)
    return (mean_score - scorer.null_mean) * (len(tokens) / scorer.null_variance) ** 0.5


@pytest.mark.parametrize(
    "spec",
    [
        *("kgw:", "kgw:window=4,", "kgw:window=3,hashing=sum,", "kgw:window=3,hashing=min,", "unigram:", "gumbel:"),
        *("dual-gumbel:", "dual-gumbel:coin=window,share=0.5,", "synthid:", "fixed:length=300,", "textseal2:"),
    ],
)
def test_watermark_is_detected_with_its_key_only(spec):
    tokens = generate_tokens(f"{spec}key=11")
    assert compute_keyed_z_score(parse_spec(f"{spec}key=11"), tokens) > 10
    assert compute_keyed_z_score(parse_spec(f"{spec}key=12"), tokens) < 4.5
    assert compute_keyed_z_score(parse_spec(f"{spec}key=11"), generate_tokens(None)) < 4.5


def test_synthid_key_with_one_shared_layer_is_not_detected():
    tokens = generate_tokens("synthid:keys=1000/22/333")
    assert compute_keyed_z_score(parse_spec("synthid:keys=1000/22/333"), tokens) > 10
    assert compute_keyed_z_score(parse_spec(f"synthid:keys={1000 + TABLE_SIZE}/55/666"), tokens) < 3.5


def count_tokens_for_fixed_context(spec, sample_count=400):
    """Return the count of each distinct token in `sample_count` samples from a uniform distribution under `spec`."""
    sequences = [
        SequenceState([], [1, 2, 3, 4], SamplingParams(), parse_spec(spec), seed) for seed in range(sample_count)
    ]
    tokens = sample_next_tokens(torch.zeros(sample_count, VOCAB_SIZE), sequences, VOCAB_SIZE).tokens
    return tokens.unique(return_counts=True)[1].tolist()


@pytest.mark.parametrize(
    ("spec", "expected_token_count"),
    [("gumbel", 1), ("dual-gumbel:coin=window", 1), ("its", 1), ("fixed:length=5", 5), ("fixed-its:length=5", 5)],
)
def test_distinct_token_count_for_a_fixed_context_matches_the_scheme(spec, expected_token_count):
    assert len(count_tokens_for_fixed_context(spec)) == expected_token_count


def test_dual_key_selects_key_b_with_probability_share():
    key_b_count, _ = sorted(count_tokens_for_fixed_context("dual-gumbel"))
    assert stats.binomtest(key_b_count, 400, 0.1).pvalue > 0.001


def test_textseal2_sampling_is_random_for_a_fixed_context():
    assert 10 < len(count_tokens_for_fixed_context("textseal2")) < len(count_tokens_for_fixed_context(None)) / 2


@settings(deadline=None, derandomize=True, max_examples=300)
@given(
    prompt=st.lists(st.integers(0, 2), max_size=8),
    response=st.lists(st.integers(0, 2), max_size=8),
    context_width=st.integers(1, 3),
    is_prompt_hashed=st.booleans(),
    skipped_token_count=st.integers(0, 2),
    mask_mode=st.sampled_from(["none", "reply", "all"]),
)
def test_engine_options_match_their_definitions(
    prompt, response, context_width, is_prompt_hashed, skipped_token_count, mask_mode
):
    watermark = parse_spec(
        f"gumbel:window={context_width},hash_prompt={is_prompt_hashed},skip={skipped_token_count},mask={mask_mode}"
    )
    prefix = [-1] * context_width + (prompt if is_prompt_hashed else [])
    *earlier_contexts, context = (
        tuple((prefix + response[:end_index])[-context_width:]) for end_index in range(len(response) + 1)
    )
    if mask_mode == "all":
        tokens = prompt + response
        earlier_contexts += [
            tuple(tokens[end_index - context_width : end_index]) for end_index in range(context_width, len(tokens))
        ]
    is_unwatermarked = len(response) < skipped_token_count or (mask_mode != "none" and context in earlier_contexts)
    sequence = SequenceState(prompt, response, SamplingParams(), watermark, 0)
    assert watermark.get_context(sequence) == (None if is_unwatermarked else context)


@pytest.mark.parametrize(
    ("spec", "expected_message"),
    [
        ("kwg", "one of kgw, unigram"),
        ("kgw,key=31337", "NAME:OPTION=VALUE"),
        ("kgw:31337", "OPTION=VALUE"),
        ("kgw:gama=0.2", "no setting 'gama'; valid settings are .*gamma"),
        ("kgw:gamma=1", "invalid gamma: input should be less than 1"),
        ("kgw:delta=nan", "invalid delta"),
        ("kgw:delta=1,delta=2", "twice"),
        ("gumbel:key=-31337", "invalid key"),
        ("gumbel:window=0", "invalid window"),
        ("gumbel:mask=some", "'none', 'reply' or 'all'"),
        ("gumbel:token_fraction=1.5", "invalid token_fraction"),
        ("synthid:keys=31337/x", "invalid keys"),
        ("dipmark:alpha=0.6", "invalid alpha"),
        ("textgrain:blocks=1", "invalid blocks"),
    ],
)
def test_invalid_spec_raises_an_error_without_the_key(spec, expected_message):
    with pytest.raises(UsageError, match=expected_message) as error_info:
        parse_spec(spec)
    assert "31337" not in str(error_info.value)


def test_specs_are_validated_without_importing_torch():
    python_code = "import sys, markprobe_probe.targets.lab as lab; lab.watermarks.parse_spec('synthid')"
    python_code += "; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", python_code], text=True).strip() == "False"
