"""A job's state transitions. Each is one conditional update, so of two that race only one happens."""

import logging
import secrets
from typing import Any

from sqlalchemy import delete, update
from sqlalchemy.orm import Session

from mpc_service.common.clock import Clock
from mpc_service.common.process import printable
from mpc_service.contract.wire.views import UNFINISHED, State
from mpc_service.frontend.tables import AskRow, JobRow, PartRow

_log = logging.getLogger(__name__)


def queue(session: Session, job: JobRow, clock: Clock) -> None:
    """Queue a job that every node has approved."""
    _transition(session, job, "queued", ready=clock.now())


def start(session: Session, job: JobRow, clock: Clock) -> None:
    """Start a new attempt at a queued job. The caller must hold the lock under which it found room for it."""
    attempt = secrets.token_hex(8)
    if _transition(session, job, "running", attempt=attempt, started=clock.now(), stage="starting"):
        session.add_all(PartRow(attempt=attempt, node=ask.node, rank=ask.rank) for ask in job.asks)


def requeue(session: Session, job: JobRow, cause: str, backoff_seconds: float, clock: Clock) -> None:
    """Put a job whose attempt was interrupted back in the queue, to be retried after the backoff."""
    ready = clock.now() + backoff_seconds
    _transition(session, job, "queued", started=None, ready=ready, interruptions=[*job.interruptions, cause])


def end(session: Session, job: JobRow, state: State, clock: Clock, error: str = "", **values: Any) -> bool:
    """Put a job in a final state, and have its nodes told. Return False if it has moved on since it was read."""
    error = printable(error)  # It may quote the job, and PostgreSQL cannot store every character.
    has_moved = _transition(session, job, state, finished=clock.now(), error=error or None, **values)
    if has_moved:
        session.execute(update(AskRow).filter_by(job=job.id).values(due="end"))
    return has_moved


def cancel(session: Session, job: JobRow, clock: Clock) -> None:
    """Cancel a job unless it has ended, and commit that. The job's state is then its final one."""
    while job.state in UNFINISHED:  # The scheduler may move the job on first, and the update then does nothing.
        end(session, job, "cancelled", clock)
        session.commit()
        session.refresh(job)


def _transition(session: Session, job: JobRow, state: State, **values: Any) -> bool:
    """Change the job's state by compare-and-set. Return False if the job has moved on since it was read."""
    attempt = job.attempt
    change = update(JobRow).filter_by(id=job.id, state=job.state, attempt=attempt, ready=job.ready)
    cleared = {"state": state, "attempt": None, "stage": "", "done": 0, "total": 0, "seconds_left": None}
    if session.scalar(change.values(cleared | values).returning(JobRow.id)) is None:
        return False
    session.execute(delete(PartRow).filter_by(attempt=attempt))
    details: dict[str, Any] = {name: values[name] for name in ("attempt", "error", "interruptions") if values.get(name)}
    _log.info(
        f"The job's state is now {state}.", extra={"job": job.id, "state": state, "requester": job.requester, **details}
    )
    return True
