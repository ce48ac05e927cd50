"""A node's place in the network under one roster: its port, its tunnels, and the measurements of its links."""

import contextlib
import math
import threading
from collections.abc import Callable

from mpc_service.common.clock import Clock
from mpc_service.common.home import Home
from mpc_service.contract.errors import ServiceError
from mpc_service.contract.members.roster import Member
from mpc_service.contract.plan.roles import likely_core
from mpc_service.contract.wire import channels
from mpc_service.contract.wire.links import Link
from mpc_service.contract.wire.stubs.control_pb2_grpc import ControlStub
from mpc_service.contract.wire.stubs.probe_pb2_grpc import add_AttesterServicer_to_server
from parties.node.attestation.attester import Attester
from parties.node.attestation.checking import card_to_dial
from parties.transport.errors import PeerLostError
from parties.transport.probing import measure
from parties.transport.splicing import Splices
from parties.transport.switchboard import PROBES, Join, Switchboard, line_address
from parties.transport.tunnels import Routes, Tunnels

_RETRY_SECONDS = 3
_REFUSED_SECONDS = 60
_SURVEY_SECONDS = 1800
_PROBES_AT_ONCE = 64


class Presence:
    """Holds the node's channel to the front end, its tunnels and its port. A new roster needs a new one.

    The port answers probes, and passes the calls for workers to `join_worker`. Any number of attempts can use the
    `routes` at once. `links` has the latest measurements, which wait while the node `is_busy`. An input-only party has
    no port, and measures nothing. Nor does an attested dealer, whose port also answers challenges with its `attester`.
    """

    def __init__(
        self,
        home: Home,
        listen: str | None,
        clock: Clock,
        join_worker: Join,
        is_busy: Callable[[], bool],
        attester: Attester | None = None,
    ) -> None:
        self._home = home
        self.roster = home.roster()
        self.identity = home.identity()
        self.links: dict[str, Link] = {}
        self._is_busy = is_busy
        self._clock = clock
        self._closed = threading.Event()
        front_end = self.roster.only("frontend")
        with contextlib.ExitStack() as cleanup:  # If the port is taken, the channel and the tunnels are closed again.
            self.control = ControlStub(cleanup.enter_context(channels.dial(self.identity, front_end)))
            tunnels = cleanup.enter_context(contextlib.closing(Tunnels(self.identity, self.roster)))
            if self.identity.member.input_only:
                self.routes = Routes("", tunnels.through)
            elif address := self.identity.member.address:
                self.routes = Routes(listen or address, tunnels.through, is_shared=True)
            else:
                port = cleanup.enter_context(channels.reserve_port())
                self.routes = Routes(channels.address_of(port), tunnels.through, is_shared=True)
                tunnels.answer(self.routes.listen)
            if self.routes.is_shared:
                switchboard = Switchboard(self.routes.listen, Splices(_PROBES_AT_ONCE).join, join_worker)
                cleanup.callback(switchboard.close)
                probes = channels.listen(home, line_address(self.routes.listen, PROBES), threads=4)
                if attester:
                    add_AttesterServicer_to_server(attester, probes)
                probes.start()
                cleanup.callback(lambda: probes.stop(grace=None).wait())
            self._cleanup = cleanup.pop_all()
        core = likely_core(self.roster)
        if self.identity.member.name in core and not attester:
            threading.Thread(target=self._survey, args=(core,), daemon=True).start()

    def close(self) -> None:
        """Give up the port, the tunnels and the channel, and stop measuring."""
        self._closed.set()
        self._cleanup.close()

    def _survey(self, core: list[str]) -> None:
        """Measure the links to the rest of `core` at intervals. That waits during a job, which it would disturb."""
        peers = [peer for peer in self.roster.members_of(core) if peer != self.identity.member]
        due = {peer.name: -math.inf for peer in peers}
        while True:
            for peer in peers:
                if not self._is_busy() and self._clock.monotonic() > due[peer.name]:
                    pause = self._measure(peer)
                    due[peer.name] = self._clock.monotonic() + pause
            if self._clock.wait(self._closed, _RETRY_SECONDS):
                return

    def _measure(self, peer: Member) -> float:
        """Measure one link, and return the seconds until that is due again."""
        try:
            card = card_to_dial(self._home, peer, self._clock)
            link = measure(self.identity, card, self.routes.through.get(peer.name))
        except PeerLostError:
            return 0
        except (ServiceError, OSError):  # A job or `doctor` says why the dealer is refused.
            return _REFUSED_SECONDS
        self.links = self.links | {peer.name: link}  # A new dict, so that the daemon sees a change.
        return _SURVEY_SECONDS
