"""Counter-based pseudorandom numbers. They depend only on the seed, not on the batch or the device."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from markprobe_probe.lab.transfers import copy_to_device

if TYPE_CHECKING:
    from torch import Tensor

NoiseFunction = Callable[["Tensor", "Tensor"], "Tensor"]
"""Maps (row indices, token ids) to uniform variates in (0, 1). The two arguments broadcast."""

MAX_UNIFORM = 1 - 2**-24


def derive_seed(*components: int | str) -> int:
    """Hash `components` into a signed 64-bit seed."""
    text = " ".join(map(str, components))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big", signed=True)


def draw_uniform(*components: int | str) -> float:
    """Hash `components` into one uniform variate in [0, 1)."""
    return derive_seed(*components) % 2**53 / 2**53


def generate_uniforms(seeds: Tensor, indices: Tensor) -> Tensor:
    """Return the elements at `indices` of the SplitMix64 streams of `seeds`, as float32 in (0, 1)."""
    state = indices * (0x9E3779B97F4A7C15 - 2**64) + seeds
    state ^= (state >> 30) & (2**34 - 1)
    state *= 0xBF58476D1CE4E5B9 - 2**64
    state ^= (state >> 27) & (2**37 - 1)
    state *= 0x94D049BB133111EB - 2**64
    state >>= 41
    return state.float().add_(2**22 + 0.5).div_(2**23)


def make_seeded_noise(seeds: Sequence[int]) -> NoiseFunction:
    """Return a noise function with one SplitMix64 stream per row."""

    def generate_noise(row_indices: Tensor, token_ids: Tensor) -> Tensor:
        return generate_uniforms(copy_to_device(seeds, token_ids.device)[row_indices], token_ids)

    return generate_noise
