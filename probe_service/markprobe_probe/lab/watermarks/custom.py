"""A user-supplied `LogitsProcessor` as a watermark."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from markprobe_api.errors import TargetError
from markprobe_probe.lab.watermarks.base import DecodingStep, LogitBias

if TYPE_CHECKING:
    from torch import Tensor

ProcessorFactory = Callable[[], Callable[[Any, Any], Any]]
"""Returns a processor: a function from `input_ids` [1, length] and `scores` [1, vocab_size] to new scores."""


class CustomProcessor(LogitBias):
    """Creates one processor per sequence, so that processors may be stateful."""

    factory: ClassVar[ProcessorFactory]

    order: Literal["before", "after"] = "before"
    """`generate(logits_processor=...)` runs processors before temperature."""

    def apply_bias(self, scores: Tensor, step: DecodingStep) -> Tensor:
        token_ids = step.get_token_ids(scores)
        dense_scores = scores.new_full((len(scores), step.vocab_size), -math.inf).scatter_(1, token_ids, scores)
        for index, sequence in enumerate(step.sequences):
            try:
                if sequence.processor_state is None:
                    sequence.processor_state = type(self).factory()
                input_ids = token_ids.new_tensor([[*sequence.prompt, *sequence.response]])
                dense_scores[index, None] = sequence.processor_state(input_ids, dense_scores[index, None])
            except Exception as error:
                raise TargetError(f"The logits processor {type(self).__name__!r} failed: {error!r}.") from error
        return dense_scores.gather(1, token_ids)
