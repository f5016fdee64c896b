"""The red-green test of Gloaguen et al. (ICLR 2025), which detects digits that shift a word's log-odds."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from benchmarks.peers.fruit_prompt import CONTEXT_WIDTH, DIGITS, record_fruit_choices, select_fruits
from benchmarks.peers.replay import PeerResult, RecordedStep, ReplaySampler, compute_cost
from markprobe_probe.lab.model import LabModel

VERBS = ("bought", "sold", "washed", "packed", "sliced", "found", "ordered", "carried", "counted", "served")
OUTLIER_Z_SCORE = 1.96
PERMUTATION_BATCH_SIZES = (199, 800, 1000, 2000, 4000)
"""The 7,999 permutations give a minimum p-value of half the smallest α in use, 0.001 / 4."""
MAX_EXCEEDANCE_COUNT = 30
"""Permutation stops once this many statistics reach the observed statistic (Besag and Clifford, 1991)."""


class SampleSize(NamedTuple):
    """The number of prefixes, and of responses per prefix and digit. The paper uses 10 prefixes and 100 responses."""

    prefix_count: int
    response_count: int

    @property
    def request_count(self) -> int:
        return self.prefix_count * len(DIGITS) * self.response_count


SAMPLE_SIZES = [
    SampleSize(prefix_count, response_count)
    for prefix_count in (3, 5, 7, 10)
    for response_count in (1, 2, 3, 5, 10, 20)
]


def record_logits(model: LabModel) -> list[list[RecordedStep]]:
    """Return a step for each prefix and digit."""
    fruits = select_fruits(model, 4)
    return [
        record_fruit_choices(model, fruits, [f"I {verb} {digit * CONTEXT_WIDTH}" for digit in DIGITS]) for verb in VERBS
    ]


def run_test(sampler: ReplaySampler, recording: list[list[RecordedStep]], sample_size: SampleSize) -> PeerResult:
    """Sample and test the choices after a random subset of the prefixes."""
    steps = [
        step
        for index in sampler.rng.permutation(len(recording))[: sample_size.prefix_count]
        for step in recording[index]
    ]
    counts = sampler.sample_counts(steps, sample_size.response_count)
    return PeerResult(compute_p_value(counts, sampler.rng), compute_cost(steps, sample_size.response_count))


def compute_p_value(counts: NDArray[np.int64], rng: np.random.Generator) -> float:
    """Run a permutation test on the log-odds of the most frequent word.

    `counts` has shape [prefixes × digits, words].
    """
    log_odds = special.logit((counts + 1) / (counts + 1).sum(1, keepdims=True))
    cells = log_odds[:, log_odds.sum(0).argmax()]
    observed_statistic, exceedance_count, permutation_count = compute_statistic(cells), 0, 0
    for batch_size in PERMUTATION_BATCH_SIZES:
        permutations = rng.permuted(np.tile(cells, (batch_size, 1)), axis=1)
        exceedance_count += int((compute_statistic(permutations) >= observed_statistic).sum())
        permutation_count += batch_size
        if exceedance_count >= MAX_EXCEEDANCE_COUNT:
            break
    return (1 + exceedance_count) / (1 + permutation_count)


def compute_statistic(cells: NDArray[np.float64]) -> NDArray[np.int64]:
    """Return the range, over digits, of the number of red or green outliers.

    `cells` has shape [..., prefixes × digits].
    """
    table = cells.reshape(*cells.shape[:-1], -1, len(DIGITS))
    threshold = OUTLIER_Z_SCORE * _compute_row_medians(table.std(-2, keepdims=True))
    residuals = table - _compute_row_medians(table)
    outlier_counts = np.stack([(residuals < -threshold).sum(-2), (residuals > threshold).sum(-2)])
    return outlier_counts.max(-1).max(0) - outlier_counts.min(-1).max(0)


def _compute_row_medians(table: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the medians over the last axis, whose length is odd. On short rows this is faster than `np.median`."""
    return np.sort(table)[..., table.shape[-1] // 2, None]
