"""A front end and its nodes' daemons inside the test's own process, for tests of routes and of timers."""

import contextlib
from unittest import mock

from fastapi.testclient import TestClient

from mpc_service.frontend.app import make_app
from mpc_service.frontend.scheduler import Scheduler
from mpc_service.frontend.server import open_service, start_control
from mpc_service.frontend.tokens import issue_token
from parties.node.daemon import Daemon

NODE_MEMORY = 850_000_000


class InProcess(contextlib.ExitStack):
    """Nothing happens but what the test calls, and no worker runs. `homes` are those of `enrol_with_data`."""

    def __init__(self, homes, settings, clock, database=None, memory=NODE_MEMORY, jobs=2):
        super().__init__()
        *nodes, front_end = homes
        self.enter_context(mock.patch("parties.node.daemon._RECEIVING_SECONDS", 60))  # A busy disk may need that.
        self.service = open_service(front_end, database, settings, clock)
        self.callback(self.service.database.kw["bind"].dispose)
        self.callback(start_control(self.service).stop, grace=None)
        self.daemons = [Daemon(mock.Mock(), home, None, memory, clock, jobs=jobs) for home in nodes]
        for daemon in self.daemons:
            self.callback(daemon.close)
        self._scheduler = Scheduler(self.service)
        self._app = make_app(self.service)
        self.http = self.http_with(self.issue("ana"))
        self.turn()

    def issue(self, name, admin=False):
        """A new token, which is valid for 30 days."""
        with self.service.database.begin() as session:
            return issue_token(session, name, 30, admin, self.service.clock)

    def http_with(self, token):
        return TestClient(self._app, headers={"Authorization": f"Bearer {token}"})

    def turn(self):
        """Each node calls the front end once."""
        assert [daemon.turn() for daemon in self.daemons] == [None] * len(self.daemons)

    def tick(self):
        """The scheduler looks at the jobs once."""
        self._scheduler.tick()
