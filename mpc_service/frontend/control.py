"""The gRPC service that nodes call. It keeps nothing in memory, so a restart loses nothing."""

import threading
import time
from collections.abc import Iterator

import grpc
from sqlalchemy import select, update

from mpc_service.contract import channels, limits
from mpc_service.contract.outcome import Outcome
from mpc_service.contract.roster import Member
from mpc_service.contract.schema import CATALOGUE
from mpc_service.contract.stubs.control_pb2 import Chunk, Order, Receipt, Status
from mpc_service.contract.stubs.control_pb2_grpc import ControlServicer
from mpc_service.frontend.database import Database
from mpc_service.frontend.tables import JobRow, NodeRow, PartRow

_OUTCOME_BYTES = 16 * limits.PARAMETERS
_SEEN_SECONDS = 1  # How often a heartbeat is written down.


class Control(ControlServicer):
    def __init__(self, database: Database, nodes: list[Member], changed: threading.Event) -> None:
        self._database = database
        self._nodes = nodes
        self._changed = changed

    def Sync(self, request: Status, context: grpc.ServicerContext) -> Order:
        member, now = channels.caller(context, self._nodes), time.time()
        with self._database.begin() as session:
            node = session.get(NodeRow, member.name) or NodeRow(name=member.name, catalogue="{}")
            if node.boot != request.boot:
                node.version, node.boot, node.seen = request.version, request.boot, now
                session.add(node)
            if now - node.seen > _SEEN_SECONDS:
                node.seen = now
            if request.HasField("catalogue"):
                node.catalogue = CATALOGUE.dump_json(CATALOGUE.validate_json(request.catalogue)).decode()

            due = select(JobRow, PartRow).join(PartRow, PartRow.attempt == JobRow.attempt)
            found = session.execute(due.where(PartRow.node == member.name, PartRow.reported.is_(None))).first()
            if found is None:
                return Order()
            job, part = found
            part.boot = part.boot or request.boot
            if part.boot != request.boot:  # The node has restarted, and must not join the attempt a second time.
                return Order()
            if request.attempt != part.attempt:
                return Order(attempt=part.attempt, plan=job.plan)
            if part.rank == 0:  # The parties move in step, so one speaks for all.
                told = request.progress
                progress = {"stage": told.stage[:100], "done": told.done, "total": told.total}
                session.execute(update(JobRow).filter_by(attempt=job.attempt).values(progress))
            return Order(attempt=request.attempt)

    def Report(self, request_iterator: Iterator[Chunk], context: grpc.ServicerContext) -> Receipt:
        member = channels.caller(context, self._nodes)
        attempt, body = "", bytearray()
        for chunk in request_iterator:
            attempt = chunk.attempt
            body += chunk.data
            if len(body) > _OUTCOME_BYTES:
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"an outcome is at most {_OUTCOME_BYTES} bytes")
        try:
            Outcome.model_validate_json(body)
        except ValueError:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the outcome is not valid")
        with self._database.begin() as session:
            part = update(PartRow).filter_by(attempt=attempt, node=member.name, reported=None)
            session.execute(part.values(outcome=bytes(body), reported=time.time()))
        self._changed.set()
        return Receipt()
