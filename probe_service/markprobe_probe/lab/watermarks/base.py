"""The inputs of a watermark, and its three hooks into sampling.

Specs are validated where torch is not installed, so the modules of this package import it only inside functions.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field

from markprobe_probe.lab.prng import NoiseFunction, derive_seed, draw_uniform, generate_uniforms
from markprobe_probe.lab.requests import SamplingParams, StrictModel
from markprobe_probe.lab.transfers import copy_to_device

if TYPE_CHECKING:
    from torch import Tensor

Context = tuple[int, ...]

MAX_CONTEXT_WIDTH = 64
CPU_CHUNK_SIZE = 2**16
"""The number of tokens hashed per tensor operation on a CPU, so that the intermediate results stay in cache."""


@dataclass(slots=True)
class SequenceState:
    """The tokens and sampling settings of one sequence during generation."""

    prompt: Sequence[int]
    """The prompt's token ids. For an encoder-decoder model, only the decoder's start token."""
    response: list[int]
    sampling: SamplingParams
    watermark: Watermark | None
    sampling_seed: int
    processor_state: Any = field(default=None, repr=False)
    """The `LogitsProcessor` instance of a `CustomProcessor` watermark."""

    def derive_seed(self, label: str, *, is_per_response: bool = False) -> int:
        """Return a key-independent seed for the current position, or for the whole response if `is_per_response`."""
        seed_source = self.sampling_seed if self.sampling.seed is None else f"pinned {self.sampling.seed}"
        return derive_seed(label, seed_source, -1 if is_per_response else len(self.response))


@dataclass(frozen=True)
class DecodingStep:
    """The next-token position of a batch of sequences with equal sampling and watermark settings."""

    sequences: Sequence[SequenceState]
    contexts: Sequence[Context]
    vocab_size: int
    candidate_ids: Tensor | None = None
    """[sequences, k]: the token id of each score. None if the scores cover the whole vocabulary."""

    @property
    def dense_column_count(self) -> int | None:
        """`vocab_size` if column i of the scores is token i, else None."""
        return self.vocab_size if self.candidate_ids is None else None

    def get_token_ids(self, scores: Tensor) -> Tensor:
        """Return the token id of each element of `scores`."""
        import torch

        if self.candidate_ids is not None:
            return self.candidate_ids
        return torch.arange(self.vocab_size, device=scores.device).expand_as(scores)

    def generate_token_uniforms(self, scores: Tensor, seeds: Sequence[int]) -> Tensor:
        """Return a uniform variate for each element of `scores`, determined by its row's seed and its token id."""
        import torch

        token_ids = self.get_token_ids(scores)
        seed_column = copy_to_device(seeds, scores.device)[:, None]
        row_count = max(1, CPU_CHUNK_SIZE // scores.shape[1]) if scores.is_cpu else len(scores)
        return torch.cat(list(map(generate_uniforms, seed_column.split(row_count), token_ids.split(row_count))))


class Watermark(StrictModel):
    """The options common to all schemes. A scheme overrides one of `apply_bias`, `reweight_logits` and `make_noise`."""

    padding_id: ClassVar[int] = -1
    """The token id that left-pads a context shorter than `context_width`."""

    key: int = Field(default=15485863, ge=0, lt=2**64, repr=False)
    window: int = Field(default=4, ge=1, le=MAX_CONTEXT_WIDTH)
    """The context width in tokens. The field names are the option names of a watermark spec."""
    hash_prompt: bool = False
    skip: int = Field(default=0, ge=0)
    """The number of unwatermarked tokens at the start of a response."""
    mask: Literal["none", "reply", "all"] = "reply"
    """Repeated-context masking: `reply` searches the response for an earlier occurrence, and `all` also the prompt."""
    logprobs: Literal["before", "after"] = "before"
    token_fraction: float = Field(default=1, ge=0, le=1)
    """The probability that a token is watermarked, drawn independently of the key and the context."""
    response_fraction: float = Field(default=1, ge=0, le=1)
    """The probability that a response is watermarked."""

    @property
    def context_width(self) -> int:
        """The number of preceding tokens that are hashed."""
        return self.window

    def apply_bias(self, scores: Tensor, step: DecodingStep) -> Tensor:
        """Return biased logits. This is the only hook that affects greedy decoding and requests for logits."""
        return scores

    @property
    def applies_bias_first(self) -> bool:
        """Whether `apply_bias` runs before temperature and truncation."""
        return False

    def reweight_logits(self, scores: Tensor, step: DecodingStep) -> Tensor:
        """Return the logits of a distribution derived from `scores` after temperature and truncation."""
        return scores

    def make_noise(self, step: DecodingStep) -> NoiseFunction | None:
        """Return the uniform variates for Gumbel-max sampling, or None to use the sampler's default."""
        return None

    def derive_context_seeds(self, label: str, contexts: Sequence[Context]) -> list[int]:
        """Hash the key with each context. Different values of `label` give independent seeds."""
        return [derive_seed(label, self.key, *context) for context in contexts]

    def get_last_tokens(self, tokens: Sequence[int]) -> Context:
        """Return the last `context_width` of `tokens`, left-padded with `padding_id`."""
        suffix = tuple(tokens[max(0, len(tokens) - self.context_width) :])
        return (self.padding_id,) * (self.context_width - len(suffix)) + suffix

    def get_context(self, sequence: SequenceState) -> Context | None:
        """Return the hashed context of the sequence's next token, or None if that token is unwatermarked."""
        if len(sequence.response) < self.skip or self._is_token_skipped(sequence):
            return None
        preceding_tokens = [*self.get_last_tokens(sequence.prompt if self.hash_prompt else ()), *sequence.response]
        context = self.get_last_tokens(preceding_tokens)
        if self.mask == "none" or not context:
            return context
        is_repeated = _has_earlier_occurrence(context, preceding_tokens) or (
            self.mask == "all" and _has_earlier_occurrence(context, [*sequence.prompt, *sequence.response])
        )
        return None if is_repeated else context

    def _is_token_skipped(self, sequence: SequenceState) -> bool:
        """Return whether `token_fraction` or `response_fraction` leaves the next token unwatermarked."""
        return any(
            fraction < 1 and draw_uniform(sequence.derive_seed("dilution", is_per_response=is_per_response)) >= fraction
            for fraction, is_per_response in ((self.token_fraction, False), (self.response_fraction, True))
        )


def _has_earlier_occurrence(context: Context, tokens: list[int]) -> bool:
    """Return whether `context` occurs in `tokens` before at least one more token."""
    start_index = -1
    for _ in range(tokens[: -len(context)].count(context[0])):
        start_index = tokens.index(context[0], start_index + 1)
        if tuple(tokens[start_index : start_index + len(context)]) == context:
            return True
    return False


class LogitBias(Watermark):
    """A watermark that adds a bias to the logits. By default it hashes the prompt and masks no context."""

    hash_prompt: bool = True
    mask: Literal["none", "reply", "all"] = "none"
    order: Literal["before", "after"] = "after"
    """Whether the bias applies `before` temperature, as in TGI, or `after` truncation, as in transformers."""

    @property
    def applies_bias_first(self) -> bool:
        return self.order == "before"
