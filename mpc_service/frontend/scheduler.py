"""Starts queued jobs, one at a time since all need the dealer, and ends them when their nodes report or fall silent."""

import logging
import threading
import time

from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from mpc_service.contract.assembly import assemble
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.outcome import Outcome, Usage
from mpc_service.contract.plan import VERSION, Plan
from mpc_service.contract.result import Cost, Result
from mpc_service.contract.roster import Roster
from mpc_service.frontend import jobs
from mpc_service.frontend.database import Database
from mpc_service.frontend.nodes import SILENCE_SECONDS, is_online, known_nodes
from mpc_service.frontend.tables import JobRow, ModelRow, NodeRow, PartRow

_TICK_SECONDS = 0.5
_BLAME_SECONDS = 3  # After a node reports a lost peer, how long that peer has to give the real cause.
_ABSENCE_SECONDS = 600  # How long a queued job waits for a node that is offline.

_log = logging.getLogger(__name__)


class Scheduler:
    def __init__(self, database: Database, roster: Roster, changed: threading.Event) -> None:
        self._database = database
        self._roster = roster
        self._changed = changed
        self._since = time.time()

    def run(self) -> None:
        while True:
            self._changed.clear()
            try:
                self._tick()
            except Exception:
                _log.exception("Scheduling failed, and will be tried again.")
            self._changed.wait(_TICK_SECONDS)

    def _tick(self) -> None:
        with self._database() as session:
            nodes = known_nodes(session)
            for state, advance in (("running", self._follow), ("queued", self._start)):
                for job_id in session.scalars(select(JobRow.id).filter_by(state=state).order_by(JobRow.number)).all():
                    job = session.scalars(select(JobRow).filter_by(id=job_id)).one()
                    try:
                        if job.state == state:
                            advance(session, job, nodes)
                    except ServiceError as error:
                        jobs.end(session, job, "failed", error=str(error), error_is_input=isinstance(error, InputError))
                    except SQLAlchemyError:
                        raise
                    except Exception:
                        _log.exception("Job %s cannot go on.", job.id)
                        jobs.end(session, job, "failed", error="The front end failed on this job. Its log says how.")
                    session.commit()
                    if job.state == "running":
                        return

    def _start(self, session: Session, job: JobRow, nodes: dict[str, NodeRow]) -> None:
        names = [member.name for member in self._roster.workers(Plan.model_validate_json(job.plan).parties)]
        if absent := [name for name in names if not is_online(nodes.get(name)) or nodes[name].seen < self._since]:
            last = max(job.created, self._since, min(nodes[name].seen if name in nodes else 0 for name in absent))
            if time.time() - last > _ABSENCE_SECONDS:
                raise ServiceError(
                    f"{', '.join(absent)} stayed offline. Start the node, or leave it out of data.parties."
                )
            job.stage = f"waiting for {', '.join(absent)}"
            return
        for name in names:
            if nodes[name].version != VERSION:
                raise ServiceError(f"{name} runs {nodes[name].version} and the front end {VERSION}. Run one version.")
        jobs.start(session, job, names)

    def _follow(self, session: Session, job: JobRow, nodes: dict[str, NodeRow]) -> None:
        now = time.time()
        parts = session.scalars(select(PartRow).filter_by(attempt=job.attempt).order_by(PartRow.rank)).all()
        outcomes = {
            part.node: Outcome.model_validate_json(part.outcome) for part in parts if part.reported and part.outcome
        }
        failures = {name: outcome.failure for name, outcome in outcomes.items() if outcome.failure}
        for failure in failures.values():
            if not failure.peer:
                raise (InputError if failure.is_input else ServiceError)(failure.message)
        pending = [(nodes[part.node], part.boot) for part in parts if not part.reported]
        for node, boot in pending:
            if boot and boot != session.scalar(select(NodeRow.boot).filter_by(name=node.name)):
                if (job.started or 0) < self._since:  # The front end went down too, so it was no fault of this node's.
                    return jobs.requeue(session, job)
                raise ServiceError(f"{node.name} died during the job, and has started again. Submit the job again.")
            if now - max(node.seen, self._since) > SILENCE_SECONDS:
                raise ServiceError(f"{node.name} stopped answering. Submit the job again when it is back.")
        if failures:
            first = min(part.reported or now for part in parts if part.node in failures)
            if not pending or now - first > _BLAME_SECONDS:
                root = min(failures.values(), key=lambda failure: failure.peer in outcomes)
                raise ServiceError(f"{root.message} Submit the job again when it is back.")
        elif parts and not pending:
            self._finish(session, job, list(outcomes.values()))
        return None

    def _finish(self, session: Session, job: JobRow, outcomes: list[Outcome]) -> None:
        """`outcomes` are in rank order, with the dealer's last."""
        plan, onnx = Plan.model_validate_json(job.plan), b""
        if plan.job.release == "analyst":
            result, onnx = assemble(plan, [outcome.share for outcome in outcomes[:-1]])
        else:
            told = f"The result went to {', '.join(plan.job.release)} alone, and is in results/{plan.id} on the node."
            result = Result(id=plan.id, parties=plan.parties, warnings=[*plan.notes, told])
        usages = [outcome.usage or Usage() for outcome in outcomes]
        result.cost = Cost(
            seconds=time.time() - (job.started or 0),
            training_seconds=max(usage.training_seconds for usage in usages[:-1]),
            steps=plan.steps,
            rounds=usages[0].rounds,
            bytes=sum(usage.bytes for usage in usages),
            training_rounds=usages[0].training_rounds,
            training_bytes=sum(usage.training_bytes for usage in usages),
        )
        if jobs.end(session, job, "succeeded", result=result.model_dump_json()) and result.model:
            session.add(
                ModelRow(id=result.model.id, job=job.id, kind=result.model.kind, created=time.time(), onnx=onnx)
            )
