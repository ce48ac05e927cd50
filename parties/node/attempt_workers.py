"""The daemon's part in running jobs: it keeps a worker for each attempt that the front end orders and that has room.

The front end counts the node's places and memory too, but the node does not rely on that.
"""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Mapping

from mpc_service.common.clock import Clock
from mpc_service.common.home import Home
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.members.roster import NAME_PATTERN
from mpc_service.contract.validation.plans import least_bytes
from mpc_service.contract.wire.outcome import Failure, Outcome
from mpc_service.contract.wire.stubs.control_pb2 import Progress
from parties.node import log
from parties.node.requests import Requests
from parties.node.supervisor import Work

_log = logging.getLogger(__name__)


class AttemptWorkers:
    """Runs at most `jobs` attempts at once, whose estimates together fit in `memory` bytes.

    `start` is given the IDs of an attempt and of its job.
    """

    def __init__(self, home: Home, clock: Clock, start: Callable[[str, str], Work], jobs: int, memory: int) -> None:
        self._home = home
        self._clock = clock
        self._start = start
        self._most_jobs = jobs
        self._memory = memory
        self._jobs: dict[str, str] = {}  # By attempt, as all that follows is. Each has a worker or a refusal.
        self._workers: dict[str, Work] = {}
        self._refusals: dict[str, Outcome] = {}
        self._logged: set[str] = set()

    @property
    def jobs(self) -> list[str]:
        """The jobs of the attempts that were last ordered."""
        return list(self._jobs.values())

    def progress(self) -> dict[str, Progress]:
        """Say how far each worker is, by attempt."""
        return {attempt: work.progress for attempt, work in self._workers.items()}

    def outcomes(self) -> Iterator[tuple[str, Outcome]]:
        """Yield each attempt that has ended here, with its outcome. That is logged once, however often it is sent."""
        ended = {attempt: work.outcome for attempt, work in self._workers.items() if work.outcome}
        for attempt, outcome in (ended | self._refusals).items():
            if attempt not in self._logged:
                self._logged.add(attempt)
                self._log_outcome(attempt, outcome)
            yield attempt, outcome

    def match(self, ordered: Mapping[str, str]) -> None:
        """Stop and start workers, so that the attempts here are these, each of which is given with its job."""
        for attempt in self._jobs.keys() - ordered.keys():
            if work := self._workers.pop(attempt, None):
                work.stop()
            self._refusals.pop(attempt, None)
            self._logged.discard(attempt)
            del self._jobs[attempt]
        for attempt, job in sorted(ordered.items()):
            if attempt in self._jobs or not re.fullmatch(NAME_PATTERN, attempt):  # It becomes part of a file's name.
                continue
            if reason := self._why_no_room(job):
                message = f"{self._home.card().name} did not start the job, since {reason}."
                self._refusals[attempt] = Outcome(failure=Failure(message=message, may_pass=True))
            else:
                self._workers[attempt] = self._start(attempt, job)
            self._jobs[attempt] = job

    def close(self) -> None:
        """Stop every worker."""
        self.match({})

    def _why_no_room(self, job: str) -> str:
        """Say why an attempt at this job cannot start now, or nothing if it can.

        Two attempts at one job could each find its charge unspent, and so open two sets of noisy sums for one.
        """
        running = [self._jobs[attempt] for attempt, work in self._workers.items() if not work.outcome]
        if job in running:
            return "another attempt at it is running there"
        if len(running) >= self._most_jobs:
            return f"it runs at most {self._most_jobs} at once"
        if running and sum(map(self._estimate, [job, *running])) > self._memory:
            return "its other jobs leave too little memory"
        return ""

    def _estimate(self, job: str) -> int:
        """Give the bytes that a job needs here. An unknown one needs none, since its worker refuses it."""
        try:
            return least_bytes(Requests(self._home, self._clock).find(job).parsed, self._home.card().name)
        except InputError:
            return 0

    def _log_outcome(self, attempt: str, outcome: Outcome) -> None:
        about = {"job": self._jobs[attempt], "attempt": attempt}
        _log.info("The attempt failed." if outcome.failure else "The attempt is done.", extra=about)
        if outcome.failure:
            with contextlib.suppress(ServiceError):  # The failure may be the disk's, and must still be told.
                log.record(self._home, "failed", self._clock, **about, message=outcome.failure.message)
