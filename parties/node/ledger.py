"""The privacy ledger: each data set's differential privacy budget, and every job that has drawn on it.

A job is charged when it is approved, and is refunded only if it ends before anything was opened. A charge holds the
job's noisy releases. Its epsilon is computed from those, and computed again whenever the budget changes.
"""

import math
import sqlite3
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import TypeAdapter

from mpc_service.common.backup import RESTORED
from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.home import Home
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.job.schema import Budget
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.accounting import Release, epsilon_of
from mpc_service.contract.privacy.charges import budget_conflict, charge_for, charge_of, largest_affordable_epsilon
from mpc_service.contract.privacy.mechanisms import releases_of
from parties.node import log

_EVENTS = TypeAdapter(tuple[Release, ...])
_SLACK = 1 + 1e-9  # Ten charges of 0.1 fit a budget of 1, though their floats add up to more.
# Names under which the same snapshot was ever offered share one budget.
_KIN = """
WITH RECURSIVE kin(dataset) AS (
    VALUES (?) UNION SELECT other.dataset FROM kin JOIN snapshots AS own USING (dataset)
    JOIN snapshots AS other ON other.fingerprint = own.fingerprint
)
"""


class MisfitError(InputError):
    """The job does not meet the budget's terms, which the owner may overrule with an exception."""


class OverBudgetError(InputError):
    """The job's charge is more than the budget has left, which no exception can overrule."""

    def __init__(self, plan: Plan, account: "Account", charge: float) -> None:
        super().__init__(
            f"the job would be charged epsilon {charge:.3g}, and the budget of {plan.job.data.dataset!r} "
            f"has {account.left:.3g} left"
        )
        self._plan = plan
        self._account = account

    def with_fix(self) -> str:
        """Return the message with the largest epsilon that would fit.

        Finding it can take seconds, so this must not be called inside a transaction.
        """
        if epsilon := largest_affordable_epsilon(self._plan, self._account.budget, self._account.left * _SLACK):
            return f"{self}; privacy.epsilon {epsilon:g} would fit"
        return f"{self}; no job fits until its owner raises it"


class Spending(NamedTuple):
    """One charge to a data set's budget."""

    job: str
    time: float
    what: str
    exception: str  # The owner's reason for allowing a job that does not fit.
    opened: int  # How far the job's noisy sums may have been opened. At 0 the charge can still be refunded.
    charge: float | None  # The epsilon, or None for a job without privacy.

    def facts(self, is_weaker: bool) -> str:
        """Describe the charge for the owner. `is_weaker` says that its job is among `Ledger.weaker_jobs`."""
        facts = ["WITHOUT PRIVACY, and outside the budget" if self.charge is None else f"epsilon {self.charge:.4g}"]
        if is_weaker:
            facts.append("NOT UNDER THESE TERMS, so its true cost may be higher")
        if not self.opened:
            facts.append("held until the job ends")
        if self.exception:
            facts.append(f"allowed as an exception: {self.exception}")
        return "; ".join(facts)


class Account(NamedTuple):
    """A data set's budget, with all the charges to it."""

    budget: Budget
    spendings: list[Spending]

    @property
    def spent(self) -> float:
        """The sum of the charges, including those that are held for jobs which have not ended."""
        return math.fsum(spending.charge or 0 for spending in self.spendings)

    @property
    def left(self) -> float:
        """The epsilon that remains, which is infinite if the budget has no limit."""
        left = (self.budget.epsilon or math.inf) - self.spent
        return left if left > 1e-9 else 0

    def has_room(self, epsilon: float) -> bool:
        """Return whether a further charge of `epsilon` stays within the budget."""
        return self.spent + epsilon <= (self.budget.epsilon or math.inf) * _SLACK


