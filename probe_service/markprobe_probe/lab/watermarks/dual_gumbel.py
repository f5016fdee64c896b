"""The Gumbel watermark with two keys, of which one is selected at random for each token."""

import hashlib
from typing import Literal

from pydantic import Field

from markprobe_probe.lab.prng import NoiseFunction, draw_uniform
from markprobe_probe.lab.watermarks.base import DecodingStep, Watermark
from markprobe_probe.lab.watermarks.gumbel import make_philox_noise


class DualGumbel(Watermark):
    """The defaults are vLLM's. `coin=window,share=0.5` gives SGLang's distribution, with a different hash."""

    share: float = Field(default=0.1, ge=0, le=1)
    """The probability that key B is selected for a token."""
    coin: Literal["fresh", "window"] = "fresh"
    """Whether the key is selected independently for each token, or by a keyed hash of the context."""

    def make_noise(self, step: DecodingStep) -> NoiseFunction:
        if self.coin == "fresh":
            uniforms = [draw_uniform(sequence.derive_seed("coin")) for sequence in step.sequences]
        else:
            uniforms = [draw_uniform(self.key, *context) for context in step.contexts]
        key_a, key_b = derive_key_pair(self.key)
        keys = [key_b if uniform < self.share else key_a for uniform in uniforms]
        return make_philox_noise(keys, step.contexts, step.dense_column_count)


def derive_key_pair(key: int) -> list[int]:
    """Derive keys A and B from `key`, as vLLM does."""
    digests = (hashlib.sha256(domain + key.to_bytes(8)).digest() for domain in (b"key_a", b"key_b"))
    return [int.from_bytes(digest[:8]) for digest in digests]
