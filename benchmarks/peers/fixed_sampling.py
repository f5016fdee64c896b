"""The fixed-sampling test of Gloaguen et al. (ICLR 2025), which detects duplicate responses to one prompt."""

import zlib
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats

from benchmarks.peers.replay import PeerResult, RecordedStep, ReplaySampler, compute_cost
from markprobe_probe.lab.model import LabModel
from markprobe_probe.lab.requests import TextRequest
from markprobe_probe.lab.watermarks.base import SequenceState

QUESTION, RESPONSE_PREFIX = "Tell a story.", "This is a tale about"
RECORDED_RESPONSE_COUNT, MAX_TOKEN_COUNT, TOP_K = 96, 16, 256

StepTable = list[dict[tuple[int, ...], RecordedStep]]
"""For each position after `RESPONSE_PREFIX`, the recorded steps, keyed by the preceding response tokens."""


class SampleSize(NamedTuple):
    """The number of responses, and of sampled tokens in each. The paper uses 1,000 responses."""

    response_count: int
    token_count: int

    @property
    def request_count(self) -> int:
        return self.response_count


SAMPLE_SIZES = [
    SampleSize(response_count, token_count)
    for response_count in (4, 6, 8, 10, 12, 16, 24, 32, 48, 64)
    for token_count in (3, 4, 8, MAX_TOKEN_COUNT)
]


def record_logits(model: LabModel) -> StepTable:
    """Sample unwatermarked responses, and return the `TOP_K` logits of each of their steps."""
    prefix_ids = model.codec.encode_text(RESPONSE_PREFIX, add_special_tokens=False)
    table: StepTable = [{} for _ in range(MAX_TOKEN_COUNT)]

    def force_prefix_and_record(_: int, sequence: SequenceState, logits: torch.Tensor) -> None:
        logits[list(model.codec.special_token_ids)] = -1e4
        response = tuple(sequence.response)
        if (position := len(response) - len(prefix_ids)) < 0:
            logits[prefix_ids[len(response)]] = 1e4
        else:
            top_logits, token_ids = (tensor.cpu().numpy() for tensor in logits.topk(TOP_K))
            table[position][response] = RecordedStep(tuple(sequence.prompt), response, token_ids, top_logits)

    messages, max_tokens = [{"role": "user", "content": QUESTION}], len(prefix_ids) + MAX_TOKEN_COUNT
    requests = [
        TextRequest(messages=messages, max_tokens=max_tokens, noise=seed) for seed in range(RECORDED_RESPONSE_COUNT)
    ]
    model.generate_responses(requests, logits_hook=force_prefix_and_record)
    return table


def run_test(sampler: ReplaySampler, recording: StepTable, sample_size: SampleSize) -> PeerResult:
    """Sample and test responses. An unrecorded prefix uses a step of the same position, selected by its hash."""
    (first_step,) = recording[0].values()
    sequences = sampler.create_sequences([first_step] * sample_size.response_count)
    for steps_by_prefix in recording[: sample_size.token_count]:
        fallback_steps = list(steps_by_prefix.values())
        steps = [
            steps_by_prefix.get(prefix) or fallback_steps[zlib.crc32(str(prefix).encode()) % len(fallback_steps)]
            for prefix in (tuple(sequence.response) for sequence in sequences)
        ]
        sampler.extend_sequences(sequences, steps)
    p_value = compute_p_value([tuple(sequence.response) for sequence in sequences])
    return PeerResult(p_value, compute_cost([first_step], sample_size.response_count, sample_size.token_count))


def compute_p_value(responses: Sequence[Hashable]) -> float:
    """Compare the rarefaction curve with that of all-distinct responses, by a one-sided Mann-Whitney test."""
    null_curve = np.arange(len(responses)) + 1
    return stats.mannwhitneyu(compute_rarefaction_curve(responses), null_curve, alternative="less").pvalue


def compute_rarefaction_curve(responses: Sequence[Hashable]) -> np.ndarray:
    """Return the expected number of distinct responses in a subsample of each size. The paper uses simulation."""
    response_count, draw_indices = len(responses), np.arange(len(responses))
    multiplicities = np.array(list(Counter(responses).values()))[:, None]
    remaining_counts = response_count - draw_indices
    absence_probabilities = np.cumprod((remaining_counts - multiplicities) / remaining_counts, axis=1)
    # Rounding preserves exact ties with the null curve.
    return (1 - absence_probabilities).sum(0).round(6)
