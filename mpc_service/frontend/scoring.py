"""The gRPC service at which the workers of scoring endpoints wait for their queries."""

from collections.abc import Iterator

import grpc

from mpc_service.contract.wire import channels
from mpc_service.contract.wire.relay import endpoint_of
from mpc_service.contract.wire.stubs.scoring_pb2 import Instruction, Reply
from mpc_service.contract.wire.stubs.scoring_pb2_grpc import ScoringServicer
from mpc_service.frontend.endpoints import find_endpoint
from mpc_service.frontend.service import Service


class Scoring(ScoringServicer):
    """Joins each worker to its endpoint's desk. A caller is known by its TLS certificate."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def Attend(self, request_iterator: Iterator[Reply], context: grpc.ServicerContext) -> Iterator[Instruction]:
        """Stream to one of an endpoint's nodes the start of a session, and then its parts of the queries."""
        member = channels.caller(context, self._service.members.roster().nodes)
        with self._service.database() as session:
            found = find_endpoint(session, endpoint_of(context))
        if not found or member.name not in found[1].nodes:
            context.abort(grpc.StatusCode.NOT_FOUND, "this node answers for no such endpoint")
        desk = self._service.desk_of(found[1])
        return desk.attend(member.name, request_iterator, context.cancel, context.add_callback)
