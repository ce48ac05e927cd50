"""The defence against differencing attacks: which rows each job without privacy used, and how near a new job comes.

Two results whose rows differ by a few people can be subtracted, which gives those people's values.
"""

import functools
import hashlib
import itertools
import json
import sqlite3
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpc_service.common.home import Home
from mpc_service.common.reading.cells import Flags, Index
from mpc_service.contract.plan.plan import Plan
from parties.data.fingerprints import Fingerprints
from parties.node.database import transaction

CONTRIBUTED = "contributed:"  # Before a data set's name, in place of a snapshot's hash.
_RELEASED = "receipt IS NOT NULL"
_OPEN = "verdict != 'rejected' AND NOT closed"
_RELEASED_OR_OPEN = f"({_RELEASED} OR ({_OPEN}))"
_RELEASED_OR_RUNNING = f"({_RELEASED} OR ({_OPEN} AND job IN (SELECT job FROM running)))"
_LARGE_ROWS = 500_000
# How many rows two selections of a large table have in common. That follows from their content, and so never changes.
_LARGE_OVERLAPS: dict[frozenset[tuple[str, int, bytes]], int] = {}

_Stored = sqlite3.Row | dict[str, Any]  # A selection as the database has it.
_Places = tuple[Index | slice, Index | slice]


class Selection(NamedTuple):
    """A set of rows that a job's figures describe."""

    snapshot: str
    rules: str  # A digest of the rules and codes that chose the rows.
    rows: Flags


class Comparison(NamedTuple):
    """How a job's sets of rows compare with those of other jobs."""

    difference: int | None = None  # The size of the smallest symmetric difference that is not empty.
    nearest: str = ""  # The job that is so near. It is empty if the nearest is no job at all, which has no rows.
    same: str = ""  # A job with the very same rows.
    same_by_other_rules: str | None = None  # A job whose other rules gave the same rows. Empty again for no rows.

    def is_near(self, least_count: int) -> bool:
        """Return whether some other job's rows differ from this one's, but by fewer than `least_count`."""
        return self.difference is not None and self.difference < least_count

    def needs_owner(self, least_count: int) -> bool:
        """Return whether only the owner may approve the job.

        New rules that change no row wait for the owner too. Otherwise the wait would show that they single somebody
        out.
        """
        return self.is_near(least_count) or (least_count > 1 and self.same_by_other_rules is not None)


class Pair(NamedTuple):
    """Two sets of rows, each with the jobs that use it, and the size of their symmetric difference."""

    first: list[str]
    second: list[str]
    difference: int


def is_remembered(plan: Plan) -> bool:
    """Return whether the job releases exact figures about rows, so that the history records which it used."""
    return not plan.job.privacy and plan.job.describes_rows


