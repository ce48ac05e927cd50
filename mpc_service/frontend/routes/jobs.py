"""The routes under /v1/jobs, which submit, list, follow and cancel jobs, and give their results."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Response
from fastapi.sse import EventSourceResponse, ServerSentEvent
from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from mpc_service.contract.results.result import Result
from mpc_service.contract.wire.views import JobPage, JobStatus
from mpc_service.frontend import jobs
from mpc_service.frontend.routes.bodies import JOB_REQUEST_BODY, IdempotencyKey, JobBody, Signature
from mpc_service.frontend.routes.dependencies import FIRST_PAGE, Caller, Cursor, Id, Limit, TheService
from mpc_service.frontend.routes.problems import documented
from mpc_service.frontend.routes.statuses import events, job_status, job_statuses, stream_slot
from mpc_service.frontend.submission import submit
from mpc_service.frontend.tables import JobRow, TokenRow
from mpc_service.frontend.tokens import may_see, visible

router = APIRouter(prefix="/jobs", tags=["jobs"])

_BY_ID = select(JobRow).where(JobRow.id == bindparam("id"))  # Built once, as every poll asks.


def _find(session: Session, token: TokenRow, job_id: str) -> JobRow:
    job = session.scalar(_BY_ID, {"id": job_id})
    if job and may_see(token, job.requester):
        return job
    raise HTTPException(404, "You have no job with this ID. GET /v1/jobs lists yours.")


@router.post("", status_code=202, responses=documented(409, 413), openapi_extra=JOB_REQUEST_BODY)
def submit_job(
    token: Caller,
    body: JobBody,
    response: Response,
    service: TheService,
    idempotency_key: IdempotencyKey = None,
    signature: Signature = None,
) -> JobStatus:
    """Check a job and ask its parties. Sending it again with the same `Idempotency-Key` gives the first one back."""
    row = submit(service, body.job(), token, idempotency_key, body.signed(signature))
    response.headers["Location"] = f"/v1/jobs/{row.id}"
    return job_status(row, offline=[])


@router.get("")
def list_jobs(token: Caller, service: TheService, limit: Limit = 50, cursor: Cursor = FIRST_PAGE) -> JobPage:
    """List your jobs, the newest first. An admin sees everyone's."""
    query = select(JobRow).where(JobRow.number <= cursor, visible(JobRow.requester, token))
    with service.database() as session:
        rows = session.scalars(query.order_by(JobRow.number.desc()).limit(limit + 1)).unique().all()
        next_cursor = rows[limit].number if len(rows) > limit else None
        return JobPage(items=job_statuses(session, rows[:limit], service), next=next_cursor)


def read_status(job_id: Id, token: Caller, service: TheService) -> JobStatus:
    """Give the status of a job that the caller may see. Raises 404 otherwise."""
    with service.database() as session:
        return job_statuses(session, [_find(session, token, job_id)], service)[0]


@router.get("/{job_id}", response_model=JobStatus, responses=documented(404))
def get_job(job_id: Id, token: Caller, service: TheService) -> Response:
    """Get a job's state, its approvals, its place in the queue and its progress."""
    # Given the model, FastAPI would validate it again, on another thread.
    return Response(read_status(job_id, token, service).model_dump_json(), media_type="application/json")


@router.get(
    "/{job_id}/events",
    response_class=EventSourceResponse,
    responses=documented(404),
    dependencies=[Depends(stream_slot)],
)
async def follow_job(
    status: Annotated[JobStatus, Depends(read_status)], token: Caller, service: TheService
) -> AsyncIterator[ServerSentEvent]:
    """Stream the job's status now and at each change, until it ends. Each event is named after the state."""
    async for event in events(service, token, status, lambda: read_status(status.id, token, service)):
        yield event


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
        jobs.cancel(session, job, service.clock)
    if job.state != "cancelled":
        raise HTTPException(409, f"The job has already ended: its state is {job.state}.")
    service.standing.forget()
    service.changed.set()
    return job_status(job, offline=[])
