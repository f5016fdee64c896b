"""Errors of Google's Application Default Credentials, which both Vertex adapters use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from google.auth.exceptions import GoogleAuthError, TransportError

from markprobe_api.errors import TargetError
from markprobe_probe.targets.base import TransientError


@contextmanager
def translate_credential_errors(format_detail: Callable[[str], str]) -> Iterator[None]:
    """Convert a failure to obtain an access token. `format_detail` redacts secrets from google-auth's message."""
    try:
        yield
    except GoogleAuthError as error:
        cause = format_detail(str(error.args[0]) if error.args else type(error).__name__)
        if isinstance(error, TransportError) or error.retryable:
            raise TransientError(f"The request for a Google access token failed: {cause}.", is_billed=False) from None
        raise TargetError(
            f"Google's default credentials are missing or invalid ({cause}); run `gcloud auth application-default "
            "login`, set GOOGLE_APPLICATION_CREDENTIALS, or set --api-key-env to the variable of an access token."
        ) from None
