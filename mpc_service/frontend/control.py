"""The gRPC control service that nodes call. Its state is in the database, so a restart loses nothing."""

import contextlib
import functools
import json
import threading
from collections.abc import Iterator

import grpc
from sqlalchemy import ColumnElement, select, update
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from mpc_service.common.clock import Clock
from mpc_service.common.process import one_line
from mpc_service.contract import limits
from mpc_service.contract.job.encoders import EMBEDDING
from mpc_service.contract.job.schema import CATALOGUE
from mpc_service.contract.members.roster import Member
from mpc_service.contract.models.cards import HOLDINGS
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.results.result import Receipts
from mpc_service.contract.version import VERSION
from mpc_service.contract.wire import channels
from mpc_service.contract.wire.copies import copied_to
from mpc_service.contract.wire.links import LINKS
from mpc_service.contract.wire.outcome import Outcome
from mpc_service.contract.wire.stubs.control_pb2 import Chunk, Idle, Order, Progress, Request, Status, Taken, Wake
from mpc_service.contract.wire.stubs.control_pb2_grpc import ControlServicer
from mpc_service.contract.wire.views import UNFINISHED
from mpc_service.frontend import models, quotes
from mpc_service.frontend.database import cause_of
from mpc_service.frontend.endpoints import close_lost_endpoints, settle_endpoints
from mpc_service.frontend.nodes import LEAST_FRESH_SECONDS
from mpc_service.frontend.service import Service
from mpc_service.frontend.tables import AskRow, JobRow, NodeRow, PartRow
from mpc_service.frontend.uploads import uploads_for

_OUTCOME_BYTES = 20 * limits.PARAMETERS
_NOTICE_BYTES = 1 << 16
_SEEN_SECONDS = 1  # How often a heartbeat is written down.
_CALLS_AT_ONCE = 16  # Those that use the database. The server has far more threads, for the streams of endpoints.
_MAX_REQUESTS = 50
_MAX_ENDED = 200
_AWAITS_APPROVAL = AskRow.job.in_(select(JobRow.id).filter_by(state="awaiting_approval"))
_IS_UNFINISHED = AskRow.job.in_(select(JobRow.id).where(JobRow.state.in_(UNFINISHED)))


class Control(ControlServicer):
    """Tells each node what to do next, and stores what it reports. A caller is known by its TLS certificate."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._clock = service.clock
        self._turns = threading.Semaphore(_CALLS_AT_ONCE)

    def Sync(self, request: Status, context: grpc.ServicerContext) -> Order:
        """Take a node's heartbeat and answers, and reply with its attempts, its new requests and any dry run."""
        member = channels.caller(context, self._service.members.roster().nodes)
        order = Order()
        with self._session(context) as session:
            is_back = _record_heartbeat(session, member, request, self._clock)
            _record_answers(session, member.name, request)
            session.commit()
            settle_endpoints(session, member.name, request, order, self._clock)
            session.commit()
            _add_attempts(session, member.name, request, order)
            if request.version == VERSION:
                if not member.input_only:
                    _add_quote(session, member.name, request, order, self._clock)
                _add_requests(session, member.name, order)
        if request.answers or request.closed or is_back:
            self._service.changed.set()
        return order

    def Wait(self, request: Idle, context: grpc.ServicerContext) -> Wake:
        """Hold an idle node's call until it has a reason to call `Sync`."""
        member = channels.caller(context, self._service.members.roster().nodes)
        self._service.waiting_room.wait(member.name)
        return Wake()

    def Report(self, request_iterator: Iterator[Chunk], context: grpc.ServicerContext) -> Taken:
        """Store the outcome of a node's attempt, or of its dry run, which arrives in chunks."""
        member = channels.caller(context, self._service.members.roster().nodes)
        task = ""
        body = bytearray()
        for chunk in request_iterator:
            task = chunk.id
            body += chunk.data
            if len(body) > _OUTCOME_BYTES:
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"an outcome is at most {_OUTCOME_BYTES} bytes")
            with self._session(context) as session:  # A chunk counts as a heartbeat: no Sync comes meanwhile.
                session.execute(update(NodeRow).filter_by(name=member.name).values(seen=self._clock.now()))
                session.commit()
        with self._session(context) as session:
            outcome = Outcome.model_validate_json(body)
            if outcome.failure:
                outcome.failure.message = one_line(outcome.failure.message)
            part = update(PartRow).filter_by(attempt=task, node=member.name, reported=None)
            stored = outcome.model_dump_json(exclude={"notices"}).encode()
            reporter = session.scalar(part.values(outcome=stored, reported=self._clock.now()).returning(PartRow.node))
            if reporter and _leads(session, reporter, task):
                _record_notices(session, task, outcome.notices)
            quotes.record(session, member.name, task, outcome)
            session.commit()
        self._service.changed.set()
        return Taken()

    def Fetch(self, request: Request, context: grpc.ServicerContext) -> Iterator[Chunk]:
        """Stream to a party its own encrypted shares of the contributed rows that one of its jobs uses."""
        party = channels.caller(context, self._service.members.roster().having("party")).name
        with self._session(context) as session:
            plan = _plan_sent_to(session, party, request.id)
            if plan and plan.contributed:
                for upload in uploads_for(session, plan.contributed, party):
                    yield Chunk(data=upload.model_dump_json().encode())

    def FetchModel(self, request: Request, context: grpc.ServicerContext) -> Iterator[Chunk]:
        """Stream to a party the weights of the released or uploaded model that one of its jobs uses."""
        party = channels.caller(context, self._service.members.roster().having("party")).name
        with self._session(context) as session:
            plan = _plan_sent_to(session, party, request.id)
            weights = models.public_weights(session, plan) if plan else b""
        yield from _chunks(weights)

    def FetchResult(self, request: Request, context: grpc.ServicerContext) -> Iterator[Chunk]:
        """Stream to a party the sealed result of one of its jobs, if every party has allowed it a copy."""
        party = channels.caller(context, self._service.members.roster().having("party")).name
        with self._session(context) as session:
            job = session.scalar(select(JobRow).where(JobRow.id == request.id, JobRow.asks.any(AskRow.node == party)))
            if job and job.state in UNFINISHED:
                context.abort(grpc.StatusCode.UNAVAILABLE, "the job has not ended")
            sealed = job.result if job and job.result and _may_have_copy(party, job.result) else ""
        yield from _chunks(sealed.encode())

    @contextlib.contextmanager
    def _session(self, context: grpc.ServicerContext) -> Iterator[Session]:
        """Open a database session, and turn its failure or an invalid message into a gRPC status."""
        try:
            with self._turns, self._service.database() as session:
                yield session
        except SQLAlchemyError as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, f"its database failed: {cause_of(error)}")
        except ValueError:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"the message is not valid in version {VERSION}")


