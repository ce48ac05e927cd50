"""Studies, and each job's place in one."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "studies",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("id", sa.Text, nullable=False, unique=True),
        sa.Column("requester", sa.Text, nullable=False),
        sa.Column("idempotency_key", sa.Text),
        sa.Column("request", sa.Text, nullable=False),
        sa.Column("heading", sa.JSON, nullable=False),
        sa.Column("notes", sa.JSON, nullable=False),
        sa.Column("created", sa.Double, nullable=False),
        sa.UniqueConstraint("requester", "idempotency_key", name="studies_once"),
    )
    op.create_index("studies_newest", "studies", ["requester", "number"])
    op.add_column("jobs", sa.Column("study", sa.Text))
    op.add_column("jobs", sa.Column("analysis", sa.Text))
    op.create_index("jobs_of_study", "jobs", ["study"])