class Ledger:
    """Reads and changes the budgets and their charges, within one transaction of the node's database."""

    def __init__(self, database: sqlite3.Connection, home: Home, clock: Clock = SYSTEM_CLOCK) -> None:
        self._database = database
        self._home = home
        self._clock = clock

    @property
    def is_unconfirmed(self) -> bool:
        """Whether the node was restored from a backup, and its owner has yet to vouch for the ledger."""
        return (self._home.path / RESTORED).exists()

    def datasets(self) -> list[str]:
        """Return the name of every data set that was ever offered, given a budget or charged."""
        query = "SELECT dataset FROM budgets UNION SELECT dataset FROM snapshots UNION SELECT dataset FROM charges"
        return [name for (name,) in self._database.execute(query) if name]

    def budget(self, dataset: str) -> Budget | None:
        """Return the latest budget of a data set, or of any name that shares a snapshot with it, or None."""
        query = f"{_KIN} SELECT terms FROM budgets WHERE dataset IN kin ORDER BY number DESC LIMIT 1"
        row = self._database.execute(query, [dataset]).fetchone()
        return Budget.model_validate_json(row[0]) if row else None

    def account(self, dataset: str) -> Account:
        """Return a data set's budget and charges.

        This may write: a charge whose budget has changed is computed again, and stored.
        """
        budget = self.budget(dataset) or Budget()
        spendings = []
        terms = f"{budget.epsilon} {budget.delta}"
        query = f"{_KIN} SELECT * FROM charges WHERE dataset IN kin ORDER BY number"
        for row in self._database.execute(query, [dataset]).fetchall():
            charge = row["epsilon"] if row["events"] != "[]" else None
            if charge is not None and row["terms"] != terms:
                charge = charge_of(_EVENTS.validate_json(row["events"]), row["job_delta"], budget)
                change = "UPDATE charges SET terms = ?, epsilon = ? WHERE number = ?"
                self._database.execute(change, [terms, charge, row["number"]])
            spendings.append(Spending(row["job"], row["time"], row["what"], row["exception"], row["opened"], charge))
        return Account(budget, spendings)

    def weaker_jobs(self, account: Account) -> set[str]:
        """Return the jobs whose charge may understate their cost.

        Their guarantee is for another privacy unit, or another definition of neighbours, than the budget's.
        """
        terms = account.budget.model_copy(update={"delta": 1})  # So that no job is listed for its delta.
        weaker = set()
        for spending in account.spendings:
            if not spending.charge:
                continue
            row = self._database.execute("SELECT plan FROM requests WHERE job = ?", [spending.job]).fetchone()
            if row and budget_conflict(Plan.model_validate_json(row["plan"]), terms):
                weaker.add(spending.job)
        return weaker

    def set_budget(self, dataset: str, budget: Budget, by: str) -> None:
        """Replace a data set's budget, and log that. Earlier charges count against the new one."""
        self._database.execute("INSERT INTO budgets VALUES (NULL, ?, ?)", [dataset, budget.model_dump_json()])
        log.append(
            self._database, self._home, self._clock, "budgeted", dataset=dataset, budget=budget.model_dump_json(), by=by
        )

    def note_snapshot(self, dataset: str, fingerprint: str) -> None:
        """Record that a snapshot is offered under this name, so that all its names share one budget."""
        self._database.execute("INSERT OR IGNORE INTO snapshots VALUES (?, ?)", [dataset, fingerprint])

    def check(self, plan: Plan, exception: str = "", is_charged: bool = False) -> float | None:
        """Return the epsilon that the job would be charged, or None if it has none.

        Raises unless the budget can bear it.

        The node runs the privacy accountant itself, and does not trust the plan's epsilon. `is_charged` says that the
        charge is already in the ledger.
        """
        if not self._dataset(plan):
            return None
        account = self.account(plan.job.data.dataset)
        charge = None
        if privacy := plan.job.privacy:
            if self.is_unconfirmed:
                raise InputError("its node was restored from a backup; its owner must run `mpc-party budget confirm`")
            if not epsilon_of(tuple(releases_of(plan).values()), privacy.delta or 0) <= privacy.epsilon * _SLACK:
                raise InputError("the plan has less noise than its epsilon needs; do not trust the front end")
            charge = charge_for(plan, account.budget)
        why = None if exception else budget_conflict(plan, account.budget)
        if why and not account.budget.exceptions:
            raise InputError(why)
        if charge and not account.has_room(0 if is_charged else charge):
            raise OverBudgetError(plan, account, charge)
        if why:
            raise MisfitError(why)
        return charge

    def shortfall(self, plans: Sequence[Plan]) -> str:
        """Say which budget cannot bear a study's analyses together, or nothing if each can."""
        for dataset, charge in self.total_charges(plans).items():
            account = self.account(dataset)
            if not account.has_room(charge):
                return (
                    f"the study's analyses would be charged epsilon {charge:.3g} together, and the budget of "
                    f"{dataset!r} has {account.left:.3g} left; lower the study's privacy.epsilon"
                )
        return ""

    def total_charges(self, plans: Sequence[Plan]) -> dict[str, float]:
        """Return by data set what the private jobs among these would be charged together."""
        totals: dict[str, float] = {}
        for plan in plans:
            if plan.job.privacy and (dataset := self._dataset(plan)):
                totals[dataset] = totals.get(dataset, 0) + charge_for(plan, self.budget(dataset) or Budget())
        return totals

    def charge(self, plan: Plan, exception: str = "") -> float | None:
        """Check the job against the budget, enter its charge, and return that. A job without privacy is entered too."""
        charge = self.check(plan, exception)
        privacy = plan.job.privacy
        releases = tuple(releases_of(plan).values())
        what = plan.job.summary
        delta = 0.0
        if privacy:
            what += f", for the unit {privacy.unit or 'row'}"
            delta = privacy.delta or 0
        self._add(plan.id, self._dataset(plan), what, exception, opened=0, events=releases, delta=delta)
        return charge

    def begin(self, plan: Plan, is_afresh: bool) -> None:
        """Check the budget before an attempt. One that starts afresh after something was opened is charged again."""
        row = self._latest_charge(plan.id)
        if not (is_afresh and row["opened"] and plan.job.privacy):
            self.check(plan, row["exception"], is_charged=True)
        elif charge := self.charge(plan, row["exception"]):
            log.append(self._database, self._home, self._clock, "charged", job=plan.id, epsilon=f"{charge:.6g}")

    def opened(self, job: str) -> int:
        """Return how far the noisy sums of the job's latest charge may have been opened."""
        return int(self._latest_charge(job)["opened"])

    def spend(self, job: str, reach: int) -> None:
        """Record that the job's noisy sums may be opened as far as `reach`, which makes its charge final."""
        number = self._latest_charge(job)["number"]
        self._database.execute("UPDATE charges SET opened = max(opened, ?) WHERE number = ?", [reach, number])

    def refund(self, job: str) -> None:
        """Remove the job's charge if nothing was opened.

        A restored node refunds nothing, since it cannot know what was opened after its backup.
        """
        if not self.is_unconfirmed:
            self._database.execute("DELETE FROM charges WHERE job = ? AND opened = 0", [job])

    def confirm(self, lost: dict[str, float], by: str) -> None:
        """Vouch for the ledger after a restore, which makes every charge in it final.

        `lost` has the epsilon that was spent on each data set after the backup, and is charged too.
        """
        self._database.execute("UPDATE charges SET opened = max(opened, 1)")
        for dataset, epsilon in lost.items():
            release = Release("laplace", 1 / epsilon)
            self._add("-", dataset, "spent after the backup", exception="", opened=1, events=(release,), delta=0)
        log.append(self._database, self._home, self._clock, "confirmed", by=by, lost=str(lost))

    def _dataset(self, plan: Plan) -> str:
        """Return the data set to charge. It is empty at a party that only holds the model, or helps to compute."""
        return plan.job.data.dataset if plan.draws_on(self._home.card().name) else ""

    def _latest_charge(self, job: str) -> sqlite3.Row:
        query = "SELECT * FROM charges WHERE job = ? ORDER BY number DESC LIMIT 1"
        row: sqlite3.Row | None = self._database.execute(query, [job]).fetchone()
        if not row:
            raise ServiceError("its ledger has no charge for this job; submit the job again")
        return row

    def _add(
        self, job: str, dataset: str, what: str, exception: str, opened: int, events: tuple[Release, ...], delta: float
    ) -> None:
        row = [job, dataset, self._clock.now(), what, exception, opened, _EVENTS.dump_json(events).decode(), delta]
        self._database.execute("INSERT INTO charges VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, '', 0)", row)
        self.account(dataset)  # This computes the new charge's epsilon, and stores it.