def resend_pending_requests(session: Session, *conditions: ColumnElement[bool]) -> None:
    """Have the unanswered requests sent once more, since a member that starts may have come back from a backup."""
    unanswered = update(AskRow).where(*conditions).filter_by(verdict="pending", due="nothing").where(_AWAITS_APPROVAL)
    session.execute(unanswered.values(due="plan"))


def _chunks(content: bytes) -> Iterator[Chunk]:
    for start in range(0, len(content), limits.CHUNK_BYTES):
        yield Chunk(data=content[start : start + limits.CHUNK_BYTES])


def _may_have_copy(party: str, sealed: str) -> bool:
    receipts = Receipts.model_validate(json.loads(sealed)["receipts"])
    return all(party in copied_to(entry) for entry in receipts.entries)


def _plan_sent_to(session: Session, party: str, job: str) -> Plan | None:
    """Return a job's plan, but only if this party was asked to take part in it."""
    text = session.scalar(select(JobRow.plan).join(AskRow).where(JobRow.id == job, AskRow.node == party))
    return Plan.model_validate_json(text) if text else None


def _record_heartbeat(session: Session, member: Member, status: Status, clock: Clock) -> bool:
    """Store what a node says of itself. Return whether it had been silent for so long that a job may wait for it."""
    name = member.name
    node = session.get(NodeRow, name) or NodeRow(name=name, seen=0, catalogue="{}", links="{}")
    now = clock.now()
    is_back = now - node.seen >= LEAST_FRESH_SECONDS
    if node.boot != status.boot:  # The node is new, or has restarted.
        node.version = one_line(status.version[:40])
        node.boot = status.boot
        node.memory = status.memory
        node.jobs = min(max(1, status.jobs), limits.JOBS_AT_ONCE)
        node.seen = now
        session.add(node)
        resend_pending_requests(session, AskRow.node == name)
        if member.attestation:  # It keeps nothing over a boot.
            session.execute(update(AskRow).filter_by(node=name, due="nothing").where(_IS_UNFINISHED).values(due="plan"))
            close_lost_endpoints(session, name, status)
    if abs(now - node.seen) > _SEEN_SECONDS:
        node.seen = now
    if status.version == VERSION and status.HasField("catalogue"):
        node.catalogue = CATALOGUE.dump_json(CATALOGUE.validate_json(status.catalogue)).decode()
        node.models = HOLDINGS.dump_json(HOLDINGS.validate_json(status.models or "{}")).decode()
        node.links = LINKS.dump_json(LINKS.validate_json(status.links)).decode()
    return is_back


