"""The scoring endpoints in the front end's database, and what it tells the nodes of them."""

import functools

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from mpc_service.common.clock import Clock
from mpc_service.common.process import one_line
from mpc_service.contract import limits
from mpc_service.contract.errors import required
from mpc_service.contract.plan.endpoint import Endpoint
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.wire.stubs.control_pb2 import Order, Status
from mpc_service.contract.wire.views import UNFINISHED
from mpc_service.frontend.tables import AskRow, EndpointRow, JobRow


def open_endpoint(session: Session, plan: Plan, clock: Clock) -> None:
    """Record the endpoint of a job that has succeeded."""
    session.add(EndpointRow(id=plan.id, until=required(plan.job.serve).end(clock.now()), used=0))


def find_endpoint(session: Session, endpoint_id: str) -> tuple[EndpointRow, Endpoint] | None:
    """Give an endpoint's state and its terms, or None if no job of this ID has opened one."""
    query = select(EndpointRow, JobRow.plan).join(JobRow).where(EndpointRow.id == endpoint_id)
    found = session.execute(query).first()
    return (found[0], _endpoint_of(found[1])) if found else None


def close_endpoint(session: Session, endpoint_id: str, reason: str) -> None:
    """Close an endpoint, unless it is closed. Its nodes are told when they next call."""
    reason = one_line(reason[: limits.REASON_CHARACTERS])
    session.execute(update(EndpointRow).filter_by(id=endpoint_id, closed=None).values(closed=reason))


def close_lost_endpoints(session: Session, node: str, status: Status) -> None:
    """Close the endpoints that need a node which has started again, and no longer has them."""
    kept = [state.id for state in status.endpoints]
    query = select(EndpointRow.id, JobRow.plan).join(JobRow).where(JobRow.asks.any(AskRow.node == node))
    for endpoint, plan in session.execute(query.where(EndpointRow.closed.is_(None), EndpointRow.id.not_in(kept))).all():
        if node in _endpoint_of(plan).nodes:
            close_endpoint(session, endpoint, f"{node} has started again, and kept nothing; submit another serve job")


def why_closed(row: EndpointRow, clock: Clock) -> str | None:
    """Say why an endpoint is closed, or give None if it is open."""
    return row.closed or ("its end date has passed" if clock.now() > row.until else None)


def settle_endpoints(session: Session, node: str, status: Status, order: Order, clock: Clock) -> None:
    """Take a node's counts and closures, and tell it which of its endpoints are open and which are closed."""
    states = {state.id: state for state in status.endpoints}
    if not states:
        return
    query = select(JobRow.id, JobRow.state, EndpointRow).join(AskRow).outerjoin(EndpointRow)
    rows = session.execute(query.where(AskRow.node == node, JobRow.id.in_(states)).order_by(JobRow.id))
    for job, job_state, row in rows.all():
        state = states[job]
        if not row:
            if job_state not in UNFINISHED:
                order.closed_endpoints[job] = "the job that was to open it did not succeed"
            continue
        if row.used < state.used <= limits.QUERIES:
            session.execute(update(EndpointRow).filter_by(id=job).values(used=state.used))
        if state.closed and not row.closed:
            close_endpoint(session, job, f"{node} closed it: {state.closed}")
        if reason := why_closed(row, clock):
            order.closed_endpoints[job] = reason
        else:
            order.open_endpoints.append(job)


@functools.lru_cache(maxsize=4 * limits.ENDPOINTS)
def _endpoint_of(plan: str) -> Endpoint:
    return Endpoint(Plan.model_validate_json(plan))
