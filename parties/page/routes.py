"""The routes of the owner's page: requests and their approval, budgets, data sets, audits and the log."""

import itertools
from typing import Annotated, NamedTuple

from fastapi import APIRouter, HTTPException, Query, Response

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.home import Home
from mpc_service.common.pages.serving import Fields, SmallForm, form, go_to
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.charges import budget_conflict
from parties.node import log
from parties.node.audits import stored_audits, why_no_audits, why_not_auditable
from parties.node.database import transaction
from parties.node.describe import NO_DRY_RUN, describe_cost, describe_request
from parties.node.ledger import Ledger
from parties.node.policy import read_policy
from parties.node.requests import Requests
from parties.node.studies import Studies
from parties.node.vault import Vault
from parties.page.dependencies import Id, Node, SignedIn, TheClock, page

router = APIRouter()

_SHOWN = 50
_MAX_WAITING = 200
_UNANSWERED = ("pending", "arriving")
_RESULT_BYTES = 256 << 20


class _Listed(NamedTuple):
    """A job or a study, as the list of requests shows it."""

    id: str
    path: str
    title: str
    state: str
    received: float
    plan: Plan  # Any of a study's. They agree on who asks.
    finding: str
    contents: str = ""


@router.get("/")
def list_requests(node: Node, clock: TheClock) -> Response:
    """Show the jobs and studies that await the owner's answer, and the latest of the others."""
    waiting = [own for own in _newest(node.home, clock, _MAX_WAITING, pending=True) if own.state in _UNANSWERED]
    earlier = [own for own in _newest(node.home, clock, _SHOWN, pending=False) if own.state not in _UNANSWERED]
    return page("requests.html", waiting=waiting, earlier=earlier, policy=read_policy(node.home), most=_MAX_WAITING)


def _newest(home: Home, clock: Clock, count: int, pending: bool) -> list[_Listed]:
    """List the newest `count` of the jobs and the studies together."""
    requests = Requests(home, clock).newest(count, pending)
    studies = Studies(home, clock).newest(count, pending)
    findings = Requests(home, clock).findings(requests) | Studies(home, clock).findings(studies)
    listed = []
    for request in requests:
        plan = request.parsed
        finding = findings.get(plan.id, "")
        listed.append(
            _Listed(plan.id, f"/requests/{plan.id}", plan.job.title, request.state, request.received, plan, finding)
        )
    for study in studies:
        finding = findings.get(study.id, "")
        contents = f"A study: {', '.join(analysis.name for analysis in study.analyses)}"
        path = f"/studies/{study.id}"
        listed.append(_Listed(study.id, path, study.name, study.state, study.received, study.plan, finding, contents))
    return sorted(listed, key=lambda own: own.received, reverse=True)[:count]


@router.get("/requests/{job}")
def show_request(job: Id, node: Node, clock: TheClock = SYSTEM_CLOCK) -> Response:
    """Show a request in plain words, with the forms that approve or reject it."""
    request = Requests(node.home, clock).find(job)
    party = node.home.card().name
    with transaction(node.home) as database:
        account = Ledger(database, node.home).account(request.parsed.job.data.dataset)
    sections = describe_request(node.home, request, clock)
    needs_exception = request.parsed.draws_on(party) and bool(budget_conflict(request.parsed, account.budget))
    return page("request.html", request=request, sections=sections, needs_exception=needs_exception)


@router.get("/requests/{job}/cost")
def show_cost(job: Id, node: Node, clock: TheClock) -> Response:
    """Show a request's cost. Until its dry run is done, the answer has the browser ask again."""
    if node.home.identity().member.input_only:
        return page("cost.html", is_done=True, cost=NO_DRY_RUN)
    work = node.dry_run(Requests(node.home, clock).find(job))
    outcome = work.outcome if work else None
    cost = describe_cost(outcome.dry_run) if outcome and outcome.dry_run else None
    return page("cost.html", path=f"/requests/{job}", is_done=bool(outcome), cost=cost)


@router.post("/requests/{job}/approve")
def approve(job: Id, fields: SmallForm, node: Node, clock: TheClock, by: SignedIn) -> Response:
    """Approve a request, as an exception to the budget's terms if the owner gives a reason."""
    Requests(node.home, clock).approve(job, by, fields.get("exception", ""))
    return go_to(f"/requests/{job}")


@router.post("/requests/{job}/reject")
def reject(job: Id, fields: SmallForm, node: Node, clock: TheClock, by: SignedIn) -> Response:
    """Reject a request, or take back its approval."""
    Requests(node.home, clock).reject(job, fields.get("reason", ""), by)
    return go_to(f"/requests/{job}")


@router.get("/budget")
def show_budgets(node: Node) -> Response:
    """Show each data set's privacy budget and its charges."""
    with transaction(node.home) as database:
        ledger = Ledger(database, node.home)
        accounts = {name: ledger.account(name) for name in ledger.datasets()}
        weaker = {name: ledger.weaker_jobs(account) for name, account in accounts.items()}
    return page("budget.html", accounts=accounts, weaker=weaker, is_unconfirmed=ledger.is_unconfirmed, most=_SHOWN)


@router.get("/data")
def show_data(node: Node) -> Response:
    """Show the data sets, as the other members see them."""
    return page("data.html", offers=Vault(node.home).offers())


@router.get("/log")
def show_log(node: Node, before: Annotated[int, Query(ge=1, lt=2**62)] = 2**61) -> Response:
    """Show one page of the log, from the entry before `before` backwards."""
    return page("log.html", entries=log.newest(node.home, before, _SHOWN), brief=log.brief)


@router.post("/log/verify")
def verify_log(node: Node) -> Response:
    """Check the whole log's signatures and hash chain."""
    entries = log.verified(log.lines(node.home), node.home.card())
    return page("verified.html", entries=sum(1 for _ in entries))


@router.get("/audits")
def list_audits(node: Node, clock: TheClock) -> Response:
    """Show the latest models that this node has trained, each with its audit's verdict."""
    trained = (request for request in Requests(node.home, clock).released() if request.parsed.job.trains)
    return page("audits.html", trained=list(itertools.islice(trained, _SHOWN)), audits=stored_audits(node.home))


@router.get("/audits/{job}")
def show_audit(job: Id, node: Node, clock: TheClock) -> Response:
    """Show the leak audit of the model that a job trained, or its progress while it runs."""
    plan = Requests(node.home, clock).find(job).parsed
    if not plan.job.trains:
        raise HTTPException(404, "This job trained no model.")
    work = node.audit if node.audit and node.audit.task.id == plan.model.card.id else None
    outcome = work.outcome if work else None
    why_not = why_no_audits(node.home) or why_not_auditable(plan, node.home.card().name)
    audit = stored_audits(node.home).get(plan.model.card.id)
    return page("audit.html", plan=plan, work=work, outcome=outcome, why_not=why_not, audit=audit)


@router.post("/audits/{job}")
def start_audit(
    job: Id, fields: Annotated[Fields, form(_RESULT_BYTES)], node: Node, clock: TheClock, by: SignedIn
) -> Response:
    """Start the leak audit of the model that a job trained."""
    plan = Requests(node.home, clock).find(job).parsed
    node.start_audit(plan.model.card.id, fields.get("result", "").encode())
    log.record(node.home, "audited", clock, model=plan.model.card.id, by=by)
    return go_to(f"/audits/{job}")