def _record_answers(session: Session, name: str, status: Status) -> None:
    """Store a node's verdicts, and stop sending it what it has acknowledged."""
    closed = set(status.closed)
    answers = {answer.job: answer for answer in status.answers}
    if not closed and not answers:
        return
    # Rows are locked in the order of their jobs, so that two nodes' calls cannot deadlock.
    asks = select(AskRow).where(AskRow.node == name, AskRow.job.in_([*closed, *answers]))
    for ask in session.scalars(asks.order_by(AskRow.job).with_for_update()).all():
        answer = answers.get(ask.job)
        if answer and ask.due != "end" and answer.verdict in ("approved", "rejected"):
            ask.verdict = "approved" if answer.verdict == "approved" else "rejected"
            ask.reason = one_line(answer.reason[: limits.REASON_CHARACTERS])
    for due, jobs in (("plan", answers), ("end", closed)):
        acknowledged = update(AskRow).where(AskRow.node == name, AskRow.job.in_(jobs), AskRow.due == due)
        session.execute(acknowledged.values(due="nothing"))


def _leads(session: Session, node: str, attempt: str) -> bool:
    """Tell whether a node is the leader of a running attempt."""
    plan = session.scalar(select(JobRow.plan).filter_by(attempt=attempt))
    return plan is not None and _leader_of(plan) == node


@functools.lru_cache(maxsize=limits.JOBS_AT_ONCE)  # Every heartbeat asks, for each attempt.
def _leader_of(plan: str) -> str:
    return Plan.model_validate_json(plan).topology.leader


def _record_notices(session: Session, attempt: str, notices: dict[str, bytes]) -> None:
    """Keep the notices of an attempt's leader, until each owner is told that the job has ended."""
    job = session.scalar(select(JobRow.id).filter_by(attempt=attempt))
    for owner, notice in sorted(notices.items()):
        if len(notice) <= _NOTICE_BYTES:
            session.execute(update(AskRow).filter_by(job=job, node=owner).values(notice=notice))


def _add_attempts(session: Session, name: str, status: Status, order: Order) -> None:
    """Put in the order the running attempts for which this node has yet to report, and whose plans it has.

    Each change is committed alone, so that no call holds one job's row while it waits for another's.
    """
    parts = select(JobRow.id, PartRow).join(PartRow, PartRow.attempt == JobRow.attempt)
    lacks_plan = JobRow.asks.any((AskRow.node == name) & (AskRow.due == "plan"))
    for job, part in session.execute(parts.where(PartRow.node == name, PartRow.reported.is_(None), ~lacks_plan)).all():
        if not part.boot:
            session.execute(update(PartRow).filter_by(attempt=part.attempt, node=name).values(boot=status.boot))
            session.commit()
        if part.boot == status.boot:  # A node that has restarted must not join the attempt a second time.
            order.attempts[part.attempt] = job
        if part.attempt in status.attempts:
            _record_progress(session, part, status.attempts[part.attempt])
            session.commit()


def _record_progress(session: Session, part: PartRow, progress: Progress) -> None:
    """Store a node's progress as the job's, if this node is the one whose progress is shown.

    The parties move in lockstep, so the leader stands for all. But each embeds its rows alone, and one that has begun
    to is shown until it is done.
    """
    suffix = f" at {part.node}"
    is_embedding = progress.stage.startswith(EMBEDDING)
    may_update = JobRow.stage.startswith(EMBEDDING) & JobRow.stage.endswith(suffix, autoescape=True)
    if is_embedding or _leads(session, part.node, part.attempt):
        may_update |= ~JobRow.stage.startswith(EMBEDDING)
    stage = one_line(progress.stage[:100])
    if is_embedding:
        stage += suffix
    seconds_left = progress.seconds_left if progress.HasField("seconds_left") else None
    change = update(JobRow).filter_by(attempt=part.attempt).where(may_update)
    session.execute(change.values(stage=stage, done=progress.done, total=progress.total, seconds_left=seconds_left))


def _add_quote(session: Session, name: str, status: Status, order: Order, clock: Clock) -> None:
    """Put a node's next dry run in its order. The plan is left out once the node is running it."""
    quote = quotes.next_to_run(session, name, clock)
    if quote:
        order.quote.id = quote.id
        order.quote.plan = "" if quote.id == status.quote else quote.plan


def _add_requests(session: Session, name: str, order: Order) -> None:
    """Put in the order the jobs that have ended, and as many new plans as fit in one message, the oldest first.

    A new request may use a model of which a notice tells, so none is sent before all those notices.
    """
    bytes_left = limits.PLAN_BYTES - len(order.quote.plan.encode())
    ended = select(AskRow.job, AskRow.notice).filter_by(node=name, due="end")
    for job, notice in session.execute(ended.limit(_MAX_ENDED)).all():
        bytes_left -= len(notice or b"")
        if bytes_left < 0:
            return
        order.ended.append(job)
        if notice:
            order.notices[job] = notice
    if len(order.ended) == _MAX_ENDED:
        return
    unanswered = (
        select(AskRow.job).filter_by(node=name, due="plan").join(JobRow).order_by(JobRow.number).limit(_MAX_REQUESTS)
    )
    for job in session.scalars(unanswered).all():
        plan = session.scalars(select(JobRow.plan).filter_by(id=job)).one()
        bytes_left -= len(plan.encode())
        if bytes_left < 0:
            return
        order.requests.add(id=job, plan=plan)
