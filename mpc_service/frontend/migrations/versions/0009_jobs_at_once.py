"""Several jobs at once. A job that is already stored has no estimate of its memory, and so runs alone."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.drop_index("jobs_one_running", "jobs")
    op.add_column("nodes", sa.Column("jobs", sa.Integer, nullable=False, server_default="1"))
    op.add_column("jobs", sa.Column("is_short", sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("asks", sa.Column("memory", sa.BigInteger))
    op.create_index("ix_jobs_started", "jobs", ["started"])
