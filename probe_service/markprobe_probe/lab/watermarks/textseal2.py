"""TextSeal2 (arXiv:2610.40613): Gumbel sampling whose noise mixes a keyed and an unkeyed component."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from pydantic import Field

from markprobe_probe.lab.prng import MAX_UNIFORM, NoiseFunction, make_seeded_noise
from markprobe_probe.lab.watermarks.base import MAX_CONTEXT_WIDTH, DecodingStep, Watermark

if TYPE_CHECKING:
    from torch import Tensor


class TextSeal2(Watermark):
    """Sampling is random for a fixed context. The distribution and defaults are the paper's, with a different hash."""

    rho: float = Field(default=0.9, ge=0, le=1)
    """The correlation between the keyed Gaussian and the mixed Gaussian."""
    window: int = Field(default=3, ge=1, le=MAX_CONTEXT_WIDTH)
    hash_prompt: bool = True

    def make_noise(self, step: DecodingStep) -> NoiseFunction:
        # The paper merges two keys into one standard Gaussian, so a single key produces the same distribution.
        keyed_noise = make_seeded_noise(self.derive_context_seeds("textseal2", step.contexts))
        unkeyed_noise = make_seeded_noise([sequence.derive_seed("token") for sequence in step.sequences])

        def mix_noise(row_indices: Tensor, token_ids: Tensor) -> Tensor:
            # These are standard Gaussians divided by √2, a factor that cancels between erfinv and erfc.
            keyed_gaussians, unkeyed_gaussians = (
                (2 * noise(row_indices, token_ids) - 1).erfinv() for noise in (keyed_noise, unkeyed_noise)
            )
            mixed_gaussians = self.rho * keyed_gaussians + math.sqrt(1 - self.rho**2) * unkeyed_gaussians
            return ((-mixed_gaussians).erfc() / 2).clamp(max=MAX_UNIFORM)

        return mix_noise
