"""Runs the page's slow work in worker processes: at most one dry run and one audit at a time."""

import threading

from mpc_service.common.clock import Clock
from mpc_service.common.forks import ForkServer
from mpc_service.common.home import Home
from mpc_service.contract import limits
from mpc_service.contract.errors import InputError
from parties.node.audits import why_no_audits
from parties.node.requests import Request
from parties.node.supervisor import Auditing, Quote, Work

_KEPT_DRY_RUNS = 2 * limits.ANALYSES  # A study's cost needs those of all its analyses at once.


class BackgroundWork:
    """Starts the page's dry runs and audits, and keeps them so that later requests can see how they stand."""

    def __init__(self, home: Home, forks: ForkServer, clock: Clock) -> None:
        self.home = home
        self._forks = forks
        self._lock = threading.Lock()
        self._clock = clock
        self._dry_runs: dict[str, Work] = {}
        self.audit: Work | None = None

    def dry_run(self, request: Request) -> Work | None:
        """Return the request's dry run, which is started if need be, or None while another request's goes on."""
        with self._lock:
            if request.job not in self._dry_runs and all(work.outcome for work in self._dry_runs.values()):
                self._dry_runs = dict(list(self._dry_runs.items())[-_KEPT_DRY_RUNS:])
                self._dry_runs[request.job] = self._start(Quote(request.job, request.plan))
            return self._dry_runs.get(request.job)

    def start_audit(self, model: str, result: bytes) -> None:
        """Start the leak audit of a model. `result` is its result.json, or empty if the node has what it needs."""
        if why_not := why_no_audits(self.home):
            raise InputError(f"This node cannot audit a model: {why_not}.")
        with self._lock:
            if self.audit and not self.audit.outcome:
                raise InputError("Another audit is running. Wait for it to end.")
            self.audit = self._start(Auditing(model, result))

    def _start(self, task: Quote | Auditing) -> Work:
        return Work(self._forks, self.home, task, threading.Event(), self._clock)
