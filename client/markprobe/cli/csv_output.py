"""`--csv`: one row per audit, safe to open in a spreadsheet."""

import csv
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from markprobe.cli.files import OUTPUT_PATH_TYPE, validate_output_path
from markprobe.escaping import escape_control_characters

if TYPE_CHECKING:
    from markprobe_api.results.group import MemberReport, UnstartedAudit

COLUMN_NAMES = (
    *("target", "id", "status", "verdict", "finished", "p_value", "alpha", "scheme"),
    *("strength", "strength_low", "strength_high", "strength_measure", "access"),
    *("requests", "input_tokens", "output_tokens", "cost", "labels", "reason_code", "reason", "error"),
)
_FORMULA_START_REGEX = re.compile(r"""(^|;)(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""")
"""The start of a cell that a spreadsheet would evaluate. In some locales, a semicolon also starts a cell."""

csv_option = click.option(
    "--csv", "csv_path", type=OUTPUT_PATH_TYPE, callback=validate_output_path, help="Also write CSV."
)


def write_csv(path: Path | None, audits: Sequence["MemberReport | UnstartedAudit"]) -> None:
    """Write `audits` with a header row, unless `path` is None."""
    from markprobe.files import write_file

    if path:
        output = io.StringIO()
        writer = csv.DictWriter(output, COLUMN_NAMES, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(map(_build_row, audits))
        write_file(path, [output.getvalue()])


def escape_cell(text: str) -> str:
    """Escape control characters, and prefix an apostrophe to anything that a spreadsheet would read as a formula."""
    return _FORMULA_START_REGEX.sub(r"\1'", escape_control_characters(text))


def _build_row(audit: "MemberReport | UnstartedAudit") -> dict[str, Any]:
    row = dict(audit)
    if audit.id is not None:
        row |= dict(audit.usage)
        row["scheme"] = audit.scheme.family if audit.scheme else None
        row["labels"] = json.dumps(audit.labels, ensure_ascii=False) if audit.labels else None
        if strength := audit.strength:
            row |= {f"strength_{name}": value for name, value in strength} | {"strength": strength.value}
    return {name: escape_cell(value) if isinstance(value, str) else value for name, value in row.items()}
