"""`markprobe audit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from markprobe.cli.csv_output import csv_option, write_csv
from markprobe.cli.files import html_option, write_page
from markprobe.cli.gate import exit_with_gate_result
from markprobe.cli.group import describe_audit, exit_with_group_result
from markprobe.cli.help import SectionedCommand
from markprobe.cli.json_output import print_json
from markprobe.cli.junit import JUnitCase, junit_option, write_junit, write_junit_on_error
from markprobe.cli.options import (
    audit_options,
    baseline_options,
    combine_options,
    config_option,
    expect_option,
    json_option,
    open_client,
    reference_options,
)
from markprobe.cli.result_output import print_result
from markprobe.gate import ExpectationError, describe_baseline_rejection
from markprobe_api.errors import UsageError

if TYPE_CHECKING:
    from markprobe.client import Client
    from markprobe.results import GroupQuote, Quote
    from markprobe_api.results.report import Report

EXAMPLE_COMMANDS = """\
markprobe audit openai/MODEL --base-url http://localhost:8000/v1
markprobe audit hf/HuggingFaceTB/SmolLM2-135M-Instruct --watermark kgw:gamma=0.25,delta=2
markprobe audit support --request-file request.json --expect watermarked --junit audit.xml
markprobe audit support --key-file key.toml --expect key
markprobe audit support --reference-field watermarking=false
markprobe audit --all --max-cost 20 --html audits.html --csv audits.csv
markprobe audit --resume ID --max-requests 5000"""


@click.command("audit", cls=SectionedCommand, epilog=EXAMPLE_COMMANDS)
@click.argument("targets", metavar="[TARGET]...", nargs=-1)
@click.option("--all", "all_targets", is_flag=True, help="Audit every target in markprobe.toml.")
@expect_option
@click.option("--dry-run", is_flag=True, help="Show the maximum usage and cost without sending a request.")
@click.option("--resume", metavar="ID", help="Resume an audit or a group that is unfinished.")
@audit_options
@reference_options
@baseline_options
@combine_options(json_option, html_option, csv_option, junit_option, section="Output")
@config_option
def audit_targets(
    targets: tuple[str, ...],
    all_targets: bool,
    dry_run: bool,
    as_json: bool,
    html_path: Path | None,
    csv_path: Path | None,
    junit_path: Path | None,
    config_path: Path | None,
    **options: Any,
) -> None:
    """Audit one or more models for a watermark.

    TARGET is PROVIDER/MODEL (hf, triton, openai, anthropic, gemini or python), or a name from markprobe.toml. Multiple
    targets run concurrently as a group. Explicit limits apply to the group's total, and --alpha to each target.

    Exit codes: 0 success, 1 error, 2 usage error, 3 expectation not met, 4 inconclusive. A group exits with the first
    of 3, 1, 4 and 0 that any of its targets has.
    """
    from markprobe.cli import terminal
    from markprobe_api.results.group import AuditGroup, MemberReport

    with write_junit_on_error(None if dry_run else junit_path, "audit", " ".join(targets) or "audit"):
        client = open_client(config_path)
        target = _select_target(client, targets, all_targets)
        if dry_run:
            _print_quote(client.audit(target, dry_run=True, **options), as_json)
            return
        with terminal.show_progress() as on_progress:
            try:
                result = client.audit(target, on_progress=on_progress, **options)
            except ExpectationError as error:
                result = error.report

    if isinstance(result, AuditGroup):
        audits, expect = result.audits, result.expect
    else:
        audits, expect = [MemberReport.from_report(result, options["expect"])], options["expect"]
    try:
        print_result(client, result, as_json)
        if not isinstance(result, AuditGroup):
            _print_baseline_warnings(result, options["save_baseline"])
    finally:  # Printing exits if stdout is a closed pipe.
        write_csv(csv_path, audits)
        write_junit(
            junit_path,
            "audit",
            [
                JUnitCase(member_report.target, member_report.status, describe_audit(member_report, expect))
                for member_report in audits
            ],
        )
        write_page(client, result, html_path)
    exit_with_group_result(result) if isinstance(result, AuditGroup) else exit_with_gate_result(result, expect)


def _select_target(client: "Client", targets: tuple[str, ...], all_targets: bool) -> Any:
    """Return the `target` argument of `Client.audit`: a list for a group, else a name or None."""
    if all_targets and targets:
        raise UsageError("--all cannot be combined with a TARGET.")
    if all_targets:
        return list(client.settings.targets)
    return list(targets) if len(targets) > 1 else next(iter(targets), None)


def _print_quote(quote: "Quote | GroupQuote", as_json: bool) -> None:
    from markprobe.cli import terminal
    from markprobe.results import Quote

    if isinstance(quote, Quote):
        print_json(quote._asdict()) if as_json else terminal.print_quote(quote)
    elif as_json:
        print_json(
            {"audits": [member_quote._asdict() for member_quote in quote.audits], "usage": quote.usage._asdict()}
        )
    else:
        for member_quote in (*quote.audits, quote.usage):
            terminal.print_quote(member_quote)


def _print_baseline_warnings(report: "Report", baseline_name: str | None) -> None:
    if baseline_name and not report.finished:
        click.echo("Warning: the baseline will be saved only after the audit has finished.", err=True)
    if rejection_message := describe_baseline_rejection(report):
        click.echo(f"Warning: {rejection_message}", err=True)
