"""Fake targets, for tests of the services that do not depend on a verdict."""

import asyncio
import random
import time
import zlib
from dataclasses import dataclass, field

import numpy as np

from markprobe_api.v1.audit_pb2 import ACCESS_LOGITS
from markprobe_probe.targets.base import Response, Target

INTEGER_AUDIT_OPTIONS = {"tests": "rng-divergence", "seed": 1}
"""Options of an audit that requests exactly `samples` integers."""


def generate_integer(messages):
    return str(random.randint(1, 100))


def generate_integer_slowly(messages):
    time.sleep(0.02)
    return generate_integer(messages)


@dataclass
class FakeTarget(Target):
    """A deterministic target. `inject_fault(call_number)` may return an exception to raise or a response."""

    access: int = ACCESS_LOGITS
    vocabulary_size: int = 2_000
    max_integer: int = 100
    delay_seconds: float = 0
    inject_fault: object = None
    call_times: list = field(default_factory=list)
    """The `time.monotonic()` value at the start of each call."""
    response_count: int = 0
    cancelled_call_count: int = 0
    active_call_count: int = 0
    max_active_call_count: int = 0

    async def generate_responses(self, prompts):
        return await self.simulate_call(
            [Response(str(prompt.sampling_seed % self.max_integer + 1), "stop", 30, 2) for prompt in prompts]
        )

    async def compute_logits(self, prompts):
        seeds = [zlib.crc32((prompt.prefix + prompt.suffix).encode()) for prompt in prompts]
        logit_vectors = [
            np.random.default_rng(seed).standard_normal(self.vocabulary_size, np.float32) for seed in seeds
        ]
        return await self.simulate_call([Response(logits=vector, input_tokens=30) for vector in logit_vectors])

    async def simulate_call(self, responses):
        self.call_times.append(time.monotonic())
        fault_result = self.inject_fault and self.inject_fault(len(self.call_times))
        self.active_call_count += 1
        self.max_active_call_count = max(self.max_active_call_count, self.active_call_count)
        try:
            await asyncio.sleep(self.delay_seconds)
        except asyncio.CancelledError:
            self.cancelled_call_count += 1
            raise
        finally:
            self.active_call_count -= 1
        if isinstance(fault_result, Exception):
            raise fault_result
        self.response_count += len(responses)
        return [fault_result] * len(responses) if fault_result else responses


def install_target(monkeypatch, **fields):
    """Patch `open_target` to return one shared `FakeTarget(**fields)`, and return that target."""
    target = FakeTarget(**fields)

    async def open_target(settings):
        return target

    monkeypatch.setattr("markprobe_probe.arms.open_target", open_target)
    return target


def wait_until(predicate, timeout_seconds=20):
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)
