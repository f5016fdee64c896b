"""Parses CSV, TSV, JSON, JSON Lines or plain lines into a header and rows of text cells."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, zip_longest
from typing import Any, NamedTuple

from markprobe_api.errors import UsageError

NUMBER_PATTERN = re.compile(r"[+-]?[0-9]{1,30}(?:[.,][0-9]{1,30})?(?:[eE][+-]?[0-9]{1,2})?")
INVALID_NUMBER_PATTERN = re.compile(r"[+-]?(\d+|nan|inf|infinity)|#?n/?a|null|none|#\S+[!?]", re.IGNORECASE)
"""Missing-value markers, spreadsheet errors and non-ASCII digits. Such a row is data, not a header or a comment."""
JSON_START_PATTERN = re.compile(r'\s*((```|//).*\s+)?(\{|\[\s*([-0-9"{\[\]]|null|true|false|NaN|Inf))')
NONBLANK_LINE_PATTERN = re.compile(r"\S.*")
DELIMITERS = "\t;|,"
"""The cell delimiters, in order of precedence. The comma is last because it is also a decimal separator."""
MAX_CELL_COUNT = 10_000_000

Row = tuple[str, list[str]]
"""A location, such as `line 7`, and the cells as text."""


class Table(NamedTuple):
    """A header, and a function that parses the rows again on each call: stored rows use 150 times the file's size."""

    header: list[str]
    iterate_rows: Callable[[], Iterator[Row]]


def parse_table(text: str, file_name: str) -> Table:
    """Return the table in `text`. `file_name` is used in error messages."""
    return _parse_json(text, file_name) if JSON_START_PATTERN.match(text) else _parse_delimited(text, file_name)


def is_number(cell: str) -> bool:
    """Return whether `cell` is a decimal number, with a point or a comma as its separator."""
    return NUMBER_PATTERN.fullmatch(cell) is not None


def _parse_delimited(text: str, file_name: str) -> Table:
    if len(list(islice(NONBLANK_LINE_PATTERN.finditer(text), 2))) == 1:
        text = re.sub(r"\s*[,;]\s*|\s+", ",", text.strip())
    # `csv.Sniffer` fails on title rows and decimal commas, so the delimiter that occurs on the most lines is used.
    delimiter = max(DELIMITERS, key=lambda candidate: sum(1 for _ in re.finditer(rf"[{candidate}].*", text)))
    header: list[str] = []

    def iterate_rows() -> Iterator[Row]:
        """Yield the data rows. `header` is final once the first data row is yielded."""
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        header.clear()
        has_data = False
        try:
            for cells in ([cell.strip() for cell in row] for row in reader):
                if not any(cells) or (header and cells == header):
                    continue
                # A later non-numeric row replaces a title, but not a complete header with the same column count.
                has_header_width = len(cells) == len(header) > 1 and all(header)
                is_invalid_number = INVALID_NUMBER_PATTERN.fullmatch("".join(cells))
                if not (has_data or has_header_width or is_invalid_number or any(map(is_number, cells))):
                    header[:] = cells
                elif is_invalid_number or not cells[0].startswith("#"):
                    has_data = True
                    yield f"line {reader.line_num}", cells
        except csv.Error as error:
            raise UsageError(f"In {file_name}, line {reader.line_num} is not CSV: {error}.") from None

    first_rows = [cells for _, cells in islice(iterate_rows(), 2)]
    if len(first_rows) == 1 and len(header) < len(first_rows[0]):
        return Table([], lambda: ((f"value {position}", [cell]) for position, cell in enumerate(first_rows[0], 1)))
    return Table(header.copy(), iterate_rows)


def _parse_json(text: str, file_name: str) -> Table:
    try:
        try:
            records = json.loads(text)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
            records = [
                _parse_json_line(line, line_number, file_name) for line_number, line in enumerate(io.StringIO(text), 1)
            ]
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file_name} is not valid JSON: {error}.") from None
    if isinstance(records, dict):
        columns = {key: value for key, value in records.items() if isinstance(value, list)}
        if len(columns) != 1:
            _validate_cell_count(len(columns) * max(map(len, columns.values()), default=0), file_name)
            return Table(list(columns), lambda: _iterate_json_rows(map(list, zip_longest(*columns.values())), []))
        records = next(iter(columns.values()))
    header = list(dict.fromkeys(key for record in records if isinstance(record, dict) for key in record))
    _validate_cell_count(len(records) * len(header), file_name)
    return Table(header, lambda: _iterate_json_rows(records, header))


def _parse_json_line(line: str, line_number: int, file_name: str) -> Any:
    try:
        return json.loads(line) if line.strip() else None
    except ValueError:
        raise UsageError(f"In {file_name}, line {line_number} is not valid JSON.") from None


def _iterate_json_rows(records: Iterable[Any], keys: list[str]) -> Iterator[Row]:
    for position, record in enumerate(records, 1):
        values = [record.get(key) for key in keys] if isinstance(record, dict) else record
        values = values if isinstance(values, list) else [record]
        cells = ["" if value is None else str(value).strip() for value in values]
        if any(cells):
            yield f"item {position}", cells


def _validate_cell_count(cell_count: int, file_name: str) -> None:
    """Reject sparse records: if their keys differ, the table is much larger than the file."""
    if cell_count > MAX_CELL_COUNT:
        raise UsageError(f"{file_name} expands to more than {MAX_CELL_COUNT:,} cells; pass a list of integers.")