class History:
    """The sets of rows that this node's jobs have used, within one transaction of the node's database."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def knows(self, snapshot: str) -> bool:
        """Return whether the row fingerprints of this snapshot are stored."""
        return bool(self._database.execute("SELECT 1 FROM fingerprints WHERE snapshot = ?", [snapshot]).fetchone())

    def note_snapshot(self, snapshot: str, fingerprints: Fingerprints) -> None:
        """Store a snapshot's row fingerprints, by which its rows are matched with those of other snapshots."""
        row = [snapshot, fingerprints.astype("<u8").tobytes()]
        self._database.execute("INSERT OR IGNORE INTO fingerprints VALUES (?, ?)", row)

    def record(self, plan: Plan, selections: list[Selection]) -> None:
        """Store the sets of rows that a job uses, in place of any that were stored for it before."""
        self._database.execute("DELETE FROM selections WHERE job = ?", [plan.id])
        insert = "INSERT INTO selections VALUES (:job, :dataset, :snapshot, :rules, :count, :size, :rows)"
        for selection in selections:
            about = {"job": plan.id, "dataset": plan.job.data.dataset, "rules": selection.rules}
            self._database.execute(insert, about | _stored(selection))

    def note_running(self, job: str) -> None:
        """Record that an attempt at a job has read its rows. That stands until the job ends."""
        self._database.execute("INSERT OR IGNORE INTO running VALUES (?)", [job])

    def forget_unless_released(self, job: str) -> None:
        """Forget the rows of a job that has ended, unless it gave a result."""
        self._database.execute("DELETE FROM running WHERE job = ?", [job])
        released = f"SELECT job FROM requests WHERE job = :job AND {_RELEASED}"
        self._database.execute(f"DELETE FROM selections WHERE job = :job AND job NOT IN ({released})", {"job": job})

    def compare(self, job: str, least_count: int, begun_only: bool = False, ignoring: Sequence[str] = ()) -> Comparison:
        """Compare a job's rows with those of the jobs that gave a result or still may.

        A copy of the data under another name counts too, if it comes within `least_count` rows. The jobs in
        `ignoring` do not count, and with `begun_only` neither do those that have yet to run.
        """
        query = f"""
        SELECT max(job) AS job, max(verdict = 'approved') AS is_approved, selections.snapshot, rules, count, size, rows
        FROM selections JOIN requests USING (job)
        WHERE job != :job AND {_RELEASED_OR_RUNNING if begun_only else _RELEASED_OR_OPEN}
            AND job NOT IN (SELECT value FROM json_each(:ignoring))
            AND (dataset = :dataset OR abs(count - :count) < :least_count)
        GROUP BY selections.snapshot, rules, size, rows ORDER BY abs(count - :count)
        """
        parameters = {"least_count": least_count, "ignoring": json.dumps(list(ignoring))}
        comparison = Comparison()
        common_rows = functools.cache(functools.partial(_common_rows, self.fingerprints))
        for own in self._database.execute("SELECT * FROM selections WHERE job = ?", [job]).fetchall():
            # Leaving this party out of a job is another way to get a result to subtract.
            comparison = _nearer(comparison, own["count"], "", has_other_rules=True)
            were_rules_approved = False
            for other in self._database.execute(query, dict(own) | parameters):
                if abs(other["count"] - own["count"]) >= (comparison.difference or np.inf):
                    break  # Sets differ by at least the difference of their sizes, so none that follows is nearer.
                difference = _difference(own, other, common_rows)
                if difference is None:
                    continue
                has_same_rules = other["rules"] == own["rules"]
                if difference == 0 and has_same_rules and bool(other["is_approved"]):
                    were_rules_approved = True
                comparison = _nearer(comparison, difference, other["job"], has_other_rules=not has_same_rules)
            if were_rules_approved and own["count"]:
                comparison = comparison._replace(same_by_other_rules=None)
        return comparison

    def compare_among(self, jobs: Sequence[str], least_count: int) -> list[Pair]:
        """Return the sets of rows among these jobs' that differ by less than `least_count`, or are equal by chance."""
        query = """
        SELECT json_group_array(DISTINCT job) AS jobs, snapshot, rules, count, size, rows
        FROM json_each(?) JOIN selections ON job = value GROUP BY snapshot, rules, size, rows ORDER BY min(key)
        """
        pairs = []
        common_rows = functools.cache(functools.partial(_common_rows, self.fingerprints))
        for own, other in itertools.combinations(self._database.execute(query, [json.dumps(list(jobs))]), 2):
            if abs(own["count"] - other["count"]) >= least_count:
                continue
            difference = _difference(own, other, common_rows)
            if difference is not None and difference < least_count and (difference or own["rules"] != other["rules"]):
                first, second = (sorted(json.loads(row["jobs"]), key=jobs.index) for row in (own, other))
                pairs.append(Pair(first, second, difference))
        return pairs

    def rows_used(self, job: str) -> int | None:
        """Return how many of this party's own rows a job uses, if that is remembered."""
        query = "SELECT count FROM selections WHERE job = ? AND snapshot NOT LIKE ? ORDER BY rowid"
        row = self._database.execute(query, [job, f"{CONTRIBUTED}%"]).fetchone()
        return int(row["count"]) if row else None

    def fingerprints(self, snapshot: str) -> Fingerprints:
        """Return the stored fingerprints of a snapshot's rows."""
        (stored,) = self._database.execute("SELECT rows FROM fingerprints WHERE snapshot = ?", [snapshot]).fetchone()
        return np.frombuffer(stored, "<u8")


