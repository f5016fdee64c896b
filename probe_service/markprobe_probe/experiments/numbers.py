"""Requests a sentence that ends in a multi-digit number, and records the log-probabilities after it.

The last digit of such a number has almost no effect on the logits, but is part of every hashed context.
"""

from markprobe_api.v1.evidence_pb2 import Observation, Sample
from markprobe_probe.experiments.base import ExperimentContext, ProbeRequest, build_dialogue
from markprobe_probe.experiments.logprobs import TOP_LOGPROB_COUNT, find_token_after, get_candidates
from markprobe_probe.targets.base import Prompt, Response

INSTRUCTION = "Repeat each sentence and finish it."
FEW_SHOT_EXAMPLES = (
    ("The train left at noon", "The train left at noon and never came back."),
    ("We all went", "We all went home early."),
    ("It rained for 10", "It rained for 10 days."),
)
SENTENCES = (
    "The old map from 176",
    "We waited in room 241",
    "The parcel weighs 14.6",
    "In the year 187",
    "He drove a rusty 197",
    "Her letter of 184",
    "The library has lost 1,92",
    "The mill burned down in 168",
    "The survey covered 3,28",
    "She was born in 173",
)


def build_probe_request(sample: Sample, context: ExperimentContext) -> ProbeRequest:
    """Build a request for one sentence."""
    sentence = f"{SENTENCES[sample.numbers.sentence % len(SENTENCES)]}{sample.numbers.digit}"
    messages = build_dialogue(INSTRUCTION, FEW_SHOT_EXAMPLES, sentence, is_chat=context.is_chat)

    def parse_response(response: Response) -> Observation | None:
        token_match = find_token_after(sentence, response)
        candidates = get_candidates(token_match[0], "") if token_match else []
        return Observation(followers=candidates) if candidates else None

    max_tokens, max_lines = 14 + context.preamble_token_count, 1 + context.preamble_line_count
    prompt = Prompt(
        messages, max_tokens, TOP_LOGPROB_COUNT, max_lines=max_lines, sampling_seed=context.get_sampling_seed(sample)
    )
    return ProbeRequest(prompt, parse_response, f"{sentence} …")
