"""Checks jobs and studies, and quotes their cost. Only nodes have the program, so one of them makes each dry run."""

import itertools
import math
from collections import Counter
from datetime import UTC, datetime

from fastapi import HTTPException
from sqlalchemy import ColumnElement, delete, func, select, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from mpc_service.common.clock import Clock
from mpc_service.contract.job.schema import CATALOGUE, Budget
from mpc_service.contract.members.signing import sha256
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.charges import budget_conflict, charge_for
from mpc_service.contract.privacy.guarantee import guarantee_of, study_guarantee
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.validation.study import Study
from mpc_service.contract.version import VERSION
from mpc_service.contract.wire.links import LINKS, estimate_seconds
from mpc_service.contract.wire.outcome import DryRun, Outcome
from mpc_service.contract.wire.study_views import CheckedStudy, StudyQuote
from mpc_service.contract.wire.views import Checked, LeastCost, Quote
from mpc_service.frontend.nodes import is_online, known_nodes
from mpc_service.frontend.planning import Origin
from mpc_service.frontend.service import Service
from mpc_service.frontend.submission import plan_for_nodes, plan_study
from mpc_service.frontend.tables import QUOTE_WANTED_SECONDS, NodeRow, QuoteRow, TokenRow

_ORIGIN = Origin("quote", "nobody", datetime.fromtimestamp(0, UTC))  # No cost depends on it.
_KEPT_SECONDS = 3600
_MAX_PENDING = 20
_CHARGE_ROUNDING = 1e-9


def check(service: Service, job: Job, token: TokenRow) -> Checked:
    """Plan a job without storing it, and return it with its defaults filled in and any warnings."""
    plan = plan_to_quote(service, job, token)
    with service.database() as session:
        return _checked(plan, known_nodes(session))


def check_study(service: Service, study: Study, token: TokenRow) -> CheckedStudy:
    """Plan a study without storing it, and return each analysis as `check` does."""
    plans = plans_to_quote(service, study, token)
    with service.database() as session:
        nodes = known_nodes(session)
        analyses = {name: _checked(plan, nodes) for name, plan in plans.items()}
        return CheckedStudy(analyses=analyses, warnings=study.notes() + _overdrafts(plans, nodes))


def plan_to_quote(service: Service, job: Job, token: TokenRow) -> Plan:
    """Plan a job for nobody in particular, so that the same question is the same plan."""
    with service.database() as session:
        return plan_for_nodes(session, service, job, token, _ORIGIN)


def plans_to_quote(service: Service, study: Study, token: TokenRow) -> dict[str, Plan]:
    """Plan each analysis as `plan_to_quote` does. Editing one then leaves the others' dry runs standing."""
    with service.database() as session:
        plans = plan_study(session, service, study, token, _ORIGIN)
    return {name: plan.model_copy(update={"id": _ORIGIN.id, "study": None}) for name, plan in plans.items()}


def study_quote(service: Service, study: Study, plans: dict[str, Plan], quotes: dict[str, Quote]) -> StudyQuote:
    """Add up the quotes of a study's analyses."""
    charges: Counter[str] = Counter()
    for quote in quotes.values():
        charges.update(quote.charges or {})
    seconds = [quote.seconds for quote in quotes.values() if quote.seconds is not None]
    with service.database() as session:
        overdrafts = _overdrafts(plans, known_nodes(session))
    return StudyQuote(
        analyses=quotes,
        rounds=sum(quote.rounds for quote in quotes.values()),
        bytes=sum(quote.bytes for quote in quotes.values()),
        memory_bytes=max(quote.memory_bytes for quote in quotes.values()),
        seconds=sum(seconds) if len(seconds) == len(quotes) else None,
        privacy=study_guarantee(study.budget, plans),
        charges=dict(charges) or None,
        warnings=study.notes() + overdrafts,
    )


def request_dry_run(service: Service, plan: Plan) -> None:
    """Queue a plan's dry run for one of its nodes, unless the same plan is already queued or done."""
    runner = _runner(plan)
    now = service.clock.now()
    with service.database() as session:
        node = known_nodes(session).get(runner)
        if not node or not is_online(node, service.clock) or node.version != VERSION:
            raise HTTPException(503, f"The dry run is made at {runner}, which must be online with version {VERSION}.")
        quote_id = _quote_id(plan)
        exists = session.scalar(update(QuoteRow).filter_by(id=quote_id).values(asked=now).returning(QuoteRow.id))
        if not exists:
            pending = session.scalar(select(func.count()).where(*_is_pending(service.clock))) or 0
            if pending >= _MAX_PENDING:
                raise HTTPException(429, f"{_MAX_PENDING} quotes are being made, which is the limit. Ask again soon.")
            session.execute(delete(QuoteRow).where(QuoteRow.asked < now - _KEPT_SECONDS))
            session.add(QuoteRow(id=quote_id, plan=plan.model_dump_json(), created=now, asked=now, node=runner))
        try:
            session.commit()
        except IntegrityError:  # Someone else has just asked the same.
            session.rollback()
    service.changed.set()


def finished_quote(service: Service, plan: Plan) -> Quote | None:
    """Return the plan's quote, or None while its dry run goes on. One that failed is dropped, and raises 503."""
    with service.database() as session:
        row = session.get(QuoteRow, _quote_id(plan))
        if not row or not row.outcome:
            return None
        if run := Outcome.model_validate_json(row.outcome).dry_run:
            return _quote(plan, run, known_nodes(session))
        session.execute(delete(QuoteRow).filter_by(id=row.id))
        session.commit()
    raise HTTPException(
        503, f"The dry run failed at {_runner(plan)}, which may lack the memory. See its log, and ask again."
    )


