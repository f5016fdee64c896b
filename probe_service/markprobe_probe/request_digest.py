"""The digest that identifies an audited request in reports."""

import hashlib
import json
from typing import Any

from markprobe_api.redaction import REDACTED, find_field_secrets, find_url_secrets, split_url


def compute_request_digest(request_fields: dict[str, Any]) -> str:
    """Return the SHA-256 of `request_fields` as compact ASCII JSON with sorted keys, after redacting secrets.

    The digest therefore does not change when a credential is rotated, and cannot be used to guess a credential.
    """
    secrets = set(find_field_secrets(request_fields))

    def redact_secrets(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: redact_secrets(child) for name, child in value.items()}
        if isinstance(value, list):
            return list(map(redact_secrets, value))
        if str(value) in secrets:
            return REDACTED
        has_url_secret = isinstance(value, str) and not secrets.isdisjoint(find_url_secrets(value))
        return split_url(value)[0] if has_url_secret else value

    canonical_json = json.dumps(redact_secrets(request_fields), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical_json.encode()).hexdigest()
