"""Adds audit groups, and the scheme, cost and labels of each audit's summary."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("audits", sa.Column("scheme", sa.Text))
    op.add_column("audits", sa.Column("cost", sa.Float))
    op.add_column("audits", sa.Column("labels", sa.Text))
    # The columns stay null for a corrupt report.
    op.execute(
        """
        UPDATE audits SET (scheme, cost, labels) = (
            SELECT json_extract(json, '$.scheme.family'), json_extract(json, '$.usage.cost'),
                json_extract(json, '$.labels')
            FROM reports WHERE reports.audit = audits.id AND json_valid(json)
        )
        """
    )
    op.create_table(
        "audit_groups",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("message", sa.LargeBinary, nullable=False),
        sa.Column("budget", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "group_members",
        sa.Column("audit", sa.Text, primary_key=True),
        sa.Column(
            "group_id", sa.Text, sa.ForeignKey("audit_groups.id", ondelete="CASCADE"), nullable=False, index=True
        ),
        sa.Column("input_token_price", sa.Float, nullable=False),
        sa.Column("output_token_price", sa.Float, nullable=False),
        sa.Column("requests", sa.Integer, nullable=False),
        sa.Column("input_tokens", sa.Integer, nullable=False),
        sa.Column("output_tokens", sa.Integer, nullable=False),
        sa.Column("margin_tokens", sa.Integer, nullable=False),
    )
