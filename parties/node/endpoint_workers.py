"""The daemon's part in scoring: it tells the front end how its endpoints stand, and keeps a worker running for each."""

import math
from collections.abc import Callable

from mpc_service.common.clock import Clock
from mpc_service.common.home import Home
from mpc_service.common.process import one_line
from mpc_service.contract.plan.endpoint import Endpoint
from mpc_service.contract.wire.stubs.control_pb2 import EndpointState, Order
from parties.node.endpoints import Endpoints
from parties.node.requests import Requests
from parties.node.supervisor import Scoring, Work

_RESTART_SECONDS = 1  # The least time between two starts of one endpoint's worker.


class EndpointWorkers:
    """A worker lasts for one session. When any node of it fails, all end, and are started again with new keys."""

    def __init__(self, home: Home, clock: Clock, start: Callable[[Scoring], Work]) -> None:
        self._home = home
        self._clock = clock
        self._start = start
        self._store = Endpoints(home, clock)
        self._workers: dict[str, Work] = {}
        self._started: dict[str, float] = {}
        self._last_open: set[str] = set()
        self._answers_here: dict[str, bool] = {}

    @property
    def has_open(self) -> bool:
        """Whether any endpoint was open when `states` last looked."""
        return bool(self._last_open)

    def states(self) -> list[EndpointState]:
        """Close the endpoints that are over, and say how each stands.

        The worker of a closed one stops once the front end has heard, so that its callers are told why. If that call
        fails, it stops here the next time.
        """
        self._stop_all_but(self._last_open)
        records = self._store.unsettled()
        for record in records:
            if not record.closed:
                self._store.close_if_over(record)
        self._last_open = {record.id for record in records if not record.closed}
        return [EndpointState(id=record.id, used=record.used, closed=record.closed) for record in records]

    def match(self, order: Order, states: list[EndpointState]) -> None:
        """Close what the front end has closed, and serve what both it and this node have open."""
        for state in states:
            if state.id in order.closed_endpoints:
                self._store.close(state.id, one_line(order.closed_endpoints[state.id]) or "closed", "the front end")
                self._store.mark_told(state.id)
        wanted = {state.id for state in states if not state.closed and state.id in order.open_endpoints}
        self._stop_all_but(wanted)
        for endpoint in filter(self._is_answered_here, wanted):
            is_running = endpoint in self._workers and not self._workers[endpoint].outcome
            if not is_running and self._clock.monotonic() > self._started.get(endpoint, -math.inf) + _RESTART_SECONDS:
                self._started[endpoint] = self._clock.monotonic()
                self._workers[endpoint] = self._start(Scoring(endpoint))

    def close(self) -> None:
        """Stop every worker."""
        self._stop_all_but(set())

    def _stop_all_but(self, wanted: set[str]) -> None:
        for endpoint in self._workers.keys() - wanted:
            self._workers.pop(endpoint).stop()

    def _is_answered_here(self, endpoint: str) -> bool:
        if endpoint not in self._answers_here:
            plan = Requests(self._home, self._clock).find(endpoint).parsed
            self._answers_here[endpoint] = self._home.card().name in Endpoint(plan).nodes
        return self._answers_here[endpoint]
