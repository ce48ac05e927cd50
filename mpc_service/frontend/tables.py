"""The front end's tables. Times are seconds since 1970. A change here needs a revision in migrations/versions."""

from typing import Any, Literal

from sqlalchemy import JSON, BigInteger, Double, ForeignKey, Index, String, Text, UniqueConstraint, false
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from mpc_service.contract.wire.views import State, Verdict

Due = Literal["plan", "end", "nothing"]
QUOTE_WANTED_SECONDS = 60  # A dry run that nobody has asked about for this long is dropped.


class Base(DeclarativeBase):
    """The declarative base of the tables, which maps Python types to column types for SQLite and PostgreSQL."""

    type_annotation_map = {str: Text, float: Double, State: String(20), Verdict: Text, Due: Text}  # noqa: RUF012


class TokenRow(Base):
    """A bearer token, of which only the SHA-256 digest is stored."""

    __tablename__ = "tokens"

    digest: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str]
    admin: Mapped[bool]
    created: Mapped[float]
    expires: Mapped[float]
    revoked: Mapped[float | None]

    @property
    def id(self) -> str:
        """The start of the digest, by which an operator lists or revokes the token."""
        return self.digest[:12]


class NodeRow(Base):
    """What a node last reported about itself. `links`, `catalogue` and `models` are JSON."""

    __tablename__ = "nodes"

    name: Mapped[str] = mapped_column(primary_key=True)
    version: Mapped[str]
    boot: Mapped[str]  # A random ID that changes whenever the node restarts.
    seen: Mapped[float]  # The time of its last heartbeat.
    memory: Mapped[int] = mapped_column(BigInteger)
    jobs: Mapped[int] = mapped_column(server_default="1")  # How many it runs at once.
    links: Mapped[str]
    catalogue: Mapped[str] = mapped_column(deferred=True)
    models: Mapped[str] = mapped_column(deferred=True, server_default="{}")


class AskRow(Base):
    """The request to one node to take part in a job, with that node's verdict."""

    __tablename__ = "asks"
    __table_args__ = (Index("asks_due", "node", "due"),)

    job: Mapped[str] = mapped_column(ForeignKey("jobs.id"), primary_key=True)
    node: Mapped[str] = mapped_column(primary_key=True)
    rank: Mapped[int]
    memory: Mapped[int | None] = mapped_column(BigInteger)  # The job's estimate at this node, in bytes.
    verdict: Mapped[Verdict] = mapped_column(default="pending")
    reason: Mapped[str] = mapped_column(default="")
    due: Mapped[Due] = mapped_column(default="plan")  # What the node has still to be told.
    notice: Mapped[bytes | None] = mapped_column(deferred=True)  # From the job's leader, sealed to this node.


class JobRow(Base):
    """A submitted job: its plan, its state and progress and, once it has ended, its result or error."""

    __tablename__ = "jobs"
    __table_args__ = (
        UniqueConstraint("requester", "idempotency_key", name="jobs_once"),
        Index("jobs_of_requester", "requester", "state"),
        Index("jobs_newest", "requester", "number"),
        Index("jobs_of_study", "study"),
    )

    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    requester: Mapped[str]
    title: Mapped[str] = mapped_column(server_default="")
    study: Mapped[str | None]
    analysis: Mapped[str | None]
    idempotency_key: Mapped[str | None]
    request: Mapped[str]  # The SHA-256 of the job as it was sent.
    plan: Mapped[str] = mapped_column(deferred=True)
    is_short: Mapped[bool] = mapped_column(server_default=false())  # As `fair_queue` means it.
    state: Mapped[State] = mapped_column(index=True)
    attempt: Mapped[str | None] = mapped_column(index=True)
    interruptions: Mapped[list[str]] = mapped_column(JSON, default=list)
    stage: Mapped[str] = mapped_column(default="")
    done: Mapped[int] = mapped_column(BigInteger, default=0)
    total: Mapped[int] = mapped_column(BigInteger, default=0)
    seconds_left: Mapped[int | None] = mapped_column(BigInteger)
    error: Mapped[str | None]
    error_is_input: Mapped[bool] = mapped_column(default=False)
    result: Mapped[str | None] = mapped_column(deferred=True)
    created: Mapped[float]
    expires: Mapped[float]
    ready: Mapped[float | None]  # From when a queued job may start.
    started: Mapped[float | None] = mapped_column(index=True)
    finished: Mapped[float | None]
    asks: Mapped[list[AskRow]] = relationship(order_by=AskRow.rank, lazy="joined")


