"""Runs one peer test on one model, and selects its sample size on tuning keys."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

from benchmarks.peers.replay import PeerResult, ReplaySampler

TARGET_POWER, MIN_POWER = 0.9, 0.5
MIN_FALSE_ALARM_RATE_LIMIT = 0.02
"""A size's false-alarm rate may reach the maximum of 2α and this rate. 100 seeds cannot verify a lower rate."""


class SizeSelection(NamedTuple):
    """A peer's `SampleSize`, and whether it reached `TARGET_POWER` on the tuning keys."""

    sample_size: Any
    has_target_power: bool


def add_key(watermark: str | None, key: int) -> str | None:
    """Return the spec `watermark` with the option `key`, or None if `watermark` is None."""
    return watermark and f"{watermark}{',' if ':' in watermark else ':'}key={key}"


@dataclass
class PeerStudy:
    """One peer on one model. Tuning estimates power on `tuning_keys`, and false alarms on `null_seeds`."""

    peer: ModuleType
    recording: Any
    vocab_size: int
    tuning_keys: Sequence[int] = range(1, 31)
    null_seeds: Sequence[int] = range(1001, 1101)
    _results: dict[tuple, PeerResult] = field(default_factory=dict)

    def run_trial(self, sample_size: tuple, watermark: str | None, key: int, temperature: float = 1) -> PeerResult:
        """Run the test once, with `key` as both the watermark's key and the seed. Results are cached."""
        cache_key = sample_size, watermark, key, temperature
        if cache_key not in self._results:
            sampler = ReplaySampler(self.vocab_size, add_key(watermark, key), key, temperature)
            self._results[cache_key] = self.peer.run_test(sampler, self.recording, sample_size)
        return self._results[cache_key]

    def select_size(self, watermark: str, alpha: float) -> SizeSelection | None:
        """Select among the sizes within the false-alarm limit.

        Returns the size with the fewest requests that reaches `TARGET_POWER`. Otherwise, returns the size with the
        highest estimated power, or None if that power is below `MIN_POWER`.
        """
        power_by_size = {}
        for sample_size in sorted(
            self.peer.SAMPLE_SIZES, key=lambda sample_size: (sample_size.request_count, sample_size)
        ):
            power_by_size[sample_size] = self._estimate_power(sample_size, watermark, alpha)
            if power_by_size[sample_size] >= TARGET_POWER and self._is_within_false_alarm_limit(sample_size, alpha):
                return SizeSelection(sample_size, has_target_power=True)
        for sample_size in sorted(power_by_size, key=lambda sample_size: -power_by_size[sample_size]):
            if power_by_size[sample_size] >= MIN_POWER and self._is_within_false_alarm_limit(sample_size, alpha):
                return SizeSelection(sample_size, has_target_power=False)
        return None

    def _estimate_power(self, sample_size: tuple, watermark: str, alpha: float) -> float:
        """Return the detection rate, stopping as soon as `TARGET_POWER` is unreachable."""
        false_negative_count = trial_count = 0
        for key in self.tuning_keys:
            trial_count += 1
            false_negative_count += self.run_trial(sample_size, watermark, key).p_value > alpha
            if (len(self.tuning_keys) - false_negative_count) / len(self.tuning_keys) < TARGET_POWER:
                break
        return (trial_count - false_negative_count) / trial_count

    def _is_within_false_alarm_limit(self, sample_size: tuple, alpha: float) -> bool:
        """Return whether the false-alarm rate at temperature 1 is within the limit for `alpha`."""
        false_alarm_count, max_false_alarm_count = 0, max(2 * alpha, MIN_FALSE_ALARM_RATE_LIMIT) * len(self.null_seeds)
        for seed in self.null_seeds:
            false_alarm_count += self.run_trial(sample_size, None, seed).p_value <= alpha
            if false_alarm_count > max_false_alarm_count:
                return False
        return True
