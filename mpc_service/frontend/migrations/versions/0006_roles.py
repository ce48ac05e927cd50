"""The notices that wait for owners, and the node that makes each dry run."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("asks", sa.Column("notice", sa.LargeBinary))
    op.add_column("quotes", sa.Column("node", sa.Text, nullable=False, server_default=""))
