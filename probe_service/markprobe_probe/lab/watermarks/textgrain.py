"""textGrain (OpenAI, 2026): an optimal-transport coupling between vocabulary blocks and a keyed column.

This follows a third party's description of OpenAI's technical report, and was not compared with OpenAI's code. The
report does not specify the parameters, so the defaults may differ from production. The hash is specific to the lab.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from pydantic import Field

from markprobe_probe.lab.prng import generate_uniforms
from markprobe_probe.lab.transfers import copy_to_device
from markprobe_probe.lab.watermarks.base import MAX_CONTEXT_WIDTH, DecodingStep, Watermark

if TYPE_CHECKING:
    from torch import Tensor

GUMBEL_STANDARD_DEVIATION = math.pi / math.sqrt(6)
MIN_REGULARIZATION, MAX_REGULARIZATION = 0.01, 100
SOLVER_ITERATION_COUNT = 60
"""A fixed iteration count requires no host synchronization, and makes each row independent of its batch."""
MAX_REGULARIZATION_STEP = 1.12
"""The largest factor by which one iteration changes the regularization. Larger steps prevent convergence."""
OVERRELAXATION = 1.7
"""Scales each Sinkhorn step, which accelerates convergence at low regularization (Thibault et al., 2017)."""
EPSILON = 1e-30


class TextGrain(Watermark):
    """Reweights whole blocks of tokens, unbiased over keys. Sampling is random for a fixed context.

    The key and the context determine each token's block, a table of Gumbel rewards [blocks, columns] and one column.
    The block is sampled from that column of the coupling, and the token within the block from the model.
    """

    blocks: int = Field(default=8, ge=2, le=256)
    columns: int = Field(default=8, ge=2, le=256)
    beta: float = Field(default=0.25, ge=0, le=1)
    """The fraction of the next token's entropy to remove, up to the maximum for `blocks` and `columns`."""
    window: int = Field(default=2, ge=1, le=MAX_CONTEXT_WIDTH)

    def reweight_logits(self, scores: Tensor, step: DecodingStep) -> Tensor:
        import torch

        block_uniforms = step.generate_token_uniforms(scores, self.derive_context_seeds("textgrain", step.contexts))
        token_block_indices = block_uniforms.mul_(self.blocks).long().clamp_(max=self.blocks - 1)
        probs = scores.double().softmax(-1)
        block_probs = probs.new_zeros((len(probs), self.blocks)).scatter_add_(1, token_block_indices, probs)

        table_seeds = copy_to_device(self.derive_context_seeds("textgrain table", step.contexts), scores.device)
        cell_indices = torch.arange(self.blocks * self.columns + 1, device=scores.device)
        uniforms = generate_uniforms(table_seeds[:, None], cell_indices).double()
        # Centering the rewards would not change the coupling.
        rewards = -(-uniforms[:, 1:].log()).log().view(-1, self.blocks, self.columns) / GUMBEL_STANDARD_DEVIATION
        keyed_column_indices = (uniforms[:, :1, None] * self.columns).long()

        conditionals = solve_coupling(block_probs, rewards, self.beta * torch.special.entr(probs).sum(-1))
        weights = conditionals.take_along_dim(keyed_column_indices, 2)[:, :, 0] * self.columns
        return scores + weights.log().to(scores.dtype).gather(1, token_block_indices)


def solve_coupling(block_probs: Tensor, rewards: Tensor, target_information: Tensor) -> Tensor:
    """Return P(column | block) [rows, blocks, columns] for a coupling of `block_probs` with a uniform column.

    The coupling maximizes the mean of `rewards` [rows, blocks, columns] minus λ times its mutual information. Sinkhorn
    steps alternate with updates of λ, which move the mutual information towards `target_information` [rows], in nats.
    The marginals are exact even where the iteration has not converged.
    """
    column_count = rewards.shape[2]
    block_weights = block_probs[:, None, :]
    positive_target_information = target_information[:, None, None] + EPSILON
    regularization = rewards.new_ones(positive_target_information.shape)
    for _ in range(SOLVER_ITERATION_COUNT):
        log_conditionals = (rewards / regularization).log_softmax(-1).clamp_(min=math.log(EPSILON))
        conditionals = log_conditionals.exp()
        log_marginal_ratios = (block_weights @ conditionals * column_count + EPSILON).log()
        rewards = rewards - OVERRELAXATION * regularization * log_marginal_ratios
        mutual_information = block_weights @ (conditionals * log_conditionals).sum(-1, keepdim=True) + math.log(
            column_count
        )
        # At large λ the mutual information is proportional to 1/λ².
        step_factor = (
            (mutual_information / positive_target_information)
            .clamp_(MAX_REGULARIZATION_STEP**-2, MAX_REGULARIZATION_STEP**2)
            .sqrt_()
        )
        regularization = (regularization * step_factor).clamp_(MIN_REGULARIZATION, MAX_REGULARIZATION)
    return _round_to_marginals(conditionals, block_weights)


def _round_to_marginals(conditionals: Tensor, block_weights: Tensor) -> Tensor:
    """Make the column marginal exactly uniform, with the rounding of Altschuler et al. (2017)."""
    column_prob = 1 / conditionals.shape[2]
    conditionals = conditionals * (column_prob / (block_weights @ conditionals)).clamp_(max=1)
    block_deficits = (1 - conditionals.sum(-1, keepdim=True)).clamp_(min=0)
    column_deficits = (column_prob - block_weights @ conditionals).clamp_(min=0) + EPSILON
    return conditionals + block_deficits * column_deficits / column_deficits.sum(-1, keepdim=True)
