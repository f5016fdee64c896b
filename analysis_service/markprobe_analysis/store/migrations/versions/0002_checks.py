"""Adds the table `checks`, the history of watched targets."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "checks",
        sa.Column("serial", sa.Integer, primary_key=True),
        sa.Column("name", sa.Text, nullable=False, index=True),
        sa.Column("json", sa.Text, nullable=False),
        sa.Column("reference", sa.Text),
    )
