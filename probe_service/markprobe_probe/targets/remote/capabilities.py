"""Endpoint capabilities, inferred from responses and rejections. Each adjustment requires one retry."""

from dataclasses import dataclass, replace

from markprobe_probe.targets.remote.api import ApiRequest
from markprobe_probe.targets.remote.failures import ApiError

INITIAL_REASONING_BUDGET = 2048
MAX_REASONING_BUDGET = 32768
REDUCED_TOP_LOGPROBS = 5
"""The maximum `top_logprobs` of TGI and of OpenAI's Completions API."""

_LENGTH_ERROR_PATTERN = r"context (length|size|window)|max_?\w*tokens"
_LOGPROBS_RANGE_PATTERN = r"(logprobs|top_n_tokens).*(<=|less than|greater than|at most|between|range|maximum)"


@dataclass(frozen=True)
class EndpointCapabilities:
    """The request parameters that an endpoint is known to require or accept."""

    reasoning_budget: int = 0
    """Output tokens added for reasoning."""
    previous_reasoning_budget: int | None = None
    """The last `reasoning_budget` that the endpoint accepted."""
    max_reasoning_budget: int = MAX_REASONING_BUDGET
    max_top_logprobs: int = 20
    rejected_features: frozenset[str] = frozenset()

    def increase_reasoning_budget(self) -> "EndpointCapabilities":
        """Return a copy with a larger `reasoning_budget`, for use after reasoning has truncated the output."""
        reasoning_budget = min(max(INITIAL_REASONING_BUDGET, 4 * self.reasoning_budget), self.max_reasoning_budget)
        return (
            replace(self, reasoning_budget=reasoning_budget, previous_reasoning_budget=self.reasoning_budget)
            if reasoning_budget > self.reasoning_budget
            else self
        )

    def adapt_to_rejection(
        self, api_error: ApiError, request: ApiRequest, fallback_patterns: dict[str, str]
    ) -> "EndpointCapabilities":
        """Return a copy that avoids `api_error`, or `self` if no parameter added by the probe can have caused it."""
        if api_error.is_length_exceeded:
            return self.increase_reasoning_budget()
        matched_features = {name for name, pattern in fallback_patterns.items() if api_error.matches_pattern(pattern)}
        if matched_features - self.rejected_features:
            return replace(self, rejected_features=self.rejected_features | matched_features)
        if self.previous_reasoning_budget is not None and api_error.matches_pattern(_LENGTH_ERROR_PATTERN):
            reasoning_budget = max(
                self.previous_reasoning_budget,
                self.reasoning_budget // 2 if self.reasoning_budget > INITIAL_REASONING_BUDGET // 4 else 0,
            )
            return replace(self, reasoning_budget=reasoning_budget, max_reasoning_budget=reasoning_budget)
        # Some errors omit the rejected parameter. HTTP 403 without `logprob` in its body has another cause.
        if request.top_logprobs and (api_error.status != 403 or api_error.matches_pattern("logprob")):
            is_range_error = request.top_logprobs > REDUCED_TOP_LOGPROBS and api_error.matches_pattern(
                _LOGPROBS_RANGE_PATTERN
            )
            return replace(self, max_top_logprobs=REDUCED_TOP_LOGPROBS if is_range_error else 0)
        return self
