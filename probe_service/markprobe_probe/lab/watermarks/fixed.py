"""The fixed-sequence watermark of Kuditipudi et al. (2023), with exponential-minimum (Gumbel) sampling."""

from collections.abc import Sequence

from pydantic import Field

from markprobe_probe.lab.prng import NoiseFunction, derive_seed, make_seeded_noise
from markprobe_probe.lab.watermarks.base import DecodingStep, Watermark


class FixedSequence(Watermark):
    """The key expands to a cyclic sequence of `length` seeds. Each response starts at a random offset in it."""

    length: int = Field(default=256, ge=1)
    window: int = Field(default=0, ge=0, le=0)

    def get_positions(self, step: DecodingStep) -> list[int]:
        """Return each sequence's position in the key sequence, before reduction modulo `length`."""
        return [
            sequence.derive_seed("shift", is_per_response=True) + len(sequence.response) for sequence in step.sequences
        ]

    def derive_position_seeds(self, positions: Sequence[int]) -> list[int]:
        """Return the seeds at `positions` of the key sequence."""
        return [derive_seed("fixed", self.key, position % self.length) for position in positions]


class FixedGumbel(FixedSequence):
    """Each seed of the key sequence determines a Gumbel noise vector."""

    def make_noise(self, step: DecodingStep) -> NoiseFunction:
        return make_seeded_noise(self.derive_position_seeds(self.get_positions(step)))
