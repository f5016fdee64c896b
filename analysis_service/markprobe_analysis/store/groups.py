"""Queries on audit groups and their shared budget. Each function runs in the caller's transaction."""

import sqlalchemy as sa

from markprobe_analysis.budget import Charge, SharedBudget
from markprobe_analysis.store.schema import audit_groups, audits, group_members
from markprobe_api.errors import NotFoundError
from markprobe_api.v1 import analysis_pb2 as pb
from markprobe_api.v1.audit_pb2 import Budget, Usage

_member_columns = group_members.c
_COST_EXPRESSION = (
    _member_columns.input_tokens * _member_columns.input_token_price
    + _member_columns.output_tokens * _member_columns.output_token_price
)

# These statements run for every request of an audit in a group, so they are built once.
_UPDATE_MEMBER = group_members.update().where(_member_columns.audit == sa.bindparam("audit_id"))
_SELECT_LIMITS = sa.select(audit_groups.c.budget).where(audit_groups.c.id == sa.bindparam("group_id"))
_SUM_OTHER_MEMBERS = sa.select(
    sa.func.total(_member_columns.requests),
    sa.func.total(_member_columns.input_tokens + _member_columns.output_tokens + _member_columns.margin_tokens),
    sa.func.total(_COST_EXPRESSION + _member_columns.margin_tokens * _member_columns.output_token_price),
).where(_member_columns.group_id == sa.bindparam("group_id"), _member_columns.audit != sa.bindparam("audit_id"))


def insert_group(connection: sa.Connection, group: pb.AuditGroup) -> None:
    """Insert a group that has no audits yet."""
    connection.execute(audit_groups.insert(), {"id": group.id, **_serialize_group(group)})


def update_group(connection: sa.Connection, group: pb.AuditGroup) -> None:
    """Replace a group, and reset any `margin_tokens` that a killed process reserved."""
    connection.execute(audit_groups.update().where(audit_groups.c.id == group.id), _serialize_group(group))
    connection.execute(group_members.update().where(_member_columns.group_id == group.id), {"margin_tokens": 0})


def update_error_message(connection: sa.Connection, group_id: str, target_name: str, error_message: str) -> None:
    """Set the error message of `target_name`, or clear it if `error_message` is empty. Requires the write lock."""
    group = select_group(connection, group_id).group
    if error_message:
        group.error_messages[target_name] = error_message
    elif not group.error_messages.pop(target_name, None):
        return
    connection.execute(audit_groups.update().where(audit_groups.c.id == group_id), _serialize_group(group))


def select_group(connection: sa.Connection, group_id: str) -> pb.GetAuditGroupResponse:
    """Return a group with its audits and their total charge. Raises `NotFoundError` for an unknown `group_id`."""
    message = connection.scalar(sa.select(audit_groups.c.message).where(audit_groups.c.id == group_id))
    if message is None:
        raise NotFoundError(f"There is no group {group_id[:100]!r}; `markprobe list` shows each audit's group.")
    query = (
        sa.select(group_members, audits.c.target, _COST_EXPRESSION.label("cost"))
        .outerjoin(audits, audits.c.id == _member_columns.audit)
        .where(_member_columns.group_id == group_id)
        .order_by(audits.c.serial)
    )
    rows = connection.execute(query).all()
    return pb.GetAuditGroupResponse(
        group=pb.AuditGroup.FromString(message),
        audit_ids={row.target: row.audit for row in rows if row.target},
        charged_usage=Usage(
            requests=sum(row.requests for row in rows),
            input_tokens=sum(row.input_tokens for row in rows),
            output_tokens=sum(row.output_tokens for row in rows),
        ),
        charged_cost=sum(row.cost for row in rows),
    )


def delete_group(connection: sa.Connection, group_id: str) -> list[str]:
    """Delete a group and its audits. Returns the IDs of the audits."""
    select_group(connection, group_id)
    audit_ids = list(connection.scalars(sa.select(_member_columns.audit).where(_member_columns.group_id == group_id)))
    connection.execute(audits.delete().where(audits.c.id.in_(audit_ids)))
    connection.execute(audit_groups.delete().where(audit_groups.c.id == group_id))
    return audit_ids


def insert_member(connection: sa.Connection, audit: pb.Audit) -> None:
    """Add `audit` to its group, with a charge of zero."""
    row = {
        "audit": audit.id,
        "group_id": audit.group_id,
        "input_token_price": audit.target.prices.input_per_million / 1e6,
        "output_token_price": audit.target.prices.output_per_million / 1e6,
    }
    connection.execute(group_members.insert(), row)


def update_member(connection: sa.Connection, audit_id: str, charge: Charge, margin_tokens: int) -> None:
    """Set the `charge` and `margin_tokens` that count against the group's limits for `audit_id`."""
    connection.execute(
        _UPDATE_MEMBER, {"audit_id": audit_id, "margin_tokens": margin_tokens, **charge.get_usage_fields()}
    )


def lock_shared_budget(connection: sa.Connection, group_id: str, audit_id: str) -> SharedBudget:
    """Acquire the database's write lock, and return the group's budget, excluding the charge of `audit_id`.

    No other thread or process can change the result until the transaction ends.
    """
    connection.exec_driver_sql("BEGIN IMMEDIATE")
    serialized_limits = connection.scalar(_SELECT_LIMITS, {"group_id": group_id})
    if serialized_limits is None:
        raise NotFoundError(f"The group {group_id} has been deleted.")
    request_count, token_count, cost = connection.execute(
        _SUM_OTHER_MEMBERS, {"group_id": group_id, "audit_id": audit_id}
    ).one()
    return SharedBudget(group_id, Budget.FromString(serialized_limits), int(request_count), int(token_count), cost)


def _serialize_group(group: pb.AuditGroup) -> dict[str, bytes]:
    return {"message": group.SerializeToString(), "budget": group.options.budget.SerializeToString()}
