"""Reads a saved production request, so that an audit can send the same fields."""

import json
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from markprobe_api.errors import UsageError
from markprobe_api.json_limits import check_json_limits, create_depth_error, create_integer_error
from markprobe_api.settings import TargetSettings

MAX_REQUEST_FILE_BYTES = 32 * 2**20
ENVELOPE_FIELDS = ("body", "params", "request", "json_data")
"""The fields under which batch files and logs store a request body."""
CONVERSATION_FIELDS = ("messages", "input", "contents", "prompt")
SDK_ARGUMENTS = ("extra_body", "timeout", "api_key")


def expand_request(settings: TargetSettings) -> TargetSettings:
    """Return `settings` with the request file merged in, and `extra_headers` and `extra_query` moved out of the body.

    Explicit headers, query parameters, request fields and `api_key_env` take precedence over the file.
    """
    check_json_limits(settings.request_fields, "request_fields")
    file_fields = read_request_file(settings.request_file) if settings.request_file else {}
    explicit_fields = dict(settings.request_fields)
    headers, query = (
        _pop_parameters(file_fields, name) | _pop_parameters(explicit_fields, name)
        for name in ("extra_headers", "extra_query")
    )
    overridden_headers = {name.lower() for name in settings.headers}
    if settings.api_key_env:
        overridden_headers |= {"authorization", "api-key", "x-api-key", "x-goog-api-key"}
    return settings.model_copy(
        update={
            "request_file": None,
            "request_fields": file_fields | explicit_fields,
            "headers": {name: headers[name] for name in headers if name.lower() not in overridden_headers}
            | settings.headers,
            "extra_query": query | settings.extra_query,
        }
    )


def read_request_file(path: Path) -> dict[str, Any]:
    """Return the fields of a saved request body. Only the system messages of its conversation are kept."""
    document = _parse_json_file(path)
    check_json_limits(document, str(path))
    body = _unwrap_envelopes(document)
    check_json_limits(body, str(path))  # An envelope may contain the body as a string.
    if not isinstance(body, dict):
        raise UsageError(f"{path} must contain one request body as a JSON object.")
    if body.keys() & {"choices", "candidates", "output", "usage", "log"}:
        raise UsageError(f"{path} contains a response or a log; save the body of one request.")
    extra_body = body.get("extra_body")
    fields = {name: value for name, value in body.items() if name not in SDK_ARGUMENTS and value is not None}
    fields |= extra_body if isinstance(extra_body, dict) else {}
    for name in CONVERSATION_FIELDS:
        # The field's name identifies the API. A `prompt` object references a stored prompt of the Responses API.
        if name in fields and not (name == "prompt" and isinstance(fields[name], dict)):
            fields[name] = get_system_messages(fields[name])
    return fields


def get_system_messages(conversation: Any) -> list[dict[str, Any]]:
    """Return the messages of `conversation` whose role is `system` or `developer`."""
    messages = conversation if isinstance(conversation, list) else []
    roles = [str(message.get("role")).strip().lower() if isinstance(message, dict) else None for message in messages]
    return [message for message, role in zip(messages, roles, strict=True) if role in ("system", "developer")]


def _parse_json_file(path: Path) -> Any:
    if path.is_file() and path.stat().st_size > MAX_REQUEST_FILE_BYTES:
        raise UsageError(f"{path} exceeds the {MAX_REQUEST_FILE_BYTES // 2**20} MiB limit of a request file.")
    try:
        return json.loads(path.read_bytes(), parse_constant=_reject_constant)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise UsageError(f"{path} is not encoded in UTF-8 or UTF-16; convert it to UTF-8.") from error
    except RecursionError as error:
        raise create_depth_error(str(path)) from error
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            raise UsageError(f"{path} has a second request at line {error.lineno}; expected exactly one.") from error
        raise UsageError(
            f"{path} must contain a request body as valid JSON, without comments or an enclosing shell command "
            f"(line {error.lineno}, column {error.colno}: {error.msg})."
        ) from error
    except ValueError as error:
        raise create_integer_error(str(path)) from error


def _pop_parameters(fields: dict[str, Any], name: str) -> dict[str, SecretStr]:
    table = fields.pop(name, None) or {}
    if not isinstance(table, dict) or any(isinstance(value, dict | list) for value in table.values()):
        raise UsageError(f"The request's {name} must be a JSON object of strings, numbers or booleans.")
    return {
        key: SecretStr(value if isinstance(value, str) else json.dumps(value))
        for key, value in table.items()
        if value is not None
    }


def _reject_constant(name: str) -> None:
    raise UsageError(f"The request file contains {name}, which is not a JSON number.")


def _unwrap_envelopes(value: Any) -> Any:
    if isinstance(value, list) and len(value) == 1:
        return _unwrap_envelopes(value[0])
    if isinstance(value, str):  # Logs store a body as a string.
        try:
            return _unwrap_envelopes(json.loads(value))
        except (ValueError, RecursionError):
            return value
    if isinstance(value, dict) and not value.keys() & CONVERSATION_FIELDS:
        return next((_unwrap_envelopes(value[name]) for name in ENVELOPE_FIELDS if name in value), value)
    return value