def next_to_run(session: Session, node: str, clock: Clock) -> QuoteRow | None:
    """Return the oldest of a node's dry runs that someone still waits for."""
    pending = select(QuoteRow).filter_by(node=node).where(*_is_pending(clock))
    return session.scalar(pending.order_by(QuoteRow.created).limit(1))


def record(session: Session, node: str, quote: str, outcome: Outcome) -> None:
    """Store a node's outcome for a dry run. This does nothing unless `quote` is the ID of one that it owes."""
    owed = update(QuoteRow).filter_by(id=quote, node=node, outcome=None)
    session.execute(owed.values(outcome=outcome.model_dump_json()))


def _runner(plan: Plan) -> str:
    """Name the node that makes a plan's dry run: its dealer, which has the least to do, or else its leader."""
    return plan.topology.dealer or plan.topology.leader


def _checked(plan: Plan, nodes: dict[str, NodeRow]) -> Checked:
    return Checked(job=Job.of(plan.job), warnings=plan.notes + _refusals(plan, _budgets(plan, nodes)), roles=plan.roles)


def _quote_id(plan: Plan) -> str:
    return f"quote-{sha256(VERSION + plan.hash)[:32]}"


def _is_pending(clock: Clock) -> tuple[ColumnElement[bool], ...]:
    """Return the SQL conditions for a dry run that is not done, and that someone has lately asked about."""
    return QuoteRow.outcome.is_(None), QuoteRow.asked > clock.now() - QUOTE_WANTED_SECONDS


def _quote(plan: Plan, run: DryRun, nodes: dict[str, NodeRow]) -> Quote:
    holders = plan.topology.holders
    dealer = plan.topology.dealer
    links = {holder: LINKS.validate_json(nodes[holder].links) if holder in nodes else {} for holder in holders}
    among_holders = list(itertools.permutations(holders, 2))
    pairs = [*among_holders, (holders[-1], dealer)] if dealer else among_holders
    notes = list(plan.notes)
    seconds = None
    least = run.least and LeastCost(rounds=run.least.rounds, bytes=run.least.bytes, seconds=None)
    if unmeasured := [f"{party} to {peer}" for party, peer in pairs if peer not in links[party]]:
        notes.append(f"There is no time, since these links are not measured yet: {', '.join(unmeasured)}.")
    else:
        among = [links[holder][peer] for holder, peer in among_holders]
        from_dealer = links[holders[-1]][dealer] if dealer else None
        seconds = estimate_seconds(run, len(holders), among, from_dealer)
        if least and run.least:
            least.seconds = estimate_seconds(run.least, len(holders), among, from_dealer)
    if plan.topology.input_only:
        notes.append("The owners that only give input need far less memory, and the time leaves out their links.")
    if plan.job.data.embedded:
        notes.append("The time leaves out embedding, which each owner does once for a snapshot.")
    if run.owner_seconds is not None and plan.row_tokens:
        notes.append(
            f"About {math.ceil(run.owner_seconds):,} s are the owners' own computing, if a row has about "
            f"{max(plan.row_tokens.values()):,} tokens and each owner is as fast as the processor of {_runner(plan)}."
        )
    if plan.by_columns:
        notes.append(f"This is the cost if {plan.layout.shared_rows:,} rows match. Fewer cost less.")
    if short_of_memory := [name for name in holders if name in nodes and nodes[name].memory < run.memory_bytes]:
        notes.append(f"The job may run out of memory at {', '.join(short_of_memory)}.")
    budgets = _budgets(plan, nodes)
    notes += _refusals(plan, budgets)
    return Quote(
        privacy=guarantee_of(plan),
        charges={party: charge_for(plan, budget) for party, budget in budgets.items()} if plan.job.privacy else None,
        rows=plan.rows,
        steps=plan.model.steps,
        rounds=run.rounds,
        bytes=run.bytes,
        memory_bytes=run.memory_bytes,
        seconds=seconds,
        owner_seconds=run.owner_seconds,
        least=least,
        warnings=notes,
    )


def _budgets(plan: Plan, nodes: dict[str, NodeRow]) -> dict[str, Budget]:
    """Return the published privacy budget of each party whose rows the job uses. None published means no limit."""
    budgets = {}
    for party in plan.parties:
        if not plan.draws_on(party):
            continue
        catalogue = CATALOGUE.validate_json(nodes[party].catalogue) if party in nodes else {}
        schema = catalogue.get(plan.job.data.dataset)
        budgets[party] = schema.budget if schema and schema.budget else Budget()
    return budgets


def _refusals(plan: Plan, budgets: dict[str, Budget]) -> list[str]:
    warnings = []
    for party, budget in budgets.items():
        if reason := budget_conflict(plan, budget):
            warnings.append(f"{party} would refuse: {reason}.")
    return warnings


def _overdrafts(plans: dict[str, Plan], nodes: dict[str, NodeRow]) -> list[str]:
    """Warn of each owner's budget that a private study would pass even if nothing had been spent of it."""
    left: dict[tuple[str, str], float] = {}
    for plan in plans.values():
        for party, budget in _budgets(plan, nodes).items():
            if plan.job.privacy and budget.epsilon:
                account = (party, plan.job.data.dataset)
                left[account] = left.get(account, budget.epsilon) - charge_for(plan, budget)
    return [
        f"The analyses together pass the whole budget of {dataset!r} at {party} by {-epsilon:.3g}, so it would refuse "
        "the study. Lower privacy.epsilon."
        for (party, dataset), epsilon in left.items()
        if epsilon < -_CHARGE_ROUNDING
    ]
