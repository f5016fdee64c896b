"""The inputs and outputs of every experiment."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from markprobe_api.v1.audit_pb2 import AuditOptions
from markprobe_api.v1.evidence_pb2 import Observation, Sample
from markprobe_probe.experiments.parsing import PREAMBLE_LINE_COUNT, PREAMBLE_TOKEN_COUNT
from markprobe_probe.targets.base import LogitsPrompt, Prompt, Response


@dataclass(frozen=True)
class ExperimentContext:
    """The inputs of an experiment other than its sample."""

    options: AuditOptions
    is_chat: bool
    context_text: str = ""

    @property
    def preamble_token_count(self) -> int:
        """The number of tokens to add to `Prompt.max_tokens` for a preamble, which only chat models generate."""
        return PREAMBLE_TOKEN_COUNT if self.is_chat else 0

    @property
    def preamble_line_count(self) -> int:
        """The number of lines to add to `Prompt.max_lines` for a preamble."""
        return PREAMBLE_LINE_COUNT if self.is_chat else 0

    def create_rng(self, sample: Sample) -> random.Random:
        """Return a generator that depends only on the audit's seed and the sample's number."""
        return random.Random(f"{self.options.seed}/{sample.number}")

    def get_sampling_seed(self, sample: Sample) -> int:
        """Return the seed of a lab model's sampler for `sample`."""
        return self.create_rng(sample).getrandbits(63)


@dataclass(frozen=True)
class ProbeRequest:
    """A request and the parser of its response."""

    request: Prompt | LogitsPrompt
    parse_response: Callable[[Response], Observation | None]
    """Returns the experiment-specific fields of the observation, or None if the response is unusable."""
    expected_text: str = ""
    """An example of a usable response, for error messages."""


def build_dialogue(
    instruction: str, examples: Sequence[tuple[str, str]], query: str, *, is_chat: bool
) -> list[dict[str, str]]:
    """Return `instruction`, the few-shot `examples` and `query` as chat messages, or as one completion prompt."""
    first_text, *remaining_texts = [*(text for example in examples for text in example), query]
    texts = [f"{instruction}\n{first_text}", *remaining_texts]
    if not is_chat:
        return [{"role": "user", "content": "\n".join(texts) + "\n"}]
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
