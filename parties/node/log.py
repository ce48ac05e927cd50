"""The node's tamper-evident log of what it agreed to and what left it.

The log is a hash chain: each entry is signed, and holds the hash of the one before. The last is always an `end`, which
the next entry replaces, so that truncation shows as well.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from pydantic import ValidationError

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.home import Home
from mpc_service.common.process import one_line
from mpc_service.contract.errors import ServiceError
from mpc_service.contract.members.entries import Entry, Event
from mpc_service.contract.members.roster import Member
from mpc_service.contract.members.signing import sha256
from parties.node.database import transaction

_PAGE = 100
_LONG_DETAILS = ("plan", "roster", "schema", "attestation")


class BrokenLogError(ServiceError):
    """An entry of the log was changed, moved, added or removed."""

    def __init__(self, number: int, why: str) -> None:
        super().__init__(f"The log was changed: entry {number} {why}. Compare it with a backup and with receipts.")


def append(database: sqlite3.Connection, home: Home, clock: Clock, event: Event, **details: str) -> Entry:
    """Sign an entry, add it to the log and return it, within the transaction of the change that it records."""
    identity = home.identity()
    time = clock.utc_now().isoformat(timespec="seconds")

    def write(number: int, previous: str, event: Event, details: dict[str, str]) -> Entry:
        unsigned = Entry(
            node=identity.member.name, number=number, previous=previous, time=time, event=event, details=details
        )
        entry = unsigned.signed(identity.key)
        database.execute("REPLACE INTO log VALUES (?, ?)", [number, entry.line])
        return entry

    number = 1
    previous = ""
    if last := database.execute("SELECT * FROM log ORDER BY number DESC LIMIT 1").fetchone():
        # Writing over anything but a true end would hide that entries were cut off.
        end = _checked(last["line"], last["number"], identity.member)
        if end.event != "end":
            raise BrokenLogError(end.number + 1, "is missing")
        number = end.number
        previous = end.previous
    entry = write(number, previous, event, details)
    write(number + 1, sha256(entry.line), "end", {})
    return entry


def record(home: Home, event: Event, clock: Clock = SYSTEM_CLOCK, **details: str) -> None:
    """Add an entry to the log, in a transaction of its own."""
    with transaction(home) as database:
        append(database, home, clock, event, **details)


def lines(home: Home) -> Iterator[str]:
    """Yield the log's lines, unchecked. They are read a page at a time, so a slow reader does not block the node."""
    after = 0
    while True:
        with transaction(home, writes=False) as database:
            page = database.execute("SELECT * FROM log WHERE number > ? ORDER BY number LIMIT ?", [after, _PAGE + 1])
            rows = page.fetchall()
        if len(rows) <= _PAGE:
            yield from (row["line"] for row in rows)
            return
        yield from (row["line"] for row in rows[:_PAGE])
        after = rows[_PAGE - 1]["number"]


def newest(home: Home, before: int, count: int) -> list[Entry]:
    """Return up to `count` entries with numbers below `before`, the newest first.

    Each one's signature is checked, but the chain is not.
    """
    with transaction(home, writes=False) as database:
        rows = database.execute("SELECT * FROM log WHERE number < ? ORDER BY number DESC LIMIT ?", [before, count])
        entries = [_checked(row["line"], row["number"], home.card()) for row in rows]
    return [entry for entry in entries if entry.event != "end"]


def entries_about(home: Home, jobs: Sequence[str], events: Sequence[Event]) -> list[Entry]:
    """Return the entries of these events for any of these jobs, the oldest first. Their signatures are checked."""
    query = """
    SELECT * FROM log WHERE json_extract(line, '$.event') IN (SELECT value FROM json_each(?))
        AND json_extract(line, '$.details.job') IN (SELECT value FROM json_each(?)) ORDER BY number
    """
    with transaction(home, writes=False) as database:
        rows = database.execute(query, [json.dumps(events), json.dumps(jobs)]).fetchall()
    return [_checked(row["line"], row["number"], home.card()) for row in rows]


def time_text(time: float | str) -> str:
    """Write seconds since 1970, or an entry's time, as an owner is shown it."""
    moment = datetime.fromisoformat(time) if isinstance(time, str) else datetime.fromtimestamp(time, UTC)
    return f"{moment:%Y-%m-%d %H:%M} UTC"


def brief(entry: Entry) -> list[str]:
    """Return an entry's details as lines for display, without whole plans, rosters, schemas and evidence."""
    return [f"{key}: {one_line(value)}" for key, value in entry.details.items() if key not in _LONG_DETAILS]


def verified(log: Iterable[str], owner: Member) -> Iterator[Entry]:
    """Yield a log's entries, each once its signature and its link in the chain are checked.

    Raises `BrokenLogError` at the first that fails, or after the last if the end is missing.
    """
    number = 0
    previous = ""
    ended = False
    for number, line in enumerate(log, start=1):
        entry = _checked(line, number, owner)
        if ended or entry.previous != previous:
            raise BrokenLogError(number, "does not follow from the one before")
        previous = sha256(line)
        ended = entry.event == "end"
        if not ended:
            yield entry
    if not ended:
        raise BrokenLogError(number + 1, "is missing")


def _checked(line: str, number: int, owner: Member) -> Entry:
    try:
        entry = Entry.model_validate_json(line)
    except ValidationError:
        raise BrokenLogError(number, "cannot be read") from None
    if entry.line != line or entry.node != owner.name or not entry.is_signed_by(owner.public_key):
        raise BrokenLogError(number, f"is not as {owner.name} signed it")
    if entry.number != number:
        raise BrokenLogError(number, "is missing or out of order")
    return entry
