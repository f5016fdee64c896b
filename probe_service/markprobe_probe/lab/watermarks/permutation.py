"""Keyed permutations of the vocabulary, for the schemes that transform a cumulative distribution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from markprobe_probe.lab.watermarks.base import DecodingStep

if TYPE_CHECKING:
    from torch import Tensor


def permute_probs(scores: Tensor, step: DecodingStep, seeds: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the float64 softmax of `scores` in the pseudorandom order of each row's seed, and the column indices.

    The relative order of two tokens does not depend on the other candidates.
    """
    # The variates are odd multiples of 2⁻²⁴, so ties are common in a large vocabulary. The token id breaks them.
    hashes = (step.generate_token_uniforms(scores, seeds) * 2**24).long()
    column_indices = (hashes * step.vocab_size + step.get_token_ids(scores)).argsort(-1)
    return scores.gather(1, column_indices).double().softmax(-1), column_indices
