"""The time that a running job has left in its current stage."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("seconds_left", sa.BigInteger))
