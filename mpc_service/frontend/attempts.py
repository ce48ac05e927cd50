"""Decides from the nodes' reports and silences how a running attempt stands, and finishes a job that succeeded."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from mpc_service.common.clock import Clock
from mpc_service.common.home import Home
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.receipts import seal
from mpc_service.contract.results.result import Cost
from mpc_service.contract.wire.outcome import Outcome, Usage
from mpc_service.frontend import jobs, models
from mpc_service.frontend.endpoints import open_endpoint
from mpc_service.frontend.nodes import SILENCE_SECONDS, known_nodes
from mpc_service.frontend.tables import JobRow, NodeRow, PartRow

_GRACE_SECONDS = 3  # After a node reports a lost peer, how long that peer has to report the real cause.


class InterruptionError(ServiceError):
    """The attempt failed for a transient reason, so the job may be retried."""


class _Part(NamedTuple):
    """The columns of a `PartRow` that say how a node's part stands."""

    node: str
    boot: str | None
    reported: float | None
    outcome: bytes | None


def outcomes_of(session: Session, job: JobRow, since: float, clock: Clock) -> list[Outcome] | None:
    """Return every node's outcome, in rank order, once all have succeeded, and None while the attempt goes on.

    A node's silence counts only from `since`. Raises `InterruptionError` if the attempt is lost and may be retried,
    and another `ServiceError` if the job has failed for good.
    """
    now = clock.now()
    nodes = known_nodes(session)
    columns = select(PartRow.node, PartRow.boot, PartRow.reported, PartRow.outcome)
    parts = [_Part(*row) for row in session.execute(columns.filter_by(attempt=job.attempt).order_by(PartRow.rank))]
    pending = [part for part in parts if not part.reported]
    outcomes = {part.node: Outcome.model_validate_json(part.outcome) for part in parts if part.outcome}
    failures = {name: outcome.failure for name, outcome in outcomes.items() if outcome.failure}

    input_errors = [failure.message for failure in failures.values() if failure.is_input]
    if input_errors:
        # Each party checks its own rows, and the analyst should hear of all their errors at once. But they do that only
        # once all have connected, so there is nothing to wait for if one has refused to start.
        all_started = all(failure.has_started for failure in failures.values())
        if all_started and any(_may_still_report(part, nodes[part.node], now) for part in pending):
            return None
        raise InputError("\n".join(dict.fromkeys(input_errors)))

    # A node's own failure explains more than the loss of a peer, and a permanent one comes before a transient one.
    for failure in sorted(failures.values(), key=lambda failure: failure.may_pass):
        if failure.peer:
            continue
        if failure.may_pass:
            raise InterruptionError(failure.message)
        raise ServiceError(failure.message)

    _check_nodes_are_alive(pending, nodes, now, since)
    if failures:
        first_report = min(part.reported or now for part in parts if part.node in failures)
        if not pending or now - first_report > _GRACE_SECONDS:
            # The likeliest cause is a lost peer that has itself reported nothing.
            cause = min(failures.values(), key=lambda failure: failure.peer in outcomes)
            raise InterruptionError(cause.message)
    if pending or not parts:
        return None
    return list(outcomes.values())


def finish(session: Session, home: Home, job: JobRow, outcomes: list[Outcome], clock: Clock) -> None:
    """Reconstruct and seal the result of a successful attempt, mark its job as succeeded, and store any model."""
    plan = Plan.model_validate_json(job.plan)
    topology = plan.topology
    by_node = dict(zip(topology.nodes, outcomes, strict=True))
    holder_outcomes = [by_node[holder] for holder in topology.holders]
    cost = _cost(plan, by_node, seconds=clock.now() - (job.started or 0))
    shares = [] if plan.job.to_parties else [outcome.share for outcome in holder_outcomes]
    receipts = [receipt for signer in topology.signers if (receipt := by_node[signer].receipt)]
    result, onnx = seal(home, plan, shares, receipts, cost, by_node[topology.leader].attestation)
    if not jobs.end(session, job, "succeeded", clock, result=result.model_dump_json()):
        return
    if plan.job.serves:
        open_endpoint(session, plan, clock)
    if any(outcome.is_withheld for outcome in holder_outcomes):
        plan = plan.withheld()
    models.store_model(session, plan, job.requester, shares, onnx, clock)


def _may_still_report(part: _Part, node: NodeRow, now: float) -> bool:
    return now - node.seen < SILENCE_SECONDS and part.boot in (None, node.boot)


def _check_nodes_are_alive(pending: Sequence[_Part], nodes: dict[str, NodeRow], now: float, since: float) -> None:
    """Raise `InterruptionError` if a node that has yet to report has restarted or fallen silent."""
    restarted = [part.node for part in pending if part.boot and part.boot != nodes[part.node].boot]
    if restarted:
        raise InterruptionError(f"{', '.join(restarted)} died during the job, and started again.")
    silent = [part.node for part in pending if now - max(nodes[part.node].seen, since) > SILENCE_SECONDS]
    if silent:
        raise InterruptionError(f"{', '.join(silent)} stopped answering.")


def _cost(plan: Plan, outcomes: dict[str, Outcome], seconds: float) -> Cost:
    usages = {node: outcome.usage or Usage() for node, outcome in outcomes.items()}
    leader = usages[plan.topology.leader]
    return Cost(
        seconds=seconds,
        training_seconds=max(usages[holder].training_seconds for holder in plan.topology.holders),
        steps=leader.steps or plan.model.steps,
        rounds=leader.rounds,
        bytes=sum(usage.bytes for usage in usages.values()),
        training_rounds=leader.training_rounds,
        training_bytes=sum(usage.training_bytes for usage in usages.values()),
        resumed_steps=leader.first_step,
    )
