"""Scores tokens with a watermark's key, one class per implementation. Watermarked tokens score higher on average."""

import hashlib
import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence

import torch

from markprobe_probe.lab.watermarks import synthid
from markprobe_probe.lab.watermarks.base import Context, DecodingStep
from markprobe_probe.lab.watermarks.gumbel import UINT32_MAX, compute_philox, make_philox_noise
from markprobe_probe.lab.watermarks.kgw import KGW
from markprobe_probe.lab.watermarks.selfhash import SelfHash, is_green_token

VARIANCE_SAMPLE_COUNT = 2**14
"""The sample size for estimating `null_variance`, with a relative standard error of about 1%."""


class TokenScorer(ABC):
    """A keyed score, with its mean and variance for one token that was sampled independently of the key."""

    context_width: int
    null_mean: float
    null_variance: float
    device_type: str = ""
    """`cpu` or `cuda` if the scores depend on the server's device."""

    def get_deduplication_key(self, context: Context, token: int) -> Hashable:
        """Return a value that is equal for tokens whose scores are dependent. Only the first of them is scored."""
        return context

    @abstractmethod
    def score_tokens(self, contexts: Sequence[Context], tokens: Sequence[int]) -> float:
        """Return the increase in the total score from `tokens`, each of which follows its entry in `contexts`."""


class PhiloxGumbelScorer(TokenScorer):
    """vLLM's Gumbel watermark. The score -log(1 - u) is standard exponential under the null hypothesis."""

    null_mean = null_variance = 1.0

    def __init__(self, key: int, context_width: int) -> None:
        self._key, self.context_width = key, context_width

    def score_tokens(self, contexts: Sequence[Context], tokens: Sequence[int]) -> float:
        noise_function = make_philox_noise([self._key] * len(contexts), contexts)
        return -(-noise_function(torch.arange(len(tokens)), torch.tensor(tokens)).double()).log1p().sum().item()


class MurmurGumbelScorer(TokenScorer):
    """SGLang's Gumbel watermark, with the same score. A hash of the context selects `key_b`, if it is set."""

    null_mean = null_variance = 1.0

    def __init__(self, key: int, context_width: int, key_b: int | None = None, key_b_probability: float = 0.5) -> None:
        self.context_width = context_width
        self._key_a_words = _split_into_words(key)
        self._key_b_words = self._key_a_words if key_b is None else _split_into_words(key_b)
        self._key_a_threshold = int((1 - key_b_probability) * 2**32)

    def score_tokens(self, contexts: Sequence[Context], tokens: Sequence[int]) -> float:
        total_score = 0.0
        for context, token in zip(contexts, tokens, strict=True):
            context_hash = compute_murmur3(*context)
            uses_key_a = compute_murmur3(*self._key_a_words, *self._key_b_words, context_hash) < self._key_a_threshold
            token_hash = compute_murmur3(*(self._key_a_words if uses_key_a else self._key_b_words), context_hash, token)
            total_score -= math.log1p(-(token_hash + 0.5) / 2**32)
        return total_score


class GreenListScorer(TokenScorer):
    """KGW. The score is 1 for a green token and 0 for a red token."""

    def __init__(self, watermark: KGW, vocab_size: int, device: torch.device) -> None:
        self._watermark, self._vocab_size, self._device = watermark, vocab_size, device
        self.context_width = watermark.context_width
        self.null_mean = watermark.gamma
        if watermark.uses_permutation:
            self.null_mean, self.device_type = int(watermark.gamma * vocab_size) / vocab_size, device.type
        self.null_variance = self.null_mean * (1 - self.null_mean)

    def get_deduplication_key(self, context: Context, token: int) -> int:
        return self._watermark.hash_context(context)

    def score_tokens(self, contexts: Sequence[Context], tokens: Sequence[int]) -> float:
        token_ids = torch.tensor(tokens, device=self._device)[:, None]
        step = DecodingStep([], contexts, self._vocab_size, token_ids)
        return self._watermark.compute_green_mask(token_ids, step).sum().item()


class SelfHashScorer(TokenScorer):
    """KGW with transformers' `selfhash`. The score is 1 for a green token and 0 for a red token."""

    def __init__(self, watermark: SelfHash, vocab_size: int, device: torch.device) -> None:
        self._watermark, self._vocab_size, self._device = watermark, vocab_size, device
        self.context_width, self.device_type = watermark.context_width, device.type
        self.null_mean = int(watermark.gamma * vocab_size) / vocab_size
        self.null_variance = self.null_mean * (1 - self.null_mean)

    def get_deduplication_key(self, context: Context, token: int) -> tuple[int, int]:
        return int(self._watermark.hash_candidates([context], torch.tensor([[token]]), self._device)), token

    def score_tokens(self, contexts: Sequence[Context], tokens: Sequence[int]) -> float:
        is_green = [
            is_green_token(seed, token, self._watermark.gamma, self._vocab_size, self._device)
            for seed, token in map(self.get_deduplication_key, contexts, tokens)
        ]
        return torch.stack(is_green).sum().item()


