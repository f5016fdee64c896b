"""`markprobe coverage`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from markprobe.cli.files import html_option, write_page
from markprobe.cli.gate import print_schemes_not_ruled_out
from markprobe.cli.help import SectionedCommand
from markprobe.cli.json_output import print_json
from markprobe.cli.junit import JUnitCase, junit_option, write_junit, write_junit_on_error
from markprobe.cli.options import (
    audit_options,
    combine_options,
    config_option,
    json_option,
    make_verdict_expect_option,
    open_client,
)
from markprobe.cli.table import format_compact_interval, format_number, format_table, format_total_usage
from markprobe.escaping import escape_control_characters
from markprobe.gate import EXIT_CODES

if TYPE_CHECKING:
    from markprobe_api.results.coverage import Coverage, VariantResult


COLUMN_HEADERS = ("VARIANT", "EXPECTED", "VERDICT", "P", "RELATIVE STRENGTH", "RESULT", "AUDIT")


@click.command("coverage", cls=SectionedCommand)
@click.argument("target")
@click.option("--variants", metavar="NAMES", default="", help="Variants, separated by commas.  [default: all]")
@audit_options
@click.option(
    "--min-strength",
    type=float,
    metavar="RATIO",
    help="Fail a variant below this fraction of the plain request's strength.",
)
@make_verdict_expect_option("The expected verdict of each variant.  [default: watermarked]")
@click.option("--dry-run", is_flag=True, help="Show the run's maximum usage and cost without sending a request.")
@combine_options(json_option, html_option, junit_option, section="Output")
@config_option
def check_coverage(
    target: str,
    dry_run: bool,
    as_json: bool,
    html_path: Path | None,
    junit_path: Path | None,
    config_path: Path | None,
    **options: Any,
) -> None:
    """Check that the watermark is applied to every request variant.

    The variants are stream, json, tool, low-temperature, greedy, seed, opt-out, opt-out-sglang, and those in
    markprobe.toml. Limits, the deadline and --alpha apply to the whole run.

    Exit codes: 0 passed, 1 error, 2 usage error, 3 a variant failed, 4 inconclusive.
    """
    from markprobe.cli import terminal

    with write_junit_on_error(None if dry_run else junit_path, "coverage", target):
        client = open_client(config_path)
        if dry_run:
            quote = client.coverage(target, dry_run=True, **options)
            print_json(quote._asdict()) if as_json else terminal.print_quote(quote)
            return
        with terminal.show_progress() as on_progress:
            result = client.coverage(target, on_progress=on_progress, **options)
    try:
        print_json(result) if as_json else _print_coverage(result)
    finally:  # Printing exits if stdout is a closed pipe.
        write_junit(junit_path, "coverage", [_build_junit_case(result.target, variant) for variant in result.variants])
        write_page(client, result, html_path)
    print_schemes_not_ruled_out(
        {variant.name: variant.report for variant in result.variants if variant.report and variant.expect == "unmarked"}
    )
    sys.exit(EXIT_CODES[result.status])


def _print_coverage(result: "Coverage") -> None:
    rows = [
        (
            variant.name,
            variant.expect,
            variant.verdict,
            format_number(variant.p_value, ".2g"),
            format_compact_interval(variant.relative_strength),
            variant.status,
            variant.report.id if variant.report else None,
        )
        for variant in result.variants
    ]
    lines = [f"{result.target}: {result.status}", result.reason, "", *format_table(COLUMN_HEADERS, rows), ""]
    lines += [
        f"{variant.name}: {variant.reason}"
        for variant in result.variants
        if variant.verdict in (None, "inconclusive") or variant.status not in ("passed", "informational")
    ]
    lines.append(
        f"α = {result.alpha:g} in total, {result.variant_alpha:.2g} per variant. {format_total_usage(result.usage)}"
    )
    click.echo("\n".join(map(escape_control_characters, lines)))


def _build_junit_case(target: str, variant: "VariantResult") -> JUnitCase:
    if variant.status in ("passed", "failed"):
        status: str = variant.status
    else:
        status = "inconclusive" if variant.blocks_pass else "skipped"
    return JUnitCase(f"{target}: {variant.name}", status, variant.reason)
