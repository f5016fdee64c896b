"""Runs the CLI in this process."""

from click.testing import CliRunner

from markprobe.cli import main


def run_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
