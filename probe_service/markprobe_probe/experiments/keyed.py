"""Requests a prose response of up to `MAX_TOKENS` tokens, which the probe scores with the operator's key."""

from markprobe_api.v1.evidence_pb2 import Observation, Sample
from markprobe_probe.experiments.base import ExperimentContext, ProbeRequest
from markprobe_probe.targets.base import Prompt, Response

MAX_TOKENS = 256

# Each context is scored only once, so the prompts are dissimilar and open-ended.
GENRES = ("short story", "letter to a friend", "travel diary", "magazine column", "speech", "memoir")
STORY_CHARACTERS = (
    *("a beekeeper", "an astronomer", "a night nurse", "a ferry pilot", "a pastry cook", "a retired judge"),
    *("a violin maker", "a football coach", "a geologist", "a programmer", "a shepherd", "an art thief"),
)
LOCATIONS = (
    *("a mountain village", "a crowded market", "an Arctic station", "a desert railway", "an old library"),
    *("a flooded city", "a rain forest", "a travelling circus", "a space port", "a small island", "a steel mill"),
)


def build_probe_request(sample: Sample, context: ExperimentContext) -> ProbeRequest:
    """Build a prompt for about 200 words of prose."""
    rng = context.create_rng(sample)
    subject = f"{rng.choice(GENRES)} about {rng.choice(STORY_CHARACTERS)} in {rng.choice(LOCATIONS)}"
    prompt_text = (
        f"Write a {subject}, in about 200 words." if context.is_chat else f"Here is a long {subject}.\n\nIt began"
    )
    return ProbeRequest(
        Prompt(
            [{"role": "user", "content": prompt_text}],
            MAX_TOKENS,
            sampling_seed=context.get_sampling_seed(sample),
            is_keyed=True,
        ),
        _parse_response,
    )


def _parse_response(response: Response) -> Observation | None:
    """Return the keyed score as an observation, or None if the response has no score or no text."""
    return (
        Observation(keyed=response.keyed_score) if response.keyed_score is not None and response.text.strip() else None
    )
