"""KGW with transformers' `selfhash` seeding, where the candidate token is the last of the hashed tokens."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from markprobe_probe.lab.watermarks.base import Context, DecodingStep
from markprobe_probe.lab.watermarks.kgw import GreenList, generate_green_ids

if TYPE_CHECKING:
    import torch

HASH_TABLE_SIZE = 1_000_003
MAX_CANDIDATE_COUNT = 40
"""The number of most probable tokens that transformers may bias."""


class SelfHash(GreenList):
    """Produces the same logits as transformers for the same `key`. `window` is transformers' `context_width`."""

    @property
    def context_width(self) -> int:
        return self.window - 1

    def apply_bias(self, scores: torch.Tensor, step: DecodingStep) -> torch.Tensor:
        import torch

        column_indices = scores.topk(min(MAX_CANDIDATE_COUNT, scores.shape[1])).indices
        # Each candidate seeds a torch.Generator, which requires its seed in host memory.
        candidate_ids = step.get_token_ids(scores).gather(1, column_indices).cpu()
        seeds = self.hash_candidates(step.contexts, candidate_ids, scores.device)
        is_green_by_candidate = [
            is_green_token(seed, token, self.gamma, step.vocab_size, scores.device)
            for seed, token in zip(seeds.flatten().tolist(), candidate_ids.flatten().tolist(), strict=True)
        ]
        return scores.scatter_add(
            1, column_indices, torch.stack(is_green_by_candidate).view_as(column_indices).to(scores.dtype) * self.delta
        )

    def hash_candidates(
        self, contexts: Sequence[Context], candidate_ids: torch.Tensor, device: torch.device
    ) -> torch.Tensor:
        """Return the green-list seed that a server on `device` uses for each of `candidate_ids` [rows, k], on CPU."""
        import torch

        hash_table = _get_hash_table(self.key, device)
        candidate_hashes = hash_table[candidate_ids % HASH_TABLE_SIZE, None]
        context_hashes = hash_table[torch.tensor(contexts, dtype=torch.long) % HASH_TABLE_SIZE]
        hashes = torch.cat([context_hashes[:, None].expand(*candidate_ids.shape, -1), candidate_hashes], -1)
        # The product overflows int64, as it does in transformers.
        signed_key = (self.key + 2**63) % 2**64 - 2**63
        return (signed_key * hashes * candidate_hashes).amin(-1)


@lru_cache(maxsize=2**16)
def is_green_token(seed: int, token: int, gamma: float, vocab_size: int, device: torch.device) -> torch.Tensor:
    """Return whether `token` is in the green list of `seed`, as a scalar tensor on `device`."""
    return (generate_green_ids(seed, gamma, vocab_size, device) == token).any()


@lru_cache(maxsize=4)
def _get_hash_table(key: int, device: torch.device) -> torch.Tensor:
    """Return the keyed permutation that hashes token ids, generated on `device` and copied to the CPU."""
    import torch

    generator = torch.Generator(device).manual_seed(key)
    return torch.randperm(HASH_TABLE_SIZE, generator=generator, device=device).cpu() + 1
