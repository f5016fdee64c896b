"""Prints the result of `markprobe audit` with several targets."""

import sys
from typing import TYPE_CHECKING, NoReturn

import click

from markprobe.cli.gate import print_schemes_not_ruled_out
from markprobe.cli.table import format_compact_interval, format_number, format_table, format_total_usage
from markprobe.escaping import escape_control_characters
from markprobe.gate import EXIT_CODES, GroupExpectationError, describe_schemes_not_ruled_out, describe_unmet_expectation

if TYPE_CHECKING:
    from markprobe_api.results.group import AuditGroup, MemberReport, UnstartedAudit

COLUMN_HEADERS = ("TARGET", "VERDICT", "RESULT", "P", "SCHEME", "STRENGTH", "REQUESTS", "COST", "AUDIT")


def print_group(group: "AuditGroup") -> None:
    """Print one table row per target, and the reason for each target that did not pass and has no error."""
    expectation_text = f" (expected: {group.expect})" if group.expect else ""
    lines = [f"{group.id}: {group.describe_statuses()}{expectation_text}", ""]
    lines += format_table(COLUMN_HEADERS, (_build_row(group, audit) for audit in group.audits))
    lines.append("")
    lines += [
        f"{audit.target}: {describe_audit(audit, group.expect)}"
        for audit in group.audits
        if audit.status != "passed" and not audit.error
    ]
    lines.append(format_total_usage(group.usage))
    click.echo("\n".join(map(escape_control_characters, lines)))


def describe_audit(audit: "MemberReport | UnstartedAudit", expect: str | None) -> str:
    """Return the sentences that explain the status of `audit`."""
    if audit.id is None or audit.status == "error":
        return audit.error or audit.reason
    expectation_message = describe_unmet_expectation(audit, expect) if expect and audit.status != "passed" else None
    not_ruled_out_message = describe_schemes_not_ruled_out(audit) if expect == "unmarked" else None
    return " ".join(filter(None, (expectation_message, audit.reason, not_ruled_out_message, audit.error)))


def print_group_errors(group: "AuditGroup") -> None:
    """Print the error message of each target that has one, on stderr."""
    for audit in group.audits:
        if audit.error:
            click.echo(escape_control_characters(f"Error: {audit.target}: {audit.error}"), err=True)


def exit_with_group_result(group: "AuditGroup") -> NoReturn:
    """Exit with the code of the group's most severe status, after printing errors and unmet expectations."""
    print_group_errors(group)
    if group.expect == "unmarked":
        print_schemes_not_ruled_out({audit.target: audit for audit in group.audits if audit.id is not None})
    if group.expect and group.status != "passed":
        click.echo(escape_control_characters(GroupExpectationError(group)), err=True)
    sys.exit(EXIT_CODES[group.status])


def _build_row(group: "AuditGroup", audit: "MemberReport | UnstartedAudit") -> list[str | None]:
    if audit.id is None:
        return [audit.target, None, audit.status, *[None] * (len(COLUMN_HEADERS) - 3)]
    return [
        audit.target,
        audit.verdict if audit.verdict_sought and not audit.has_error_without_verdict else None,
        group.get_status_label(audit.status),
        format_number(audit.p_value, ".2g"),
        audit.scheme.family if audit.scheme else None,
        format_compact_interval(audit.strength),
        f"{audit.usage.requests:,}",
        format_number(audit.usage.cost, ".4g"),
        audit.id,
    ]
