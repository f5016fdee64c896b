"""The CPU engine for models with full causal attention. It evaluates each distinct prefix once, without padding.

Keys and values are stored as [layers, 2, heads, tokens, head size].
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from markprobe_probe.lab.engines.base import BranchExtension, CancellationCheck, ModelInput, Tokens
from markprobe_probe.lab.engines.packed_model import PackedModel

MAX_BATCH_BYTES = 2**30
MAX_BATCH_SIZE = 1024
MAX_CACHE_BYTES = 2**28
MAX_CACHE_ENTRIES = 64
TOKENS_PER_PASS = 512
"""The activations of a forward pass over `TOKENS_PER_PASS` tokens fit in the last-level CPU cache."""


def get_common_prefix_length(left_tokens: Tokens, right_tokens: Tokens) -> int:
    """Return the length of the longest common prefix of `left_tokens` and `right_tokens`."""
    indexed_pairs = enumerate(zip(left_tokens, right_tokens, strict=False))
    return next(
        (index for index, (left_token, right_token) in indexed_pairs if left_token != right_token),
        min(len(left_tokens), len(right_tokens)),
    )


@dataclass
class PendingPrompt:
    """A prompt that is queued for a prefill pass."""

    tokens: Tokens
    kv: Tensor
    prefix_kv: Tensor
    """A view of the keys and values of a common prefix in another prompt, which may be in the same pass."""

    @property
    def prefix_length(self) -> int:
        """The number of leading tokens whose keys and values are already computed."""
        return self.prefix_kv.shape[-2]


class PrefixSharingEngine:
    """Stores the keys and values of recent prompts in an LRU cache, for later prompts with a common prefix."""

    def __init__(self, model: Any) -> None:
        self.model = PackedModel(model)
        self._prefix_cache: OrderedDict[Tokens, Tensor] = OrderedDict()

    def allocate_kv(self, token_count: int, *batch_shape: int) -> Tensor:
        """Return uninitialized storage for keys and values."""
        model = self.model
        shape = (model.layer_count, 2, *batch_shape, model.kv_head_count, token_count, model.head_size)
        return torch.empty(shape, dtype=model.dtype, device=model.device)

    def split_batches(self, inputs: Sequence[ModelInput], decode_length: int) -> Iterator[list[int]]:
        batch_indices: list[int] = []
        max_length = 0
        for index in sorted(range(len(inputs)), key=inputs.__getitem__):
            tokens = inputs[index].tokens
            max_length = max(max_length, len(tokens))
            if batch_indices:
                prefix_length = get_common_prefix_length(inputs[batch_indices[0]].tokens, tokens)
                slot_length = max_length - prefix_length + decode_length if decode_length else 0
                bytes_per_sequence = slot_length * self.model.kv_bytes_per_token + 4 * self.model.vocab_size
                if (
                    len(batch_indices) == MAX_BATCH_SIZE
                    or (len(batch_indices) + 1) * bytes_per_sequence > MAX_BATCH_BYTES
                ):
                    yield batch_indices
                    batch_indices, max_length = [], len(tokens)
            batch_indices.append(index)
        if batch_indices:
            yield batch_indices

    def prefill_prompts(
        self,
        inputs: Sequence[ModelInput],
        max_branch_count: int,
        decode_length: int,
        check_cancelled: CancellationCheck,
    ) -> "SharedPrefixBatch":
        prompts = [model_input.tokens for model_input in inputs]
        return SharedPrefixBatch(self, prompts, max_branch_count, decode_length, check_cancelled)

    def evaluate_prompts(
        self, prompts: Sequence[Tokens], check_cancelled: CancellationCheck
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the keys and values and the next-token logits of each prompt."""
        pending_prompts: list[PendingPrompt] = []
        for prompt_count, tokens in enumerate(prompts, start=1):
            kv = self.allocate_kv(len(tokens))
            kv_by_tokens = {(): kv, **self._prefix_cache, **{prompt.tokens: prompt.kv for prompt in pending_prompts}}
            prefix_length, matching_tokens = max(
                (get_common_prefix_length(tokens, cached_tokens), cached_tokens) for cached_tokens in kv_by_tokens
            )
            # The last token is always evaluated, because its logits are not cached.
            prefix_kv = kv_by_tokens[matching_tokens][..., : min(prefix_length, len(tokens) - 1), :]
            pending_prompts.append(PendingPrompt(tokens, kv, prefix_kv))
            queued_token_count = sum(len(prompt.tokens) - prompt.prefix_length for prompt in pending_prompts)
            if prompt_count == len(prompts) or queued_token_count >= TOKENS_PER_PASS:
                for prompt, logits in zip(
                    pending_prompts, self._run_prefill_pass(pending_prompts, check_cancelled), strict=True
                ):
                    self._cache_prompt(prompt)
                    yield prompt.kv, logits
                pending_prompts = []

    def _run_prefill_pass(self, prompts: Sequence[PendingPrompt], check_cancelled: CancellationCheck) -> Tensor:
        tokens: list[int] = []
        positions: list[int] = []
        spans, masks = [], []
        for prompt in prompts:
            start, end = prompt.prefix_length, len(prompt.tokens)
            spans.append(slice(len(tokens), len(tokens) + end - start))
            tokens += prompt.tokens[start:]
            positions += range(start, end)
            masks.append(prompt.kv.new_full((end - start, end), -torch.inf).triu_(start + 1) if start else None)

        def compute_attention(layer_index: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
            check_cancelled()
            queries, new_kv = queries * scale, torch.stack([keys, values])
            outputs = []
            for prompt, span, mask in zip(prompts, spans, masks, strict=True):
                kv = torch.cat([prompt.prefix_kv[layer_index], new_kv[:, :, span]], dim=2, out=prompt.kv[layer_index])
                output = scaled_dot_product_attention(
                    queries[None, :, span], kv[:1], kv[1:], mask, is_causal=mask is None, scale=1, enable_gqa=True
                )
                outputs.append(output[0].transpose(0, 1))
            return torch.cat(outputs)

        token_ids, position_ids = torch.tensor([tokens, positions], device=self.model.device)
        last_indices = token_ids.new_tensor([span.stop - 1 for span in spans])
        return self.model.compute_logits(token_ids, position_ids, last_indices, compute_attention)

    def _cache_prompt(self, prompt: PendingPrompt) -> None:
        cache = self._prefix_cache
        cache[prompt.tokens] = prompt.kv
        cache.move_to_end(prompt.tokens)
        while len(cache) > MAX_CACHE_ENTRIES or sum(kv.nbytes for kv in cache.values()) > MAX_CACHE_BYTES:
            cache.popitem(last=False)


class SharedPrefixBatch:
    """Stores the common prefix of all branches once, and the suffix of each branch in a separate slot.

    The branches occupy the first slots in any order, so a slot is copied only to fork a branch or to compact the slots.
    """

    supports_draft_tokens = True

    def __init__(
        self,
        engine: PrefixSharingEngine,
        prompts: Sequence[Tokens],
        max_branch_count: int,
        decode_length: int,
        check_cancelled: CancellationCheck,
    ) -> None:
        self._model = engine.model
        self._prefix_length = get_common_prefix_length(min(prompts), max(prompts))
        self._slots = list(range(len(prompts)))
        self._suffix_lengths = [len(prompt) - self._prefix_length for prompt in prompts]
        """The suffix token count of each branch, excluding draft tokens."""
        self._initialized_length = max(self._suffix_lengths)
        """Occupied slots hold finite values up to `_initialized_length`, because a masked NaN would still propagate."""
        self._suffix_kv = engine.allocate_kv(
            self._initialized_length + decode_length if decode_length else 0, max_branch_count
        )
        logit_rows = []
        for slot, (kv, logits) in enumerate(engine.evaluate_prompts(prompts, check_cancelled)):
            logit_rows.append(logits)
            self._prefix_kv = kv[..., : self._prefix_length, :]
            if decode_length:
                suffix_length = self._suffix_lengths[slot]
                self._suffix_kv[:, :, slot, :, :suffix_length] = kv[..., self._prefix_length :, :]
                self._suffix_kv[:, :, slot, :, suffix_length : self._initialized_length] = 0
        self.logits = torch.stack(logit_rows)

    def apply_extensions(self, extensions: Sequence[BranchExtension]) -> None:
        self._reassign_slots([extension.parent_index for extension in extensions])
        start_positions = [
            self._suffix_lengths[extension.parent_index] + extension.accepted_draft_count for extension in extensions
        ]
        self._suffix_lengths = [start_position + 1 for start_position in start_positions]
        token_entries = [
            (token, slot, offset, start_position + offset)
            for extension, slot, start_position in zip(extensions, self._slots, start_positions, strict=True)
            for offset, token in enumerate((extension.token, *extension.draft_tokens))
        ]
        branch_count = len(extensions)
        query_length = 1 + max(len(extension.draft_tokens) for extension in extensions)
        key_length = max(self._initialized_length, 1 + max(column for *_, column in token_entries))
        self._suffix_kv[:, :, :branch_count, :, self._initialized_length : key_length] = 0
        self._initialized_length = key_length
        tokens, slots, offsets, columns = torch.tensor(token_entries, device=self._model.device).T
        query_columns = columns.new_zeros((branch_count, query_length)).index_put_((slots, offsets), columns)
        is_masked = torch.arange(key_length, device=columns.device) > query_columns[:, None, None, :, None]

        def compute_attention(layer_index: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
            suffix_kv = self._suffix_kv[layer_index, :, :branch_count, :, :key_length]
            suffix_kv[:, slots, :, columns] = torch.stack([keys, values]).permute(2, 0, 1, 3)
            padded_queries = queries.new_zeros((branch_count, len(queries), query_length, queries.shape[-1]))
            padded_queries[slots, :, offsets] = queries.transpose(0, 1) * scale
            output = _compute_split_attention(padded_queries, self._prefix_kv[layer_index], suffix_kv, is_masked)
            return output[slots, :, offsets]

        self.logits = self._model.compute_logits(tokens, self._prefix_length + columns, None, compute_attention)

    def _reassign_slots(self, parent_indices: Sequence[int]) -> None:
        source_slots = [self._slots[index] for index in parent_indices]
        reusable_slots = {slot for slot in source_slots if slot < len(source_slots)}
        free_slots = [slot for slot in range(len(source_slots)) if slot not in reusable_slots]
        kv = self._suffix_kv[..., : self._initialized_length, :]
        self._slots = []
        for source_slot in source_slots:
            slot = source_slot if source_slot in reusable_slots else free_slots.pop()
            reusable_slots.discard(slot)
            if slot != source_slot:
                kv[:, :, slot] = kv[:, :, source_slot]
            self._slots.append(slot)


def _compute_split_attention(queries: Tensor, prefix_kv: Tensor, suffix_kv: Tensor, is_masked: Tensor) -> Tensor:
    """Return the attention of scaled `queries` [slots, heads, tokens, head size] over the prefix and each suffix."""
    _, slot_count, kv_head_count, suffix_length, head_size = suffix_kv.shape
    grouped_queries = queries.view(slot_count, kv_head_count, -1, head_size)
    prefix_scores = torch.einsum("bhqd,htd->bhqt", grouped_queries, prefix_kv[0])
    suffix_scores = grouped_queries @ suffix_kv[0].mT
    suffix_scores.view(slot_count, kv_head_count, -1, queries.shape[2], suffix_length).masked_fill_(
        is_masked, -torch.inf
    )
    weights = torch.cat([prefix_scores, suffix_scores], dim=-1).softmax(-1)
    prefix_weights, suffix_weights = weights.split([prefix_kv.shape[2], suffix_length], dim=-1)
    output = suffix_weights @ suffix_kv[1] + torch.einsum("bhqt,htd->bhqd", prefix_weights, prefix_kv[1])
    return output.reshape(queries.shape)
