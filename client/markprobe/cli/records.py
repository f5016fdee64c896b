"""`markprobe list`, `show` and `delete`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from markprobe.cli.files import html_option, write_page
from markprobe.cli.gate import exit_with_gate_result
from markprobe.cli.group import exit_with_group_result, print_group_errors
from markprobe.cli.json_output import print_json
from markprobe.cli.options import config_option, expect_option, json_option, open_client
from markprobe.cli.result_output import print_result
from markprobe.cli.table import format_number, format_table
from markprobe.escaping import escape_control_characters
from markprobe_api.results.gate import attach_expectation

if TYPE_CHECKING:
    from markprobe.results import Summary

DEFAULT_ROW_COUNT = 50
COLUMN_HEADERS = ("ID", "CREATED (UTC)", "VERDICT", "P", "SCHEME", "REQUESTS", "COST", "TARGET", "LABELS")


@click.command("list")
@click.option(
    "--limit",
    type=click.IntRange(1),
    metavar="N",
    help=f"The maximum row count.  [default: {DEFAULT_ROW_COUNT}; all with --json]",
)
@click.option("--target", default="", metavar="NAME", help="List only audits of this target.")
@json_option
@config_option
def list_audits(limit: int | None, target: str, as_json: bool, config_path: Path | None) -> None:
    """List audits, newest first."""
    client = open_client(config_path)
    if as_json:
        print_json({"audits": [summary._asdict() for summary in client.list(limit, target=target)]})
        return
    limit = limit or DEFAULT_ROW_COUNT
    summaries = client.list(limit + 1, target=target)
    lines = format_table(COLUMN_HEADERS, map(_build_row, summaries[:limit]))
    click.echo("\n".join(lines) if summaries else "No audits yet; start one with `markprobe audit TARGET`.")
    if len(summaries) > limit:
        click.echo("The list is truncated; increase --limit to show older audits.", err=True)


def _build_row(summary: "Summary") -> list[str | None]:
    labels = [f"{key}={value}" for key, value in summary.labels.items()]
    return [
        summary.id,
        f"{summary.created:%Y-%m-%d %H:%M}",
        summary.verdict if summary.finished or summary.verdict == "watermarked" else "unfinished",
        format_number(summary.p_value, ".2g"),
        summary.scheme,
        str(summary.requests),
        format_number(summary.cost, ".4g"),
        summary.target,
        ", ".join(filter(None, (*labels, summary.group_id))) or None,
    ]


@click.command("show")
@click.argument("audit_id", metavar="ID")
@expect_option
@json_option
@html_option
@config_option
def show_report(
    audit_id: str, expect: str | None, as_json: bool, html_path: Path | None, config_path: Path | None
) -> None:
    """Show the report of an audit or a group, or its partial results."""
    from markprobe_api.results.group import GROUP_ID_PREFIX

    client = open_client(config_path)
    if audit_id.startswith(GROUP_ID_PREFIX):
        group = client.get_group(audit_id, expect=expect, verify_evidence=True)
        try:
            print_result(client, group, as_json)
        finally:  # Printing exits if stdout is a closed pipe.
            write_page(client, group, html_path)
        if expect:
            exit_with_group_result(group)
        print_group_errors(group)
        return
    report = attach_expectation(client.report(audit_id, verify_evidence=True), expect)
    try:
        print_result(client, report, as_json)
    finally:
        write_page(client, report, html_path)
    if expect:
        exit_with_gate_result(report, expect)


@click.command("delete")
@click.argument("audit_ids", metavar="ID...", nargs=-1, required=True)
@config_option
def delete_audits(audit_ids: tuple[str, ...], config_path: Path | None) -> None:
    """Delete audits or groups, and their evidence."""
    client = open_client(config_path)
    for audit_id in audit_ids:
        client.delete(audit_id)
        click.echo(f"Deleted {escape_control_characters(audit_id)}.")
