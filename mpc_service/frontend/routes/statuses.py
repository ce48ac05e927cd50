"""The statuses of jobs and studies as the routes give them, and the streams of their changes."""

from collections.abc import AsyncIterator, Callable, Sequence
from typing import TypeVar

from fastapi import HTTPException
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import ServerSentEvent
from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from mpc_service.contract.wire.study_views import StudyStatus, study_state
from mpc_service.contract.wire.views import UNFINISHED, Approval, JobFailure, JobStatus, Progress
from mpc_service.frontend.routes.dependencies import Caller, TheService
from mpc_service.frontend.service import Service
from mpc_service.frontend.tables import JobRow, StudyRow, TokenRow
from mpc_service.frontend.tokens import token_state

Status = TypeVar("Status", JobStatus, StudyStatus)

MAX_STREAMS = 20
_EVENT_SECONDS = 0.2
_COPIED_FIELDS = ("id", "state", "requester", "title", "study", "analysis", "interruptions")
_TIMES = ("created", "expires", "started", "finished")


def job_statuses(session: Session, rows: Sequence[JobRow], service: Service) -> list[JobStatus]:
    """Give each job's status, with what it is waiting for if it is queued."""
    queued = [job.id for job in rows if job.state == "queued"]
    if not queued:
        return [job_status(job, offline=[]) for job in rows]
    standing = service.standing.covering(session, queued)
    statuses = []
    for job in rows:
        offline = [ask.node for ask in job.asks if ask.node not in standing.online]
        statuses.append(job_status(job, offline, standing.jobs_ahead.get(job.id)))
    return statuses


def job_status(job: JobRow, offline: list[str], jobs_ahead: int | None = None) -> JobStatus:
    """Give a job's status. `offline` are those of its nodes that the front end does not hear from."""
    stage = job.stage
    if job.state == "queued" and offline:
        stage = f"waiting for {', '.join(offline)}"
    progress = Progress(stage=stage, done=job.done, total=job.total, seconds_left=job.seconds_left)
    error = None
    if job.error:
        error = JobFailure(kind="input" if job.error_is_input else "other", message=job.error)
    return JobStatus.model_validate(
        {
            **{field: getattr(job, field) for field in (*_COPIED_FIELDS, *_TIMES)},
            "approvals": {ask.node: Approval(verdict=ask.verdict, reason=ask.reason or None) for ask in job.asks},
            "jobs_ahead": jobs_ahead if job.state == "queued" else None,
            "progress": progress if stage else None,
            "error": error,
        }
    )


def analyses_of(session: Session, studies: Sequence[StudyRow]) -> Sequence[JobRow]:
    """Give the jobs of these studies, in the order in which they were written."""
    query = select(JobRow).where(JobRow.study.in_([study.id for study in studies])).order_by(JobRow.number)
    return session.scalars(query).unique().all()


def study_statuses(session: Session, rows: Sequence[StudyRow], service: Service) -> list[StudyStatus]:
    """Give each study's status, which follows from those of its jobs."""
    all_jobs = job_statuses(session, analyses_of(session, rows), service)
    statuses = []
    for row in rows:
        analyses = {job.analysis: job for job in all_jobs if job.study == row.id}
        state = study_state([job.state for job in analyses.values()])
        stored = {"id": row.id, "requester": row.requester, "created": row.created, "warnings": row.notes}
        statuses.append(StudyStatus.model_validate(row.heading | stored | {"state": state, "analyses": analyses}))
    return statuses


async def stream_slot(token: Caller, service: TheService) -> AsyncIterator[None]:
    """Hold one of the caller's event streams for as long as the response lasts."""
    if service.streams[token.name] >= MAX_STREAMS:
        raise HTTPException(429, f"You have {MAX_STREAMS} event streams open, which is the limit. Close some.")
    service.streams[token.name] += 1
    try:
        yield
    finally:
        service.streams[token.name] -= 1


async def events(
    service: Service, token: TokenRow, status: Status, read: Callable[[], Status]
) -> AsyncIterator[ServerSentEvent]:
    """Yield a status, and each different one that `read` gives, until one is final or the token stops being valid."""

    def read_if_allowed() -> Status | None:
        """Return the latest status, or None if the stream must close. The client learns why when it asks again."""
        try:
            with service.database() as session:
                is_valid = token_state(session.get_one(TokenRow, token.digest), service.clock) == "valid"
            return read() if is_valid else None
        except SQLAlchemyError:
            return None

    latest: Status | None = status
    while latest:
        status = latest
        yield ServerSentEvent(event=status.state, data=status)
        if status.state not in UNFINISHED:
            return
        while latest == status:
            await service.clock.sleep_async(_EVENT_SECONDS)
            latest = await run_in_threadpool(read_if_allowed)