class TableSynthIDScorer(TokenScorer):
    """transformers' SynthID. The score is the mean g-value, excluding the layer with the highest cumulative total.

    Only 16 bits of a layer's key affect its g-values, so two unrelated 30-layer keys share a layer with
    probability 1/70. The exclusion prevents that layer from causing a false detection.
    """

    def __init__(self, watermark: synthid.SynthID, table_size: int, device_type: str) -> None:
        self.context_width, self.device_type = watermark.context_width, device_type
        if device_type == "cuda":
            sampling_table = emulate_cuda_sampling_table(watermark.table_seed, table_size)
        else:
            sampling_table = synthid.generate_sampling_table(watermark.table_seed, table_size, torch.device("cpu"))
        self._g_table = synthid.compute_g_table(watermark.layer_keys, sampling_table)
        layer_count = len(self._g_table)
        self._layer_totals = torch.zeros(layer_count, dtype=torch.long)
        self._scored_layer_count = max(1, layer_count - 1)
        # The mean of a finite table is not exactly 1/2, and the difference is significant over thousands of tokens.
        mean_g_values = self._g_table.sum(0).double() / layer_count
        self.null_mean = mean_g_values.mean().item()
        self.null_variance = mean_g_values.var().item() * layer_count / self._scored_layer_count

    def score_tokens(self, contexts: Sequence[Context], tokens: Sequence[int]) -> float:
        table_size, previous_total = self._g_table.shape[1], self._compute_total_score()
        offsets = torch.tensor([synthid.compute_table_offset(context, table_size) for context in contexts])
        self._layer_totals += self._g_table[:, (offsets + torch.tensor(tokens)) % table_size].sum(1)
        return self._compute_total_score() - previous_total

    def _compute_total_score(self) -> float:
        return self._layer_totals.sort().values[: self._scored_layer_count].sum().item() / self._scored_layer_count


class HashSynthIDScorer(TokenScorer):
    """The SynthID of SGLang and of DeepMind's repository, without a sampling table. The score is the mean g-value.

    The hash starts from the SHA-256 of all keys, so unrelated keys share no layer.
    """

    null_mean = 0.5

    def __init__(self, watermark: synthid.SynthID) -> None:
        keys, self.context_width = watermark.layer_keys, watermark.context_width
        key_digest = hashlib.sha256(struct.pack(f"<{len(keys)}q", *keys)).digest()
        self._initial_state = int.from_bytes(key_digest) % (2**63 - 1)
        self._layer_keys = torch.tensor(keys)
        # The layers are correlated, which changes the variance by about 10% depending on the keys, so it is estimated.
        generator = torch.Generator().manual_seed(0)
        null_states = torch.randint(-(2**63), 2**63 - 1, (VARIANCE_SAMPLE_COUNT,), generator=generator)
        self.null_variance = self._compute_mean_g_values(null_states).var().item()

    def score_tokens(self, contexts: Sequence[Context], tokens: Sequence[int]) -> float:
        # All arithmetic wraps around in int64.
        states = torch.full((len(tokens),), self._initial_state)
        for token_ids in (*torch.tensor(contexts).T, torch.tensor(tokens)):
            states = (states + token_ids) * synthid.LCG_MULTIPLIER + 1
        return self._compute_mean_g_values(states).sum().item()

    def _compute_mean_g_values(self, ngram_states: torch.Tensor) -> torch.Tensor:
        """Return the mean g-value over the layers, for each hashed n-gram in `ngram_states` [n]."""
        states = (ngram_states[:, None] + self._layer_keys) * synthid.LCG_MULTIPLIER + 1
        for _ in range(12):
            states.add_(1).mul_(synthid.LCG_MULTIPLIER).add_(1).bitwise_right_shift_(5)
        return (states >> 30 & 1).double().mean(1)


def emulate_cuda_sampling_table(seed: int, table_size: int) -> torch.Tensor:
    """Compute on the CPU the table that `synthid.generate_sampling_table` returns on CUDA.

    CUDA thread i writes element i: the low bit of the first word of Philox subsequence i. On a GPU with fewer than
    `table_size` resident threads, only that many elements match, which lowers the z-score proportionally.
    """
    subsequences = torch.arange(table_size)
    return (compute_philox(0, 0, subsequences, 0, *_split_into_words(seed))[0] & 1).byte()


def compute_murmur3(*words: int) -> int:
    """Return MurmurHash3_x86_32, with seed 0, of little-endian 32-bit `words`."""
    state = 0
    for word in words:
        state ^= _rotate_left(word * 0xCC9E2D51, 15) * 0x1B873593
        state = _rotate_left(state, 13) * 5 + 0xE6546B64
    state = state & UINT32_MAX ^ 4 * len(words)
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        state = (state ^ state >> shift) * multiplier & UINT32_MAX
    return state ^ state >> 16


def _rotate_left(value: int, bit_count: int) -> int:
    value &= UINT32_MAX
    return (value << bit_count | value >> (32 - bit_count)) & UINT32_MAX


def _split_into_words(value: int) -> tuple[int, int]:
    """Return the low and high 32-bit words of an unsigned 64-bit `value`."""
    return value & UINT32_MAX, value >> 32
