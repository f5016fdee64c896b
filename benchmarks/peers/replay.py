"""Records a model's next-token logits, and samples from them with the lab's sampler and watermarks."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import softmax

from markprobe_probe.lab import watermarks
from markprobe_probe.lab.model import LabModel
from markprobe_probe.lab.requests import LogitsRequest, SamplingParams
from markprobe_probe.lab.sampler import SamplerOutput, sample_next_tokens
from markprobe_probe.lab.watermarks.base import SequenceState, Watermark


class RecordedStep(NamedTuple):
    """One decoding step: the preceding tokens, and the logits of the candidates for the next token."""

    prompt: tuple[int, ...]
    response_prefix: tuple[int, ...]
    token_ids: NDArray[np.int64]
    logits: NDArray[np.float32]


class Cost(NamedTuple):
    """The requests and tokens that one run of a test uses."""

    request_count: float
    input_token_count: float
    output_token_count: float

    @property
    def total_token_count(self) -> float:
        return self.input_token_count + self.output_token_count


class PeerResult(NamedTuple):
    """The result of one run of a peer test."""

    p_value: float
    cost: Cost


def compute_cost(steps: Sequence[RecordedStep], response_count: int, sampled_token_count: int = 1) -> Cost:
    """Return the cost of `response_count` responses per step, each ending after `sampled_token_count` tokens."""
    input_token_count = sum(len(step.prompt) for step in steps)
    output_token_count = sum(len(step.response_prefix) + sampled_token_count for step in steps)
    return Cost(response_count * len(steps), response_count * input_token_count, response_count * output_token_count)


class ReplaySampler:
    """Samples recorded steps with one watermark and one temperature. The peer test also draws from `rng`."""

    def __init__(self, vocab_size: int, watermark_spec: str | None, seed: int, temperature: float = 1) -> None:
        self.rng = np.random.default_rng(seed)
        watermark = watermarks.parse_spec(watermark_spec)
        self._watermark = watermark and watermark.model_copy(update={"logprobs": "after"})
        self._vocab_size, self._sampling_params = vocab_size, SamplingParams(temperature=temperature)

    def create_sequences(self, steps: Sequence[RecordedStep]) -> list[SequenceState]:
        """Return one sequence per step, with the step's tokens and a new sampling seed."""
        seeds = self.rng.integers(2**63, size=len(steps)).tolist()
        return [
            SequenceState(step.prompt, list(step.response_prefix), self._sampling_params, self._watermark, seed)
            for step, seed in zip(steps, seeds, strict=True)
        ]

    def extend_sequences(self, sequences: Sequence[SequenceState], steps: Sequence[RecordedStep]) -> None:
        """Append to each sequence a token sampled from the logits of its step."""
        for sequence, token_id in zip(sequences, self._run_sampler(sequences, steps).tokens.tolist(), strict=True):
            sequence.response.append(token_id)

    def sample_counts(self, steps: Sequence[RecordedStep], response_count: int) -> NDArray[np.int64]:
        """Return each candidate's count in `response_count` responses, with shape [steps, candidates]."""
        if (probabilities := self._compute_probabilities(steps)) is not None:
            return self.rng.multinomial(response_count, probabilities)
        repeated_steps = [step for step in steps for _ in range(response_count)]
        sampled_ids = self._run_sampler(self.create_sequences(repeated_steps), repeated_steps).tokens.numpy()
        candidate_ids = np.array([step.token_ids for step in steps])
        return (sampled_ids.reshape(len(steps), response_count, 1) == candidate_ids[:, None]).sum(1)

    def _compute_probabilities(self, steps: Sequence[RecordedStep]) -> NDArray[np.float64] | None:
        """Return the sampling distribution [steps, candidates], or None if each response must run the sampler."""
        watermark, temperature = self._watermark, self._sampling_params.temperature
        if watermark is None:
            return softmax(np.array([step.logits for step in steps], "f8") / max(temperature, 1e-9), axis=1)
        has_keyed_noise = type(watermark).make_noise is not Watermark.make_noise
        if has_keyed_noise or temperature == 0 or min(watermark.token_fraction, watermark.response_fraction) < 1:
            return None
        logprobs = self._run_sampler(self.create_sequences(steps), steps, return_logprobs=True).logprobs
        assert logprobs is not None
        return softmax(logprobs.double().numpy(), axis=1)

    def _run_sampler(
        self, sequences: Sequence[SequenceState], steps: Sequence[RecordedStep], *, return_logprobs: bool = False
    ) -> SamplerOutput:
        logits = torch.from_numpy(np.array([step.logits for step in steps]))
        candidate_ids = torch.from_numpy(np.array([step.token_ids for step in steps]))
        return sample_next_tokens(logits, sequences, self._vocab_size, candidate_ids, return_logprobs=return_logprobs)


def record_steps(model: LabModel, examples: Iterable[tuple[str, str]], words: Sequence[str]) -> list[RecordedStep]:
    """Return a step for each (question, response prefix). Its candidates are the first tokens of `words`."""
    codec, (questions, response_prefixes) = model.codec, zip(*examples, strict=True)
    token_ids = np.array([codec.encode_text(f" {word}", add_special_tokens=False)[0] for word in words])
    if len(set(token_ids)) < len(words):
        raise ValueError(f"words must have distinct first tokens, got {', '.join(words)}.")
    prompts = [codec.encode_prompt([{"role": "user", "content": question}]).tokens for question in questions]
    results = model.compute_logits(
        [
            LogitsRequest(prefix=codec.decode_tokens(prompt), ending=prefix)
            for prompt, prefix in zip(prompts, response_prefixes, strict=True)
        ]
    )
    return [
        RecordedStep(prompt, codec.encode_text(prefix, add_special_tokens=False), token_ids, result.logits[token_ids])
        for prompt, prefix, result in zip(prompts, response_prefixes, results, strict=True)
    ]
