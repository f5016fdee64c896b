"""Tiny randomly initialized models of real architectures, with a byte-level tokenizer."""

from functools import cache

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from markprobe_probe.lab import devices

DIMENSIONS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
GROUPED_QUERY_DIMENSIONS = {**DIMENSIONS, "num_key_value_heads": 2, "head_dim": 8}
ARCHITECTURES = {
    "llama": ("llama", GROUPED_QUERY_DIMENSIONS),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox": ("gpt_neox", DIMENSIONS),
    "mistral": ("mistral", {**GROUPED_QUERY_DIMENSIONS, "sliding_window": None}),
    "olmo2": ("olmo2", GROUPED_QUERY_DIMENSIONS),
    "qwen2": ("qwen2", GROUPED_QUERY_DIMENSIONS),
    "qwen3": ("qwen3", GROUPED_QUERY_DIMENSIONS),
    "smollm3": ("smollm3", GROUPED_QUERY_DIMENSIONS),
    "sliding": ("mistral", {**GROUPED_QUERY_DIMENSIONS, "sliding_window": 6}),
    "gemma2": ("gemma2", {**GROUPED_QUERY_DIMENSIONS, "sliding_window": 6}),
    "mamba": ("mamba", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
    "t5": ("t5", {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}),
    "bart": ("bart", {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "decoder_start_token_id": 0}),
}


@pytest.fixture(scope="session")
def device():
    """The device that lab models use in this run, which `make test-gpu` selects."""
    return devices.resolve_device()


@pytest.fixture(params=ARCHITECTURES)
def architecture(request):
    return request.param


@pytest.fixture(scope="session")
def build_tiny_model(tmp_path_factory):
    """Return a factory of (model directory, reference model on the CPU) for an architecture."""

    @cache
    def build_model(architecture="llama"):
        directory = tmp_path_factory.mktemp(architecture)
        token_texts = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        tokenizer = Tokenizer(models.BPE({token_text: index for index, token_text in enumerate(token_texts)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(directory)
        model_type, dimensions = ARCHITECTURES[architecture]
        token_config = {"vocab_size": 260, "eos_token_id": 0, "bos_token_id": 0, "pad_token_id": 0}
        config = transformers.AutoConfig.for_model(
            model_type, **dimensions, **token_config, max_position_embeddings=400, initializer_range=0.3
        )
        auto_class = (
            transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        )
        torch.manual_seed(0)
        model = auto_class.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
        model.save_pretrained(directory)
        return str(directory), model

    return build_model
