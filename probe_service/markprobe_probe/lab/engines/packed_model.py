"""Runs a causal model on the tokens of many sequences packed into one row, with attention supplied by the caller."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

PACKABLE_MODEL_TYPES = frozenset({"gpt2", "gpt_neox", "llama", "mistral", "olmo2", "qwen2", "qwen3", "smollm3"})

AttentionFunction = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
"""Maps (layer index, queries, keys, values, scale) to the attention output [tokens, heads, head size].

The queries, keys and values are those of the packed tokens, each as [heads, tokens, head size].
"""


def supports_packing(config: Any) -> bool:
    """Return whether every token attends to all earlier tokens, independently of the sequence length."""
    rope_parameters = getattr(config, "rope_parameters", None) or {}
    return (
        config.model_type in PACKABLE_MODEL_TYPES
        and getattr(config, "sliding_window", None) is None
        and rope_parameters.get("rope_type", "default") in ("default", "linear", "llama3", "yarn")
    )


def _dispatch_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    attention_function: AttentionFunction,
    scaling: float,
    **_: Any,
) -> tuple[Tensor, None]:
    return attention_function(module.layer_idx, query[0], key[0], value[0], scaling)[None], None


AttentionInterface.register("markprobe", _dispatch_attention)


class PackedModel:
    """Wraps a model for which `supports_packing` holds, and replaces its attention implementation."""

    def __init__(self, model: Any) -> None:
        model.set_attn_implementation("markprobe")
        self._model = model
        config = model.config
        self.device, self.dtype = model.device, model.dtype
        self.vocab_size: int = config.vocab_size
        self.hidden_size: int = config.hidden_size
        self.layer_count: int = config.num_hidden_layers
        self.query_head_count: int = config.num_attention_heads
        self.kv_head_count: int = getattr(config, "num_key_value_heads", self.query_head_count)
        self.head_size: int = getattr(config, "head_dim", None) or self.hidden_size // self.query_head_count
        self.kv_bytes_per_token: int = self.layer_count * 2 * self.kv_head_count * self.head_size * self.dtype.itemsize

    def compute_logits(
        self, tokens: Tensor, positions: Tensor, output_indices: Tensor | None, attention_function: AttentionFunction
    ) -> Tensor:
        """Return the logits [outputs, vocabulary] after the tokens at `output_indices`, or after all if it is None."""
        return self._model(
            tokens[None],
            position_ids=positions[None],
            logits_to_keep=0 if output_indices is None else output_indices,
            use_cache=False,
            attention_function=attention_function,
        ).logits[0]