class StudyRow(Base):
    """A submitted study. Its analyses are the jobs that name it, and its state and its result follow from theirs."""

    __tablename__ = "studies"
    __table_args__ = (
        UniqueConstraint("requester", "idempotency_key", name="studies_once"),
        Index("studies_newest", "requester", "number"),
    )

    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    requester: Mapped[str]
    idempotency_key: Mapped[str | None]
    request: Mapped[str]  # The SHA-256 of the study as it was sent.
    heading: Mapped[dict[str, Any]] = mapped_column(JSON)
    notes: Mapped[list[str]] = mapped_column(JSON)
    created: Mapped[float]


class PartRow(Base):
    """A node's part in an attempt that is running. Its outcome holds its share of the result until all have come."""

    __tablename__ = "parts"

    attempt: Mapped[str] = mapped_column(primary_key=True)
    node: Mapped[str] = mapped_column(primary_key=True)
    rank: Mapped[int]
    boot: Mapped[str | None]  # The node's boot ID when it was told to start.
    outcome: Mapped[bytes | None] = mapped_column(deferred=True)
    reported: Mapped[float | None]


class ModelRow(Base):
    """A model that a job has trained: its card and, once it is released to the analyst, its weights and ONNX file."""

    __tablename__ = "models"

    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    job: Mapped[str]
    requester: Mapped[str]
    kind: Mapped[str]
    created: Mapped[float]
    onnx: Mapped[bytes] = mapped_column(deferred=True)  # Or a zipped adapter. Empty while parties hold the model.
    card: Mapped[str | None] = mapped_column(deferred=True)
    words: Mapped[bytes | None] = mapped_column(deferred=True)
    holders: Mapped[list[str]] = mapped_column(JSON, server_default="[]")


class EndpointRow(Base):
    """A scoring endpoint, under the ID of the job that opened it. Its terms are in that job's plan."""

    __tablename__ = "endpoints"

    id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), primary_key=True)
    until: Mapped[float]
    used: Mapped[int] = mapped_column(BigInteger)
    closed: Mapped[str | None]  # Why.


class GraphRow(Base):
    """An ONNX file that an analyst has uploaded, under the name that jobs use for it."""

    __tablename__ = "graphs"

    requester: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    created: Mapped[float]
    content: Mapped[bytes] = mapped_column(deferred=True)


class QuoteRow(Base):
    """A dry run that one node is asked for. Its ID is a hash of the plan, so the same question is run once."""

    __tablename__ = "quotes"

    id: Mapped[str] = mapped_column(primary_key=True)
    plan: Mapped[str] = mapped_column(deferred=True)
    created: Mapped[float]
    asked: Mapped[float]
    node: Mapped[str] = mapped_column(server_default="")
    outcome: Mapped[str | None]


class TermsRow(Base):
    """The terms under which contributors upload to a data set, with the number of uploads so far."""

    __tablename__ = "terms"

    dataset: Mapped[str] = mapped_column(primary_key=True)
    terms: Mapped[str]
    uploads: Mapped[int]


class InvitationRow(Base):
    """An invitation to make one upload. Only the SHA-256 digest of its code is stored."""

    __tablename__ = "invitations"

    digest: Mapped[str] = mapped_column(primary_key=True)
    dataset: Mapped[str]
    most_rows: Mapped[int]
    expires: Mapped[float]


class UploadRow(Base):
    """One contributor's rows, as an encrypted share for each party."""

    __tablename__ = "uploads"

    dataset: Mapped[str] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    invitation: Mapped[str] = mapped_column(unique=True)
    rows: Mapped[int]
    content: Mapped[str] = mapped_column(deferred=True)
