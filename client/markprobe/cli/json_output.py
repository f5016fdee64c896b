"""Prints the output of `--json`."""

from typing import Any

import click


def print_json(value: Any) -> None:
    """Print `value` as one ASCII-encoded JSON object."""
    from pydantic_core import to_json

    click.echo(to_json(value, indent=2, ensure_ascii=True, inf_nan_mode="null").decode())
