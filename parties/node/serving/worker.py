"""Serves one endpoint for one session: takes its queries from the front end, and replies to each in turn."""

import logging
import queue
from collections.abc import Callable
from contextlib import AbstractContextManager

import grpc

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.home import Home
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.plan.endpoint import Endpoint
from mpc_service.contract.wire import channels
from mpc_service.contract.wire.queries import ENDPOINT_KEY
from mpc_service.contract.wire.stubs.scoring_pb2 import Instruction, Reply
from mpc_service.contract.wire.stubs.scoring_pb2_grpc import ScoringStub
from parties.engine.ring import Ring
from parties.node.endpoints import Endpoints
from parties.node.requests import Requests

_log = logging.getLogger(__name__)


def serve_endpoint(home: Home, endpoint_id: str, clock: Clock = SYSTEM_CLOCK) -> None:
    """Answer queries until the session breaks. An endpoint whose model or shares are gone is closed."""
    about = {"job": endpoint_id}
    try:
        _attend(home, Endpoint(Requests(home, clock).find(endpoint_id).parsed), clock)
    except grpc.RpcError:
        _log.info("The front end has ended a scoring session.", extra=about)
    except InputError as error:
        _log.error(f"An endpoint cannot be served: {error}.", extra=about)
        Endpoints(home, clock).close(endpoint_id, str(error), "the node")
    except ServiceError as error:
        _log.warning(f"A scoring session has ended: {error}", extra=about)
    except Exception:
        _log.exception("A scoring session has failed.", extra=about)


def _attend(home: Home, endpoint: Endpoint, clock: Clock) -> None:
    shares = Endpoints(home, clock).shares(endpoint.plan.id)
    replies: queue.SimpleQueue[Reply] = queue.SimpleQueue()
    with channels.dial(home.identity(), home.roster().only("frontend")) as channel:
        metadata = ((ENDPOINT_KEY, endpoint.plan.id),)
        instructions = ScoringStub(channel).Attend(iter(replies.get, None), metadata=metadata)
        with _answering(home, clock, endpoint, shares, next(instructions).session) as answer:
            replies.put(Reply())
            while True:
                reply = answer(next(instructions))
                if reply.refusal:
                    _log.warning(f"A query was refused: {reply.refusal}.", extra={"job": endpoint.plan.id})
                replies.put(reply)


def _answering(
    home: Home, clock: Clock, endpoint: Endpoint, shares: Ring, session_id: str
) -> AbstractContextManager[Callable[[Instruction], Reply]]:
    """Load only what the endpoint's method needs. A party that only gives input has no torch."""
    if endpoint.method == "homomorphic":
        from parties.node.serving import encrypted

        return encrypted.answering(home, clock, endpoint)
    from parties.node.serving import on_shares

    return on_shares.answering(home, clock, endpoint, shares, session_id)
