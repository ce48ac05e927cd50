"""Submits a job or a study: plans it against what the nodes publish, and stores it as a request to each of them."""

import secrets
from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple, TypeVar

from fastapi import HTTPException
from sqlalchemy import func, or_, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from mpc_service.contract import limits
from mpc_service.contract.errors import JobError
from mpc_service.contract.job.signatures import SignedJob
from mpc_service.contract.members.signing import sha256
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.plan.study_part import analysis_id
from mpc_service.contract.privacy.guarantee import study_guarantee
from mpc_service.contract.results.summary import MADE_UP
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.validation.plans import check_memory, least_bytes
from mpc_service.contract.validation.study import Study
from mpc_service.contract.wire.views import UNFINISHED
from mpc_service.frontend.fair_queue import is_short
from mpc_service.frontend.models import source_of
from mpc_service.frontend.nodes import catalogues, known_nodes
from mpc_service.frontend.planning import Origin, make_plan
from mpc_service.frontend.service import Service
from mpc_service.frontend.tables import AskRow, JobRow, StudyRow, TokenRow
from mpc_service.frontend.tokens import visible
from mpc_service.frontend.uploads import contributed

Row = TypeVar("Row", JobRow, StudyRow)

MAX_UNFINISHED = 100


class _Submission(NamedTuple):
    """The columns by which a repeated request is known. `request` is the hash of what was sent."""

    id: str
    requester: str
    idempotency_key: str | None
    request: str


def submit(service: Service, job: Job, token: TokenRow, key: str | None, signed: SignedJob | None) -> JobRow:
    """Plan a job and store it to await approval.

    Submission is idempotent: if the requester has used this `key` or signature before, the job of that time is
    returned.
    """
    job_id = signed.job_id if signed else f"job-{secrets.token_hex(8)}"
    request = sha256(job.model_dump_json())
    with service.database() as session:

        def store() -> JobRow:
            _check_room(session, token, 1)
            plan = plan_for_nodes(session, service, job, token, Origin(job_id, token.name, _expiry(service), signed))
            row = _job_row(service, plan, request, is_short(plan), key)
            session.add(row)
            return row

        stored = _once(session, JobRow, _Submission(job_id, token.name, key, request), store)
    service.changed.set()
    return stored


def submit_analyses(service: Service, study: Study, token: TokenRow, key: str | None, signed: SignedJob | None) -> str:
    """Plan a study, store a job for each of its analyses or for none, and return its ID. This too is idempotent."""
    study_id = signed.study_id if signed else f"study-{secrets.token_hex(8)}"
    submission = _Submission(study_id, token.name, key, sha256(study.model_dump_json()))
    with service.database() as session:

        def store() -> StudyRow:
            _check_room(session, token, len(study.analyses))
            plans = plan_study(session, service, study, token, Origin(study_id, token.name, _expiry(service), signed))
            now = service.clock.now()
            row = StudyRow(**submission._asdict(), heading=study.heading, notes=study.notes(), created=now)
            session.add(row)
            are_short = all(map(is_short, plans.values()))  # In one lane, the analyses keep their order.
            for plan in plans.values():
                session.add(_job_row(service, plan, submission.request, are_short))
                session.flush()  # The jobs' numbers keep the study's order.
            return row

        stored = _once(session, StudyRow, submission, store)
    service.changed.set()
    return stored.id


def plan_study(session: Session, service: Service, study: Study, token: TokenRow, origin: Origin) -> dict[str, Plan]:
    """Plan each analysis of the study whose ID is the origin's, or raise the faults of them all."""
    earlier = select(StudyRow.id).where(StudyRow.id == study.adds_to, visible(StudyRow.requester, token))
    if study.adds_to and not session.scalar(earlier):
        raise JobError(("adds_to", f"you have no study {study.adds_to!r}; `mpc-service studies list` shows yours"))

    def plan(name: str) -> Plan:
        return plan_for_nodes(
            session, service, study.job(name), token, origin._replace(id=analysis_id(origin.id, name))
        )

    plans = study.for_each(plan)
    study_guarantee(study.budget, plans)  # Raises unless the analyses' guarantees compose.
    parties = {name: list(own.topology.signers) for name, own in plans.items()}

    def placed(name: str) -> Plan:
        whole = plans[name].model_copy(update={"study": study.part(origin.id, name, parties)})
        _check_length(whole)
        return whole

    return study.for_each(placed)


