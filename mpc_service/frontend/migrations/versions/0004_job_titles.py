"""What a list of jobs needs, however many there are."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("title", sa.Text, nullable=False, server_default=""))
    op.create_index("jobs_newest", "jobs", ["requester", "number"])
