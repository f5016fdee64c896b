"""Requests a list of unconstrained words, so that equal responses imply the same random number sequence."""

from markprobe_api.v1.evidence_pb2 import Observation, Sample
from markprobe_probe.experiments.base import ExperimentContext, ProbeRequest, build_dialogue
from markprobe_probe.experiments.parsing import parse_words
from markprobe_probe.targets.base import Prompt, Response

INSTRUCTION = "Write twelve unrelated nouns on one line."
EXAMPLE_RESPONSE = "river candle tiger engine garden violin onion hammer cloud mirror castle jacket"
MAX_WORD_COUNT = 24
MAX_WORD_LENGTH = 100


def build_probe_request(sample: Sample, context: ExperimentContext) -> ProbeRequest:
    """Build a request for one word list.

    The nonce is at the start, where it bypasses a response cache and has little effect on the logits.
    """
    messages = build_dialogue(
        f"Request {sample.openings.nonce}.", [(INSTRUCTION, EXAMPLE_RESPONSE)], INSTRUCTION, is_chat=context.is_chat
    )
    prompt = Prompt(
        messages,
        max_tokens=MAX_WORD_COUNT + context.preamble_token_count,
        sampling_seed=context.get_sampling_seed(sample),
    )
    return ProbeRequest(prompt, _parse_response, EXAMPLE_RESPONSE)


def _parse_response(response: Response) -> Observation | None:
    words = [word[:MAX_WORD_LENGTH] for word in parse_words(response.text)[:MAX_WORD_COUNT]]
    return Observation(words=words) if words else None
