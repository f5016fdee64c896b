"""A test of whether reported log-probabilities change in steps of δ between contexts, as after a green list.

Between two semantically similar contexts, a log-probability changes by a small natural amount plus −δ, 0 or δ.
The null hypothesis is that the density of absolute natural changes is non-increasing, so that a band around δ has no
more mass than a band of equal width around 0.55·δ. The factor 1 + λ·(1[first band] − 1[second band]) is then an
e-value (Shafer, 2021).
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median

from markprobe_analysis.methods.betting import EProcess


@dataclass(frozen=True)
class StepParameters:
    """The bands and the betting strategy."""

    deltas: tuple[float, ...] = (1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 6.5, 8.0)
    band_width: float = 0.4
    reference_band_center: float = 0.55
    """`band_width` and `reference_band_center` are fractions of δ, such that the two bands are disjoint."""
    bet_fraction: float = 0.7
    min_shared_token_count: int = 3
    """With fewer than `min_shared_token_count` shared tokens, the unshifted tokens cannot be identified."""
    max_bets_per_token: int = 3
    """`max_bets_per_token` limits the evidence from a token that is semantically associated with one context."""


PARAMETERS = StepParameters()


class StepProcess:
    """An e-process with one strategy for each candidate δ."""

    def __init__(self) -> None:
        self.e_process = EProcess(len(PARAMETERS.deltas))
        self.token_count = 0
        """The number of tokens in the more probable half of each pair's first context."""
        self.shifted_token_count = 0
        """The number of these tokens that shifted by about the smallest δ or more, or are absent from the second
        context."""
        self._bet_counts: Counter[str] = Counter()

    def observe_pair(self, first_logprobs: Mapping[str, float], second_logprobs: Mapping[str, float]) -> None:
        """Add the reported log-probabilities, by token, after two semantically similar contexts."""
        logprob_changes = {
            token: first_logprobs[token] - second_logprobs[token]
            for token in first_logprobs
            if token in second_logprobs
        }
        modal_change = _estimate_mode(list(logprob_changes.values())) if logprob_changes else 0
        magnitudes = {token: abs(change - modal_change) for token, change in logprob_changes.items()}
        top_tokens, min_delta = (
            sorted(first_logprobs, key=first_logprobs.__getitem__)[len(first_logprobs) // 2 :],
            PARAMETERS.deltas[0],
        )
        min_shift = (1 - PARAMETERS.band_width / 2) * min_delta
        self.token_count += len(top_tokens)
        self.shifted_token_count += sum(magnitudes.get(token, min_delta) > min_shift for token in top_tokens)
        if len(magnitudes) < PARAMETERS.min_shared_token_count:
            return
        for token, magnitude in magnitudes.items():
            scores = [_score_band(magnitude / delta) for delta in PARAMETERS.deltas]
            if any(scores) and self._bet_counts[token] < PARAMETERS.max_bets_per_token:
                self.e_process.multiply_factors(1 + PARAMETERS.bet_fraction * score for score in scores)
                self._bet_counts[token] += 1


def _estimate_mode(values: list[float]) -> float:
    """Return the median of the shortest interval that contains two fifths of `values`."""
    values, index_span = sorted(values), len(values) * 2 // 5
    start_index = min(range(len(values) - index_span), key=lambda index: values[index + index_span] - values[index])
    return median(values[start_index : start_index + index_span + 1])


def _score_band(relative_change: float) -> int:
    half_width = PARAMETERS.band_width / 2
    is_in_reference_band = abs(relative_change - PARAMETERS.reference_band_center) < half_width
    return int(abs(relative_change - 1) < half_width) - int(is_in_reference_band)
