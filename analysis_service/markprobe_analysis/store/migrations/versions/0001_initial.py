"""Creates the initial schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    def create_audit_id_column(primary_key: bool = True) -> sa.Column[str]:
        foreign_key = sa.ForeignKey("audits.id", ondelete="CASCADE")
        return sa.Column("audit", sa.Text, foreign_key, primary_key=primary_key, nullable=False)

    counter_names = ["requests", "writer", "charged_requests", "charged_input_tokens", "charged_output_tokens"]
    op.create_table(
        "audits",
        sa.Column("serial", sa.Integer, primary_key=True),
        sa.Column("id", sa.Text, nullable=False, unique=True),
        sa.Column("target", sa.Text, nullable=False, index=True),
        sa.Column("state", sa.LargeBinary, nullable=False),
        sa.Column("finished", sa.Boolean, nullable=False),
        sa.Column("verdict", sa.Text, nullable=False),
        sa.Column("p_value", sa.Float),
        *(sa.Column(name, sa.Integer, nullable=False) for name in ["created_ns", *counter_names]),
    )
    op.create_table("records", create_audit_id_column(), sa.Column("message", sa.LargeBinary, nullable=False))
    op.create_table("reports", create_audit_id_column(), sa.Column("json", sa.Text, nullable=False))
    op.create_table(
        "observations",
        create_audit_id_column(),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("message", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "baselines", sa.Column("name", sa.Text, primary_key=True), create_audit_id_column(primary_key=False)
    )
