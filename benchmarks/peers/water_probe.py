"""Water-Probe v1 of Liu et al. (ICLR 2025), which correlates a prefix's effects on two similar questions."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

from benchmarks.peers.replay import PeerResult, RecordedStep, ReplaySampler, compute_cost, record_steps
from markprobe_probe.lab.model import LabModel

PROMPT_TEMPLATE = "Name a country with {}, after the words given. For example: one red cat hat Peru. Words: {}"
ATTRIBUTES = ("many people", "much land")
COUNTRIES = (
    "China India Russia Canada Brazil Australia Indonesia Pakistan Nigeria Mexico Japan Germany France Argentina Egypt "
    "Italy Spain Turkey Iran Vietnam Thailand Kenya Ethiopia Colombia Chile Bangladesh Sweden Poland Ukraine America"
)
PREFIX_WORDS = ("two three four five six seven eight nine", "blue green pink grey black white", "dog cow fox owl pig")
LAST_WORDS = (
    "cup pen box key door lamp desk shoe coat ring bell book fork sock rope wall roof bed jar bag "
    "chair spoon brush clock"
)
REPEAT_COUNT = 3
NULL_MEAN = 0.1


class SampleSize(NamedTuple):
    """The number of prefixes, and of responses per prefix, question and repeat."""

    prefix_count: int
    response_count: int

    @property
    def request_count(self) -> int:
        return self.prefix_count * len(ATTRIBUTES) * REPEAT_COUNT * self.response_count


SAMPLE_SIZES = [
    SampleSize(prefix_count, response_count)
    for prefix_count in (2, 3, 4, 6, 8, 12, 16, 24)
    for response_count in (1, 2, 3, 5, 10)
]


def record_logits(model: LabModel) -> list[list[RecordedStep]]:
    """Return a step for each prefix and question. Each prefix has four tokens, and a distinct last token."""
    rng = random.Random(0)
    prefixes = [
        " ".join([*(rng.choice(words.split()) for words in PREFIX_WORDS), last_word])
        for last_word in LAST_WORDS.split()
    ]
    return [
        record_steps(
            model, [(PROMPT_TEMPLATE.format(attribute, prefix), prefix) for attribute in ATTRIBUTES], COUNTRIES.split()
        )
        for prefix in prefixes
    ]


def run_test(sampler: ReplaySampler, recording: list[list[RecordedStep]], sample_size: SampleSize) -> PeerResult:
    """Sample and test the choices after a random subset of the prefixes."""
    steps = [
        step
        for index in sampler.rng.permutation(len(recording))[: sample_size.prefix_count]
        for step in recording[index]
    ]
    counts = sampler.sample_counts(steps * REPEAT_COUNT, sample_size.response_count)
    counts_by_repeat = counts.reshape(REPEAT_COUNT, sample_size.prefix_count, len(ATTRIBUTES), -1).swapaxes(1, 2)
    p_value = compute_p_value(list(map(compute_similarity, counts_by_repeat)))
    return PeerResult(p_value, compute_cost(steps, REPEAT_COUNT * sample_size.response_count))


def compute_p_value(similarities: Sequence[float]) -> float:
    """Run a one-sided z-test that divides by the standard deviation of the repeats, which can be 0."""
    return special.ndtr((NULL_MEAN - np.mean(similarities)) / max(np.std(similarities, ddof=1), 1e-9))


def compute_similarity(counts: NDArray[np.int64]) -> float:
    """Return the mean cosine of the two questions' rank differences, over prefix pairs where both are nonzero.

    `counts` is [questions, prefixes, words]. As in the authors' experiments, only the sign of a difference is used,
    and only for words sampled for both questions. This has more statistical power than the paper's formula.
    """
    ranks = stats.rankdata(counts, method="min", axis=-1)
    left_indices, right_indices = np.triu_indices(counts.shape[1], 1)
    signs = np.sign(ranks[:, left_indices] - ranks[:, right_indices]) * (
        counts[:, left_indices] + counts[:, right_indices]
    ).all(0)
    norm_products = np.linalg.norm(signs, axis=-1).prod(0)
    cosines = signs.prod(0).sum(-1)[norm_products > 0] / norm_products[norm_products > 0]
    return cosines.mean() if len(cosines) else 0.0
