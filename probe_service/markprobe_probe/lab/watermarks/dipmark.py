"""DiPmark (Wu et al., 2024): an unbiased reweighting of the cumulative distribution in a keyed token order."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from markprobe_probe.lab.watermarks.base import MAX_CONTEXT_WIDTH, DecodingStep, Watermark
from markprobe_probe.lab.watermarks.permutation import permute_probs

if TYPE_CHECKING:
    from torch import Tensor


class DiPmark(Watermark):
    """Removes the first fraction `alpha` of the probability mass and doubles the last fraction `alpha`.

    The distribution is the paper's, with a different hash. `alpha=0.5` is the γ-reweighting of Hu et al. (2024).
    """

    alpha: float = Field(default=0.45, ge=0, le=0.5)
    window: int = Field(default=5, ge=1, le=MAX_CONTEXT_WIDTH)
    hash_prompt: bool = True

    def reweight_logits(self, scores: Tensor, step: DecodingStep) -> Tensor:
        probs, column_indices = permute_probs(scores, step, self.derive_context_seeds("dipmark", step.contexts))
        cdf = probs.cumsum(-1)
        # A token's new probability is the length of its CDF interval above alpha, plus the length above 1 - alpha.
        reweighted_probs = (cdf - self.alpha).clamp_(min=0).minimum(probs)
        reweighted_probs += (cdf - (1 - self.alpha)).clamp_(min=0).minimum(probs)
        return scores.scatter(1, column_indices, reweighted_probs.log_().to(scores.dtype))