def compare_ahead(home: Home, job: str, selections: Sequence[Selection] | None = None) -> None:
    """Work out a job's differences from other jobs' rows in large tables, while the database is not locked.

    Those take longer than other users of the database would wait. A comparison in this process then finds them done.
    `selections` are the job's own, if they are not recorded yet.
    """
    with transaction(home, writes=False) as database:
        own: list[_Stored] = database.execute("SELECT * FROM selections WHERE job = ?", [job]).fetchall()
        if selections is not None:
            own = [_stored(selection) for selection in selections]
        is_large = any(stored["size"] > _LARGE_ROWS for stored in own)
        query = "SELECT DISTINCT snapshot, count, size, rows FROM selections WHERE job != ? AND size > ? ORDER BY 1"
        others = database.execute(query, [job, 0 if is_large else _LARGE_ROWS]).fetchall()

    def fingerprints(snapshot: str) -> Fingerprints:
        with transaction(home, writes=False) as database:
            return History(database).fingerprints(snapshot)

    common_rows = functools.lru_cache(1)(functools.partial(_common_rows, fingerprints))
    for other, stored in itertools.product(others, own):
        _difference(stored, other, common_rows)


def _stored(selection: Selection) -> dict[str, Any]:
    rows = selection.rows
    packed = zlib.compress(np.packbits(rows).tobytes())
    return {"snapshot": selection.snapshot, "count": int(rows.sum()), "size": len(rows), "rows": packed}


def _common_rows(
    fingerprints: Callable[[str], Fingerprints], ours: str, our_size: int, theirs: str, their_size: int
) -> _Places:
    """Return the positions, in each of two snapshots, of the rows that both have."""
    if ours == theirs or ours.startswith(CONTRIBUTED) or theirs.startswith(CONTRIBUTED):
        positions = slice(min(our_size, their_size) if ours == theirs else 0)
        return positions, positions
    _, left, right = np.intersect1d(fingerprints(ours), fingerprints(theirs), return_indices=True)
    return left, right


def _difference(own: _Stored, other: _Stored, common_rows: Callable[[str, int, str, int], _Places]) -> int | None:
    """Return the size of two selections' symmetric difference, or None if they have no row in common."""
    key = frozenset((one["snapshot"], one["size"], hashlib.sha256(one["rows"]).digest()) for one in (own, other))
    in_both = _LARGE_OVERLAPS.get(key)
    if in_both is None:
        ours, theirs = common_rows(own["snapshot"], own["size"], other["snapshot"], other["size"])
        in_both = int((_unpacked(own)[ours] & _unpacked(other)[theirs]).sum())
        if max(own["size"], other["size"]) > _LARGE_ROWS:
            _LARGE_OVERLAPS[key] = in_both
    return own["count"] + other["count"] - 2 * in_both if in_both else None


def _nearer(comparison: Comparison, difference: int, job: str, has_other_rules: bool) -> Comparison:
    """Return the comparison, updated with one more job whose rows differ by `difference`."""
    if difference == 0:
        return comparison._replace(
            same=job, same_by_other_rules=job if has_other_rules else comparison.same_by_other_rules
        )
    if comparison.difference is None or difference < comparison.difference:
        return comparison._replace(difference=difference, nearest=job)
    return comparison


def _unpacked(selection: _Stored) -> Flags:
    packed = np.frombuffer(zlib.decompress(selection["rows"]), np.uint8)
    return np.unpackbits(packed, count=selection["size"]).view(bool)
