"""The command-line interface. Each command imports the SDK lazily, so that `--help` is fast."""

import io
import os
import pkgutil
import sys
import warnings
from typing import Any

import click

from markprobe.escaping import escape_control_characters
from markprobe.gate import ExitCode
from markprobe_api.errors import MarkprobeError, UsageError

COMMANDS = {
    "audit": "markprobe.cli.audit:audit_targets",
    "coverage": "markprobe.cli.coverage:check_coverage",
    "list": "markprobe.cli.records:list_audits",
    "show": "markprobe.cli.records:show_report",
    "export": "markprobe.cli.files:export_audit",
    "analyze": "markprobe.cli.files:analyze_files",
    "watch": "markprobe.cli.watch:watch_targets",
    "delete": "markprobe.cli.records:delete_audits",
    "tests": "markprobe.cli.registry:list_tests",
    "serve": "markprobe.cli.serve:run_service",
}


class _LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return pkgutil.resolve_name(COMMANDS[cmd_name]) if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: click.echo(
                    f"Warning: {escape_control_characters(message)}", err=True
                )
                return super().invoke(ctx)
        except MarkprobeError as error:
            click.echo(f"Error: {escape_control_characters(error)}", err=True)
            ctx.exit(ExitCode.USAGE if isinstance(error, UsageError) else ExitCode.ERROR)
        except UnicodeEncodeError as error:
            click.echo(f"Error: The output cannot be encoded as {error.encoding}; check the locale.", err=True)
            ctx.exit(ExitCode.ERROR)
        except KeyboardInterrupt:
            ctx.exit(ExitCode.INTERRUPTED)


@click.group(cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="markprobe")
@click.option("--config", "config_path", metavar="FILE", help="The settings file.  [default: markprobe.toml]")
def main(config_path: str | None) -> None:
    """Detect whether a language model watermarks its output, without the key."""
    # gRPC's native log lines would be interleaved with the error messages.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Some locales cannot encode Greek letters.
