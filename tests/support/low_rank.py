"""A fast synthetic logit model: a fixed bias for each token, plus a low-rank term that depends on the context."""

import itertools
import zlib
from dataclasses import dataclass
from functools import cache

import numpy as np

from markprobe_probe.targets.base import Response
from tests.support.audit import run_audit

HIDDEN_SIZE = 150


def _create_rng(*seed_parts):
    return np.random.default_rng(zlib.crc32(repr(seed_parts).encode()))


@cache
def _create_output_layer(name, vocabulary_size):
    rng = _create_rng(name)
    token_biases = 3 * rng.standard_normal(vocabulary_size, np.float32)
    return token_biases, rng.standard_normal((vocabulary_size, HIDDEN_SIZE), np.float32)


@dataclass
class LowRankModel:
    """Maps a context to logits. Each word is one token; a `context_width` of 0 gives a fixed green list."""

    delta: float = 0
    gamma: float = 0.25
    key: int = 0
    context_width: int = 1
    uses_min_hash: bool = False
    name: str = "one"
    vocabulary_size: int = 12_000
    transform_logits: object = np.asarray

    def __call__(self, text):
        words = text.split()
        token_biases, output_weights = _create_output_layer(self.name, self.vocabulary_size)
        hidden_state = 0.1 * _create_rng(words[-1]).normal(size=HIDDEN_SIZE)
        hidden_state += 0.1 * _create_rng(words).normal(size=HIDDEN_SIZE)
        hidden_state += _create_rng(words[:2]).normal(size=HIDDEN_SIZE) / np.arange(1, HIDDEN_SIZE + 1) * 8
        hashed_words = words[len(words) - self.context_width :] if self.context_width else []
        if self.uses_min_hash:
            hashed_words = min(hashed_words, key=lambda word: _create_rng(self.key, word, "rank").random())
        is_green = _create_rng(self.key, hashed_words).random(self.vocabulary_size) < self.gamma
        logits = (
            token_biases * _create_rng(words[:2]).uniform(0.8, 1.2)
            + output_weights @ (hidden_state / HIDDEN_SIZE**0.5).astype(np.float32)
            + self.delta * is_green
        )
        return np.asarray(self.transform_logits(logits.astype(np.float32)), np.float32)


def audit_logits(model, tests="paired-dip", baseline=None, is_failing_request=lambda sample_number: False, **options):
    """Audit `model`. The request with sample number n fails if `is_failing_request(n)`."""
    sample_numbers = itertools.count()

    def generate_responses(prompts):
        return [
            None if is_failing_request(next(sample_numbers)) else Response(logits=model(prompt.prefix + prompt.suffix))
            for prompt in prompts
        ]

    return run_audit(
        generate_responses, "logits", baseline, is_chat=False, tests=tests.split(","), **{"seed": 1, **options}
    )
