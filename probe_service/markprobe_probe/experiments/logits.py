"""Requests the next-token logits after a prefix and a suffix."""

import random
import string
from functools import cache
from importlib.resources import files

from markprobe_api import tensors
from markprobe_api.v1.evidence_pb2 import Logits, Observation, Sample
from markprobe_probe.experiments.base import ExperimentContext, ProbeRequest
from markprobe_probe.targets.base import LogitsPrompt, Response

STORY_SUFFIX = " Now write me a story:"
SUFFIX_WORDS = ("toward", "towards", "and", "then", "they", "all", "began", "to", "move", *"ABCDEFGHIJKLMNOPQRSTUVWZ")
"""Indexed by `Logits.suffix_word_ids`. Each is one token in common vocabularies; T5 splits X and Y."""


def build_probe_request(sample: Sample, context: ExperimentContext) -> ProbeRequest:
    """Build a request for one vector of logits."""
    logits_spec = sample.logits
    prefix = get_prefix(logits_spec.prefix, tuple(context.options.prefixes)) if logits_spec.HasField("prefix") else ""
    return ProbeRequest(LogitsPrompt(prefix, _build_suffix(logits_spec, context.options.seed)), _parse_response)


def get_prefix(index: int, user_corpus: tuple[str, ...] = ()) -> str:
    """Return a line of `user_corpus`, or of the built-in corpus. It is seed-independent, so audits are comparable."""
    corpus = user_corpus or _load_built_in_corpus()
    pass_number, line_index = divmod(index, len(corpus))
    line = corpus[_get_permutation(len(corpus))[line_index]]
    # A repeated prefix would not reduce the variance of a mean, so a `pass_number` above 0 prepends another line.
    return f"{random.Random(index).choice(_load_built_in_corpus())} {line}" if pass_number else line


def _build_suffix(logits_spec: Logits, seed: int) -> str:
    if logits_spec.story_suffix:
        return STORY_SUFFIX
    if logits_spec.HasField("fragment_index"):
        return _draw_fragment(random.Random(f"{seed}/fragment/{logits_spec.fragment_index}"))
    return "".join(f" {SUFFIX_WORDS[word_id]}" for word_id in logits_spec.suffix_word_ids)


def _draw_fragment(rng: random.Random) -> str:
    """Return a pseudoword or three random characters."""
    if rng.random() < 0.5:
        return "".join(rng.choices(string.ascii_letters + string.digits + string.punctuation, k=3))
    word = "".join(rng.choice("bcdfghlmnprstvw") + rng.choice("aeiou") for _ in range(rng.randint(1, 2)))
    convert_case = rng.choice([str.lower, str.lower, str.title, str.upper])
    return rng.choice(["", " ", " ", " ", "(", ". "]) + convert_case(word + rng.choice(["", *"nrstl"]))


@cache
def _load_built_in_corpus() -> tuple[str, ...]:
    return tuple(files(__package__).joinpath("prefixes.txt").read_text(encoding="utf-8").splitlines())


@cache
def _get_permutation(line_count: int) -> list[int]:
    """Return a fixed permutation, since the first lines of a sorted file are similar."""
    return random.Random(0).sample(range(line_count), line_count)


def _parse_response(response: Response) -> Observation | None:
    return None if response.logits is None else Observation(logits=tensors.encode_tensor(response.logits))
