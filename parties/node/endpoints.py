"""The scoring endpoints that a node has a part in: their state, a holder's shares, and its count of the queries.

A query is counted and logged in one durable transaction, before any work on it starts. So the count can be too high,
as after a crash in mid-answer, and is never too low.
"""

import io
import math
import sqlite3
import zipfile
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.home import Home
from mpc_service.contract import limits
from mpc_service.contract.errors import InputError, required
from mpc_service.contract.job.serving import Serving
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.wire.queries import RefusedQueryError
from mpc_service.contract.wire.stubs.scoring_pb2 import Heading
from parties.engine.ring import Ring, blank
from parties.node import log
from parties.node.database import transaction

_FORMAT = 1
_MINUTE = 60
_ENDED = "its end date has passed"
_LAST_ANSWER_SECONDS = 120  # An endpoint that is used up closes after this, so that its last answer can still leave.


class Record(NamedTuple):
    """An endpoint as this node has it. `dataset` is that of any lookups, and `closed` says why it is, if it is."""

    id: str
    model: str
    dataset: str
    until: float
    queries: int
    used: int
    closed: str


_SELECT = f"SELECT {', '.join(Record._fields)} FROM endpoints"


class Endpoints:
    """The store of a node's endpoints, which its daemon, its workers and its owner's commands use at once."""

    def __init__(self, home: Home, clock: Clock = SYSTEM_CLOCK) -> None:
        self._home = home
        self._clock = clock

    def open(self, plan: Plan, shares: Ring | None) -> None:
        """Record the endpoint of a job that has run, with this node's shares. A retry changes nothing.

        There is a file even without shares. Backups lack it, so no endpoint goes on from a count that was restored.
        """
        terms = required(plan.job.serve)
        model = required(plan.stored).id
        with transaction(self._home, writes=False) as database:
            if _find(database, plan.id):
                return
        content = io.BytesIO()
        np.savez(content, format=_FORMAT, words=blank((0,)) if shares is None else shares)
        self._home.write(_file(plan.id), content.getvalue())
        until = terms.end(self._clock.now())
        dataset = plan.job.data.dataset if terms.lookup else ""
        with transaction(self._home) as database:
            row = [plan.id, model, dataset, until, terms.queries]
            database.execute("INSERT INTO endpoints VALUES (?, ?, ?, ?, ?, 0, '', 0)", row)
            log.append(database, self._home, self._clock, "serving", job=plan.id, until=log.time_text(until))

    def shares(self, endpoint: str) -> Ring:
        """Read this node's shares. Raises `InputError` if their file is lost."""
        try:
            with np.load(self._home.path / _file(endpoint)) as file:
                if file["format"] == _FORMAT:
                    return np.asarray(file["words"])
        except (FileNotFoundError, zipfile.BadZipFile, ValueError, KeyError, EOFError):
            pass
        raise InputError("its node has lost the endpoint's file, or was restored from a backup")

    def all(self) -> list[Record]:
        """List every endpoint, the newest first."""
        return self._records("ORDER BY rowid DESC")

    def unsettled(self) -> list[Record]:
        """List those that are open, and the closed ones of which the front end may not know."""
        return self._records("WHERE NOT told")

    def count(self, heading: Heading, terms: Serving) -> None:
        """Count and log a query, or raise `RefusedQueryError` if the endpoint's terms do not allow it now."""
        with transaction(self._home) as database:
            now = self._clock.now()
            record = required(_find(database, heading.endpoint))
            if record.closed or now > record.until:
                raise RefusedQueryError("closed", f"the endpoint is closed: {record.closed or _ENDED}")
            known = "SELECT 1 FROM answers WHERE endpoint = ? AND query = ?"
            if database.execute(known, [record.id, heading.id]).fetchone():
                raise RefusedQueryError("replayed", "it has had this query before, and answers each once; ask anew")
            left = record.queries - record.used
            if heading.rows > left:
                remedy = "give fewer rows" if left else "submit another serve job"
                raise RefusedQueryError(
                    "closed", f"{left:,} of the {record.queries:,} approved queries are left; {remedy}"
                )
            recent = "SELECT total(rows) FROM answers WHERE endpoint = ? AND time > ?"
            if database.execute(recent, [record.id, now - _MINUTE]).fetchone()[0] + heading.rows > terms.per_minute:
                message = f"the endpoint scores at most {terms.per_minute:,} rows a minute; wait, or ask for fewer"
                raise RefusedQueryError("too fast", message)

            database.execute("INSERT INTO answers VALUES (?, ?, ?, ?)", [record.id, heading.id, heading.rows, now])
            database.execute("UPDATE endpoints SET used = used + ? WHERE id = ?", [heading.rows, record.id])
            details = {"query": heading.id, "caller": heading.caller, "kind": heading.kind, "rows": str(heading.rows)}
            log.append(database, self._home, self._clock, "queried", job=record.id, **details)

    def close(self, endpoint: str, reason: str, by: str) -> None:
        """Close an endpoint for good, and erase any shares. Raises `InputError` if there is none of this ID."""
        with transaction(self._home) as database:
            record = _find(database, endpoint)
            if not record:
                raise InputError(f"This node has no endpoint {endpoint[:80]!r}. `endpoints list` shows those it has.")
            if not record.closed:
                reason = reason[: limits.REASON_CHARACTERS]
                database.execute("UPDATE endpoints SET closed = ? WHERE id = ?", [reason, endpoint])
                database.execute("DELETE FROM answers WHERE endpoint = ?", [endpoint])  # The log keeps them.
                details = {"reason": reason, "by": by, "used": str(record.used)}
                log.append(database, self._home, self._clock, "closed", job=endpoint, **details)
        (self._home.path / _file(endpoint)).unlink(missing_ok=True)

    def close_all(self, which: Callable[[Record], bool], reason: str, by: str = "the node") -> list[str]:
        """Close the open endpoints that `which` picks, and give their IDs."""
        chosen = [record.id for record in self._records("WHERE closed = ''") if which(record)]
        for endpoint in chosen:
            self.close(endpoint, reason, by)
        return chosen

    def close_if_over(self, record: Record) -> None:
        """Close an open endpoint whose time is up, or whose queries are used up."""
        now = self._clock.now()
        if now > record.until:
            self.close(record.id, _ENDED, "the node")
        elif record.used >= record.queries:
            with transaction(self._home, writes=False) as database:
                (last,) = database.execute("SELECT max(time) FROM answers WHERE endpoint = ?", [record.id]).fetchone()
            if now > (last or -math.inf) + _LAST_ANSWER_SECONDS:
                self.close(record.id, f"all its {record.queries:,} queries are used", "the node")

    def mark_told(self, endpoint: str) -> None:
        """Record that the front end has a closed endpoint as closed too."""
        with transaction(self._home) as database:
            database.execute("UPDATE endpoints SET told = 1 WHERE id = ? AND closed != ''", [endpoint])

    def _records(self, clause: str) -> list[Record]:
        with transaction(self._home, writes=False) as database:
            return [Record(*row) for row in database.execute(f"{_SELECT} {clause}")]


def check_room(database: sqlite3.Connection, plan: Plan) -> None:
    """Raise `InputError` if the job would open an endpoint at a node that has, or has approved, as many as it may."""
    if not plan.job.serves:
        return
    open_or_approved = """
        SELECT id FROM endpoints WHERE closed = ''
        UNION SELECT job FROM requests
        WHERE verdict = 'approved' AND NOT closed AND json_extract(plan, '$.job.task') = 'serve'
        AND job NOT IN (SELECT id FROM endpoints)
    """
    if len(database.execute(open_or_approved).fetchall()) >= limits.ENDPOINTS:
        raise InputError(f"it has {limits.ENDPOINTS} endpoints open or approved, which is the limit; close one")


def _find(database: sqlite3.Connection, endpoint: str) -> Record | None:
    row = database.execute(f"{_SELECT} WHERE id = ?", [endpoint]).fetchone()
    return Record(*row) if row else None


def _file(endpoint: str) -> str:
    return f"endpoints/{endpoint}.npz"
