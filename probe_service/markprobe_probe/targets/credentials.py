"""Reads a target's API key, and removes secrets from responses, errors and logs."""

import os

from markprobe_api.errors import UsageError
from markprobe_probe.targets.formatting import replace_surrogates
from markprobe_probe.targets.redactor import MIN_SECRET_LENGTH, Redactor


def read_api_key(variable_name: str) -> str:
    """Return the API key in the environment variable `variable_name`."""
    if api_key := os.environ.get(variable_name, "").strip():
        return api_key
    # The message omits `variable_name`, because users sometimes pass the key itself.
    raise UsageError("The environment variable specified by --api-key-env is empty or not set.")


class SecretRedactor(Redactor):
    """Sanitizes a target's text for storage and terminal output."""

    def redact_text(self, text: str, *, min_length: int = MIN_SECRET_LENGTH) -> str:
        """Return `text` as valid Unicode, without any secret of at least `min_length` characters."""
        return replace_surrogates(self.redact_secrets(text, min_length=min_length))

    def format_error_detail(self, text: str) -> str:
        """Return a server's or library's message, redacted and truncated for use in an error message."""
        detail = "".join(
            character if character.isprintable() else " " for character in self.redact_text(text, min_length=1)[:300]
        )
        return detail.strip().rstrip(".") or "no error message"
