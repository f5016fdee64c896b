"""User-facing errors. Messages contain no secrets. Class names are sent over gRPC, so they are part of the API."""


class MarkprobeError(Exception):
    """Base class of all errors that markprobe raises."""


class UsageError(MarkprobeError):
    """An option, a setting or an input file is invalid."""


class TargetError(MarkprobeError):
    """The target failed, and the error is not retryable."""


class RejectedError(TargetError):
    """The target rejected this request. It may accept a request with other fields."""


class UnusableError(TargetError):
    """No test can use the stored responses, so the audit is not resumable."""


class ServiceError(MarkprobeError):
    """A markprobe service is unreachable, or the call to it failed."""


class LimitError(ServiceError):
    """A service is already running `max_audits` audits."""


class NotFoundError(MarkprobeError):
    """No audit has the given id."""


def format_as_clause(error: object) -> str:
    """Return the message of `error` without its final period, for use after a colon in another message."""
    return str(error).removesuffix(".")
