"""The relay: it connects callers to nodes that cannot accept connections, and sees only their TLS records."""

import contextlib
import queue
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import grpc

from mpc_service.contract.members.identity import Membership
from mpc_service.contract.wire import channels
from mpc_service.contract.wire.queries import ENDPOINT_KEY
from mpc_service.contract.wire.stubs.relay_pb2 import Packet
from mpc_service.contract.wire.stubs.relay_pb2_grpc import RelayServicer, add_RelayServicer_to_server

_THREADS = 4096  # Each connection takes two. They start when they are needed.
_WAIT_FOR_NODE_SECONDS = 3


@dataclass
class _Line:
    """A node's stream that waits for a caller."""

    packets: Iterator[Packet]
    context: grpc.ServicerContext
    caller: queue.SimpleQueue[Iterator[Packet]] = field(default_factory=queue.SimpleQueue)


class Relay(RelayServicer):
    """The gRPC service that pairs each caller's stream with a waiting stream of the node that it calls."""

    def __init__(self, home: Membership) -> None:
        self._home = home
        # By endpoint and node. The newest line is the likeliest to be alive.
        self._lines: defaultdict[tuple[str, str], queue.LifoQueue[_Line]] = defaultdict(queue.LifoQueue)

    def Answer(self, request_iterator: Iterator[Packet], context: grpc.ServicerContext) -> Iterator[Packet]:
        """Hold a node's stream until someone calls that node, and then forward the caller's packets to it."""
        member = channels.caller(context, self._home.roster().nodes)
        line = _Line(request_iterator, context)
        if context.add_callback(lambda: line.caller.put(iter(()))):
            self._lines[endpoint_of(context), member.name].put(line)
            yield from self._carry(line.caller.get())

    def Call(self, request_iterator: Iterator[Packet], context: grpc.ServicerContext) -> Iterator[Packet]:
        """Connect the caller to the node that its first packet names, and forward that node's packets to it."""
        roster = self._home.roster()
        channels.caller(context, roster.nodes)
        name = next(request_iterator, Packet()).to
        deadline = time.monotonic() + _WAIT_FOR_NODE_SECONDS
        with contextlib.suppress(queue.Empty):
            while roster.find(name):
                line = self._lines[endpoint_of(context), name].get(timeout=max(0, deadline - time.monotonic()))
                if line.context.is_active():
                    line.caller.put(request_iterator)
                    yield from self._carry(line.packets)
                    return
        context.abort(grpc.StatusCode.UNAVAILABLE, "that node is not connected to the relay")

    def _carry(self, packets: Iterator[Packet]) -> Iterator[Packet]:
        """Forward packets with backpressure: one is read only when the one before has left."""
        with contextlib.suppress(grpc.RpcError):
            yield from packets


def endpoint_of(context: grpc.ServicerContext) -> str:
    """Give the scoring endpoint that a call is about, or nothing if it is about none."""
    return str(dict(context.invocation_metadata()).get(ENDPOINT_KEY, ""))


def start_relay(home: Membership, address: str) -> grpc.Server:
    """Start serving the relay at this address. The caller stops the server that is returned."""
    server = channels.listen(home, address, _THREADS)
    add_RelayServicer_to_server(Relay(home), server)
    server.start()
    return server
