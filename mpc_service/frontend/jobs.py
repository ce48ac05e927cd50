"""The changes of a job's state. Each is one conditional update, so two that race cannot both happen."""

import secrets
import time
from typing import Any

from sqlalchemy import delete, select, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from mpc_service.contract.job import Job
from mpc_service.contract.roster import Roster
from mpc_service.frontend.nodes import catalogues
from mpc_service.frontend.planning import make_plan
from mpc_service.frontend.tables import JobRow, PartRow
from mpc_service.views import State


def submit(session: Session, roster: Roster, job: Job, requester: str, key: str | None) -> JobRow:
    """Queue the job. If the requester has used `key` before, give the job of that time instead."""
    earlier = select(JobRow).filter_by(requester=requester, idempotency_key=key)
    if key and (row := session.scalar(earlier)):
        return row
    plan = make_plan(f"job-{secrets.token_hex(8)}", job, catalogues(session, roster))
    row = JobRow(
        id=plan.id,
        requester=requester,
        idempotency_key=key,
        request=job.model_dump_json(),
        plan=plan.model_dump_json(),
        state="queued",
        created=time.time(),
    )
    try:
        session.add(row)
        session.commit()
    except IntegrityError:
        session.rollback()
        return session.scalars(earlier).one()
    return row


def start(session: Session, job: JobRow, nodes: list[str]) -> None:
    attempt = secrets.token_hex(8)
    if _move(session, job, "running", attempt=attempt, started=time.time(), stage="starting"):
        session.add_all(PartRow(attempt=attempt, node=node, rank=rank) for rank, node in enumerate(nodes))


def requeue(session: Session, job: JobRow) -> None:
    _move(session, job, "queued", started=None)


def end(session: Session, job: JobRow, state: State, **values: Any) -> bool:
    return _move(session, job, state, finished=time.time(), **values)


def _move(session: Session, job: JobRow, state: State, **values: Any) -> bool:
    """False if the job has moved on since it was read."""
    attempt = job.attempt
    change = update(JobRow).filter_by(id=job.id, state=job.state, attempt=attempt).returning(JobRow.id)
    cleared = {"state": state, "attempt": None, "stage": "", "done": 0, "total": 0}
    if session.scalar(change.values(cleared | values)) is None:
        return False
    session.execute(delete(PartRow).filter_by(attempt=attempt))
    return True
