"""A node's ends of the relay's connections. To gRPC they are ports on loopback, so its TLS runs from end to end."""

import contextlib
import itertools
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import grpc

from mpc_service.contract.members.identity import Identity
from mpc_service.contract.members.roster import Roster, split_address
from mpc_service.contract.plan.endpoint import Endpoint
from mpc_service.contract.wire import channels
from mpc_service.contract.wire.queries import ENDPOINT_KEY
from mpc_service.contract.wire.stubs.relay_pb2 import Packet
from mpc_service.contract.wire.stubs.relay_pb2_grpc import RelayStub

_PACKET_BYTES = 1 << 19
_REDIAL_SECONDS = 0.5


@dataclass(frozen=True)
class Routes:
    """Where a node listens, and what it dials `through` for each peer that has no address.

    If the port `is_shared`, a switchboard listens there, and each worker on a line behind it.
    """

    listen: str
    through: dict[str, str] = field(default_factory=dict)
    is_shared: bool = False


class Tunnels:
    """Tunnels through the relay. `through` has a loopback address for each node that has no address of its own.

    The nodes' ports belong to their jobs. So those of an `endpoint` reach each other through the front end, which
    relays for all of them in the same way.
    """

    def __init__(self, identity: Identity, roster: Roster, endpoint: Endpoint | None = None) -> None:
        self.through: dict[str, str] = {}
        self._closed = threading.Event()
        self._cleanup = contextlib.ExitStack()
        self._metadata = ((ENDPOINT_KEY, endpoint.plan.id),) if endpoint else ()
        relayed = roster.members_of(endpoint.nodes) if endpoint else roster.relayed
        if relayed:
            relay = roster.only("frontend" if endpoint else "relay")
            self._relay = RelayStub(self._cleanup.enter_context(channels.dial(identity, relay)))
        for member in relayed:
            listener = socket.create_server((channels.LOOPBACK, 0))
            self._cleanup.callback(_hang_up, listener)
            self.through[member.name] = channels.address_of(listener)
            _in_thread(self._accept, listener, member.name)

    def answer(self, listen: str) -> None:
        """From now on, forward the relay's calls to this node's own server, which listens at `listen`."""
        _in_thread(self._wait_for_calls, split_address(listen))

    def close(self) -> None:
        """Stop answering calls, and close the listeners and the channel to the relay."""
        self._closed.set()
        self._cleanup.close()

    def _accept(self, listener: socket.socket, name: str) -> None:
        with contextlib.suppress(OSError):
            while True:
                _in_thread(self._call, listener.accept()[0], name)

    def _call(self, local: socket.socket, name: str) -> None:
        with _connection(local):
            packets = itertools.chain([Packet(to=name)], _packets(local))
            for packet in self._relay.Call(packets, metadata=self._metadata):
                local.sendall(packet.data)

    def _wait_for_calls(self, own: tuple[str, int]) -> None:
        """Keep one stream waiting at the relay, and open the next as soon as that one is called or fails."""
        while not self._closed.is_set():
            called = threading.Event()
            _in_thread(self._take_call, own, called)
            called.wait()

    def _take_call(self, own: tuple[str, int], called: threading.Event) -> None:
        with _connection(socket.socket()) as local, contextlib.ExitStack() as stack:
            connected = threading.Event()
            stack.callback(connected.set)
            stack.callback(called.set)
            stack.callback(self._closed.wait, _REDIAL_SECONDS)
            replies = self._relay.Answer(_packets(local, connected), metadata=self._metadata, wait_for_ready=True)
            stack.callback(replies.cancel)
            for packet in replies:
                if not called.is_set():
                    called.set()
                    local.connect(own)
                    connected.set()
                local.sendall(packet.data)


@contextlib.contextmanager
def _connection(local: socket.socket) -> Iterator[socket.socket]:
    """However the tunnel ends, its user sees the connection close. A closed channel raises ValueError."""
    try:
        with contextlib.suppress(OSError, grpc.RpcError, ValueError):
            local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            yield local
    finally:
        _hang_up(local)


def _packets(local: socket.socket, connected: threading.Event | None = None) -> Iterator[Packet]:
    if connected:
        connected.wait()
    with contextlib.suppress(OSError):
        while data := local.recv(_PACKET_BYTES):
            yield Packet(data=data)


def _hang_up(local: socket.socket) -> None:
    """Shut a socket down and close it. Closing alone would not wake a thread that waits on it."""
    with local, contextlib.suppress(OSError):
        local.shutdown(socket.SHUT_RDWR)


def _in_thread(target: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=target, args=arguments, daemon=True).start()
