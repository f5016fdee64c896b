"""KGW and SynthID against transformers on the same device, whose random numbers differ between CPU and CUDA."""

import pytest
import torch
import transformers

from markprobe_probe.lab import devices
from markprobe_probe.lab.requests import SamplingParams
from markprobe_probe.lab.sampler import sample_next_tokens
from markprobe_probe.lab.watermarks import parse_spec
from markprobe_probe.lab.watermarks.base import SequenceState

PROMPT_TOKENS = [7, 300]
RESPONSE_TOKENS = [[4, 8, 15, 16, 23, 4, 8, 15, 16, 999], [1, 2, 3, 4, 5, 6, 7, 8, 9, 10], [42] * 10]


@pytest.fixture
def random_logits(device):
    vocab_size = 128_256 if device.type == "cuda" else 1000
    return (3 * torch.randn(len(RESPONSE_TOKENS), vocab_size, generator=torch.Generator().manual_seed(0))).to(device)


def assert_distributions_match(spec, processor, logits):
    watermark = parse_spec(f"{spec},logprobs=after")
    for response_length in range(len(RESPONSE_TOKENS[0]) + 1):
        sequences = [
            SequenceState(PROMPT_TOKENS, response[:response_length], SamplingParams(), watermark, 0)
            for response in RESPONSE_TOKENS
        ]
        input_ids = torch.tensor([PROMPT_TOKENS + sequence.response for sequence in sequences], device=logits.device)
        expected = processor(input_ids, logits.clone()).softmax(-1)
        actual = sample_next_tokens(logits, sequences, logits.shape[1], return_logprobs=True).logprobs.exp()
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)
        assert response_length or not torch.allclose(actual, logits.softmax(-1), atol=1e-3)


@pytest.mark.parametrize("key", [15485863, 2**62 + 1])
def test_kgw_matches_transformers(random_logits, key):
    processor = transformers.WatermarkLogitsProcessor(random_logits.shape[1], random_logits.device, hashing_key=key)
    assert_distributions_match(f"kgw:key={key}", processor, random_logits)


def test_selfhash_matches_transformers(random_logits):
    processor = transformers.WatermarkLogitsProcessor(
        random_logits.shape[1], random_logits.device, seeding_scheme="selfhash", context_width=2
    )
    assert_distributions_match("kgw-selfhash:window=2", processor, random_logits)


def test_synthid_matches_transformers(random_logits):
    processor = transformers.SynthIDTextWatermarkLogitsProcessor(
        ngram_len=5,
        keys=list(parse_spec("synthid:key=3").layer_keys),
        sampling_table_size=2**16,
        sampling_table_seed=0,
        context_history_size=1024,
        device=random_logits.device,
    )
    assert_distributions_match("synthid:key=3", processor, random_logits)


@pytest.mark.skipif(devices.resolve_device().type != "cuda", reason="requires CUDA")
@pytest.mark.parametrize("spec", [None, "gumbel", "dual-gumbel", "fixed", "textseal2", "dipmark", "its", "textgrain"])
def test_hash_based_watermarks_sample_the_same_tokens_as_on_the_cpu(random_logits, spec):
    sequences = [
        SequenceState(PROMPT_TOKENS, response, SamplingParams(), parse_spec(spec), 5) for response in RESPONSE_TOKENS
    ]
    expected = sample_next_tokens(random_logits.cpu(), sequences, random_logits.shape[1]).tokens
    assert sample_next_tokens(random_logits, sequences, random_logits.shape[1]).tokens.tolist() == expected.tolist()
