"""A test for identical responses, which a watermark with a fixed noise sequence and few offsets produces.

Two unwatermarked responses may share a prefix, and then diverge at each further word. Two responses with the same noise
do not diverge. Among responses that share `match_word_count` rare words with an earlier response, the test bets that
they share `collision_word_count` (a Bernoulli e-process; Shafer, 2021).
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import chi2

from markprobe_analysis.methods.betting import EProcess


@dataclass(frozen=True)
class CollisionAssumptions:
    """The parameters of the null hypothesis."""

    match_word_count: int = 3
    collision_word_count: int = 7
    """The minimum numbers of distinct rare words in a common prefix for a partial match and for a collision."""
    max_collision_probability: float = 1 / 3
    """The maximum fraction of partial matches that are collisions: a 76% match rate on each of four more rare words."""
    max_rare_word_frequency: float = 0.2
    """A word is rare if the fraction of responses that contain it is at most `max_rare_word_frequency`."""


ASSUMPTIONS = CollisionAssumptions()
BET_FRACTIONS = (0.4, 0.7, 0.9)


class CollisionProcess:
    """An e-process on response collisions, updated one response at a time."""

    def __init__(self) -> None:
        self.e_process = EProcess(len(BET_FRACTIONS))
        self.informative_response_count = 0
        """The number of responses with at least `collision_word_count` rare words."""
        self.collision_count = 0
        self.repeated_collision_count = 0
        """The number of collisions with a response that is part of an earlier collision.

        The e-process excludes them, since a model may have memorized a list.
        """
        self._responses: list[tuple[str, ...]] = []
        self._collided_indices: set[int] = set()
        self._word_counts: Counter[str] = Counter()

    def observe_response(self, words: tuple[str, ...]) -> None:
        """Add the words of one response."""
        max_rare_word_count = max(2, ASSUMPTIONS.max_rare_word_frequency * len(self._responses))
        rare_words = {word for word in words if self._word_counts[word] <= max_rare_word_count}
        self.informative_response_count += len(rare_words) >= ASSUMPTIONS.collision_word_count
        overlap_counts = [
            len(rare_words.intersection(_get_common_prefix(words, previous_response)))
            for previous_response in self._responses
        ]
        is_collision = max(overlap_counts, default=0) >= ASSUMPTIONS.collision_word_count
        match_indices = {
            index for index, overlap_count in enumerate(overlap_counts) if overlap_count >= ASSUMPTIONS.match_word_count
        }
        if match_indices & self._collided_indices:
            self.repeated_collision_count += is_collision
        elif match_indices:
            self.e_process.multiply_factors(
                1 - bet_fraction + bet_fraction * is_collision / ASSUMPTIONS.max_collision_probability
                for bet_fraction in BET_FRACTIONS
            )
            self.collision_count += is_collision
        if is_collision:
            self._collided_indices |= {*match_indices, len(self._responses)}
        self._responses.append(words)
        self._word_counts.update(set(words))

    def compute_expected_pair_count(self, key_length: int) -> float:
        """Return the expected number of informative pairs with equal noise, for `key_length` equally likely offsets."""
        return self.informative_response_count * (self.informative_response_count - 1) / 2 / key_length


def _get_common_prefix(left_words: Sequence[str], right_words: Sequence[str]) -> Sequence[str]:
    indexed_word_pairs = enumerate(zip(left_words, right_words, strict=False))
    return left_words[
        : next(
            (index for index, (left_word, right_word) in indexed_word_pairs if left_word != right_word),
            len(right_words),
        )
    ]


class KeyLengthResult(NamedTuple):
    """The maximum-likelihood number of equally likely responses, and its 95% likelihood-ratio interval."""

    estimate: int
    interval: tuple[int, int]


def estimate_key_length(response_count: int, distinct_response_count: int) -> KeyLengthResult | None:
    """Estimate a population size from sampling with replacement (capture-recapture; Darroch, 1958).

    Returns None if all responses are distinct, since the likelihood then has no maximum.
    """
    if distinct_response_count >= response_count:
        return None
    key_lengths = np.unique(np.geomspace(distinct_response_count, 20 * response_count**2, 4000).round())
    log_likelihoods = np.log(key_lengths[:, None] - np.arange(distinct_response_count)).sum(
        1
    ) - response_count * np.log(key_lengths)
    accepted_key_lengths = key_lengths[log_likelihoods >= log_likelihoods.max() - chi2.ppf(0.95, 1) / 2]
    return KeyLengthResult(
        int(key_lengths[log_likelihoods.argmax()]),
        (math.floor(accepted_key_lengths[0]), math.ceil(accepted_key_lengths[-1])),
    )
