"""Prints the result of `markprobe audit` and `show`."""

from typing import TYPE_CHECKING

from markprobe.cli.group import print_group
from markprobe.cli.json_output import print_json
from markprobe.cli.resume_hint import print_audit_hint, print_group_hint

if TYPE_CHECKING:
    from markprobe.client import Client
    from markprobe_api.results.group import AuditGroup
    from markprobe_api.results.report import Report


def print_result(client: "Client", result: "Report | AuditGroup", as_json: bool) -> None:
    """Print `result` as JSON, or as text followed by any hint on how to resume it."""
    from markprobe.cli import terminal
    from markprobe_api.results.group import AuditGroup

    if as_json:
        print_json(result)
    elif isinstance(result, AuditGroup):
        print_group(result)
        print_group_hint(client, result.id)
    else:
        terminal.print_report(result)
        if not result.finished:
            print_audit_hint(client, result.id)
