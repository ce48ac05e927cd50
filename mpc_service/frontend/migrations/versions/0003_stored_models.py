"""Models that jobs can use, and uploaded ONNX files."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("models", sa.Column("card", sa.Text))
    op.add_column("models", sa.Column("words", sa.LargeBinary))
    op.add_column("models", sa.Column("holders", sa.JSON, nullable=False, server_default="[]"))
    op.add_column("nodes", sa.Column("models", sa.Text, nullable=False, server_default="{}"))
    op.create_table(
        "graphs",
        sa.Column("requester", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("created", sa.Double, nullable=False),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
