"""SynthID-Text (Dathathri et al., 2024): tournament sampling with keyed binary g-values."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import Field, field_validator

from markprobe_probe.lab.prng import derive_seed
from markprobe_probe.lab.transfers import copy_to_device
from markprobe_probe.lab.watermarks.base import Context, DecodingStep, Watermark

if TYPE_CHECKING:
    import torch

LCG_MULTIPLIER = 6364136223846793005
TABLE_SIZE = 2**16
MAX_DEPTH = 64
LAYERS_PER_STAGE = 10

LayerKey = Annotated[int, Field(ge=-(2**63), lt=2**63)]


class SynthID(Watermark):
    """Produces the same distribution as transformers for the same `layer_keys`."""

    padding_id: ClassVar[int] = 0

    depth: int = Field(default=30, ge=1, le=MAX_DEPTH)
    keys: tuple[LayerKey, ...] = Field(default=(), max_length=MAX_DEPTH, repr=False)
    """One key per layer, as in `keys=654/400/836`. Overrides `key` and `depth`."""
    table_seed: int = Field(default=0, ge=0, lt=2**63)

    @field_validator("keys", mode="before")
    @classmethod
    def _split_keys(cls, keys: Any) -> Any:
        return keys.split("/") if isinstance(keys, str) else keys

    @property
    def layer_keys(self) -> tuple[int, ...]:
        """The `keys` argument of transformers."""
        return self.keys or _derive_layer_keys(self.key, self.depth)

    def reweight_logits(self, scores: torch.Tensor, step: DecodingStep) -> torch.Tensor:
        table_offsets = copy_to_device(
            [compute_table_offset(context, TABLE_SIZE) for context in step.contexts], scores.device
        )
        probs = scores.softmax(-1)
        # Tokens with equal g-values in a stage's layers get equal weights, so each stage processes groups of tokens.
        for group_table, g_values in _get_stage_tables(
            self.layer_keys, self.table_seed, step.vocab_size, scores.device
        ):
            if step.candidate_ids is None:  # Consecutive token ids have consecutive table indices.
                group_indices = group_table.unfold(0, step.vocab_size, 1).index_select(0, table_offsets)
            else:
                group_indices = group_table.take(step.candidate_ids + table_offsets[:, None])
            group_probs = probs.new_zeros((len(probs), g_values.shape[1])).scatter_add_(1, group_indices, probs)
            probs *= _compute_tournament_weights(group_probs, g_values).gather(1, group_indices)
        return probs.log_()


@lru_cache(maxsize=256)
def _derive_layer_keys(key: int, depth: int) -> tuple[int, ...]:
    return tuple(derive_seed("synthid", key, layer_index) % 2**63 for layer_index in range(depth))


def _compute_tournament_weights(group_probs: torch.Tensor, g_values: torch.Tensor) -> torch.Tensor:
    """Return the factors by which layers with `g_values` [layers, groups] multiply `group_probs` [rows, groups]."""
    weights = group_probs.new_ones(group_probs.shape)
    for layer_g_values in g_values:
        # Rounding can make the mean exceed 1, which would make weights negative.
        mean_g_value = ((group_probs * weights) @ layer_g_values[:, None]).clamp_(max=1)
        weights *= layer_g_values + (1 - mean_g_value)
    return weights


def compute_table_offset(context: Context, table_size: int) -> int:
    """Return the table index of token 0 after `context`: a linear congruential hash modulo `table_size`."""
    state = 1
    for token in context:
        state = ((state + token) * LCG_MULTIPLIER + 1) % table_size
    return state


def generate_sampling_table(seed: int, table_size: int, device: torch.device) -> torch.Tensor:
    """Return transformers' table of random bits, which differs between CPU and CUDA."""
    import torch

    generator = torch.Generator(device).manual_seed(seed)
    return torch.randint(0, 2, (table_size,), generator=generator, device=device).byte()


def compute_g_table(layer_keys: tuple[int, ...], sampling_table: torch.Tensor) -> torch.Tensor:
    """Return the g-values [layers, table_size] by context offset plus token id. `table_size` is a power of two."""
    import torch

    table_size = len(sampling_table)
    hashes = torch.arange(table_size, device=sampling_table.device) * LCG_MULTIPLIER + 1
    return torch.stack([sampling_table[((hashes + key) * LCG_MULTIPLIER + 1) & (table_size - 1)] for key in layer_keys])


@lru_cache(maxsize=16)
def _get_stage_tables(
    layer_keys: tuple[int, ...], table_seed: int, vocab_size: int, device: torch.device
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Return two tensors for each stage of `LAYERS_PER_STAGE` layers.

    The first is the group of each table index, tiled so that any offset plus any token id is in range. The second is
    the g-values [layers, groups].
    """
    import torch

    stages = []
    g_table = compute_g_table(layer_keys, generate_sampling_table(table_seed, TABLE_SIZE, device))
    for g_values in g_table.split(LAYERS_PER_STAGE):
        bit_shifts = torch.arange(len(g_values), device=device)[:, None]
        group_table = (g_values.long() << bit_shifts).sum(0).repeat(2 + vocab_size // TABLE_SIZE)
        stages.append((group_table, (torch.arange(2 ** len(g_values), device=device) >> bit_shifts & 1).float()))
    return stages
