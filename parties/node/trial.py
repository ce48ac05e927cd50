"""Tries a request on this party's own table, so that its owner knows before answering whether the job can run.

What a trial finds stays on the node. It never changes the node's answer, which would tell an analyst of the rows
without any approval.
"""

import logging
import sqlite3
from typing import NamedTuple

from mpc_service.common.home import Home
from mpc_service.common.spool import spooling_in
from mpc_service.contract.errors import DataError, InputError, required
from mpc_service.contract.plan.plan import Plan
from parties.data.checking import CheckedTable
from parties.data.memory import release_freed_memory
from parties.node.admission import admit
from parties.node.database import transaction
from parties.node.history import History, Selection, compare_ahead
from parties.node.policy import Policy, read_policy
from parties.node.selections import contributed_selections, own_selections
from parties.node.vault import Vault

_UNDER_PRIVACY = "The analyst is not told. An answer that rests on this tells them, outside the privacy guarantee."

_log = logging.getLogger(__name__)


class Finding(NamedTuple):
    """What is wrong with a table for a job: a few words for a list, and the details, which may hold private values."""

    summary: str
    details: str


class Trial(NamedTuple):
    """The outcome of trying a job on the snapshot with this fingerprint, and the sets of rows that it would use."""

    snapshot: str
    finding: Finding | None
    selections: list[Selection]

    def record(self, database: sqlite3.Connection, plan: Plan) -> None:
        """Store the outcome in place of any earlier one, and write a new finding to the owner's log."""
        History(database).record(plan, self.selections)
        if not self.finding:
            database.execute("DELETE FROM trials WHERE job = ?", [plan.id])
            return
        row = [plan.id, self.snapshot, self.finding.summary]
        if not database.execute("SELECT 1 FROM trials WHERE job = ? AND snapshot = ? AND summary = ?", row).fetchone():
            database.execute("INSERT OR REPLACE INTO trials VALUES (?, ?, ?)", row)
            _log.warning(self.finding.details, extra={"job": plan.id})


def try_request(home: Home, plan: Plan) -> Trial:
    """Check the present snapshot against a job. That is slow, so it must not be done inside a transaction."""
    with spooling_in(home.path):
        trial = _tried(home, plan)
    compare_ahead(home, plan.id, trial.selections)
    release_freed_memory()  # The daemon would otherwise hold it beside the job's.
    return trial


def _tried(home: Home, plan: Plan) -> Trial:
    party = home.card().name
    if party not in plan.rows:
        return Trial("", None, [])
    if not plan.rows[party]:
        return Trial("", None, contributed_selections(plan))
    vault = Vault(home)
    try:
        admit(home, plan)
        policy = read_policy(home)
        fingerprint = required(vault.fingerprint(plan.job.data.dataset))
        snapshot = vault.read(plan.job.data.dataset, fingerprint)
    except InputError:  # The job is then rejected, or cannot be approved.
        return Trial("", None, [])
    try:
        table = CheckedTable(plan, party, snapshot, "", None, policy.enforced_count)
    except DataError as error:
        return Trial(fingerprint, failure(error), [])
    selections = own_selections(home, plan, table, snapshot, fingerprint) + contributed_selections(plan)
    return Trial(fingerprint, finding_in(plan, table, policy), selections)


def finding_in(plan: Plan, table: CheckedTable, policy: Policy) -> Finding | None:
    """Say why a job would fail on a checked table or, under privacy, that it would leave rows out."""
    if table.fault:
        return failure(table.fault)
    if plan.job.privacy:
        if not table.faulty_rows:
            return None
        details = f"THE JOB WILL LEAVE OUT {table.faulty_rows:,} OF YOUR ROWS, which do not fit it. {_UNDER_PRIVACY}"
        return Finding("leaves out rows that do not fit", details)
    if not plan.job.predicts and not plan.by_columns:
        try:
            policy.check_rows((table.usable & ~table.held).sum())
        except InputError as error:
            return failure(error)
    return None


def failure(error: InputError) -> Finding:
    """Describe an error that a job would end with."""
    cause = error.private if isinstance(error, DataError) and error.private else error
    return Finding("will fail on your data", f"THE JOB WILL FAIL ON YOUR DATA: {cause}")


def summaries(home: Home, plans: list[Plan]) -> dict[str, str]:
    """Give by job the summary of what its trial found, unless the data set has been replaced since."""
    with transaction(home, writes=False) as database:
        query = "SELECT snapshot, summary FROM trials WHERE job = ?"
        found = [(plan, row) for plan in plans if (row := database.execute(query, [plan.id]).fetchone())]
    vault = Vault(home)
    return {
        plan.id: summary for plan, (snapshot, summary) in found if snapshot == vault.fingerprint(plan.job.data.dataset)
    }
