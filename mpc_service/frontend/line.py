"""The jobs that are queued or running, as the database has them, and what a queued job's status says of them."""

import threading
from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from mpc_service.common.clock import Clock
from mpc_service.frontend.fair_queue import Claim, Lane, in_turn
from mpc_service.frontend.nodes import is_online, known_nodes
from mpc_service.frontend.tables import AskRow, JobRow

_KEPT_SECONDS = 0.5

_CLAIMS = (
    select(JobRow.id, JobRow.state, JobRow.requester, JobRow.is_short, JobRow.study, JobRow.created, JobRow.ready)
    .add_columns(AskRow.node, AskRow.memory)
    .join(AskRow)
    .where(JobRow.state.in_(["queued", "running"]))
    .order_by(JobRow.number)
)
_STARTS = (
    select(JobRow.requester, JobRow.is_short, JobRow.started)
    .where(JobRow.started >= bindparam("since"))
    .order_by(JobRow.started)
)


class Line(NamedTuple):
    """The jobs that run, those that are queued, the oldest first, and when each lane last had a job started."""

    running: list[Claim]
    queued: list[Claim]
    last_starts: dict[Lane, float]


def read_line(session: Session) -> Line:
    """Read the line. A start from before every queued job was submitted has no bearing on it, and is left out."""
    running: dict[str, Claim] = {}
    queued: dict[str, Claim] = {}
    for job, state, requester, is_short, study, created, ready, node, memory in session.execute(_CLAIMS):
        claims = running if state == "running" else queued
        if job not in claims:
            claims[job] = Claim(job, Lane(requester, is_short), study, created, ready or 0, {})
        claims[job].memory[node] = memory
    last_starts: dict[Lane, float] = {}
    if queued:
        since = min(claim.created for claim in queued.values())
        starts = session.execute(_STARTS, {"since": since})
        last_starts = {Lane(requester, is_short): started or 0 for requester, is_short, started in starts}
    return Line(list(running.values()), list(queued.values()), last_starts)


class Standing(NamedTuple):
    """How many jobs are ahead of each queued one, by its ID, and which nodes are online."""

    jobs_ahead: dict[str, int]
    online: set[str]


class StandingCache:
    """Keeps the standing for half a second, so that a poll does not read the whole queue."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._kept: tuple[float, Standing] | None = None

    def covering(self, session: Session, queued: Collection[str]) -> Standing:
        """Give the standing, which is read afresh if it lacks one of these jobs."""
        with self._lock:
            now = self._clock.monotonic()
            if kept := self._kept:
                read_at, standing = kept
                if now < read_at + _KEPT_SECONDS and all(job in standing.jobs_ahead for job in queued):
                    return standing
            line = read_line(session)
            turns = enumerate(in_turn(line.queued, line.last_starts), start=len(line.running))
            online = {name for name, node in known_nodes(session).items() if is_online(node, self._clock)}
            standing = Standing({job.id: ahead for ahead, job in turns}, online)
            self._kept = now, standing
            return standing

    def forget(self) -> None:
        """Have the standing read afresh, since this front end has changed it."""
        self._kept = None
