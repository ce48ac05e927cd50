"""A node's receipts: the signed entries of its log that say what it has released or given for a job.

A receipt is stored with its request, which from then on counts as done. `contract.receipts` verifies them.
"""

import sqlite3

from mpc_service.common.clock import Clock
from mpc_service.common.home import Home
from mpc_service.contract.errors import ServiceError
from mpc_service.contract.members.entries import Entry, Event
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.wire.copies import COPIES
from parties.node import log
from parties.node.ledger import Ledger
from parties.node.policy import read_policy


class Receipts:
    """Issues receipts within one transaction, in which the caller has checked that the job is approved.

    Each method takes as `earlier` the log's line for the receipt that the job already has, if it has one.
    """

    def __init__(self, database: sqlite3.Connection, home: Home, clock: Clock) -> None:
        self._database = database
        self._home = home
        self._clock = clock

    def for_release(self, plan: Plan, earlier: str | None, event: Event, details: dict[str, str]) -> Entry:
        """Issue the receipt for a release, or return the earlier one. Raises if that is for a different release."""
        details = details | {"job": plan.id, "job_hash": plan.hash}
        if earlier:
            entry = Entry.model_validate_json(earlier)
            if {key: value for key, value in entry.details.items() if key != COPIES} != details:
                raise ServiceError("it has already released a different result for this job; submit the job again")
            return entry
        if event == "opened":
            self._make_charge_final(plan)
            details |= self._allow_copies(plan)
        return self._issue(plan, event, details)

    def for_gift(self, plan: Plan, earlier: str | None, details: dict[str, str]) -> Entry:
        """Issue the receipt for an owner's input. It replaces any earlier one, and allows the same copies."""
        details = details | {"job": plan.id, "job_hash": plan.hash}
        self._make_charge_final(plan)
        if not earlier:
            details |= self._allow_copies(plan)
        elif copies := Entry.model_validate_json(earlier).details.get(COPIES):
            details[COPIES] = copies
        return self._issue(plan, "gave", details)

    def _make_charge_final(self, plan: Plan) -> None:
        Ledger(self._database, self._home, self._clock).spend(plan.id, 1)

    def _allow_copies(self, plan: Plan) -> dict[str, str]:
        """Give the receipt's detail that says who may have a copy of the result, and expect one if this party may."""
        parties = read_policy(self._home).copy_recipients(plan)
        if self._home.card().name in parties:
            self._database.execute("INSERT INTO copies VALUES (?, 'due')", [plan.id])
        return {COPIES: ", ".join(parties)} if parties else {}

    def _issue(self, plan: Plan, event: Event, details: dict[str, str]) -> Entry:
        entry = log.append(self._database, self._home, self._clock, event, **details)
        self._database.execute("UPDATE requests SET receipt = ? WHERE job = ?", [entry.line, plan.id])
        return entry
