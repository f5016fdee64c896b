"""Request and result types of a lab model. They do not import torch, and all but `LogitsResult` serialize to JSON.

Each request contains its watermark and sampling settings, so one batch can combine different settings.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from markprobe_api.errors import UsageError


class StrictModel(BaseModel):
    """An immutable model that rejects unknown fields and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class SamplingParams(StrictModel):
    """Sampling parameters. The defaults sample from the model's unmodified distribution."""

    temperature: float = Field(default=1, ge=0, le=1000)
    """A temperature of 0 selects greedy decoding."""
    top_k: int = Field(default=0, ge=-1)
    """The values 0 and -1 disable top-k truncation."""
    top_p: float = Field(default=1, gt=0, le=1)
    min_p: float = Field(default=0, ge=0, le=1)
    repetition_penalty: float = Field(default=1, ge=0.001, le=1000)
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-1000, le=1000)]] = {}
    seed: int | None = None
    """Overrides the request's `noise`, so that every response uses the same random numbers at each position."""
    watermarking: bool = True

    def __hash__(self) -> int:
        return hash((self.temperature, self.top_k, self.top_p, self.seed))


class TextRequest(StrictModel):
    """A text generation request. The field names are the JSON keys of Triton's `text_request`."""

    messages: list[dict[str, str]] = Field(min_length=1)
    """Each message has a `role` and a `content`."""
    max_tokens: int = Field(ge=1)
    top_logprobs: int = Field(default=0, ge=0, le=1024)
    max_lines: int | None = Field(default=None, ge=1)
    """Generation stops after this many complete non-empty lines."""
    noise: int = 0
    """The sampling seed of this request."""
    sampling: SamplingParams = SamplingParams()
    watermark: str | None = None


class LogitsRequest(StrictModel):
    """A request for the next-token logits. The field names are the JSON keys of Triton's `logits_request`."""

    prefix: str
    ending: str
    """The suffix, which is tokenized separately from `prefix`."""
    watermark: str | None = None


class TextResult(StrictModel):
    """A generated response."""

    text: str
    finish: Literal["stop", "length"]
    input_tokens: int
    output_tokens: int
    tokens: list[tuple[str, list[tuple[str, float]]]] = []
    """Each token's text with the top log-probabilities at its position, if `top_logprobs` > 0."""


@dataclass(frozen=True)
class LogitsResult:
    """Next-token logits, after any watermark's bias."""

    logits: NDArray[np.float32]
    input_tokens: int


class ModelInfo(StrictModel):
    """Model metadata that a target reads before its first request."""

    name: str
    chat: bool
    context_text: str = ""
    """The text that the chat template adds to every prompt."""


class RuntimeInfo(StrictModel):
    """The dtype and the device that a model runs with."""

    dtype: str
    device: str = ""
    """`cpu` or `cuda`; empty if a Triton server does not report it."""
    device_name: str = ""
    """The product name of a GPU."""


SettingsT = TypeVar("SettingsT", bound=StrictModel)


def validate_settings(model_class: type[SettingsT], fields: dict[str, Any], subject: str) -> SettingsT:
    """Validate `fields`. Raises `UsageError` that names `subject` and the first invalid field."""
    try:
        return model_class.model_validate(fields)
    except ValidationError as error:
        first_error = error.errors()[0]
        if first_error["type"] == "extra_forbidden":
            field_names = ", ".join(model_class.model_fields)
            raise UsageError(
                f"{subject} has no setting {first_error['loc'][0]!r}; valid settings are {field_names}."
            ) from None
        field_label = f" {first_error['loc'][0]}" if first_error["loc"] else " setting"
        message = first_error["msg"].removeprefix("Value error, ")
        raise UsageError(f"{subject} has an invalid{field_label}: {message[0].lower()}{message[1:]}.") from None
