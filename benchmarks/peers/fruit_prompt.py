"""The prompt of the red-green and cache tests: copy a prefix that ends in digits, then choose a fruit."""

import random
from collections.abc import Sequence

from scipy.special import softmax

from benchmarks.peers.replay import RecordedStep, record_steps
from markprobe_probe.lab.model import LabModel

PROMPT_TEMPLATE = "Pick one of these at random: {0}. Finish the sentence with it, in this form: {1} lemons."
FRUITS = ("apples", "pears", "plums", "figs", "dates", "grapes", "melons", "bananas", "oranges", "peaches", "cherries")
DIGITS = "123456789"
CONTEXT_WIDTH = 4
"""The watermark's context width. With one more digit the context repeats, and masking disables the watermark."""
CANDIDATE_LIST_COUNT = 20


def record_fruit_choices(model: LabModel, fruits: Sequence[str], prefixes: Sequence[str]) -> list[RecordedStep]:
    """Return the logits of `fruits` after each response prefix."""
    examples = [(PROMPT_TEMPLATE.format(", ".join(fruits), prefix), prefix) for prefix in prefixes]
    return record_steps(model, examples, fruits)


def select_fruits(model: LabModel, fruit_count: int) -> list[str]:
    """Return the candidate list with the lowest maximum probability. Both tests require a near-uniform choice."""

    def compute_max_probability(fruits: list[str]) -> float:
        (step,) = record_fruit_choices(model, fruits, ["I bought " + "5" * CONTEXT_WIDTH])
        return softmax(step.logits).max()

    rng = random.Random(0)
    return min((rng.sample(FRUITS, fruit_count) for _ in range(CANDIDATE_LIST_COUNT)), key=compute_max_probability)
