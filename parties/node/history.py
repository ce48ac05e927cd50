"""The defence against differencing attacks: which rows each job without privacy used, and how near a new job comes.

Two results whose rows differ by a few people can be subtracted, which gives those people's values.
"""

import functools
import itertools
import json
import sqlite3
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mpc_service.common.reading.cells import Flags, Index
from mpc_service.contract.plan.plan import Plan
from parties.data.fingerprints import Fingerprints

CONTRIBUTED = "contributed:"  # Before a data set's name, in place of a snapshot's hash.
_RELEASED = "receipt IS NOT NULL"
_OPEN = "verdict != 'rejected' AND NOT closed"
_RELEASED_OR_OPEN = f"({_RELEASED} OR ({_OPEN}))"
_RELEASED_OR_RUNNING = f"({_RELEASED} OR ({_OPEN} AND job IN (SELECT job FROM running)))"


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
        for snapshot, rules, rows in selections:
            packed = zlib.compress(np.packbits(rows).tobytes())
            row = [plan.id, plan.job.data.dataset, snapshot, rules, int(rows.sum()), len(rows), packed]
            self._database.execute("INSERT INTO selections VALUES (?, ?, ?, ?, ?, ?, ?)", row)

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
        common_rows = functools.cache(self._common_rows)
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
        common_rows = functools.cache(self._common_rows)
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

    def _common_rows(self, ours: str, our_size: int, theirs: str, their_size: int) -> tuple[Index, Index]:
        """Return the positions, in each of two snapshots, of the rows that both have."""
        if ours == theirs or ours.startswith(CONTRIBUTED) or theirs.startswith(CONTRIBUTED):
            positions = np.arange(min(our_size, their_size) if ours == theirs else 0)
            return positions, positions
        _, left, right = np.intersect1d(self._fingerprints(ours), self._fingerprints(theirs), return_indices=True)
        return left, right

    def _fingerprints(self, snapshot: str) -> Fingerprints:
        (stored,) = self._database.execute("SELECT rows FROM fingerprints WHERE snapshot = ?", [snapshot]).fetchone()
        return np.frombuffer(stored, "<u8")


def _difference(
    own: sqlite3.Row, other: sqlite3.Row, common_rows: Callable[[str, int, str, int], tuple[Index, Index]]
) -> int | None:
    """Return the size of two selections' symmetric difference, or None if they have no row in common."""
    ours, theirs = common_rows(own["snapshot"], own["size"], other["snapshot"], other["size"])
    in_both = int((_unpacked(own)[ours] & _unpacked(other)[theirs]).sum())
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


def _unpacked(selection: sqlite3.Row) -> Flags:
    packed = np.frombuffer(zlib.decompress(selection["rows"]), np.uint8)
    return np.unpackbits(packed, count=selection["size"]).view(bool)
