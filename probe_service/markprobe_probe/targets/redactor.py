"""Removes a target's secrets from the text of its responses and errors."""

import json
import re
from urllib.parse import quote

from markprobe_api.redaction import REDACTED, find_field_secrets, find_url_secrets
from markprobe_api.settings import TargetSettings

MIN_SECRET_LENGTH = 8
"""A shorter secret, such as `true`, is redacted only in errors, because in a response it may be model output."""


def find_secrets(settings: TargetSettings) -> list[str]:
    """Return every secret in a target's settings."""
    secret_values = (*settings.headers.values(), *settings.extra_query.values())
    return [
        *(value.get_secret_value().strip() for value in secret_values),
        *find_url_secrets(settings.base_url or ""),
        *find_field_secrets(settings.request_fields),
    ]


class Redactor:
    """Replaces known secrets in text, in each encoding that a server may echo."""

    def __init__(self, *secrets: str) -> None:
        self._encodings: set[str] = set()
        for secret in secrets:
            self.add_secret(secret)

    def add_secret(self, secret: str) -> None:
        """Register `secret` for redaction, with or without an authentication scheme such as `Bearer`."""
        for secret_text in filter(None, (secret, re.sub(r"^\w+ ", "", secret))):
            percent_encoded_secret = quote(secret_text, safe="", errors="replace")
            self._encodings |= {
                secret_text,
                percent_encoded_secret,
                percent_encoded_secret.replace("%20", "+"),
                json.dumps(secret_text)[1:-1],
            }

    def redact_secrets(self, text: str, *, min_length: int = MIN_SECRET_LENGTH) -> str:
        """Return `text` without any secret of at least `min_length` characters."""
        for secret in sorted(self._encodings, key=len, reverse=True):
            if len(secret) >= MIN_SECRET_LENGTH:
                text = text.replace(secret, REDACTED)
            elif len(secret) >= min_length:
                text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", REDACTED, text)
        return text
