"""The routes of the owner's page for a study, which is one request with one answer."""

from datetime import date

from fastapi import APIRouter, Response

from mpc_service.common.pages.serving import Fields, SmallForm, go_to
from mpc_service.contract.errors import InputError
from parties.node.describe import NO_DRY_RUN, describe_cost
from parties.node.describe_study import describe_study, total_cost
from parties.node.requests import Requests
from parties.node.studies import Studies
from parties.page.dependencies import Id, Node, SignedIn, TheClock, page

router = APIRouter(prefix="/studies")


@router.get("/{study_id}")
def show_study(study_id: Id, node: Node, clock: TheClock) -> Response:
    """Show a study in plain words, with the forms that answer it and that withdraw its allowance."""
    studies = Studies(node.home, clock)
    study = studies.find(study_id)
    return page(
        "study.html",
        study=study,
        description=describe_study(node.home, study, clock),
        findings=Requests(node.home, clock).findings(study.requests),
        needs_exception=studies.needs_exception(study),
        why_no_allowance=studies.why_no_allowance(study),
        today=clock.utc_now().date(),
    )


@router.get("/{study_id}/cost")
def show_cost(study_id: Id, node: Node, clock: TheClock) -> Response:
    """Show the cost of all a study's analyses. Until each has had its dry run, the browser asks again."""
    if node.home.identity().member.input_only:
        return page("cost.html", is_done=True, cost=NO_DRY_RUN)
    runs = []
    for request in Studies(node.home, clock).find(study_id).costed:
        work = node.dry_run(request)
        outcome = work.outcome if work else None
        if not outcome or not outcome.dry_run:
            return page("cost.html", path=f"/studies/{study_id}", is_done=bool(outcome), cost=None)
        runs.append(outcome.dry_run)
    cost = describe_cost(total_cost(runs)) if runs else "None, since no analysis will run."
    return page("cost.html", path=f"/studies/{study_id}", is_done=True, cost=cost)


@router.post("/{study_id}/approve")
def approve(study_id: Id, fields: SmallForm, node: Node, clock: TheClock, by: SignedIn) -> Response:
    """Approve all of a study's pending analyses and, if the owner fills that in, allow further ones."""
    allow, until = _allowance(fields)
    Studies(node.home, clock).approve(study_id, by, fields.get("exception", ""), allow, until)
    return go_to(f"/studies/{study_id}")


@router.post("/{study_id}/reject")
def reject(study_id: Id, fields: SmallForm, node: Node, clock: TheClock, by: SignedIn) -> Response:
    """Reject all of a study that has not been released."""
    Studies(node.home, clock).reject(study_id, fields.get("reason", ""), by)
    return go_to(f"/studies/{study_id}")


@router.post("/{study_id}/withdraw")
def withdraw_allowance(study_id: Id, node: Node, clock: TheClock, by: SignedIn) -> Response:
    """End a study's allowance of further analyses."""
    Studies(node.home, clock).withdraw_allowance(study_id, by)
    return go_to(f"/studies/{study_id}")


def _allowance(fields: Fields) -> tuple[int | None, date | None]:
    """Read the number of further analyses and their last day, either of which may be left empty."""
    try:
        allow = int(fields["allow"]) if "allow" in fields else None
        until = date.fromisoformat(fields["until"]) if "until" in fields else None
    except ValueError:
        raise InputError("Give the further analyses as a whole number, and the last day like 2030-12-31.") from None
    return allow, until
