"""The routes under /v1/jobs, which submit, list, follow and cancel jobs, and give their results."""

from collections.abc import AsyncIterator, Sequence
from typing import Annotated

from fastapi import APIRouter, Depends, Header, HTTPException, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import EventSourceResponse, ServerSentEvent
from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from mpc_service.common.clock import Clock
from mpc_service.contract.errors import JobError
from mpc_service.contract.job.signatures import HEADER, HEADER_PATTERN, SignedJob
from mpc_service.contract.results.result import Result
from mpc_service.contract.wire.views import UNFINISHED, Approval, JobFailure, JobPage, JobStatus, Progress
from mpc_service.frontend import jobs
from mpc_service.frontend.bodies import JOB_REQUEST_BODY, Body, JobBody
from mpc_service.frontend.dependencies import FIRST_PAGE, Caller, Cursor, Id, Limit, TheService, visible
from mpc_service.frontend.nodes import is_online, known_nodes
from mpc_service.frontend.problems import documented
from mpc_service.frontend.submission import submit
from mpc_service.frontend.tables import JobRow, TokenRow
from mpc_service.frontend.tokens import token_state

router = APIRouter(prefix="/jobs", tags=["jobs"])

MAX_STREAMS = 20
_EVENT_SECONDS = 0.2
_COPIED_FIELDS = ("id", "state", "requester", "title", "interruptions", "created", "expires", "started", "finished")


def _find(session: Session, token: TokenRow, job_id: str) -> JobRow:
    if job := session.scalar(select(JobRow).where(JobRow.id == job_id, visible(JobRow.requester, token))):
        return job
    raise HTTPException(404, "You have no job with this ID. GET /v1/jobs lists yours.")


def _statuses(session: Session, rows: Sequence[JobRow], clock: Clock) -> list[JobStatus]:
    has_queued = any(job.state == "queued" for job in rows)  # Only those show what they are waiting for.
    nodes = known_nodes(session) if has_queued else {}
    places = jobs.places_in_queue(session) if has_queued else {}
    statuses = []
    for job in rows:
        offline = [ask.node for ask in job.asks if not is_online(nodes.get(ask.node), clock)]
        statuses.append(_status(job, offline, places.get(job.id)))
    return statuses


def _status(job: JobRow, offline: list[str], jobs_ahead: int | None = None) -> JobStatus:
    stage = job.stage
    if job.state == "queued" and offline:
        stage = f"waiting for {', '.join(offline)}"
    error = None
    if job.error:
        error = JobFailure(kind="input" if job.error_is_input else "other", message=job.error)
    return JobStatus.model_validate(
        {
            **{field: getattr(job, field) for field in _COPIED_FIELDS},
            "approvals": {ask.node: Approval(verdict=ask.verdict, reason=ask.reason or None) for ask in job.asks},
            "jobs_ahead": jobs_ahead if job.state == "queued" else None,
            "progress": Progress(stage=stage, done=job.done, total=job.total) if stage else None,
            "error": error,
        }
    )


def _signed(body: Body, header: str) -> SignedJob:
    if not body.is_json or not body.content.isascii() or b"\0" in body.content:
        raise JobError((HEADER, "a signed job is sent as application/json, in ASCII; use `mpc-service submit --key`"))
    return SignedJob.from_header(body.content.decode(), header)


@router.post("", status_code=202, responses=documented(409, 413), openapi_extra=JOB_REQUEST_BODY)
def submit_job(
    token: Caller,
    body: JobBody,
    response: Response,
    service: TheService,
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=200)] = None,
    signature: Annotated[str | None, Header(alias=HEADER, pattern=HEADER_PATTERN)] = None,
) -> JobStatus:
    """Check a job and ask its parties. Sending it again with the same `Idempotency-Key` gives the first one back."""
    job = body.job()
    signed = _signed(body, signature) if signature else None
    row = submit(service, job, token, idempotency_key, signed)
    response.headers["Location"] = f"/v1/jobs/{row.id}"
    return _status(row, offline=[])


@router.get("")
def list_jobs(token: Caller, service: TheService, limit: Limit = 50, cursor: Cursor = FIRST_PAGE) -> JobPage:
    """List your jobs, the newest first. An admin sees everyone's."""
    query = select(JobRow).where(JobRow.number <= cursor, visible(JobRow.requester, token))
    with service.database() as session:
        rows = session.scalars(query.order_by(JobRow.number.desc()).limit(limit + 1)).unique().all()
        next_cursor = rows[limit].number if len(rows) > limit else None
        return JobPage(items=_statuses(session, rows[:limit], service.clock), next=next_cursor)


@router.get("/{job_id}", responses=documented(404))
def get_job(job_id: Id, token: Caller, service: TheService) -> JobStatus:
    """Get a job's state, its approvals, its place in the queue and its progress."""
    with service.database() as session:
        return _statuses(session, [_find(session, token, job_id)], service.clock)[0]


async def _stream_slot(token: Caller, service: TheService) -> AsyncIterator[None]:
    """Hold one of the caller's event streams for as long as the response lasts."""
    if service.streams[token.name] >= MAX_STREAMS:
        raise HTTPException(429, f"You have {MAX_STREAMS} event streams open, which is the limit. Close some.")
    service.streams[token.name] += 1
    try:
        yield
    finally:
        service.streams[token.name] -= 1


@router.get(
    "/{job_id}/events",
    response_class=EventSourceResponse,
    responses=documented(404),
    dependencies=[Depends(_stream_slot)],
)
async def follow_job(
    status: Annotated[JobStatus, Depends(get_job)], token: Caller, service: TheService
) -> AsyncIterator[ServerSentEvent]:
    """Stream the job's status now and at each change, until it ends. Each event is named after the state."""

    def read() -> JobStatus | None:
        """Return the latest status, or None if the stream must close. The client learns why when it asks again."""
        try:
            with service.database() as session:
                if token_state(session.get_one(TokenRow, token.digest), service.clock) == "valid":
                    return _statuses(session, [_find(session, token, status.id)], service.clock)[0]
        except SQLAlchemyError:
            pass
        return None

    latest: JobStatus | None = status
    while latest:
        status = latest
        yield ServerSentEvent(event=status.state, data=status)
        if status.state not in UNFINISHED:
            return
        while latest == status:
            await service.clock.sleep_async(_EVENT_SECONDS)
            latest = await run_in_threadpool(read)


@router.get("/{job_id}/result", response_model=Result, responses=documented(404, 409))
def get_result(job_id: Id, token: Caller, service: TheService) -> Response:
    """Get the result exactly as it was sealed, which `mpc-service verify` checks."""
    with service.database() as session:
        job = _find(session, token, job_id)
        if job.result is None:
            raise HTTPException(409, f"The job has no result: its state is {job.state}. {job.error or ''}".strip())
        return Response(job.result, media_type="application/json")


@router.post("/{job_id}/cancel", responses=documented(404, 409))
def cancel_job(job_id: Id, token: Caller, service: TheService) -> JobStatus:
    """Stop a job that has not ended. Its nodes stop their workers within a second."""
    with service.database() as session:
        job = _find(session, token, job_id)
        while job.state in UNFINISHED:  # The scheduler may move the job on first, and the update then does nothing.
            jobs.end(session, job, "cancelled", service.clock)
            session.commit()
            session.refresh(job)
    if job.state != "cancelled":
        raise HTTPException(409, f"The job has already ended: its state is {job.state}.")
    service.changed.set()
    return _status(job, offline=[])
