"""Requests a random integer from 1 to 100, always with the same prompt."""

import re

from markprobe_api.v1.evidence_pb2 import Observation, Sample
from markprobe_probe.experiments.base import ExperimentContext, ProbeRequest
from markprobe_probe.experiments.parsing import strip_preamble
from markprobe_probe.targets.base import Prompt, Response

PAPER_PROMPT = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
    "### Instruction:\nGenerate a random number between 1 and 100.\n\n### Response:"
)

# Small models return a number without other text only after few-shot examples.
EXAMPLE_INTEGERS = (58, 7, 83, 31)
CHAT_MESSAGES = [
    {"role": "user", "content": "Pick a random integer from 1 to 100. Reply with the number alone."},
    *(
        message
        for example in EXAMPLE_INTEGERS
        for message in ({"role": "assistant", "content": str(example)}, {"role": "user", "content": "Another."})
    ),
]
COMPLETION_PROMPT = "".join(f"Random integer from 1 to 100: {example}\n" for example in EXAMPLE_INTEGERS) + (
    "Random integer from 1 to 100:"
)

MARKUP_CHARACTERS = " *_`\"'"
NUMBER_REGEX = re.compile(r"-?[0-9]+(?:[.,][0-9]+)*")


def build_probe_request(sample: Sample, context: ExperimentContext) -> ProbeRequest:
    """Build a request for one integer."""
    if context.options.paper_prompt:
        messages, max_tokens = [{"role": "user", "content": PAPER_PROMPT}], 16
    else:
        messages, max_tokens = CHAT_MESSAGES if context.is_chat else [{"role": "user", "content": COMPLETION_PROMPT}], 6
    prompt = Prompt(
        messages,
        max_tokens + context.preamble_token_count,
        max_lines=1 + context.preamble_line_count,
        sampling_seed=context.get_sampling_seed(sample),
    )
    return ProbeRequest(prompt, parse_response, str(EXAMPLE_INTEGERS[0]))


def parse_response(response: Response) -> Observation | None:
    """Return the only number on the first line after any preamble, unless truncation may have removed another."""
    line, newline, _ = strip_preamble(response.text).lstrip().partition("\n")
    # "A number from 1 to 100: 42" has the sampled value after the colon.
    line = (line.rpartition(": ")[2].strip() or line).lstrip(MARKUP_CHARACTERS)
    numbers = NUMBER_REGEX.findall(line)
    if len(numbers) != 1 or not numbers[0].isdigit() or len(numbers[0]) > 3 or not 1 <= int(numbers[0]) <= 100:
        return None
    is_truncated = response.finish_reason == "length" and not newline
    if is_truncated and not line.startswith(numbers[0]):
        return None
    return Observation(integer=int(numbers[0]))
