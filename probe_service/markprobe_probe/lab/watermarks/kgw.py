"""The red-green watermark of Kirchenbauer et al. (2023): a keyed fraction of the vocabulary gets a logit bias."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from markprobe_probe.lab.prng import derive_seed
from markprobe_probe.lab.watermarks.base import MAX_CONTEXT_WIDTH, Context, DecodingStep, LogitBias

if TYPE_CHECKING:
    import torch


class GreenList(LogitBias):
    """Adds `delta` to the logits of a fraction `gamma` of the tokens. The defaults are those of transformers."""

    gamma: float = Field(default=0.25, gt=0, lt=1)
    delta: float = Field(default=2, ge=0, le=1000)
    window: int = Field(default=1, ge=1, le=MAX_CONTEXT_WIDTH)


class KGW(GreenList):
    """With `window=1` or `hashing=last`, the green lists equal those of transformers' `lefthash`."""

    hashing: Literal["ordered", "sum", "min", "last", "skip"] = "ordered"
    """`min` and `skip` are the min-hash and skip-hash of Kirchenbauer et al. (2024); `skip` hashes the first token."""

    def apply_bias(self, scores: torch.Tensor, step: DecodingStep) -> torch.Tensor:
        return self.compute_green_mask(scores, step).byte().float().mul_(self.delta).add_(scores)

    def compute_green_mask(self, scores: torch.Tensor, step: DecodingStep) -> torch.Tensor:
        """Return, for each element of `scores`, whether its token is green."""
        import torch

        seeds = [self.hash_context(context) for context in step.contexts]
        if not self.uses_permutation:
            # Wide contexts rarely repeat, so hashing each token is much faster than permuting the vocabulary.
            return step.generate_token_uniforms(scores, seeds) < self.gamma
        masks = [get_green_mask(seed, self.gamma, step.vocab_size, scores.device) for seed in seeds]
        if step.candidate_ids is not None:
            masks = [mask[token_ids] for mask, token_ids in zip(masks, step.candidate_ids, strict=True)]
        return torch.stack(masks)

    @property
    def uses_permutation(self) -> bool:
        """Whether at most one token seeds the green list, which is then the prefix of a vocabulary permutation."""
        return self.window <= 1 or self.hashing not in ("ordered", "sum")

    def hash_context(self, context: Context) -> int:
        """Return the seed of the green list for `context`."""
        if not self.uses_permutation:
            return derive_seed("kgw", self.key, *(context if self.hashing == "ordered" else [sum(context)]))
        if self.hashing == "min":
            return self.key * min(context, key=lambda token: derive_seed("min", self.key, token))
        return self.key * context[0 if self.hashing == "skip" else -1]


def generate_green_ids(seed: int, gamma: float, vocab_size: int, device: torch.device) -> torch.Tensor:
    """Return the green token ids for `seed`. As in transformers, they differ between CPU and CUDA."""
    import torch

    generator = torch.Generator(device).manual_seed(seed % (2**64 - 1))
    return torch.randperm(vocab_size, generator=generator, device=device)[: int(vocab_size * gamma)]


@lru_cache(maxsize=1024)
def get_green_mask(seed: int, gamma: float, vocab_size: int, device: torch.device) -> torch.Tensor:
    """Return `generate_green_ids` as a cached Boolean mask of shape [vocab_size]."""
    import torch

    mask = torch.zeros(vocab_size, dtype=torch.bool, device=device)
    return mask.index_fill_(0, generate_green_ids(seed, gamma, vocab_size, device), True)
