"""/v1/jobs."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Depends, Header, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import EventSourceResponse, ServerSentEvent
from sqlalchemy import select

from mpc_service.contract import limits
from mpc_service.contract.job import EXAMPLE
from mpc_service.contract.parsing import parse_job
from mpc_service.contract.result import Result
from mpc_service.frontend import jobs
from mpc_service.frontend.dependencies import FIRST_PAGE, Cursor, Limit, Requester, Store, TheService
from mpc_service.frontend.problems import documented
from mpc_service.frontend.tables import JobRow
from mpc_service.views import UNFINISHED, JobFailure, JobPage, JobStatus, Progress

router = APIRouter(prefix="/jobs", tags=["jobs"])

_EVENT_SECONDS = 0.1
_JOB_BODY = {"schema": {"$ref": "#/components/schemas/Job"}, "example": EXAMPLE}


async def _body(request: Request) -> bytes:
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > limits.JOB_BYTES:
            raise HTTPException(413, f"A job is at most {limits.JOB_BYTES:,} bytes. Shorten it.")
    return bytes(content)


def _find(job_id: str, session: Store) -> JobRow:
    if job := session.scalar(select(JobRow).filter_by(id=job_id)):
        return job
    raise HTTPException(404, "There is no job with this ID. GET /v1/jobs lists them.")


Found = Annotated[JobRow, Depends(_find)]


def _status(job: JobRow) -> JobStatus:
    return JobStatus.model_validate(
        {
            **{field: getattr(job, field) for field in ("id", "state", "requester", "created", "started", "finished")},
            "progress": Progress(stage=job.stage, done=job.done, total=job.total) if job.stage else None,
            "error": job.error and JobFailure(kind="input" if job.error_is_input else "other", message=job.error),
        }
    )


@router.post(
    "",
    status_code=202,
    responses=documented(409, 413),
    openapi_extra={
        "requestBody": {"required": True, "content": {"application/json": _JOB_BODY, "application/yaml": _JOB_BODY}}
    },
)
def submit_job(
    requester: Requester,
    content: Annotated[bytes, Depends(_body)],
    request: Request,
    response: Response,
    service: TheService,
    session: Store,
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=200)] = None,
) -> JobStatus:
    """Check a job and queue it. Sending it again with the same `Idempotency-Key` gives the first one back."""
    job = parse_job(content, is_json="json" in request.headers.get("content-type", ""))
    row = jobs.submit(session, service.roster, job, requester, idempotency_key)
    if row.request != job.model_dump_json():
        raise HTTPException(409, f"This Idempotency-Key belongs to {row.id}, a different job. Use a new key.")
    service.changed.set()
    response.headers["Location"] = f"/v1/jobs/{row.id}"
    return _status(row)


@router.get("")
def list_jobs(session: Store, limit: Limit = 50, cursor: Cursor = FIRST_PAGE) -> JobPage:
    query = select(JobRow).where(JobRow.number <= cursor).order_by(JobRow.number.desc())
    rows = session.scalars(query.limit(limit + 1)).all()
    return JobPage(items=[_status(row) for row in rows[:limit]], next=rows[limit].number if rows[limit:] else None)


@router.get("/{job_id}", responses=documented(404))
def get_job(job: Found) -> JobStatus:
    return _status(job)


@router.get("/{job_id}/events", response_class=EventSourceResponse, responses=documented(404))
async def follow_job(job: Found, service: TheService) -> AsyncIterator[ServerSentEvent]:
    """The job's status now and at each change, until it ends. An event is named after the state."""

    def read() -> JobStatus:
        with service.database() as session:
            return _status(_find(job.id, session))

    last = None
    while last is None or last.state in UNFINISHED:
        status = await run_in_threadpool(read)
        if status == last:
            await asyncio.sleep(_EVENT_SECONDS)
        else:
            yield ServerSentEvent(event=status.state, data=status)
        last = status


@router.get("/{job_id}/result", responses=documented(404, 409))
def get_result(job: Found) -> Result:
    if job.result is None:
        raise HTTPException(409, f"The job has no result: its state is {job.state}. {job.error or ''}".strip())
    return Result.model_validate_json(job.result)


@router.post("/{job_id}/cancel", responses=documented(404, 409))
def cancel_job(job: Found, service: TheService, session: Store) -> JobStatus:
    """Stop a job that has not ended. Its nodes stop their workers within a second."""
    while job.state in UNFINISHED:
        jobs.end(session, job, "cancelled")
        session.commit()
        session.refresh(job)
    if job.state != "cancelled":
        raise HTTPException(409, f"The job has already ended: its state is {job.state}.")
    service.changed.set()
    return _status(job)
