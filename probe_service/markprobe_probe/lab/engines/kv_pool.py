"""A paged key-value cache with one token per page (slot), and the forward pass that reads and writes it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from markprobe_probe.lab.engines.base import Tokens
from markprobe_probe.lab.engines.packed_model import PackedModel
from markprobe_probe.lab.transfers import copy_to_device

SCRATCH_SLOT = 0
"""The write destination for keys and values that are never read."""
KEY_ALIGNMENT = 16
"""The fused attention kernel copies a mask whose rows are not a multiple of `KEY_ALIGNMENT` in length."""


class Segment(NamedTuple):
    """Consecutive new tokens of one sequence. It is one row of the padded attention batch."""

    tokens: Tokens
    slots: NDArray[np.int64]
    """The slot of each token of the sequence, up to and including `tokens`."""
    is_cached: bool = False
    """Whether the slots of `tokens` are already filled, so that only logits are computed."""


class PassShape(NamedTuple):
    """The padded dimensions of a forward pass."""

    token_count: int
    row_count: int
    query_length: int
    key_length: int


class KvPool:
    """Keys and values for `capacity` tokens. Sequences with a common prefix refer to the same slots."""

    def __init__(self, model: PackedModel, capacity: int) -> None:
        self.capacity = capacity
        self._model = model
        shape = (model.layer_count, capacity, 2, model.kv_head_count, model.head_size)
        self._kv_by_layer = torch.empty(shape, dtype=model.dtype, device=model.device).unbind()

    def run_pass(self, segments: Sequence[Segment], output_indices: list[int] | None = None) -> Tensor:
        """Fill the slots of `segments`, with one attention call per layer and no synchronization.

        Returns the logits after the packed tokens at `output_indices`, or after every token if it is None.
        """
        model = self._model
        token_count, row_count, query_length, key_length = shape = _get_pass_shape(segments)
        packed_input = copy_to_device(_pack_segments(segments, shape), model.device)
        token_table, row_table = packed_input.split([5 * token_count, row_count * (query_length + key_length)])
        tokens, positions, write_slots, token_rows, token_columns = token_table.view(5, token_count)
        query_indices, key_slots = row_table.view(row_count, -1).split([query_length, key_length], dim=1)
        key_slots = key_slots.flatten()

        # The query heads that share a key head are merged into the query dimension, so that keys are not repeated.
        group_size = model.query_head_count // model.kv_head_count
        head_indices = torch.arange(model.query_head_count, device=model.device)
        query_indices = query_indices[:, None, :, None]
        query_gather_indices = (head_indices.view(-1, 1, group_size), query_indices)
        output_gather_indices = (
            token_rows[:, None],
            head_indices // group_size,
            token_columns[:, None],
            head_indices % group_size,
        )
        is_masked = torch.arange(key_length, device=model.device) > positions[query_indices][..., None]
        mask = self._kv_by_layer[0].new_zeros((row_count, 1, query_length, group_size, key_length))
        mask = mask.masked_fill_(is_masked, -torch.inf).flatten(2, 3)

        def compute_attention(layer_index: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
            layer_kv = self._kv_by_layer[layer_index]
            layer_kv.index_copy_(0, write_slots, torch.stack([keys.transpose(0, 1), values.transpose(0, 1)], dim=1))
            gathered_kv = (
                layer_kv.index_select(0, key_slots).unflatten(0, (row_count, key_length)).permute(2, 0, 3, 1, 4)
            )
            padded_queries = queries[query_gather_indices].flatten(2, 3)
            output = scaled_dot_product_attention(padded_queries, gathered_kv[0], gathered_kv[1], mask, scale=scale)
            return output.unflatten(2, (query_length, group_size))[output_gather_indices]

        output_index_tensor = (
            None if output_indices is None else copy_to_device(output_indices, model.device, torch.long)
        )
        return model.compute_logits(tokens, positions, output_index_tensor, compute_attention)


def _get_pass_shape(segments: Sequence[Segment]) -> PassShape:
    query_lengths = [len(segment.tokens) for segment in segments]
    key_length = max(len(segment.slots) for segment in segments)
    return PassShape(
        sum(query_lengths), len(segments), max(query_lengths), -(-key_length // KEY_ALIGNMENT) * KEY_ALIGNMENT
    )


def _pack_segments(segments: Sequence[Segment], shape: PassShape) -> NDArray[np.int64]:
    """Return all indices of a pass as one array, so that one copy moves them to the device.

    The array holds a [5, token_count] table of token id, position, slot to write, row and column, and then a
    [row_count, query_length + key_length] table of packed token indices and slots to read.
    """
    _, row_count, query_length, key_length = shape
    row_table = np.zeros((row_count, query_length + key_length), np.int64)
    token_entries: list[tuple[int, int, int, int, int]] = []
    for row_index, (tokens, slots, is_cached) in enumerate(segments):
        start_position = len(slots) - len(tokens)
        row_table[row_index, : len(tokens)] = range(len(token_entries), len(token_entries) + len(tokens))
        # Padding repeats a filled slot, because a masked NaN in an uninitialized slot would still propagate.
        row_table[row_index, query_length:] = slots[0]
        row_table[row_index, query_length : query_length + len(slots)] = slots
        token_entries += [
            (token, start_position + column_index, SCRATCH_SLOT if is_cached else slot, row_index, column_index)
            for column_index, (token, slot) in enumerate(zip(tokens, slots[start_position:].tolist(), strict=True))
        ]
    return np.concatenate([np.array(token_entries, np.int64).T.ravel(), row_table.ravel()])
