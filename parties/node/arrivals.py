"""Which plans of each study have come, so that a node knows when it has the whole request.

A study's first plan fixes its analyses and all that is said of it. From then on each analysis either comes or ends
unseen, once. Nothing can therefore join a study after it has been shown.
"""

import sqlite3

from mpc_service.contract.errors import InputError, required
from mpc_service.contract.members.signing import sha256
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.plan.study_part import analysis_id

_MAX_UNSEEN = 10_000  # How many jobs are remembered that ended before their plans came.
_ID_IS_TAKEN = "it has already had a job or a study with this ID, and an ID is used once"


class Arrivals:
    """The analyses that a party awaits or has of each study, within one transaction of the node's database."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def check_single(self, job: str) -> None:
        """Raise `InputError` if a job of no study has the ID of a study, or of an analysis that is awaited."""
        query = "SELECT 1 FROM analyses WHERE job = :id OR study = :id"
        if self._database.execute(query, {"id": job}).fetchone():
            raise InputError(_ID_IS_TAKEN)

    def enter(self, plan: Plan, party: str, snapshot: str) -> None:
        """Count a new plan, tried on `snapshot`, towards its study. Raises `InputError` unless the study awaits it."""
        part = required(plan.study)
        known = self._database.execute("SELECT terms FROM studies WHERE id = ?", [part.id]).fetchone()
        if not known:
            self._open(plan, party)
        elif known["terms"] != _terms(plan):
            raise InputError("the plan and its study's first plan disagree about the study; do not trust the front end")
        change = """
        UPDATE analyses SET arrival = 'came', tried_on = ?
        WHERE job = ? AND study = ? AND name = ? AND arrival = 'awaited'
        """
        if not self._database.execute(change, [snapshot, plan.id, part.id, part.analysis]).rowcount:
            raise InputError("its study awaits no such analysis at this node; do not trust the front end")

    def note_unseen(self, job: str) -> str | None:
        """Record that a job has ended of which this node has no plan. Return the study that awaited it, if one did."""
        query = "SELECT study FROM analyses WHERE job = ? AND arrival = 'awaited'"
        if awaited := self._database.execute(query, [job]).fetchone():
            self._database.execute("UPDATE analyses SET arrival = 'unseen' WHERE job = ?", [job])
            return str(awaited["study"])
        # The first plan of its study may be yet to come.
        self._database.execute("INSERT OR IGNORE INTO unseen VALUES (?)", [job[:100]])
        self._database.execute("DELETE FROM unseen WHERE rowid <= (SELECT max(rowid) FROM unseen) - ?", [_MAX_UNSEEN])
        return None

    def is_whole(self, study: str) -> bool:
        """Return whether no analysis of the study is awaited any more."""
        query = "SELECT 1 FROM analyses WHERE study = ? AND arrival = 'awaited'"
        return not self._database.execute(query, [study]).fetchone()

    def pending(self, study: str, now: float) -> list[Plan]:
        """Return the plans of a study that await an answer, in the study's order."""
        return self._plans(study, "verdict = 'pending' AND NOT closed AND expires >= ?", now)

    def approved(self, study: str) -> list[Plan]:
        """Return the plans of a study whose approval has not been taken back, whether or not they have run."""
        return self._plans(study, "verdict = 'approved'")

    def tried_on(self, job: str) -> str:
        """Return the hash of the snapshot that an analysis was tried on when it came, or nothing if there was none."""
        return str(self._database.execute("SELECT tried_on FROM analyses WHERE job = ?", [job]).fetchone()[0])

    def _plans(self, study: str, condition: str, *values: float) -> list[Plan]:
        query = f"SELECT plan FROM analyses JOIN requests USING (job) WHERE study = ? AND {condition}"
        rows = self._database.execute(f"{query} ORDER BY analyses.rowid", [study, *values])
        return [Plan.model_validate_json(row["plan"]) for row in rows]

    def _open(self, plan: Plan, party: str) -> None:
        """Store a new study, with the analyses that this party has a part in."""
        part = required(plan.study)
        self._check_unused(part.id)
        self._database.execute("INSERT INTO studies VALUES (?, ?, ?, '')", [part.id, _terms(plan), part.adds_to])
        for name, parties in part.analyses.items():
            if party not in parties:
                continue
            job = analysis_id(part.id, name)
            self._check_unused(job)
            has_ended = self._database.execute("DELETE FROM unseen WHERE job = ?", [job]).rowcount
            row = [job, part.id, name, "unseen" if has_ended else "awaited"]
            self._database.execute("INSERT INTO analyses VALUES (?, ?, ?, ?, '')", row)

    def _check_unused(self, name: str) -> None:
        self.check_single(name)
        if self._database.execute("SELECT 1 FROM requests WHERE job = ?", [name]).fetchone():
            raise InputError(_ID_IS_TAKEN)


def _terms(plan: Plan) -> str:
    """Hash what must be the same in every plan of a study: what is said of it, who asks, and any signature."""
    shared = plan.model_dump_json(include={"study", "requester", "signed"}, exclude={"study": {"analysis"}})
    return sha256(shared)
