"""A keyed logit bias with a Gaussian distribution, instead of the two values of a green list."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from pydantic import Field

from markprobe_probe.lab.watermarks.base import MAX_CONTEXT_WIDTH, DecodingStep, LogitBias

if TYPE_CHECKING:
    from torch import Tensor


class GaussianBias(LogitBias):
    """Adds an independent N(0, `sigma`²) variate to each logit, determined by the key, the context and the token."""

    sigma: float = Field(default=1, ge=0, le=100)
    window: int = Field(default=1, ge=0, le=MAX_CONTEXT_WIDTH)

    def apply_bias(self, scores: Tensor, step: DecodingStep) -> Tensor:
        uniforms = step.generate_token_uniforms(scores, self.derive_context_seeds("gaussian", step.contexts))
        return uniforms.mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2) * self.sigma).add_(scores)
