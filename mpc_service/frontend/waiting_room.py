"""Where idle nodes wait in a long poll, until the front end has something for them.

Which nodes are wanted is read from the database, once for all of them, so a change by another front end counts too.
"""

import threading

from sqlalchemy import bindparam, select, union
from sqlalchemy.orm import Session

from mpc_service.common.clock import Clock
from mpc_service.contract.wire.heartbeats import LONG_POLL_SECONDS
from mpc_service.frontend.tables import QUOTE_WANTED_SECONDS, AskRow, JobRow, NodeRow, QuoteRow

_IS_OWED_NEWS = select(AskRow.job).where(AskRow.node == NodeRow.name, (AskRow.due == "plan") | (AskRow.due == "end"))
_IN_LINE = select(JobRow.id).where((JobRow.state == "queued") | (JobRow.state == "running"))
_WANTED = union(
    select(NodeRow.name).where(_IS_OWED_NEWS.exists()),
    select(AskRow.node).where(AskRow.job.in_(_IN_LINE)),
    select(QuoteRow.node).where(QuoteRow.outcome.is_(None), QuoteRow.asked > bindparam("asked_since")),
)


class WaitingRoom:
    """Holds the calls of the nodes that are not wanted."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._wanted: set[str] = set()
        self._changed = threading.Condition()

    def wait(self, node: str) -> None:
        """Return once the node is wanted, or else when its heartbeat is due."""
        with self._changed:
            self._changed.wait_for(lambda: node in self._wanted, LONG_POLL_SECONDS)

    def refresh(self, session: Session) -> None:
        """Let go the nodes that have a request or an end to hear of, a job that is queued or running, or a dry run."""
        wanted = set(session.scalars(_WANTED, {"asked_since": self._clock.now() - QUOTE_WANTED_SECONDS}))
        with self._changed:
            if wanted != self._wanted:
                self._wanted = wanted
                self._changed.notify_all()
