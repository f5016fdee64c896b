"""The retry policy. No other layer retries: the vendor SDKs make one attempt each."""

from collections.abc import Callable

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_random_exponential

from markprobe_probe.targets.base import TransientError

MAX_INITIAL_ATTEMPTS = 5
"""The attempt limit until the target's first response, so that an invalid address fails within seconds."""
MAX_ATTEMPTS = 10
MAX_RETRY_AFTER_SECONDS = 300
"""A longer `Retry-After` stops the run, which can be resumed later."""

get_backoff_seconds = wait_random_exponential(multiplier=0.25, max=20)


def create_retry_policy(has_responded: Callable[[], bool]) -> AsyncRetrying:
    """Return a policy that retries `TransientError` after its `retry_after_seconds`, or with exponential backoff."""

    def is_retry_limit_reached(retry_state: RetryCallState) -> bool:
        retry_after_seconds = _get_retry_after_seconds(retry_state)
        max_attempts = MAX_ATTEMPTS if has_responded() or retry_after_seconds is not None else MAX_INITIAL_ATTEMPTS
        return retry_state.attempt_number >= max_attempts or (retry_after_seconds or 0) > MAX_RETRY_AFTER_SECONDS

    def get_wait_seconds(retry_state: RetryCallState) -> float:
        retry_after_seconds = _get_retry_after_seconds(retry_state)
        return get_backoff_seconds(retry_state) if retry_after_seconds is None else retry_after_seconds

    return AsyncRetrying(
        retry=retry_if_exception_type(TransientError), stop=is_retry_limit_reached, wait=get_wait_seconds, reraise=True
    )


def _get_retry_after_seconds(retry_state: RetryCallState) -> float | None:
    return getattr(retry_state.outcome and retry_state.outcome.exception(), "retry_after_seconds", None)
