"""The scheduler, which queues approved jobs, starts them, and ends or retries their attempts.

`fair_queue` has the rule by which jobs start. The scheduler decides from the database alone, so any number of front
ends can run it at once.
"""

import functools
import logging
from collections.abc import Callable

from sqlalchemy import ColumnElement, bindparam, select
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from mpc_service.common.clock import Clock
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.version import VERSION
from mpc_service.contract.wire.views import UNFINISHED
from mpc_service.frontend import jobs
from mpc_service.frontend.attempts import InterruptionError, finish, outcomes_of
from mpc_service.frontend.database import cause_of, lock
from mpc_service.frontend.fair_queue import Capacity, Claim, in_turn, to_start
from mpc_service.frontend.line import read_line
from mpc_service.frontend.nodes import fresh_seconds, is_online, known_nodes
from mpc_service.frontend.service import Service
from mpc_service.frontend.tables import AskRow, JobRow, NodeRow

_TICK_SECONDS = 0.5
_IDLE_TICK_SECONDS = 1  # While no job can move. A change by this front end still ends the pause at once.
_REST_SECONDS = 0.05  # Between ticks, however often the scheduler is woken.
_GAP_SECONDS = 10  # After a longer gap between ticks, the front end takes itself to have been frozen.
_MAX_BACKOFF_SECONDS = 60
_BATCH = 100
_WAITING = JobRow.state.in_(["awaiting_approval", "queued"])
_AWAITING = JobRow.state == "awaiting_approval"
_QUEUED = JobRow.state == "queued"
_RUNNING = JobRow.state == "running"
_IS_REJECTED = JobRow.asks.any(AskRow.verdict == "rejected")
_IS_APPROVED = ~JobRow.asks.any(AskRow.verdict != "approved")
_HAS_OTHER_VERSION = JobRow.asks.any(AskRow.node.in_(select(NodeRow.name).where(NodeRow.version != VERSION)))
_WAIT_IS_OVER = _IS_REJECTED | _IS_APPROVED | _HAS_OTHER_VERSION | (JobRow.expires < bindparam("now"))
# Whether a pass could change anything. While jobs only await their owners, a tick asks no more than this.
_MAY_MOVE = select(JobRow.id).where(_QUEUED | _RUNNING | (_AWAITING & _WAIT_IS_OVER)).limit(1)

_Action = Callable[[Session, JobRow, Clock], object]

_log = logging.getLogger(__name__)


