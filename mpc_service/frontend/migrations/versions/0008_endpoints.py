"""Scoring endpoints."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.create_table(
        "endpoints",
        sa.Column("id", sa.Text, sa.ForeignKey("jobs.id"), primary_key=True),
        sa.Column("until", sa.Double, nullable=False),
        sa.Column("used", sa.BigInteger, nullable=False),
        sa.Column("closed", sa.Text),
    )
