"""Prints the command that resumes an unfinished audit or group."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from markprobe.client import Client
    from markprobe_api.v1.analysis_pb2 import GetAuditResponse
    from markprobe_api.v1.audit_pb2 import Budget, Usage

EXHAUSTED_USAGE_FRACTION = 0.5
"""A limit with at least this usage fraction may have stopped an audit, since reservations are upper bounds."""


def print_audit_hint(client: "Client", audit_id: str) -> None:
    """Print the resume command of an unfinished audit, or the reason that it is not resumable."""
    record = client.find_audit(audit_id)[1]
    if not record.resumable:
        click.echo(
            f"The audit cannot be resumed, because it has plan version {record.audit.plan_version}. Start a new audit."
        )
    elif record.audit.group_id:
        print_group_hint(client, record.audit.group_id)
    else:
        limits = _double_exhausted_limits(record.audit.caps, _get_charges(record))
        click.echo(_format_hint(audit_id, limits if record.audit.budget_exhausted else {}))


def print_group_hint(client: "Client", group_id: str) -> None:
    """Print the resume command of a group, unless none of its audits can be resumed or started."""
    group_record = client.find_group(group_id)[1]
    records = [client.find_audit(audit_id)[1] for audit_id in group_record.audit_ids.values()]
    if len(records) == len(group_record.group.targets) and not any(record.resumable for record in records):
        return
    shared_budget = group_record.group.options.budget
    total_charges = _map_limits_to_charges(group_record.charged_usage, group_record.charged_cost)
    limits: dict[str, float] = {}
    for record in (record for record in records if record.audit.budget_exhausted):
        limits |= _double_exhausted_limits(shared_budget, total_charges)
        # A new limit is shared, so the replacement for an audit's default limit must cover the group's total.
        audit_budget, charges = record.audit.caps, _get_charges(record)
        for limit_name in _double_exhausted_limits(audit_budget, charges):
            if not getattr(shared_budget, limit_name) and 2 * charges[limit_name] >= getattr(audit_budget, limit_name):
                limits[limit_name] = 2 * total_charges[limit_name]
    click.echo(f"\nThis group is unfinished.\n{_format_hint(group_id, limits)}")


def _get_charges(record: "GetAuditResponse") -> dict[str, float]:
    charged_usage, prices = record.charged, record.audit.target.prices
    cost = (
        charged_usage.input_tokens * prices.input_per_million + charged_usage.output_tokens * prices.output_per_million
    ) / 1e6
    return _map_limits_to_charges(charged_usage, cost)


def _map_limits_to_charges(charged_usage: "Usage", cost: float) -> dict[str, float]:
    token_count = charged_usage.input_tokens + charged_usage.output_tokens
    return {"max_requests": charged_usage.requests, "max_total_tokens": token_count, "max_cost": cost}


def _double_exhausted_limits(budget: "Budget", charges: Mapping[str, float]) -> dict[str, float]:
    """Double each limit of `budget` that may have stopped a run, since an exhausted limit permits no request."""
    limits = {field.name: limit for field, limit in budget.ListFields()}
    used_fractions = {limit_name: charges[limit_name] / limit for limit_name, limit in limits.items()}
    threshold = min(EXHAUSTED_USAGE_FRACTION, max(used_fractions.values(), default=0))
    return {
        limit_name: 2 * limits[limit_name] for limit_name, fraction in used_fractions.items() if fraction >= threshold
    }


def _format_hint(resume_id: str, limits: Mapping[str, float]) -> str:
    from markprobe.cli.terminal import format_resume_hint

    arguments = [
        text for limit_name, limit in limits.items() for text in (f"--{limit_name.replace('_', '-')}", str(limit))
    ]
    return format_resume_hint(resume_id, arguments)
