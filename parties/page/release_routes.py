"""The routes of the owner's page that account for what has left the node: each result, and a study's record."""

import itertools
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response

from mpc_service.common.pages.report import plain_html
from mpc_service.contract.errors import required
from mpc_service.contract.members.entries import Entry
from mpc_service.contract.tasks.opening import disclosure_of
from mpc_service.contract.wire.copies import copied_to
from parties.node.copies import released_result
from parties.node.record import record_of
from parties.node.requests import Requests
from parties.node.studies import Studies
from parties.page.dependencies import Id, Node, SignedIn, TheClock, page

router = APIRouter()

_SHOWN = 50


@router.get("/results")
def list_results(node: Node, clock: TheClock, skip: Annotated[int, Query(ge=0, lt=2**31)] = 0) -> Response:
    """Show one page of the results that have left the node, the newest first."""
    requests = list(itertools.islice(Requests(node.home, clock).released(), skip, skip + _SHOWN + 1))
    releases = [(request, Entry.model_validate_json(required(request.receipt))) for request in requests[:_SHOWN]]
    older = skip + _SHOWN if requests[_SHOWN:] else None
    return page("results.html", releases=releases, older=older, copied_to=copied_to)


@router.get("/results/{job}")
def show_result(job: Id, node: Node, clock: TheClock) -> Response:
    """Show every figure of a result in plain tables or, if the node has no copy, what the job was allowed to open."""
    request = Requests(node.home, clock).find(job)
    if not request.receipt:
        raise HTTPException(404, f"Nothing has left this node for this job, which is {request.state}.")
    plan = request.parsed
    released = released_result(node.home, request)
    tables = plain_html(released.result, plan) if released.result else None
    return page("released.html", plan=plan, released=released, tables=tables, opened=disclosure_of(plan))


@router.get("/records/{name}")
def show_record(name: Id, node: Node, clock: TheClock, by: SignedIn) -> Response:
    """Show the record of a study or of a single job, laid out for printing."""
    studies = Studies(node.home, clock)
    if studies.has(name):
        title = studies.find(name).name
        back = f"/studies/{name}"
    else:
        title = Requests(node.home, clock).find(name).parsed.job.title
        back = f"/requests/{name}"
    return page("record.html", title=title, back=back, sections=record_of(node.home, name, clock), by=by)
