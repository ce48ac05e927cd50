"""The routes that validate a job or a study, and estimate its cost, without submitting it."""

from typing import Any

from fastapi import APIRouter, Response
from fastapi.concurrency import run_in_threadpool

from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.wire.study_views import CheckedStudy, StudyQuote
from mpc_service.contract.wire.views import Checked, Quote
from mpc_service.frontend import quotes
from mpc_service.frontend.routes.bodies import JOB_REQUEST_BODY, STUDY_REQUEST_BODY, JobBody
from mpc_service.frontend.routes.dependencies import Caller, TheService
from mpc_service.frontend.routes.problems import documented
from mpc_service.frontend.service import Service

router = APIRouter()

_WAIT_SECONDS = 30
_POLL_SECONDS = 0.2
_NOT_YET: dict[int | str, dict[str, Any]] = {202: {"description": "The dry run goes on. Send the same request again."}}


@router.post(
    "/quotes",
    tags=["jobs"],
    response_model=Quote,
    responses={**documented(413), **_NOT_YET},
    openapi_extra=JOB_REQUEST_BODY,
)
async def quote_job(token: Caller, body: JobBody, service: TheService) -> Quote | Response:
    """Estimate a job's cost, from a dry run at the published sizes. It reads no data, and needs no approval."""
    plan = await run_in_threadpool(lambda: quotes.plan_to_quote(service, body.job(), token))
    answers = await _quotes_of(service, {"job": plan})
    return answers["job"] if answers else _ask_again()


@router.post("/checks", tags=["jobs"], responses=documented(413), openapi_extra=JOB_REQUEST_BODY)
def check_job(token: Caller, body: JobBody, service: TheService) -> Checked:
    """Check a job against the published schemas, and fill in what it leaves open. No party is asked."""
    return quotes.check(service, body.job(), token)


@router.post(
    "/studies/quotes",
    tags=["studies"],
    response_model=StudyQuote,
    responses={**documented(413), **_NOT_YET},
    openapi_extra=STUDY_REQUEST_BODY,
)
async def quote_study(token: Caller, body: JobBody, service: TheService) -> StudyQuote | Response:
    """Estimate the cost of each of a study's analyses, and of them all."""
    study = await run_in_threadpool(body.study)
    plans = await run_in_threadpool(quotes.plans_to_quote, service, study, token)
    answers = await _quotes_of(service, plans)
    return await run_in_threadpool(quotes.study_quote, service, study, plans, answers) if answers else _ask_again()


@router.post("/studies/checks", tags=["studies"], responses=documented(413), openapi_extra=STUDY_REQUEST_BODY)
def check_study(token: Caller, body: JobBody, service: TheService) -> CheckedStudy:
    """Check each of a study's analyses against the published schemas. One answer has the faults of them all."""
    return quotes.check_study(service, body.study(), token)


async def _quotes_of(service: Service, plans: dict[str, Plan]) -> dict[str, Quote] | None:
    """Wait for each plan's quote, or return None if that takes too long for one request.

    One dry run is asked for at a time, so that a study does not fill a node's queue.
    """
    deadline = service.clock.monotonic() + _WAIT_SECONDS
    answers = {}
    for name, plan in plans.items():
        await run_in_threadpool(quotes.request_dry_run, service, plan)
        while not (quote := await run_in_threadpool(quotes.finished_quote, service, plan)):
            await service.clock.sleep_async(_POLL_SECONDS)
            if service.clock.monotonic() >= deadline:
                return None
        answers[name] = quote
    return answers


def _ask_again() -> Response:
    return Response(status_code=202, headers={"Retry-After": "1"})
