"""The current schema.

Each change also needs a file in `migrations/versions` and a new `REVISION`. A backfilled column also needs an
expression in `views.py`.
"""

from sqlalchemy import Boolean, Column, Float, ForeignKey, Integer, LargeBinary, MetaData, Table, Text

REVISION = "0003"

metadata = MetaData()


def _create_audit_id_column(*, primary_key: bool) -> Column[str]:
    return Column("audit", Text, ForeignKey("audits.id", ondelete="CASCADE"), primary_key=primary_key, nullable=False)


audits = Table(
    "audits",
    metadata,
    # Only small columns: `ListAudits` scans these rows, and every request updates one row.
    Column("serial", Integer, primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    Column("target", Text, nullable=False, index=True),
    Column("created_ns", Integer, nullable=False),
    Column("state", LargeBinary, nullable=False),  # The fields of the `Audit` message that a run changes.
    Column("finished", Boolean, nullable=False),
    Column("verdict", Text, nullable=False),
    Column("p_value", Float),
    Column("requests", Integer, nullable=False),
    Column("writer", Integer, nullable=False, default=0),  # The fencing token of the current `AuditWriter`.
    Column("charged_requests", Integer, nullable=False, default=0),
    Column("charged_input_tokens", Integer, nullable=False, default=0),
    Column("charged_output_tokens", Integer, nullable=False, default=0),
    Column("scheme", Text),
    Column("cost", Float),
    Column("labels", Text),  # A JSON object.
)
records = Table(
    "records", metadata, _create_audit_id_column(primary_key=True), Column("message", LargeBinary, nullable=False)
)
reports = Table("reports", metadata, _create_audit_id_column(primary_key=True), Column("json", Text, nullable=False))
observations = Table(
    "observations",
    metadata,
    _create_audit_id_column(primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("message", LargeBinary, nullable=False),
)
checks = Table(
    "checks",
    metadata,
    Column("serial", Integer, primary_key=True),
    Column("name", Text, nullable=False, index=True),
    Column("json", Text, nullable=False),
    Column("reference", Text),  # The report that later checks are compared with, if this check set the baseline.
)
baselines = Table(
    "baselines", metadata, Column("name", Text, primary_key=True), _create_audit_id_column(primary_key=False)
)
audit_groups = Table(
    "audit_groups",
    metadata,
    Column("id", Text, primary_key=True),
    Column("message", LargeBinary, nullable=False),
    Column("budget", LargeBinary, nullable=False),  # A copy of `options.budget`, which every reservation reads.
)
group_members = Table(
    "group_members",
    metadata,
    Column("audit", Text, primary_key=True),  # Not a foreign key: the charge of a deleted audit still counts.
    Column("group_id", Text, ForeignKey("audit_groups.id", ondelete="CASCADE"), nullable=False, index=True),
    Column("input_token_price", Float, nullable=False),
    Column("output_token_price", Float, nullable=False),
    Column("requests", Integer, nullable=False, default=0),
    Column("input_tokens", Integer, nullable=False, default=0),
    Column("output_tokens", Integer, nullable=False, default=0),
    Column("margin_tokens", Integer, nullable=False, default=0),  # Reserved for overruns of the requests in flight.
)
