"""Reports the result of a gate on stderr and as the exit code."""

import sys
from typing import TYPE_CHECKING, NoReturn

import click

from markprobe.escaping import escape_control_characters
from markprobe.gate import describe_schemes_not_ruled_out, describe_unmet_expectation, get_exit_code

if TYPE_CHECKING:
    from markprobe_api.results.report import Report


def exit_with_gate_result(report: "Report", expect: str | None) -> NoReturn:
    """Exit with the report's exit code, after explaining an unmet `expect` or listing the schemes not ruled out."""
    exit_code = get_exit_code(report, expect)
    if exit_code and expect:
        click.echo(escape_control_characters(describe_unmet_expectation(report, expect)), err=True)
    elif expect == "unmarked":
        print_schemes_not_ruled_out({report.target: report})
    sys.exit(exit_code)


def print_schemes_not_ruled_out(reports_by_name: dict[str, "Report"]) -> None:
    """Print the watermarks that the `not_detected` reports do not rule out. Duplicate messages are merged."""
    names_by_message: dict[str, list[str]] = {}
    for name, report in reports_by_name.items():
        if message := describe_schemes_not_ruled_out(report):
            names_by_message.setdefault(message, []).append(name)
    for message, names in names_by_message.items():
        click.echo(escape_control_characters(f"{', '.join(names)}: no watermark was detected. {message}"), err=True)
