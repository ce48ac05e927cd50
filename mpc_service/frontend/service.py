"""The state that one front end's routes, control service and scheduler share."""

import threading
from collections import Counter
from weakref import WeakValueDictionary

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.dealer_watch import DealerWatch
from mpc_service.common.home import Home
from mpc_service.contract.plan.endpoint import Endpoint
from mpc_service.frontend.database import Database
from mpc_service.frontend.desks import Desk
from mpc_service.frontend.line import StandingCache
from mpc_service.frontend.rate_limits import RateLimiter
from mpc_service.frontend.settings import Settings
from mpc_service.frontend.waiting_room import WaitingRoom


class Service:
    """One front end's folder, database, settings and clock, with the little that it keeps in memory."""

    def __init__(self, home: Home, database: Database, settings: Settings, clock: Clock = SYSTEM_CLOCK) -> None:
        self.home = home
        self.members = DealerWatch(home, clock)  # Those who may call.
        self.database = database
        self.settings = settings
        self.clock = clock
        self.changed = threading.Event()  # Setting it wakes the scheduler.
        self.standing = StandingCache(clock)
        self.waiting_room = WaitingRoom(clock)
        self.limiter = RateLimiter(settings.rate, clock)
        self.streams: Counter[str] = Counter()  # How many event streams each token name has open.
        self._desks: WeakValueDictionary[str, Desk] = WeakValueDictionary()  # Each lasts while a call uses it.
        self._desks_lock = threading.Lock()

    def desk_of(self, endpoint: Endpoint) -> Desk:
        """Give the one desk at which this front end meets an endpoint's workers."""
        with self._desks_lock:
            desk = self._desks[endpoint.plan.id] = self._desks.get(endpoint.plan.id) or Desk(endpoint.nodes, self.clock)
            return desk
