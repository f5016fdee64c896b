"""Inverse-transform sampling (Kuditipudi et al., 2023): the token at a keyed quantile of a keyed token order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from markprobe_probe.lab.prng import derive_seed, draw_uniform
from markprobe_probe.lab.transfers import copy_to_device
from markprobe_probe.lab.watermarks.base import DecodingStep, Watermark
from markprobe_probe.lab.watermarks.fixed import FixedSequence
from markprobe_probe.lab.watermarks.permutation import permute_probs

if TYPE_CHECKING:
    from torch import Tensor


class InverseTransform(Watermark):
    """The key and the context determine both the permutation and the quantile."""

    def reweight_logits(self, scores: Tensor, step: DecodingStep) -> Tensor:
        seeds = self.derive_context_seeds("its", step.contexts)
        return _select_quantiles(scores, step, seeds, seeds)


class FixedInverseTransform(FixedSequence):
    """ITS-Edit's sampler: one permutation per key, and one quantile per position of the key sequence."""

    def reweight_logits(self, scores: Tensor, step: DecodingStep) -> Tensor:
        permutation_seeds = [derive_seed("fixed-its", self.key)] * len(scores)
        return _select_quantiles(scores, step, permutation_seeds, self.derive_position_seeds(self.get_positions(step)))


def _select_quantiles(
    scores: Tensor, step: DecodingStep, permutation_seeds: Sequence[int], quantile_seeds: Sequence[int]
) -> Tensor:
    """Return, for each row, the logits of a point mass on the first token whose CDF exceeds the keyed quantile."""
    probs, column_indices = permute_probs(scores, step, permutation_seeds)
    cdf = probs.cumsum(-1)
    quantiles = copy_to_device([[draw_uniform("quantile", seed)] for seed in quantile_seeds], cdf.device, cdf.dtype)
    ranks = (cdf[:, :-1] <= quantiles * cdf[:, -1:]).sum(-1, keepdim=True)
    return scores.new_full(scores.shape, -math.inf).scatter_(1, column_indices.gather(1, ranks), 0)
