"""The export format: JSON Lines, with a header followed by one observation per line, in sample order."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from markprobe_api.errors import UsageError
from markprobe_api.results.report import Report

EXPORT_FORMAT = "markprobe-export"
EXPORT_VERSION = 1
FORMAT_DETECTION_BYTES = 512
"""The length of the file prefix that must contain `EXPORT_FORMAT`."""
MAX_LINE_CHARACTERS = 2**26


class ExportHeader(BaseModel):
    """The first line of an export."""

    format: Literal["markprobe-export"] = "markprobe-export"
    version: int = EXPORT_VERSION
    audit: dict[str, Any]
    """The `Audit` message, in the JSON form of Protocol Buffers."""
    report: Report
    """The report at export time. `analyze` recomputes it, unless its `plan_version` is older."""


class _VersionField(BaseModel):
    version: int


def detect_export_encoding(path: Path) -> str | None:
    """Return the encoding of `path` if it is an export, else None. Shell redirection may have re-encoded it."""
    try:
        with path.open("rb") as file:
            prefix = file.read(FORMAT_DETECTION_BYTES)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    encoding = json.detect_encoding(prefix)
    return encoding if f'"{EXPORT_FORMAT}"' in prefix.decode(encoding, errors="replace") else None


def read_export(path: Path, encoding: str, name: str) -> tuple[ExportHeader, Iterator[tuple[int, str]]]:
    """Return the header, and a lazy iterator of the remaining lines with their numbers. Errors refer to `name`."""
    lines = _read_lines(path, encoding)
    _, header_line = next(lines)
    try:
        if (version := _VersionField.model_validate_json(header_line).version) != EXPORT_VERSION:
            raise UsageError(
                f"{name} is an export of version {version}, and this markprobe reads version {EXPORT_VERSION}."
            )
        return ExportHeader.model_validate_json(header_line), lines
    except ValidationError:
        raise UsageError(f"The first line of {name} is not a valid export header; export the audit again.") from None


def _read_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    with path.open(encoding=encoding, errors="replace") as file:
        for line_number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS), ""), 1):
            if line := line.strip("\ufeff \t\n"):
                yield line_number, line
