"""Distinguishes a server that crashes on `logprobs` from a server that is unavailable."""

from dataclasses import dataclass

ERROR_COUNT_BEFORE_CONTROL_REQUEST = 3
"""The error count that triggers the control request. It must be less than `retries.MAX_INITIAL_ATTEMPTS`."""
ERROR_COUNT_AFTER_CONTROL_REQUEST = 2
"""The error count after the control request that disables `logprobs`. The recurrence excludes a temporary outage."""


@dataclass
class LogprobsFallback:
    """After repeated server errors with `logprobs`, schedules one control request without them.

    `logprobs` are omitted permanently only if that request succeeds and the errors then recur. One success with
    `logprobs` disables the fallback.
    """

    _error_count: int = 0
    _has_control_request_succeeded: bool = False
    _has_logprobs_request_succeeded: bool = False

    @property
    def should_omit_logprobs(self) -> bool:
        """Whether the next request must be sent without `logprobs`."""
        threshold = (
            ERROR_COUNT_AFTER_CONTROL_REQUEST
            if self._has_control_request_succeeded
            else ERROR_COUNT_BEFORE_CONTROL_REQUEST
        )
        return self._error_count >= threshold and not self._has_logprobs_request_succeeded

    def record_success(self, *, has_logprobs: bool) -> None:
        """Record a successful response."""
        if has_logprobs:
            self._has_logprobs_request_succeeded = True
        elif self.should_omit_logprobs and not self._has_control_request_succeeded:
            self._has_control_request_succeeded, self._error_count = True, 0

    def record_server_error(self, *, has_logprobs: bool) -> None:
        """Record an HTTP 5xx that does not signal overload."""
        if has_logprobs:
            self._error_count += 1
        elif not self._has_control_request_succeeded:
            self._error_count = 0
