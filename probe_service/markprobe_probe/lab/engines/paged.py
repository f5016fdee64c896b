"""The GPU engine for models with full causal attention. It evaluates each distinct prefix once.

A sequence is a table of slots in a `KvPool`, so sharing a prefix or forking a branch copies no keys or values.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from markprobe_probe.lab import devices
from markprobe_probe.lab.engines.base import BranchExtension, CancellationCheck, ModelInput, Tokens
from markprobe_probe.lab.engines.kv_pool import SCRATCH_SLOT, KvPool, Segment
from markprobe_probe.lab.engines.layers import fuse_rms_norms
from markprobe_probe.lab.engines.packed_model import PackedModel

BATCH_MEMORY_FRACTION = 0.7
"""The fraction of free memory for a batch: its keys and values, and the temporaries of its decode passes."""
PREFILL_MEMORY_FRACTION = 0.1
"""The fraction of free memory for the temporaries of one prefill pass."""
INITIAL_POOL_FRACTION = 0.05
MAX_INITIAL_POOL_TOKENS = 2**16
MAX_BATCH_SIZE = 1024
MAX_PREFILL_TOKENS = 8192
MAX_SEGMENT_LENGTH = 128
"""A prompt longer than `MAX_SEGMENT_LENGTH` is split into several rows, which limits the padding of the other rows."""
SAMPLER_BYTES_PER_LOGIT = 48
ACTIVATIONS_PER_HIDDEN_UNIT = 32


class PagedEngine:
    """Retains the prompts of earlier calls in the pool as a prefix cache, which is cleared when the pool is full."""

    def __init__(self, model: Any) -> None:
        fuse_rms_norms(model)
        self._model = PackedModel(model)
        self._pool: KvPool | None = None
        self._prefix_tree: dict[tuple[int, int], int] = {}
        """Maps (slot of the previous token, token) to a slot. Slots are numbered from 1 in insertion order."""
        self._available_bytes = 0
        # One layer's gathered keys and values, and the attention mask, per key of a row.
        mask_row_count = MAX_SEGMENT_LENGTH * self._model.query_head_count // self._model.kv_head_count
        self._attention_bytes_per_key = (
            self._model.kv_bytes_per_token // self._model.layer_count + mask_row_count * self._model.dtype.itemsize
        )

    def split_batches(self, inputs: Sequence[ModelInput], decode_length: int) -> Iterator[list[int]]:
        model = self._model
        pool_bytes = self._pool.capacity * model.kv_bytes_per_token if self._pool else 0
        self._available_bytes = devices.get_free_memory_bytes(model.device) + pool_bytes
        max_length = max((len(model_input.tokens) for model_input in inputs), default=0) + decode_length
        bytes_per_sequence = max_length * model.kv_bytes_per_token + model.vocab_size * SAMPLER_BYTES_PER_LOGIT
        if decode_length:
            bytes_per_sequence += max_length * self._attention_bytes_per_key
        batch_size = min(
            MAX_BATCH_SIZE, max(1, int(self._available_bytes * BATCH_MEMORY_FRACTION) // bytes_per_sequence)
        )
        sorted_indices = sorted(range(len(inputs)), key=inputs.__getitem__)
        return (sorted_indices[start : start + batch_size] for start in range(0, len(sorted_indices), batch_size))

    def prefill_prompts(
        self,
        inputs: Sequence[ModelInput],
        max_branch_count: int,
        decode_length: int,
        check_cancelled: CancellationCheck,
    ) -> "PagedBatch":
        decode_slot_count = max_branch_count * decode_length
        pool = self._reserve_slots(sum(len(model_input.tokens) for model_input in inputs) + decode_slot_count)
        try:
            prompts = [self._insert_prompt(model_input.tokens) for model_input in inputs]
            logits = self._evaluate_prompts(pool, prompts, check_cancelled)
        except BaseException:
            self._prefix_tree.clear()  # The tree refers to slots that were never filled.
            raise
        first_free_slot = len(self._prefix_tree) + 1
        free_slots = list(range(first_free_slot, first_free_slot + decode_slot_count))
        return PagedBatch(pool, [prompt.slots for prompt in prompts], free_slots, logits)

    def _reserve_slots(self, slot_count: int) -> KvPool:
        """Return a pool with `slot_count` free slots. Growing the pool discards its prefix cache."""
        if self._pool is None or slot_count >= self._pool.capacity:
            self._pool = None
            self._prefix_tree.clear()
            max_capacity = self._available_bytes / self._model.kv_bytes_per_token
            initial_capacity = min(MAX_INITIAL_POOL_TOKENS, int(max_capacity * INITIAL_POOL_FRACTION))
            # Doubling amortizes reallocation. Half of the batch's memory budget is reserved for temporaries.
            doubled_capacity = min(2 * slot_count, int(max_capacity * BATCH_MEMORY_FRACTION / 2))
            self._pool = KvPool(self._model, max(slot_count + 1, initial_capacity, doubled_capacity))
        elif len(self._prefix_tree) + slot_count >= self._pool.capacity:
            self._prefix_tree.clear()
        return self._pool

    def _insert_prompt(self, tokens: Tokens) -> Segment:
        """Assign a slot to each token, and return the tokens that must be evaluated."""
        prefix_tree, previous_slot_count = self._prefix_tree, len(self._prefix_tree)
        slot, slots = SCRATCH_SLOT, []
        for token in tokens:
            slot = prefix_tree.setdefault((slot, token), len(prefix_tree) + 1)
            slots.append(slot)
        new_token_count = len(prefix_tree) - previous_slot_count
        # The last token is always evaluated, because its logits are not cached.
        return Segment(tokens[-max(1, new_token_count) :], np.array(slots, np.int64), is_cached=new_token_count == 0)

    def _evaluate_prompts(self, pool: KvPool, prompts: Sequence[Segment], check_cancelled: CancellationCheck) -> Tensor:
        """Return the next-token logits of `prompts`, with the minimum number of passes for the memory budget."""
        model = self._model
        budget_bytes = int(self._available_bytes * PREFILL_MEMORY_FRACTION / 2)
        bytes_per_token = ACTIVATIONS_PER_HIDDEN_UNIT * model.hidden_size * model.dtype.itemsize
        max_token_count = min(MAX_PREFILL_TOKENS, budget_bytes // bytes_per_token)
        max_row_count = budget_bytes // (max(len(prompt.slots) for prompt in prompts) * self._attention_bytes_per_key)
        pass_logits: list[Tensor] = []
        segments: list[Segment] = []
        output_indices: list[int] = []
        token_count = 0
        for prompt in prompts:
            for segment in _split_segment(prompt):
                if segments and (token_count + len(segment.tokens) > max_token_count or len(segments) >= max_row_count):
                    pass_logits.append(pool.run_pass(segments, output_indices))
                    segments, output_indices, token_count = [], [], 0
                    check_cancelled()
                segments.append(segment)
                token_count += len(segment.tokens)
            output_indices.append(token_count - 1)
        return torch.cat([*pass_logits, pool.run_pass(segments, output_indices)])


def _split_segment(segment: Segment) -> Iterator[Segment]:
    prefix_length = len(segment.slots) - len(segment.tokens)
    for start in range(0, len(segment.tokens), MAX_SEGMENT_LENGTH):
        end = start + MAX_SEGMENT_LENGTH
        yield Segment(segment.tokens[start:end], segment.slots[: prefix_length + end], segment.is_cached)


class PagedBatch:
    """A `BranchBatch` in which each branch is a table of slots in a `KvPool`."""

    supports_draft_tokens = True

    def __init__(
        self, pool: KvPool, slot_tables: list[NDArray[np.int64]], free_slots: list[int], logits: Tensor
    ) -> None:
        self._pool = pool
        self._slot_tables = slot_tables
        """The slots of each branch, including those of draft tokens."""
        self._branch_lengths = [len(slot_table) for slot_table in slot_tables]
        """The token count of each branch, excluding draft tokens."""
        self._free_slots = free_slots
        self.logits = logits

    def apply_extensions(self, extensions: Sequence[BranchExtension]) -> None:
        start_positions = [
            self._branch_lengths[extension.parent_index] + extension.accepted_draft_count for extension in extensions
        ]
        accepted_lengths = list(self._branch_lengths)
        for extension, start_position in zip(extensions, start_positions, strict=True):
            accepted_lengths[extension.parent_index] = max(accepted_lengths[extension.parent_index], start_position)
        for slot_table, accepted_length in zip(self._slot_tables, accepted_lengths, strict=True):
            self._free_slots += slot_table[accepted_length:].tolist()  # The slots of rejected draft tokens.
        segments = []
        for extension, start_position in zip(extensions, start_positions, strict=True):
            tokens = (extension.token, *extension.draft_tokens)
            new_slots = [self._free_slots.pop() for _ in tokens]
            segments.append(
                Segment(tokens, np.append(self._slot_tables[extension.parent_index][:start_position], new_slots))
            )
        self._slot_tables = [segment.slots for segment in segments]
        self._branch_lengths = [start_position + 1 for start_position in start_positions]
        self.logits = self._pool.run_pass(segments)
