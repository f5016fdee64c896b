"""Defines which values are secret, for every output: logs, errors, the store, resume files, exports and pages.

A *credential* is identified by its name or its authentication scheme. It may be rotated, so it is not part of a
deployment's identity. A *secret* is never written: every credential, and also every header value and every value in a
URL's user information or query, since gateways use arbitrary names for those.
"""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, unquote

REDACTED = "[hidden]"

_CREDENTIAL_NAME_PATTERN = re.compile(
    r"(key|keys|token)(_(id|value|hex|\d+))?$|secret|passw(or)?d|passphrase|credential|authorization|cookie"
    r"|(^|_)(auth|authentication|bearer|jwt|pwd|sig|signature)(_|$)"
)
_TOKENIZER_NAME_PATTERN = re.compile(r"(^|_)(bos|eos|pad|unk|sep|stop|max|min|new|per|start|end)_token(_id)?$")
_AUTHENTICATION_SCHEME_PATTERN = re.compile(r"(bearer|basic|token|api-?key) +\S+$", re.IGNORECASE)
_URL_PATTERN = re.compile(
    r"(?P<scheme>\w+://)?((?P<userinfo>[^/?#]*)@)?(?P<location>[^?#]*)(\?(?P<query>[^#]*))?(#.*)?", re.S
)
_SECRET_TABLES = ("headers", "extra_headers", "extra_query")


def is_credential(name: str, value: object = "") -> bool:
    """Return whether the field, header or query parameter `name` contains a credential. `max_tokens` does not."""
    if value is None or isinstance(value, bool):
        return False
    if isinstance(value, str) and _AUTHENTICATION_SCHEME_PATTERN.match(value):
        return True
    snake_case_name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+", "_", name).lower()
    return bool(_CREDENTIAL_NAME_PATTERN.search(snake_case_name)) and not _TOKENIZER_NAME_PATTERN.search(
        snake_case_name
    )


def remove_credentials(value: Any) -> Any:
    """Return a copy of a JSON value in which each credential, at any depth, is replaced by `REDACTED`."""
    if isinstance(value, list):
        return [remove_credentials(child) for child in value]
    if isinstance(value, dict):
        return {
            name: REDACTED if is_credential(name, child) else remove_credentials(child) for name, child in value.items()
        }
    return value


def find_field_secrets(value: Any, name: str = "", *, is_parent_secret: bool = False) -> Iterator[str]:
    """Yield the secrets at any depth of request fields. `is_parent_secret` applies to any enclosing field."""
    is_secret = is_parent_secret or is_credential(name, value)
    if isinstance(value, dict):
        for child_name, child in value.items():
            # The keys of a JSON Schema's `properties` are a tool's parameter names, and their values are schemas.
            is_schema = name == "properties" and isinstance(child, dict)
            yield from find_field_secrets(
                child, "" if is_schema else child_name, is_parent_secret=is_secret or name in _SECRET_TABLES
            )
    elif isinstance(value, list):
        for child in value:
            yield from find_field_secrets(child, is_parent_secret=is_secret)
    elif is_secret and not isinstance(value, bool | None):
        yield str(value)
    elif isinstance(value, str) and re.fullmatch(r"\w+://\S+", value):
        yield from find_url_secrets(value)


def split_url(url: str) -> tuple[str, str, list[tuple[str, str]]]:
    """Return `url` without secrets, its user information and its query parameters. Accepts malformed URLs."""
    parts = _URL_PATTERN.fullmatch(url.strip())
    assert parts  # Every group is optional.
    query = parse_qsl(parts["query"] or "", keep_blank_values=True)
    return (parts["scheme"] or "") + parts["location"], parts["userinfo"] or "", query


def find_url_secrets(url: str) -> list[str]:
    """Return the user name, the password and the query values of `url`."""
    _, userinfo, query = split_url(url)
    values = [*map(unquote, userinfo.split(":", 1)), *(value or name for name, value in query)]
    return [value for value in values if value]