class Scheduler:
    """Moves jobs from state to state, by their approvals, their nodes' heartbeats and their attempts' outcomes."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._clock = service.clock
        self._last_tick = self._clock.now()
        self._listening_from = self._last_tick

    def run(self) -> None:
        """Tick until the process ends: at intervals, and sooner whenever something has changed."""
        while True:
            self._service.changed.clear()
            is_busy = True
            try:
                is_busy = self.tick()
            except SQLAlchemyError as error:
                _log.error(f"The database failed: {cause_of(error)}")
                self._listening_from = self._clock.now()  # Heartbeats could not be stored either.
            except Exception:
                _log.exception("Scheduling failed, and will be tried again.")
            self._clock.sleep(_REST_SECONDS)
            self._clock.wait(self._service.changed, _TICK_SECONDS if is_busy else _IDLE_TICK_SECONDS)

    def tick(self) -> bool:
        """Make one pass over the jobs, move on each that is due, and wake the idle nodes that are then wanted.

        Returns whether any job was queued, running or due to move.
        """
        self._listening_since()
        with self._service.database() as session:
            may_move = session.scalar(_MAY_MOVE, {"now": self._clock.now()})
        self._fail_jobs_of_refused_dealer()
        if may_move:
            self._move_jobs()
            self._service.standing.forget()
        with self._service.database() as session:
            self._service.waiting_room.refresh(session)
        return bool(may_move)

    def _move_jobs(self) -> None:
        self._for_each(JobRow.state.in_(UNFINISHED) & _IS_REJECTED, _reject)
        self._for_each(_WAITING & (JobRow.expires < self._clock.now()), _expire)
        self._for_each(_AWAITING & _IS_APPROVED, jobs.queue)
        self._for_each(_RUNNING, self._follow_attempt)

        with self._service.database() as session:
            nodes = known_nodes(session)
            now = self._clock.now()
        for node in nodes.values():
            self._fail_jobs_blocked_by(node, now)
        self._start_jobs()

    def _fail_jobs_blocked_by(self, node: NodeRow, now: float) -> None:
        """Fail the waiting jobs that need this node, if it runs another version or has been offline for too long."""
        needs_node = JobRow.asks.any(AskRow.node == node.name)
        if is_online(node, self._clock) and node.version != VERSION:
            message = f"{node.name} runs {node.version} and the front end {VERSION}. Run one version."
            self._for_each(_WAITING & needs_node, functools.partial(_fail, error=message))
        patience = self._service.settings.patience
        silence = now - max(node.seen, self._listening_since())
        if silence > patience and silence > fresh_seconds(self._service.home.roster()):
            message = f"{node.name} stayed offline. Start the node, or leave it out of data.parties."
            is_overdue = _QUEUED & needs_node & (JobRow.ready < now - patience)
            self._for_each(is_overdue, functools.partial(_fail, error=message))

    def _fail_jobs_of_refused_dealer(self) -> None:
        """Fail the jobs that wait for nobody but an attested dealer whose evidence is refused."""
        members = self._service.members
        dealer = members.roster().attested_dealer
        refusal = members.refusal
        if dealer and refusal:
            needs_dealer = JobRow.asks.any(AskRow.node == dealer.name)
            awaits_owner = JobRow.asks.any((AskRow.node != dealer.name) & (AskRow.verdict != "approved"))
            self._for_each(_WAITING & needs_dealer & ~awaits_owner, functools.partial(_fail, error=refusal))

    def _start_jobs(self) -> None:
        """Start the jobs whose turn it is. Front ends do that under a lock, or two could each take the last place."""
        with self._service.database() as session:
            if not self._due_to_start(session):
                return
        with self._service.database.begin() as session:
            lock(session.connection())
            for claim in self._due_to_start(session):
                if job := session.scalar(select(JobRow).where(JobRow.id == claim.id, _QUEUED)):
                    jobs.start(session, job, self._clock)

    def _due_to_start(self, session: Session) -> list[Claim]:
        """Choose among the queued jobs whose backoff is over and whose nodes have all just called."""
        line = read_line(session)
        nodes = known_nodes(session)
        now = self._clock.now()
        fresh = fresh_seconds(self._service.home.roster())
        present = {name: Capacity(node.jobs, node.memory) for name, node in nodes.items() if now - node.seen < fresh}
        ready = [job for job in line.queued if job.ready <= now and job.memory.keys() <= present.keys()]
        return to_start(in_turn(ready, line.last_starts), line.running, present)

    def _for_each(self, condition: ColumnElement[bool], action: _Action) -> None:
        """Apply the action to the jobs that meet the condition, the oldest first and each in its own transaction."""
        query = select(JobRow).where(condition).order_by(JobRow.number).limit(_BATCH)
        with self._service.database() as session:
            for job in session.scalars(query).unique().all():
                action(session, job, self._clock)
                session.commit()

    def _listening_since(self) -> float:
        """Return from when silence counts. A front end that was itself frozen cannot blame the nodes for it."""
        now = self._clock.now()
        if now - self._last_tick > _GAP_SECONDS:
            self._listening_from = now
        self._last_tick = now
        return self._listening_from

    def _follow_attempt(self, session: Session, job: JobRow, clock: Clock) -> None:
        """Finish, retry or fail a running job, if its attempt is over."""
        try:
            if outcomes := outcomes_of(session, job, self._listening_since(), clock):
                finish(session, self._service.home, job, outcomes, clock)
        except InterruptionError as error:
            retries = len(job.interruptions)
            if retries + 1 < self._service.settings.attempts:
                jobs.requeue(session, job, str(error), min(_MAX_BACKOFF_SECONDS, 4**retries), clock)
            else:
                _fail(session, job, clock, f"{error} Submit the job again when that is fixed.")
        except ServiceError as error:
            jobs.end(session, job, "failed", clock, error=str(error), error_is_input=isinstance(error, InputError))
        except SQLAlchemyError:
            raise
        except Exception:
            _log.exception("The job cannot go on.", extra={"job": job.id})
            _fail(session, job, clock, "The front end failed on this job. Its log says how.")


def _fail(session: Session, job: JobRow, clock: Clock, error: str) -> None:
    jobs.end(session, job, "failed", clock, error=error)


def _reject(session: Session, job: JobRow, clock: Clock) -> None:
    reasons = [
        f"{ask.node} rejected the job: {ask.reason.rstrip('.')}." for ask in job.asks if ask.verdict == "rejected"
    ]
    jobs.end(session, job, "rejected", clock, error=" ".join(reasons))


def _expire(session: Session, job: JobRow, clock: Clock) -> None:
    unanswered = ", ".join(ask.node for ask in job.asks if ask.verdict == "pending")
    when = f"{unanswered} answered" if unanswered else "the job could run"
    jobs.end(session, job, "rejected", clock, error=f"The request expired before {when}. Submit the job again.")