def plan_for_nodes(session: Session, service: Service, job: Job, token: TokenRow, origin: Origin) -> Plan:
    """Resolve a job against the published schemas, and check that it fits one message and each node's memory."""
    now = service.clock.now()
    if job.serve and job.serve.end(now) < now:
        raise JobError(("serve.until", "that day has passed; give a later one"))
    roster = service.home.roster()
    source = source_of(session, roster, job, token)
    plan = make_plan(origin, job, catalogues(session, roster), contributed(session, job.data.dataset), source, roster)
    if service.settings.made_up:
        plan = plan.model_copy(update={"notes": [MADE_UP, *plan.notes]})
    _check_length(plan)
    nodes = known_nodes(session)
    for member in roster.members_of(plan.topology.nodes):
        if member.name in nodes:
            check_memory(plan, member.name, nodes[member.name].memory)
    return plan


def _check_length(plan: Plan) -> None:
    if len(plan.model_dump_json().encode()) > limits.PLAN_BYTES:
        message = f"with their ranges and values, the job passes the limit of {limits.PLAN_BYTES:,} bytes; use fewer"
        raise JobError(("data.features", message))


def _check_room(session: Session, token: TokenRow, new_jobs: int) -> None:
    is_own = JobRow.requester == token.name
    unfinished = session.scalar(select(func.count()).where(is_own, JobRow.state.in_(UNFINISHED))) or 0
    if unfinished >= MAX_UNFINISHED:
        raise HTTPException(429, f"You have {MAX_UNFINISHED} unfinished jobs, which is the limit. Cancel some.")
    if unfinished + new_jobs > MAX_UNFINISHED:
        message = f"With these analyses you would pass the limit of {MAX_UNFINISHED} unfinished jobs. Cancel some."
        raise HTTPException(429, message)


def _expiry(service: Service) -> datetime:
    return datetime.fromtimestamp(round(service.clock.now() + service.settings.expiry), UTC)


def _job_row(service: Service, plan: Plan, request: str, in_short_lane: bool = False, key: str | None = None) -> JobRow:
    nodes = enumerate(plan.topology.nodes)
    return JobRow(
        id=plan.id,
        requester=plan.requester,
        title=plan.job.title,
        study=plan.study.id if plan.study else None,
        analysis=plan.study.analysis if plan.study else None,
        idempotency_key=key,
        request=request,
        plan=plan.model_dump_json(),
        is_short=in_short_lane,
        state="awaiting_approval",
        created=service.clock.now(),
        expires=plan.expires.timestamp(),
        asks=[AskRow(node=node, rank=rank, memory=least_bytes(plan, node)) for rank, node in nodes],
    )


def _once(session: Session, table: type[Row], submission: _Submission, store: Callable[[], Row]) -> Row:
    """Commit what `store` adds, unless this submission has been made before. Its row is returned either way."""
    if row := _earlier(session, table, submission):
        return row
    try:
        row = store()
        session.commit()
    except IntegrityError:  # The same may just have been submitted by another request.
        session.rollback()
        if row := _earlier(session, table, submission):
            return row
        raise
    return row


def _earlier(session: Session, table: type[Row], submission: _Submission) -> Row | None:
    noun = "job" if table is JobRow else "study"
    has_key = (table.requester == submission.requester) & (table.idempotency_key == (submission.idempotency_key or ""))
    row = session.scalar(select(table).where(or_(table.id == submission.id, has_key)))
    if row and row.requester != submission.requester:
        raise HTTPException(409, f"This signature has been used. Sign the {noun} again.")
    if row and row.request != submission.request:
        raise HTTPException(409, f"This Idempotency-Key belongs to {row.id}, a different {noun}. Use a new key.")
    return row
