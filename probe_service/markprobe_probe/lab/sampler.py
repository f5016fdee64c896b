"""Samples next tokens from logits, applying the sampling parameters and the watermark."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from markprobe_probe.lab.prng import NoiseFunction, make_seeded_noise
from markprobe_probe.lab.requests import SamplingParams
from markprobe_probe.lab.transfers import copy_to_device
from markprobe_probe.lab.watermarks.base import Context, DecodingStep, SequenceState, Watermark

MAX_GUMBEL_NOISE = 16.7
"""The Gumbel variate of the largest float32 below 1, rounded up."""
MAX_UNPRUNED_CANDIDATE_COUNT = 2048
"""On a CPU, `_sample_gumbel_max` prunes rows with more than `MAX_UNPRUNED_CANDIDATE_COUNT` candidates."""


class SamplerOutput(NamedTuple):
    """The next token of each sequence."""

    tokens: Tensor
    """[sequences] token ids."""
    logprobs: Tensor | None
    """[sequences, k]: the log-probabilities that a server would report, in the order of the logits, if requested."""


def sample_next_tokens(
    logits: Tensor,
    sequences: Sequence[SequenceState],
    vocab_size: int,
    candidate_ids: Tensor | None = None,
    *,
    return_logprobs: bool = False,
) -> SamplerOutput:
    """Sample one token per sequence, without modifying `logits` or `sequences`.

    `logits` is [sequences, vocab_size], or [sequences, k] with the token ids in `candidate_ids`, distinct within each
    row; all other tokens then have probability 0. Sequences with equal settings are processed as one batch.
    """
    contexts_by_settings: dict[tuple[SamplingParams, Watermark | None, bool], dict[int, Context]] = defaultdict(dict)
    for index, sequence in enumerate(sequences):
        watermark = sequence.watermark if sequence.sampling.watermarking else None
        context = watermark.get_context(sequence) if watermark else None
        reports_processed_logprobs = sequence.watermark is not None and sequence.watermark.logprobs == "after"
        settings = (sequence.sampling, None if context is None else watermark, reports_processed_logprobs)
        contexts_by_settings[settings][index] = context or ()

    logits = logits.detach().float()
    tokens = logits.new_empty(len(sequences), dtype=torch.long)
    reported_logprobs = logits.log_softmax(-1) if return_logprobs else None
    for (sampling, watermark, reports_processed_logprobs), contexts in contexts_by_settings.items():
        row_indices = slice(None) if len(contexts_by_settings) == 1 else copy_to_device(list(contexts), logits.device)
        group_candidate_ids = None if candidate_ids is None else candidate_ids[row_indices]
        step = DecodingStep(
            [sequences[index] for index in contexts], list(contexts.values()), vocab_size, group_candidate_ids
        )
        scores = _process_logits(logits[row_indices], step, sampling, watermark)
        if sampling.temperature == 0:
            column_indices = scores.argmax(-1)
        else:
            noise_function = watermark and watermark.make_noise(step)
            noise_function = noise_function or make_seeded_noise(
                [sequence.derive_seed("token") for sequence in step.sequences]
            )
            column_indices = _sample_gumbel_max(scores, step, noise_function)
        tokens[row_indices] = (
            column_indices
            if group_candidate_ids is None
            else group_candidate_ids.gather(1, column_indices[:, None])[:, 0]
        )
        if reported_logprobs is not None and reports_processed_logprobs:
            reported_logprobs[row_indices] = scores.log_softmax(-1)
    return SamplerOutput(tokens, reported_logprobs)


def _process_logits(
    scores: Tensor, step: DecodingStep, sampling: SamplingParams, watermark: Watermark | None
) -> Tensor:
    """Return the logits of the sampling distribution."""
    scores = _apply_penalties(scores, step, sampling)
    if watermark and watermark.applies_bias_first:
        scores = watermark.apply_bias(scores, step)
    if sampling.temperature > 0:
        scores = _scale_and_truncate_logits(scores, sampling)
    if watermark and not watermark.applies_bias_first:
        scores = watermark.apply_bias(scores, step)
    return watermark.reweight_logits(scores, step) if watermark and sampling.temperature > 0 else scores


def _apply_penalties(scores: Tensor, step: DecodingStep, sampling: SamplingParams) -> Tensor:
    """Apply `logit_bias` and `repetition_penalty`."""
    if sampling.logit_bias:
        bias = scores.new_zeros(step.vocab_size)
        bias[list(sampling.logit_bias)] = scores.new_tensor(list(sampling.logit_bias.values()))
        scores = scores + (bias if step.candidate_ids is None else bias[step.candidate_ids])
    if (penalty := sampling.repetition_penalty) != 1:
        is_repeated = scores.new_zeros((len(scores), step.vocab_size), dtype=torch.bool)
        for repetition_mask, sequence in zip(is_repeated, step.sequences, strict=True):
            repetition_mask[list({*sequence.prompt, *sequence.response})] = True
        if step.candidate_ids is not None:
            is_repeated = is_repeated.gather(1, step.candidate_ids)
        scores = torch.where(is_repeated, torch.where(scores > 0, scores / penalty, scores * penalty), scores)
    return scores


def _scale_and_truncate_logits(scores: Tensor, sampling: SamplingParams) -> Tensor:
    """Apply temperature, top-k, top-p and min-p, in the order of transformers. The thresholds are inclusive."""
    if sampling.temperature != 1:
        # Subtracting the maximum prevents overflow at very low temperatures.
        scores = (scores - scores.amax(-1, keepdim=True)) / max(sampling.temperature, 1e-30)
    if 0 < sampling.top_k < scores.shape[1]:
        scores = scores.masked_fill(scores < scores.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        scores = scores.masked_fill(scores < _find_top_p_threshold(scores, sampling.top_p), -torch.inf)
    if sampling.min_p > 0:
        scores = scores.masked_fill((scores - scores.amax(-1, keepdim=True)).exp() < sampling.min_p, -torch.inf)
    return scores


def _find_top_p_threshold(scores: Tensor, top_p: float, sorted_count: int = 256) -> Tensor:
    """Return the lowest score in the top-p set. Sorts `sorted_count` scores, and recurses on rows with a larger set."""
    top_scores = scores.topk(min(sorted_count, scores.shape[1])).values
    is_below_top_p = (top_scores - scores.logsumexp(-1, keepdim=True)).exp().cumsum(-1) < top_p
    threshold = top_scores.gather(1, is_below_top_p[:, :-1].sum(-1, keepdim=True))
    if sorted_count < scores.shape[1] and (is_unresolved := is_below_top_p[:, -1]).any():
        threshold[is_unresolved] = _find_top_p_threshold(scores[is_unresolved], top_p, sorted_count * 16)
    return threshold


def _sample_gumbel_max(scores: Tensor, step: DecodingStep, noise_function: NoiseFunction) -> Tensor:
    """Return, for each row, the column that maximizes score plus Gumbel noise."""
    token_ids = step.get_token_ids(scores)
    row_indices = torch.arange(len(scores), device=scores.device)[:, None]
    if scores.shape[1] <= MAX_UNPRUNED_CANDIDATE_COUNT or not scores.is_cpu:
        return (scores + _convert_to_gumbel(noise_function(row_indices, token_ids))).argmax(-1)
    # The noise is at most MAX_GUMBEL_NOISE, so a token with a score below `thresholds` cannot be the maximum.
    top_column_indices = torch.from_numpy(scores.numpy().argmax(-1))[:, None]
    top_noise = _convert_to_gumbel(noise_function(row_indices, token_ids.gather(1, top_column_indices)))
    thresholds = scores.gather(1, top_column_indices) + top_noise - MAX_GUMBEL_NOISE
    sampled_column_indices = []
    for row_index, row_scores, row_token_ids, threshold in zip(
        row_indices, scores, token_ids, thresholds.numpy(), strict=True
    ):
        # The negated comparison selects every column of a row with NaN, which the caller reports.
        column_indices = torch.from_numpy((~(row_scores.numpy() < threshold)).nonzero()[0])
        row_noise = _convert_to_gumbel(noise_function(row_index, row_token_ids.index_select(0, column_indices)))
        sampled_column_indices.append(column_indices[(row_scores.index_select(0, column_indices) + row_noise).argmax()])
    return torch.stack(sampled_column_indices)


def _convert_to_gumbel(uniforms: Tensor) -> Tensor:
    return uniforms.log().neg_().log_().neg_()
