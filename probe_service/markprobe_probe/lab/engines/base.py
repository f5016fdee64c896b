"""The interface between the decoding loop and an inference engine."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

Tokens = tuple[int, ...]
CancellationCheck = Callable[[], None]
"""Raises `CancelledError` if the call was cancelled. Engines call it frequently."""


class ModelInput(NamedTuple):
    """A tokenized prompt."""

    tokens: Tokens
    encoder_tokens: Tokens = ()
    """The encoder's input. Empty for a decoder-only model."""

    @property
    def length(self) -> int:
        """The number of input tokens as in the `usage` field of an API response."""
        return len(self.tokens) + len(self.encoder_tokens)


class BranchExtension(NamedTuple):
    """Defines a new branch as a parent branch plus one token."""

    parent_index: int
    accepted_draft_count: int
    """The number of the parent's draft tokens that are accepted. The remaining draft tokens are discarded."""
    token: int
    draft_tokens: Tokens = ()
    """Speculative tokens after `token`."""


class BranchBatch(Protocol):
    """Distinct token sequences (branches) that are decoded as one batch."""

    supports_draft_tokens: bool
    logits: Tensor
    """[rows, vocabulary]: per branch, the logits after its last token and then after each of its draft tokens."""

    def apply_extensions(self, extensions: Sequence[BranchExtension]) -> None:
        """Replace the branches with `extensions`. A branch may be the parent of any number of extensions."""


class Engine(Protocol):
    """Runs a model's forward passes."""

    def split_batches(self, inputs: Sequence[ModelInput], decode_length: int) -> Iterator[list[int]]:
        """Partition the indices of `inputs` into batches that fit in memory with `decode_length` more tokens each."""

    def prefill_prompts(
        self,
        inputs: Sequence[ModelInput],
        max_branch_count: int,
        decode_length: int,
        check_cancelled: CancellationCheck,
    ) -> BranchBatch:
        """Evaluate distinct `inputs`, and reserve `decode_length` tokens for each of `max_branch_count` branches."""
