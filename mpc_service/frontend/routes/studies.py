"""The routes under /v1/studies, which submit, list, follow and cancel studies, and give their results."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Response
from fastapi.sse import EventSourceResponse, ServerSentEvent
from sqlalchemy import select
from sqlalchemy.orm import Session

from mpc_service.contract.results.study import StudyResult, study_json, study_result
from mpc_service.contract.wire.study_views import StudyPage, StudyStatus
from mpc_service.contract.wire.views import UNFINISHED
from mpc_service.frontend import jobs
from mpc_service.frontend.routes.bodies import STUDY_REQUEST_BODY, IdempotencyKey, JobBody, Signature
from mpc_service.frontend.routes.dependencies import FIRST_PAGE, Caller, Cursor, Id, Limit, TheService
from mpc_service.frontend.routes.problems import documented
from mpc_service.frontend.routes.statuses import analyses_of, events, stream_slot, study_statuses
from mpc_service.frontend.submission import submit_analyses
from mpc_service.frontend.tables import StudyRow, TokenRow
from mpc_service.frontend.tokens import visible

router = APIRouter(prefix="/studies", tags=["studies"])


def _find(session: Session, token: TokenRow, study_id: str) -> StudyRow:
    if study := session.scalar(select(StudyRow).where(StudyRow.id == study_id, visible(StudyRow.requester, token))):
        return study
    raise HTTPException(404, "You have no study with this ID. GET /v1/studies lists yours.")


@router.post("", status_code=202, responses=documented(409, 413), openapi_extra=STUDY_REQUEST_BODY)
def submit_study(
    token: Caller,
    body: JobBody,
    response: Response,
    service: TheService,
    idempotency_key: IdempotencyKey = None,
    signature: Signature = None,
) -> StudyStatus:
    """Check a study and ask its parties, for all its analyses or for none. It is idempotent, as for a job."""
    study = body.study()
    study_id = submit_analyses(service, study, token, idempotency_key, body.signed(signature, is_study=True))
    response.headers["Location"] = f"/v1/studies/{study_id}"
    return get_study(study_id, token, service)


@router.get("")
def list_studies(token: Caller, service: TheService, limit: Limit = 50, cursor: Cursor = FIRST_PAGE) -> StudyPage:
    """List your studies, the newest first. An admin sees everyone's."""
    query = select(StudyRow).where(StudyRow.number <= cursor, visible(StudyRow.requester, token))
    with service.database() as session:
        rows = session.scalars(query.order_by(StudyRow.number.desc()).limit(limit + 1)).all()
        next_cursor = rows[limit].number if len(rows) > limit else None
        return StudyPage(items=study_statuses(session, rows[:limit], service), next=next_cursor)


@router.get("/{study_id}", responses=documented(404))
def get_study(study_id: Id, token: Caller, service: TheService) -> StudyStatus:
    """Get a study's state, and the status of each analysis's job."""
    with service.database() as session:
        return study_statuses(session, [_find(session, token, study_id)], service)[0]


@router.get(
    "/{study_id}/events",
    response_class=EventSourceResponse,
    responses=documented(404),
    dependencies=[Depends(stream_slot)],
)
async def follow_study(
    status: Annotated[StudyStatus, Depends(get_study)], token: Caller, service: TheService
) -> AsyncIterator[ServerSentEvent]:
    """Stream the study's status now and at each change, until it ends. Each event is named after the state."""
    async for event in events(service, token, status, lambda: get_study(status.id, token, service)):
        yield event


@router.get("/{study_id}/result", response_model=StudyResult, responses=documented(404, 409))
def get_study_result(study_id: Id, token: Caller, service: TheService) -> Response:
    """Get each analysis's result as it was sealed, or why it has none. Until all have ended, ask for its job's."""
    with service.database() as session:
        study = _find(session, token, study_id)
        rows = {job.analysis or "": job for job in analyses_of(session, [study])}
        if unfinished := [name for name, job in rows.items() if job.state in UNFINISHED]:
            raise HTTPException(409, f"The study has no result yet: it still waits for {', '.join(unfinished)}.")
        sealed = {name: job.result for name, job in rows.items() if job.result}
    failures = {name: job.error or f"It was {job.state}." for name, job in rows.items() if name not in sealed}
    result = study_result(study.id, study.heading, sealed, failures, study.notes)
    return Response(study_json(result, sealed), media_type="application/json")


@router.post("/{study_id}/cancel", responses=documented(404, 409))
def cancel_study(study_id: Id, token: Caller, service: TheService) -> StudyStatus:
    """Stop the analyses that have not ended. Those that have succeeded keep their results."""
    with service.database() as session:
        rows = analyses_of(session, [_find(session, token, study_id)])
        for job in reversed(rows):  # The running one goes last, or the next would start in its place.
            jobs.cancel(session, job, service.clock)
    service.standing.forget()
    service.changed.set()
    status = get_study(study_id, token, service)
    if all(job.state != "cancelled" for job in rows):
        raise HTTPException(409, f"The study has already ended: its state is {status.state}.")
    return status
