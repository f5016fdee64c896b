"""Selects the integer column of a table and counts its values. Ambiguous input raises `UsageError`."""

import re
from array import array
from collections import Counter
from decimal import Decimal

import numpy as np

from markprobe_analysis.uploads.tables import Table, is_number, parse_table
from markprobe_api import limits
from markprobe_api.errors import UsageError

AMBIGUOUS_SEPARATOR_PATTERN = re.compile(r"[+-]?[0-9]{1,3}[.,][0-9]{3}")
SUMMARY_LABEL_PATTERN = re.compile(r"(grand )?(total|sum|mean|average|count)s?:?", re.IGNORECASE)
ROW_NUMBER_HEADERS = {"", "#", "i", "id", "idx", "index", "no", "no.", "nr", "row", "run", "trial", "unnamed: 0"}
MAX_MAGNITUDE = 2**53
MAX_COLUMN_COUNT = 100_000


def read_integers(text: str, file_name: str, column: str = "") -> Counter[int]:
    """Count the integers in `column`, a header or a 1-based position. The default is the only numeric column."""
    table = parse_table(text, file_name)
    if next(table.iterate_rows(), None) is None:
        raise UsageError(f"{file_name} contains no integers.")
    column_index = _select_column(table, file_name, column)
    counts: Counter[int] = Counter()
    parsed_values: dict[str, int] = {}
    for location, cells in table.iterate_rows():
        if SUMMARY_LABEL_PATTERN.fullmatch(cells[0]):
            raise UsageError(f"In {file_name}, {location} is a summary row ({cells[0]}), not a sample; remove it.")
        if column_index < len(cells) and (cell := cells[column_index]):
            if cell not in parsed_values:
                parsed_values[cell] = _parse_integer(cell, f"In {file_name}, {location} contains {cell[:40]!r}")
            counts[parsed_values[cell]] += 1
            validate_distinct_count(len(counts), file_name)
    if not counts:
        raise UsageError(f"Column {column_index + 1} of {file_name} is empty.")
    return counts


def validate_distinct_count(distinct_count: int, file_name: str) -> None:
    """Raise `UsageError` if `distinct_count` exceeds `limits.MAX_SAMPLES`, the limit for a report."""
    if distinct_count > limits.MAX_SAMPLES:
        raise UsageError(f"{file_name} contains more than {limits.MAX_SAMPLES:,} distinct integers.")


def _parse_integer(cell: str, error_prefix: str) -> int:
    if AMBIGUOUS_SEPARATOR_PATTERN.fullmatch(cell):
        raise UsageError(
            f"{error_prefix}, which has a decimal or thousands separator; write integers without separators."
        )
    value = Decimal(cell.replace(",", ".")) if is_number(cell) else None
    if value is None or abs(value) > MAX_MAGNITUDE or value % 1:
        raise UsageError(f"{error_prefix}, which is not an integer of up to 15 digits.")
    return int(value)


def _select_column(table: Table, file_name: str, requested_column: str) -> int:
    """Return the index of `requested_column`, or else of the only numeric column that is not a row number."""
    column_scores = _score_columns(table, file_name)
    headers = dict(enumerate(header.casefold() for header in table.header))
    candidate_indices = [index for index, score in sorted(column_scores.items()) if score > 0]
    formatted_columns = ", ".join(
        repr(headers[index][:40]) if headers.get(index) else str(index + 1) for index in candidate_indices[:10]
    )
    if requested_column:
        column_key = requested_column.strip().casefold()
        matching_indices = [index for index in column_scores if column_key in (headers.get(index), str(index + 1))]
        if len(matching_indices) != 1 and len(column_scores) > 1:
            raise UsageError(
                f"{file_name} has no unique column {requested_column!r}; "
                f"its numeric columns are {formatted_columns or 'none'}."
            )
        return (matching_indices or list(column_scores))[0]
    if len(column_scores) == 1:
        candidate_indices = list(column_scores)
    row_number_columns = _find_row_number_columns(
        table, [index for index in candidate_indices if headers.get(index) in ROW_NUMBER_HEADERS]
    )
    if len(candidate_indices) > 1:
        candidate_indices = [index for index in candidate_indices if index not in row_number_columns]
    if len(candidate_indices) != 1:
        hint = (
            f"choose one of {formatted_columns} with --column"
            if formatted_columns
            else "no column has a majority of numeric cells"
        )
        raise UsageError(f"{file_name} must have one column of integers; {hint}.")
    if candidate_indices[0] in row_number_columns:
        raise UsageError(f"{file_name} has row numbers, but no column of integers; select a column with --column.")
    return candidate_indices[0]


def _score_columns(table: Table, file_name: str) -> dict[int, int]:
    """Return, by column index, the count of numeric cells minus the count of other non-empty cells."""
    column_scores: dict[int, int] = {}
    for location, cells in table.iterate_rows():
        if len(cells) > MAX_COLUMN_COUNT:
            raise UsageError(
                f"In {file_name}, {location} has more than {MAX_COLUMN_COUNT:,} columns; write one integer per line."
            )
        for index, cell in enumerate(cells):
            if cell:
                column_scores[index] = column_scores.get(index, 0) + (1 if is_number(cell) else -1)
    return column_scores


def _find_row_number_columns(table: Table, candidate_indices: list[int]) -> set[int]:
    """Return the column indices in `candidate_indices` whose cells are all distinct.

    A candidate must have a header in `ROW_NUMBER_HEADERS`, since the values of a frequency table are also distinct.
    """
    if not candidate_indices:
        return set()
    cell_hashes = {index: array("q") for index in candidate_indices}
    for _, cells in table.iterate_rows():
        for index, cell in enumerate(cells):
            if cell and index in cell_hashes:
                cell_hashes[index].append(hash(cell))
    return {index for index, hashes in cell_hashes.items() if np.diff(np.sort(hashes)).all()}
