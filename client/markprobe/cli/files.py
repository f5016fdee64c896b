"""`markprobe export` and `analyze`, and the shared `--html` option."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from markprobe.cli.gate import exit_with_gate_result
from markprobe.cli.json_output import print_json
from markprobe.cli.options import PATH_TYPE, config_option, expect_option, json_option, open_client
from markprobe.escaping import escape_control_characters
from markprobe_api.results.gate import attach_expectation

if TYPE_CHECKING:
    from markprobe.client import Client
    from markprobe.files import RenderableResult


def validate_output_path(_: Any, __: Any, path: Path | None) -> Path | None:
    """Validate that `path` is writable before any request is sent."""
    if path and not path.exists() and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise click.BadParameter(f"{escape_control_characters(path.parent)} is not a writable directory.")
    return path


OUTPUT_PATH_TYPE = click.Path(dir_okay=False, writable=True, readable=False, path_type=Path)
html_option = click.option(
    "--html",
    "html_path",
    type=OUTPUT_PATH_TYPE,
    callback=validate_output_path,
    help="Also write a self-contained HTML page.",
)


def write_page(client: "Client", result: "RenderableResult", path: Path | None) -> None:
    """Write the page for `--html`, unless `path` is None."""
    from markprobe.files import write_file

    if path:
        write_file(path, [client.html(result)])


@click.command("export")
@click.argument("audit_id", metavar="ID")
@click.option(
    "--output",
    "-o",
    "output_path",
    type=OUTPUT_PATH_TYPE,
    callback=validate_output_path,
    help="The output file.  [default: standard output]",
)
@config_option
def export_audit(audit_id: str, output_path: Path | None, config_path: Path | None) -> None:
    """Write an audit and its evidence as JSON Lines."""
    from markprobe.files import stream_export_lines

    client = open_client(config_path)
    if output_path and str(output_path) != "-":
        client.export(audit_id, output_path)
    else:
        sys.stdout.writelines(stream_export_lines(client.find_audit(audit_id)[0].analysis, audit_id))


@click.command("analyze")
@click.argument("paths", metavar="FILE [FILE]", nargs=-1, required=True, type=PATH_TYPE)
@click.option("--column", default="", metavar="NAME|N", help="The column or tensor to read, if a file has several.")
@click.option("--alpha", type=float, metavar="RATE", help="The false positive rate of a comparison.  [default: 0.001]")
@expect_option
@json_option
@html_option
@config_option
def analyze_files(
    paths: tuple[Path, ...],
    expect: str | None,
    as_json: bool,
    html_path: Path | None,
    config_path: Path | None,
    **options: Any,
) -> None:
    """Analyze one file, or compare the second file with the first.

    A file is an export, a sample of integers (CSV, TSV, JSON, JSON Lines, or one per line), or logits (.npy or
    safetensors). No model is called, and nothing is stored.
    """
    from markprobe.cli import terminal

    client = open_client(config_path)
    report = attach_expectation(client.analyze(*paths, **options), expect)
    try:
        print_json(report) if as_json else terminal.print_report(report)
    finally:  # Printing exits if stdout is a closed pipe.
        write_page(client, report, html_path)
    exit_with_gate_result(report, expect)
