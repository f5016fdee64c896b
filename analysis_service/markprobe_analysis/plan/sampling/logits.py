"""Requests logit vectors, and builds the result of a green-list detection."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from markprobe_analysis.methods.amplify import LogitResiduals
from markprobe_analysis.methods.dip import compute_histogram
from markprobe_analysis.methods.green_list import GreenListResult
from markprobe_analysis.methods.precision import restore_banned_logits
from markprobe_analysis.plan.codes import Measure, ReasonCode
from markprobe_analysis.plan.parameters import LOGITS
from markprobe_analysis.plan.state import Reason, Stage, StageResult
from markprobe_api import tensors
from markprobe_api.results.report import Estimate, Scheme, TestResult
from markprobe_api.v1.evidence_pb2 import Logits, Sample

_VOCABULARY_HINT = "serve the whole vocabulary, or use --access text"
INSUFFICIENT_TOKENS_REASON = Reason(
    ReasonCode.PARTIAL_VOCABULARY, f"too few tokens had logits to compare; {_VOCABULARY_HINT}"
)
BANNED_TOKENS_REASON = Reason(
    ReasonCode.PARTIAL_VOCABULARY, f"many tokens had no logit, and they may be a red list; {_VOCABULARY_HINT}"
)


def request_logits(requests: Iterable[Logits]) -> Stage[list[NDArray[np.float32] | None]]:
    """Request one vector for each of `requests`, in one round. The result of a failed request is None."""
    observations = yield [Sample(logits=request) for request in requests]
    return [
        restore_banned_logits(tensors.decode_tensor(observation.logits)) if observation.HasField("logits") else None
        for observation in observations
    ]


def subsample_vocabulary(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return at most `max_token_count` evenly spaced logits."""
    return np.ascontiguousarray(logits[:: -(-len(logits) // LOGITS.max_token_count)])


def has_full_vocabulary(residuals: LogitResiduals) -> bool:
    """Return whether `min_vocabulary_fraction` of the tokens have logits, so the banned tokens are not a red list."""
    return residuals.vocabulary_fraction >= LOGITS.min_vocabulary_fraction


def serialize_histogram(values: NDArray[np.float64]) -> dict[str, Any]:
    """Return the histogram of `values` as it appears in `TestResult.details`."""
    counts, edges = compute_histogram(values)
    return {"low": float(edges[0]), "high": float(edges[-1]), "counts": counts.tolist()}


def build_green_list_result(test_result: TestResult, residuals: LogitResiduals, fit: GreenListResult) -> StageResult:
    """Set `test_result` to the outcome `found`, and return it with the scheme and the strength of `fit`."""
    # A bias that is added in half precision is rounded to a multiple of the rounding step.
    margin = residuals.rounding_step / 2
    low, high = max(fit.delta_interval[0] - margin, 0), fit.delta_interval[1] + margin
    scheme = Scheme(family="red_green", delta=fit.delta, delta_interval=(low, high))
    test_result.outcome, test_result.summary = "found", f"the logits contain a green list, with δ = {fit.delta:.2f}"
    if has_full_vocabulary(residuals):
        scheme.gamma, scheme.gamma_interval = fit.gamma, fit.gamma_interval
        test_result.summary += f" and γ = {fit.gamma:.2f}"
    test_result.details.update(delta=scheme.delta, gamma=scheme.gamma, histogram=serialize_histogram(residuals.values))
    strength = Estimate(value=fit.delta, low=low, high=high, measure=Measure.DELTA)
    return StageResult(test_result.name, test_result, scheme=scheme, strength=strength)


def add_context_width(result: StageResult, width: int) -> StageResult:
    """Return a copy of `result` whose scheme has the exact context width `width`."""
    width_fields = {"context_width": width, "context_width_interval": (width, width)}
    return replace(result, scheme=(result.scheme or Scheme()).model_copy(update=width_fields))
