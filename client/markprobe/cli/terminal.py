"""Prints reports and progress. All text is escaped and wrapped in `Text`, so none of it is parsed as markup."""

import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from markprobe.cli.options import get_config_path
from markprobe.escaping import escape_control_characters
from markprobe.progress import show_progress_bar
from markprobe.results import Progress, Quote
from markprobe_api.errors import UnusableError, UsageError
from markprobe_api.results import summary
from markprobe_api.results.report import Report

VERDICT_STYLES = {"watermarked": "bold magenta", "not_detected": "bold green", "inconclusive": "bold yellow"}
EXPECTATION_STYLES = {True: "bold green", False: "bold red", None: "bold yellow"}
MAX_EXCERPT_CHARACTERS = 160
LABEL_WIDTH = 15


@contextmanager
def show_progress() -> Iterator[Callable[[Progress], None]]:
    """Show progress on stderr, and the resume command if the audit is interrupted."""
    last_progress = Progress("")

    def record_progress(progress: Progress) -> None:
        nonlocal last_progress
        last_progress = progress
        update_bar(progress)

    try:
        # Embedded services, and a Python target with its own logging, share this process's stdout with the result.
        with show_progress_bar() as update_bar, redirect_stdout(sys.stderr):
            yield record_progress
    except BaseException as error:
        is_resumable = last_progress.done and not isinstance(error, UnusableError | UsageError)
        if is_resumable or (last_progress.id and isinstance(error, KeyboardInterrupt)):
            click.echo(f"The stored evidence is kept. {format_resume_hint(last_progress.id)}", err=True)
        raise


def print_report(report: Report) -> None:
    """Print `report` in the order of its HTML page."""
    console = Console()
    status = summary.get_status(report).replace("no_verdict_sought", "no verdict sought")
    p_value_text = "" if report.p_value is None else f"  (p = {report.p_value:.2g}, α = {report.alpha:g})"
    style = VERDICT_STYLES.get(report.verdict, "bold yellow")
    console.print(Text.assemble(_create_text(report.target), ": ", (status, style), p_value_text), soft_wrap=True)
    if report.expectation:
        style = EXPECTATION_STYLES[report.expectation.passed]
        description = summary.describe_expectation(report.expectation, report.min_strength)
        console.print(_create_text(description, style), soft_wrap=True)
    console.print(_create_text(report.reason), soft_wrap=True)
    bound_rows = [
        ("ruled out" if row.is_ruled_out else "not ruled out", row.schemes, row.bound)
        for row in summary.list_bounds(report)
    ]
    _print_table(console, summary.list_findings(report))
    _print_table(console, bound_rows, headers=("RESULT", "WATERMARK SCHEMES", "PARAMETERS"))
    _print_table(console, _list_method_rows(report))
    if report.request_sha256:  # In a table row, the digest would be split at 80 columns.
        digest_line = Text.assemble(
            "\n", (summary.REQUEST_DIGEST_LABEL, "dim"), " ", _create_text(report.request_sha256)
        )
        console.print(digest_line, soft_wrap=True)
    _print_table(console, _list_record_rows(report))
    if not report.finished:
        console.print(Text("\nThis audit is unfinished."))


def print_quote(quote: Quote) -> None:
    """Print the result of a dry run."""
    cost_text = "pass --prices for the cost" if quote.max_cost is None else f"that costs at most {quote.max_cost:.4g}"
    typical_cost_text = "" if quote.typical_cost is None else f", which cost up to {quote.typical_cost:.3g}"
    lines = [
        f"{quote.target}: would run {', '.join(quote.tests)}.",
        f"At most {quote.max_requests:,} requests and {quote.max_total_tokens:,} tokens; {cost_text}.",
        f"A full run typically uses {quote.usual_requests:,} requests and "
        f"{quote.usual_tokens:,} tokens{typical_cost_text}.",
        *(f"Warning: {warning}" for warning in quote.warnings),
    ]
    Console().print(Text("\n".join(map(escape_control_characters, lines))), soft_wrap=True)


def format_resume_hint(audit_id: str, arguments: Sequence[str] = ()) -> str:
    """Return a sentence with the command that resumes an audit, including `arguments` and any `--config`."""
    context = click.get_current_context(silent=True)
    if context and (config_path := get_config_path(context.params.get("config_path"))):
        arguments = [*arguments, "--config", str(config_path)]
    return (
        f"To resume: {escape_control_characters(shlex.join(['markprobe', 'audit', '--resume', audit_id, *arguments]))}"
    )


def _create_text(text: str, style: str = "") -> Text:
    return Text(escape_control_characters(text), style)


def _print_table(console: Console, rows: Iterable[Sequence[str]], headers: Sequence[str] = ()) -> None:
    """Print a blank line and `rows`, whose first column has labels. Prints nothing if there are no rows."""
    table = Table(box=None, pad_edge=False, show_header=bool(headers), header_style="dim")
    label_header, *value_headers = headers or ("", "")
    table.add_column(label_header, style="dim", no_wrap=True, min_width=LABEL_WIDTH)
    for header in value_headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*map(_create_text, row))
    if table.row_count:
        console.print("", table)


def _format_excerpt(text: str) -> str:
    """Return `text` on one line, truncated in the middle if it is longer than `MAX_EXCERPT_CHARACTERS`."""
    line, half_length = " ".join(text.split()), MAX_EXCERPT_CHARACTERS // 2
    if len(line) <= MAX_EXCERPT_CHARACTERS:
        return line
    head, tail = line[:half_length].rsplit(" ", 1)[0], line[-half_length:].split(" ", 1)[-1]
    return f"{head} … {tail}"


def _list_method_rows(report: Report) -> Iterator[summary.Row]:
    if report.method:
        yield "method", report.method
    if report.example:
        yield "example prompt", _format_excerpt(report.example.prompt)
        yield "its response", _format_excerpt(report.example.response)
    elif report.replies.examples and not report.replies.outcomes.get("ok"):
        yield "first response", _format_excerpt(report.replies.examples[0])


def _list_record_rows(report: Report) -> Iterator[summary.Row]:
    yield from (
        (label, value) for label, value in summary.list_provenance(report) if label != summary.REQUEST_DIGEST_LABEL
    )
    for test in report.tests:
        is_in_reason = test.summary.lower() in report.reason.lower()
        yield test.name, summary.OUTCOME_LABELS[test.outcome] if is_in_reason else summary.format_test_result(test)
    if report.replies.outcomes.keys() - {"ok"}:
        yield "responses", summary.format_counts(report.replies.outcomes)
    cost_text = "" if report.usage.cost is None else f", cost {report.usage.cost:.4g}"
    yield "usage", summary.format_usage(report.usage) + cost_text
    if report.labels:
        yield "labels", ", ".join(f"{key}={value}" for key, value in report.labels.items())
    yield "audit", report.id
