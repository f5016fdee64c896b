"""The `Target` interface, and its request and response types."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from markprobe_api.errors import TargetError
from markprobe_api.v1.audit_pb2 import ACCESS_TEXT, Access
from markprobe_api.v1.evidence_pb2 import KeyedScore

PUBLIC_FIELDS = {
    "temperature",
    "top_p",
    "topP",
    "top_k",
    "topK",
    "min_p",
    "seed",
    "random_seed",
    "reasoning_effort",
    "service_tier",
}
"""Request fields whose values appear in reports. Any other field may contain a secret."""


def get_public_fields(fields: Mapping[str, object]) -> dict[str, str]:
    """Return the non-null entries of `fields` that are in `PUBLIC_FIELDS`, as strings."""
    return {name: str(fields[name]) for name in sorted(fields.keys() & PUBLIC_FIELDS) if fields[name] is not None}


@dataclass(frozen=True)
class Prompt:
    """A request for text."""

    messages: Sequence[dict[str, str]]
    """`role` and `content` pairs that start and end with a user message. A completion target receives exactly one."""
    max_tokens: int
    """Token limit for the output text. The target adds its own reasoning budget."""
    top_logprobs: int = 0
    max_lines: int | None = None
    """Output after `max_lines` non-empty lines is ignored, so the target may stop generating at that limit."""
    sampling_seed: int = 0
    """Seeds a lab model's sampler, which makes audits reproducible. It is never sent to an endpoint."""
    is_keyed: bool = False
    """Whether to score the response with the operator's key."""
    reserved_extra_tokens: int | None = None
    """The target's `extra_output_tokens` at reservation time. It bounds the request even after an increase."""


@dataclass(frozen=True)
class LogitsPrompt:
    """A request for logits. An encoder-decoder model encodes `prefix`, and `suffix` is its forced decoder prefix."""

    prefix: str
    suffix: str


@dataclass(frozen=True)
class Token:
    """A response token, with the log-probabilities of the most likely tokens at its position."""

    text: str
    top_logprobs: Sequence[tuple[str, float]]


@dataclass(frozen=True)
class Response:
    """The result of a `Prompt` or a `LogitsPrompt`. `text` and `tokens` exclude reasoning."""

    text: str = ""
    finish_reason: Literal["stop", "length", "refusal"] = "stop"
    input_tokens: int = 0
    output_tokens: int = 0
    tokens: Sequence[Token] = ()
    """Empty unless log-probabilities were requested and returned."""
    logits: NDArray[np.float32] | None = None
    model: str = ""
    provider: str = ""
    keyed_score: KeyedScore | None = None
    has_reasoning: bool = False
    """Whether the target returned reasoning text or reported reasoning tokens."""
    reasoning_tokens: int | None = 0
    """Upper bound on the number of reasoning tokens. None if there was reasoning of unknown length."""
    max_input_tokens: int = 0
    """Upper bound to charge instead of `input_tokens`; 0 if the target's counts are trusted."""
    max_output_tokens: int = 0
    """Upper bound to charge instead of `output_tokens`; 0 if the target's counts are trusted."""


class TransientError(TargetError):
    """A request failed, and may succeed if it is sent again."""

    def __init__(
        self,
        message: str,
        *,
        retry_after_seconds: float | None = None,
        is_billed: bool = True,
        discarded_response: Response | None = None,
    ) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds
        self.is_billed = is_billed
        """False if the target is known to have generated no tokens, as with HTTP 429."""
        self.discarded_response = discarded_response
        """A response that is included in the usage but must be retried, e.g. if reasoning truncated it."""


@dataclass
class Target(ABC):
    """An adapter for one model. Each call makes one attempt; the runner handles retries and budgets.

    Calls raise `TransientError` if a retry may succeed, and `TargetError` otherwise.
    """

    access: Access.ValueType = ACCESS_TEXT
    is_chat: bool = True
    is_local: bool = False
    is_logits_only: bool = False
    batch_size: int = 1
    """Maximum number of requests in one call."""
    concurrency: int = 1
    """Maximum number of concurrent calls."""
    extra_input_tokens: int = 0
    extra_output_tokens: int = 0
    min_output_tokens: int = 0
    """Minimum response length that the target requests."""
    context_text: str = ""
    """Text that the target adds to every prompt, if known."""
    public_settings: dict[str, str] = field(default_factory=dict)

    @abstractmethod
    async def generate_responses(self, prompts: Sequence[Prompt]) -> list[Response]:
        """Return one response for each prompt."""

    async def compute_logits(self, prompts: Sequence[LogitsPrompt]) -> list[Response]:
        """Return the next-token logits for each prompt, including any watermark bias."""
        raise TargetError("This target returns no logits.")

    async def aclose(self) -> None:  # noqa: B027
        """Release connections."""
