"""The console's pages of jobs: their list, their progress, their results, and several side by side."""

from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Query, Response

from mpc_service.common.pages import charts
from mpc_service.common.pages.report import report_html, result_html
from mpc_service.common.pages.serving import answer, go_to
from mpc_service.contract.results import summary
from mpc_service.contract.results.result import Result
from mpc_service.contract.wire.views import UNFINISHED
from mpc_service.frontend.console.comparison import run_name, side_by_side
from mpc_service.frontend.console.pages import page
from mpc_service.frontend.routes import jobs as job_routes
from mpc_service.frontend.routes.dependencies import FIRST_PAGE, Caller, Cursor, Id, TheService
from mpc_service.frontend.routes.models import download_adapter, download_model
from mpc_service.frontend.service import Service
from mpc_service.frontend.tables import TokenRow

router = APIRouter()

_MAX_COMPARED = 6
_TableName = Literal["coefficients", "importances", "statistics", "metrics", "confusion"]


@router.get("/jobs")
def list_jobs(token: Caller, service: TheService, cursor: Cursor = FIRST_PAGE) -> Response:
    """Show one page of the caller's jobs, the newest first."""
    return page(
        "jobs.html",
        jobs=job_routes.list_jobs(token, service, cursor=cursor),
        cursor=cursor,
        is_first=cursor == FIRST_PAGE,
    )


@router.get("/jobs/{job_id}")
def show_job(job_id: Id, token: Caller, service: TheService) -> Response:
    """Show a job's approvals and progress or, once it has succeeded, its result."""
    status = job_routes.read_status(job_id, token, service)
    if status.state != "succeeded":
        return page("job.html", job=status, is_live=status.state in UNFINISHED)
    result = _result(service, token, job_id)
    plan = summary.plan_of(result)
    has_model = plan.releases_model and not plan.job.to_parties and (not result.gate or result.gate.passed)
    return page(
        "finished.html",
        job=status,
        model=result.model,
        has_model=has_model,
        is_adapter=bool(plan.job.data.text_label),
        heading=summary.heading(result),
        body=result_html(result),
    )


@router.post("/jobs/{job_id}/cancel")
def cancel_job(job_id: Id, token: Caller, service: TheService) -> Response:
    """Cancel a job, and go back to its page."""
    job_routes.cancel_job(job_id, token, service)
    return go_to(f"/jobs/{job_id}")


router.get("/jobs/{job_id}/result.json")(job_routes.get_result)
router.get("/models/{model_id}/model.onnx")(download_model)
router.get("/models/{model_id}/adapter.zip")(download_adapter)


@router.get("/jobs/{job_id}/report.html")
def download_report(job_id: Id, token: Caller, service: TheService) -> Response:
    """Download a result as one self-contained HTML page."""
    return answer(report_html(_result(service, token, job_id)), "application/octet-stream")


@router.get("/jobs/{job_id}/{name}.csv")
def download_table(job_id: Id, name: _TableName, token: Caller, service: TheService) -> Response:
    """Download one of a result's tables as CSV."""
    table = summary.tables_of(_result(service, token, job_id)).get(name)
    if not table:
        raise HTTPException(404, f"This result has no {name}.")
    return answer(table.csv().encode("utf-8-sig"), "text/csv")


@router.get("/compare")
def compare(token: Caller, service: TheService, job: Annotated[list[Id] | None, Query()] = None) -> Response:
    """Show the estimates, metrics and settings of several results side by side, with their ROC curves."""
    job_ids = list(dict.fromkeys(job or []))
    if not 2 <= len(job_ids) <= _MAX_COMPARED:
        return page("compare.html", runs={}, most=_MAX_COMPARED)
    results = [_result(service, token, job_id) for job_id in job_ids]
    runs = {run_name(result, place): result for place, result in enumerate(results, start=1)}
    curves = {
        f"Run {place},": result.metrics
        for place, result in enumerate(results, start=1)
        if result.metrics and result.metrics.roc
    }
    plots = {"ROC curves": charts.roc(curves)} if curves else {}
    return page("compare.html", runs=runs, groups=side_by_side(results), plots=plots)


def _result(service: Service, token: TokenRow, job_id: str) -> Result:
    return Result.model_validate_json(bytes(job_routes.get_result(job_id, token, service).body))
