"""The front end's tables. Times are seconds since 1970. A change here needs a revision in migrations/versions."""

from sqlalchemy import BigInteger, Double, String, Text, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from mpc_service.views import State


class Base(DeclarativeBase):
    type_annotation_map = {str: Text, float: Double, State: String(20)}  # noqa: RUF012


class TokenRow(Base):
    __tablename__ = "tokens"

    digest: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str]
    created: Mapped[float]


class NodeRow(Base):
    __tablename__ = "nodes"

    name: Mapped[str] = mapped_column(primary_key=True)
    version: Mapped[str]
    boot: Mapped[str]
    seen: Mapped[float]
    catalogue: Mapped[str] = mapped_column(deferred=True)


class JobRow(Base):
    __tablename__ = "jobs"
    __table_args__ = (UniqueConstraint("requester", "idempotency_key", name="jobs_once"),)

    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    requester: Mapped[str]
    idempotency_key: Mapped[str | None]
    request: Mapped[str]
    plan: Mapped[str]
    state: Mapped[State] = mapped_column(index=True)
    attempt: Mapped[str | None]
    stage: Mapped[str] = mapped_column(default="")
    done: Mapped[int] = mapped_column(BigInteger, default=0)
    total: Mapped[int] = mapped_column(BigInteger, default=0)
    error: Mapped[str | None]
    error_is_input: Mapped[bool] = mapped_column(default=False)
    result: Mapped[str | None] = mapped_column(deferred=True)
    created: Mapped[float]
    started: Mapped[float | None]
    finished: Mapped[float | None]


class PartRow(Base):
    """A node's part in an attempt that is running. Its outcome holds its share of the result until all have come."""

    __tablename__ = "parts"

    attempt: Mapped[str] = mapped_column(primary_key=True)
    node: Mapped[str] = mapped_column(primary_key=True)
    rank: Mapped[int]
    boot: Mapped[str | None]  # Of the node when it was handed the plan.
    outcome: Mapped[bytes | None] = mapped_column(deferred=True)
    reported: Mapped[float | None]


class ModelRow(Base):
    __tablename__ = "models"

    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    job: Mapped[str]
    kind: Mapped[str]
    created: Mapped[float]
    onnx: Mapped[bytes] = mapped_column(deferred=True)
