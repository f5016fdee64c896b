"""Adapts the simulated model, which runs real watermark code, to `VendorServer`."""

import json
import random
from functools import cache

from markprobe_probe.targets.base import Prompt
from tests.support.simulation.model import SimulatedModel
from tests.support.simulation.synthetic import build_synthetic_recording
from tests.support.vendors.wire import ModelOutput, tokenize_text

WATERMARK = "gumbel:key=90210"


def create_engine(watermark=WATERMARK, *, should_skip_watermark=lambda call: False, reasoning_tokens=0, seed=0):
    """Return a model function that applies sampling fields, and `watermark` unless `should_skip_watermark(call)`."""
    rng = random.Random(seed)

    @cache
    def get_model(watermark_spec, **sampling_fields):
        return SimulatedModel(build_synthetic_recording(), watermark_spec, seed=seed, fields=sampling_fields)

    def handle_call(call):
        sampling_fields = {name: call.body[name] for name in ("temperature", "seed") if name in call.body}
        messages = [
            _unwrap_json_message(message) if call.output_format == "json" else message for message in call.messages
        ]
        prompt = Prompt(messages, call.max_tokens, call.top_logprobs, sampling_seed=rng.getrandbits(63))
        [response] = get_model(
            None if should_skip_watermark(call) else watermark, **sampling_fields
        ).generate_responses([prompt])
        # The simulator returns copied text as one token, which would make the reported usage too low.
        tokens = [
            (text, token.top_logprobs or [(text, 0)])
            for token in response.tokens
            for text in (
                [token.text] if token.top_logprobs else [subtoken for subtoken, _ in tokenize_text(token.text)]
            )
        ]
        return ModelOutput(response.text, reasoning_tokens=reasoning_tokens, tokens=tokens or None)

    return handle_call


def _unwrap_json_message(message):
    """Decode the JSON of an assistant `message`, because the model copies its format and the server adds the JSON."""
    lines = json.loads(message["content"])["lines"] if message["role"] == "assistant" else [message["content"]]
    return message | {"content": "\n".join(lines)}
