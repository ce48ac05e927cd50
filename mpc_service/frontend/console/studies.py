"""The console's pages of studies: their list, and each one's approvals, analyses and report."""

from collections import defaultdict

from fastapi import APIRouter, Response

from mpc_service.common.pages.report import report_html, result_html
from mpc_service.common.pages.serving import answer, go_to
from mpc_service.contract.results.study import StudyResult
from mpc_service.contract.wire.study_views import StudyStatus
from mpc_service.contract.wire.views import UNFINISHED
from mpc_service.frontend.console.pages import page
from mpc_service.frontend.routes import studies as study_routes
from mpc_service.frontend.routes.dependencies import FIRST_PAGE, Caller, Cursor, Id, TheService
from mpc_service.frontend.service import Service
from mpc_service.frontend.tables import TokenRow

router = APIRouter()

_Answers = dict[tuple[str, str], list[str]]  # The analyses that got each verdict and reason.


@router.get("/studies")
def list_studies(token: Caller, service: TheService, cursor: Cursor = FIRST_PAGE) -> Response:
    """Show one page of the caller's studies, the newest first."""
    studies = study_routes.list_studies(token, service, cursor=cursor)
    return page("studies.html", studies=studies, cursor=cursor, is_first=cursor == FIRST_PAGE)


@router.get("/studies/{study_id}")
def show_study(study_id: Id, token: Caller, service: TheService) -> Response:
    """Show a study's approvals and analyses and, once it has ended with any result, its report."""
    study = study_routes.get_study(study_id, token, service)
    has_report = study.state in ("succeeded", "partial")
    report = result_html(_result(service, token, study_id)) if has_report else None
    return page("study.html", study=study, answers=_answers(study), report=report)


@router.post("/studies/{study_id}/cancel")
def cancel_study(study_id: Id, token: Caller, service: TheService) -> Response:
    """Cancel the analyses that have not ended, and go back to the study's page."""
    study_routes.cancel_study(study_id, token, service)
    return go_to(f"/studies/{study_id}")


router.get("/studies/{study_id}/result.json")(study_routes.get_study_result)


@router.get("/studies/{study_id}/report.html")
def download_report(study_id: Id, token: Caller, service: TheService) -> Response:
    """Download a study's results as one self-contained HTML page."""
    return answer(report_html(_result(service, token, study_id)), "application/octet-stream")


def _answers(study: StudyStatus) -> dict[str, _Answers]:
    """Group each member's answers, which are usually the same for all the analyses that it takes part in."""
    answers: dict[str, _Answers] = defaultdict(lambda: defaultdict(list))
    for name, job in study.analyses.items():
        for member, approval in job.approvals.items():
            is_moot = approval.verdict == "pending" and job.state not in UNFINISHED
            answers[member]["unanswered" if is_moot else approval.verdict, approval.reason or ""].append(name)
    return answers


def _result(service: Service, token: TokenRow, study_id: str) -> StudyResult:
    return StudyResult.model_validate_json(bytes(study_routes.get_study_result(study_id, token, service).body))
