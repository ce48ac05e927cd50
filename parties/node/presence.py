"""A node's place in the network under one roster: its port, its tunnels, and the measurements of its links."""

import contextlib
import math
import threading

import grpc

from mpc_service.common.clock import Clock
from mpc_service.common.home import Home
from mpc_service.contract.plan.roles import likely_core
from mpc_service.contract.wire import channels
from mpc_service.contract.wire.links import Link
from mpc_service.contract.wire.stubs.control_pb2_grpc import ControlStub
from parties.transport.errors import PeerLostError
from parties.transport.probing import measure
from parties.transport.tunnels import Routes, Tunnels

_RETRY_SECONDS = 3
_SURVEY_SECONDS = 1800


class Presence:
    """Holds the node's channel to the front end, its tunnels and its port. A new roster needs a new one.

    The port goes to a worker for each attempt, and answers probes in between. `links` has the latest measurements.
    `is_port_lent` says that a worker, which started under the previous roster, still has the port. An input-only
    party has no port, and measures nothing.
    """

    def __init__(self, home: Home, listen: str | None, clock: Clock, is_port_lent: bool = False) -> None:
        self.roster = home.roster()
        self.identity = home.identity()
        self.links: dict[str, Link] = {}
        self._home = home
        self._clock = clock
        self._closed = threading.Event()
        self._probe_server: grpc.Server | None = None
        front_end = self.roster.only("frontend")
        with contextlib.ExitStack() as cleanup:  # If the port is taken, the channel and the tunnels are closed again.
            self.control = ControlStub(cleanup.enter_context(channels.dial(self.identity, front_end)))
            tunnels = cleanup.enter_context(contextlib.closing(Tunnels(self.identity, self.roster)))
            if self.identity.member.input_only:
                self.routes = Routes("", tunnels.through)
            elif address := self.identity.member.address:
                self.routes = Routes(listen or address, tunnels.through)
            else:
                port = cleanup.enter_context(channels.reserve_port())
                self.routes = Routes(channels.address_of(port), tunnels.through)
                tunnels.answer(self.routes.listen)
            if not is_port_lent:
                self.take_port()
            self._cleanup = cleanup.pop_all()
        core = likely_core(self.roster)
        if self.identity.member.name in core:
            threading.Thread(target=self._survey, args=(core,), daemon=True).start()

    def take_port(self) -> None:
        """Listen on the node's port, and answer probes there, until it is lent to a worker."""
        if not self._probe_server and not self.identity.member.input_only:
            self._probe_server = channels.listen(self._home, self.routes.listen, threads=4)
            self._probe_server.start()

    def lend_port(self) -> None:
        """Stop listening on the node's port, so that a worker can bind it."""
        if self._probe_server:
            self._probe_server.stop(grace=None).wait()
            self._probe_server = None

    def close(self) -> None:
        """Give up the port, the tunnels and the channel, and stop measuring."""
        self._closed.set()
        self.lend_port()
        self._cleanup.close()

    def _survey(self, core: list[str]) -> None:
        """Measure the links to the rest of `core` at intervals. That waits during a job, which it would disturb."""
        due = {peer: -math.inf for peer in self.roster.members_of(core) if peer != self.identity.member}
        while True:
            for peer in due:
                if self._probe_server and self._clock.monotonic() > due[peer]:
                    with contextlib.suppress(PeerLostError):
                        link = measure(self.identity, peer, self.routes.through.get(peer.name))
                        self.links = self.links | {peer.name: link}  # A new dict, so that the daemon sees a change.
                        due[peer] = self._clock.monotonic() + _SURVEY_SECONDS
            if self._clock.wait(self._closed, _RETRY_SECONDS):
                return
