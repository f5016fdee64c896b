"""Aaronson's Gumbel watermark: the sampler's noise is a keyed function of the context and the token."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from markprobe_probe.lab.prng import NoiseFunction
from markprobe_probe.lab.transfers import copy_to_device
from markprobe_probe.lab.watermarks.base import Context, DecodingStep, Watermark

if TYPE_CHECKING:
    from torch import Tensor

UINT32_MAX = 2**32 - 1


class Gumbel(Watermark):
    """The Gumbel-max watermark, which samples the same tokens as vLLM for the same `key`."""

    def make_noise(self, step: DecodingStep) -> NoiseFunction:
        return make_philox_noise([self.key] * len(step.contexts), step.contexts, step.dense_column_count)


def make_philox_noise(
    keys: Sequence[int], contexts: Sequence[Context], dense_column_count: int | None = None
) -> NoiseFunction:
    """Return vLLM's pseudorandom function `philox4x32-10-v1`, with one key and one context per row.

    A row of `dense_column_count` token ids must be consecutive from 0, and requires one Philox block per four tokens.
    """
    states = [_hash_context(key, context) for key, context in zip(keys, contexts, strict=True)]

    def generate_noise(row_indices: Tensor, token_ids: Tensor) -> Tensor:
        import torch

        # The four output words of one Philox block belong to four consecutive token ids.
        is_dense = token_ids.shape[-1] == dense_column_count
        block_indices = (token_ids[..., ::4] if is_dense else token_ids) >> 2
        input_words = [block_indices, *copy_to_device(states, token_ids.device).T[:, row_indices]]
        if token_ids.is_cpu:  # NumPy has much less overhead per operation.
            output_words = [
                torch.from_numpy(words) for words in compute_philox(*(words.numpy() for words in input_words))
            ]
        else:
            output_words = list(compute_philox(*input_words))
        if is_dense:
            words = torch.stack(output_words, dim=-1).flatten(-2)[..., :dense_column_count]
        else:
            words = torch.stack(output_words).gather(0, (token_ids & 3).expand_as(output_words[0])[None])[0]
        return (((words >> 8) + 1).double() / (2**24 + 1)).float()

    return generate_noise


@lru_cache(maxsize=2**14)
def _hash_context(key: int, context: Context) -> tuple[int, ...]:
    """Hash `context`, four tokens at a time, into the last three counter words and the two key words of Philox."""
    key_low, key_high = key & UINT32_MAX, key >> 32
    state: tuple[int, ...] = (int.from_bytes(b"WMCX"), len(context), 0, 0)
    for start_index in range(0, len(context), 4):
        tokens = context[start_index : start_index + 4]
        padded_tokens = (*tokens, *range(UINT32_MAX - len(tokens), UINT32_MAX - 4, -1))
        counter = ((word ^ token) & UINT32_MAX for word, token in zip(state, padded_tokens, strict=True))
        state = compute_philox(*counter, key_low ^ start_index, key_high)
    return (*state[:3], key_low ^ state[3], key_high ^ int.from_bytes(b"WMTK"))


def compute_philox(*words: Any) -> tuple[Any, ...]:
    """Return Philox4x32-10 (Salmon et al., 2011) of four counter and two key words: integers or int64 arrays."""
    x0, x1, x2, x3, key_low, key_high = words
    for round_index in range(10):
        product0, product2 = x0 * 0xD2511F53, x2 * 0xCD9E8D57
        # Only the multiplicands must be reduced to 32 bits in each round.
        x0 = ((product2 >> 32) ^ x1 ^ (key_low + round_index * 0x9E3779B9)) & UINT32_MAX
        x2 = ((product0 >> 32) ^ x3 ^ (key_high + round_index * 0xBB67AE85)) & UINT32_MAX
        x1, x3 = product2, product0
    return x0, x1 & UINT32_MAX, x2, x3 & UINT32_MAX
