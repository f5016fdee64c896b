"""Plain-text tables with one line per row, at any terminal width, so that ids can be copied and piped."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from markprobe.escaping import escape_control_characters

if TYPE_CHECKING:
    from markprobe_api.results.report import Estimate, Usage

MISSING_VALUE = "-"


def format_table(headers: Sequence[str], rows: Iterable[Sequence[str | None]]) -> list[str]:
    """Return the lines of a left-aligned table, with control characters escaped."""
    cells = [[escape_control_characters(MISSING_VALUE if cell is None else cell) for cell in row] for row in rows]
    column_widths = [max(map(len, column)) for column in zip(headers, *cells, strict=True)]
    return ["  ".join(map(str.ljust, row, column_widths)).rstrip() for row in (headers, *cells)]


def format_number(value: float | None, format_spec: str) -> str | None:
    """Return `value` in the format `format_spec`, or None if it is None."""
    return None if value is None else format(value, format_spec)


def format_compact_interval(estimate: "Estimate | None") -> str | None:
    """Return the value and the interval of `estimate`, or None if it is None."""
    return f"{estimate.value:.2f} ({estimate.low:.2f} to {estimate.high:.2f})" if estimate else None


def format_total_usage(usage: "Usage") -> str:
    """Return a sentence with the requests, the tokens and any cost of `usage`."""
    from markprobe_api.results import summary

    cost_text = "" if usage.cost is None else f", cost {usage.cost:.4g}"
    return f"Used {summary.format_usage(usage)}{cost_text}."
