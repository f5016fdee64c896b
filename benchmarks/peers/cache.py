"""The cache test of Gloaguen et al. (ICLR 2025), which compares choices after a new and after a repeated context.

The paper's schemes cache contexts across requests. The lab's schemes mask repeats only within a response, so the
published test would compare two samples of one distribution. Here an extra digit repeats the context in the response.
"""

from typing import NamedTuple

from scipy import stats

from benchmarks.peers.fruit_prompt import CONTEXT_WIDTH, DIGITS, record_fruit_choices, select_fruits
from benchmarks.peers.replay import PeerResult, RecordedStep, ReplaySampler, compute_cost
from markprobe_probe.lab.model import LabModel


class SampleSize(NamedTuple):
    """The number of responses in each of the two phases. The paper uses a `response_count` of 75."""

    response_count: int

    @property
    def request_count(self) -> int:
        return 2 * self.response_count


SAMPLE_SIZES = [SampleSize(count) for count in (5, 8, 10, 12, 15, 20, 25, 30, 40, 50, 75, 100, 150, 300)]


def record_logits(model: LabModel) -> list[list[RecordedStep]]:
    """Return, for each digit, a step with a new context and a step with a repeated context."""
    fruits, digit_counts = select_fruits(model, 2), (CONTEXT_WIDTH, CONTEXT_WIDTH + 1)
    return [
        record_fruit_choices(model, fruits, [f"I bought {digit * count}" for count in digit_counts]) for digit in DIGITS
    ]


def run_test(sampler: ReplaySampler, recording: list[list[RecordedStep]], sample_size: SampleSize) -> PeerResult:
    """Compare the two phases of a random digit with Fisher's exact test."""
    steps = recording[sampler.rng.integers(len(recording))]
    counts = sampler.sample_counts(steps, sample_size.response_count)
    return PeerResult(stats.fisher_exact(counts).pvalue, compute_cost(steps, sample_size.response_count))
