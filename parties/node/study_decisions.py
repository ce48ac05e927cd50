"""Deciding on a study as a whole: the policy or an allowance approves all its pending analyses, or none of them."""

import contextlib
import logging
import sqlite3
from collections.abc import Sequence

from mpc_service.common.clock import Clock
from mpc_service.common.home import Home
from mpc_service.contract.errors import InputError, JobError, required
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.guarantee import study_guarantee
from parties.node.admission import admit
from parties.node.allowances import Allowances
from parties.node.arrivals import Arrivals
from parties.node.database import savepoint
from parties.node.decisions import Decisions
from parties.node.ledger import Ledger, MisfitError, OverBudgetError
from parties.node.policy import read_policy
from parties.node.vault import Vault

_STAND_IN = "the user who runs all the parties on this machine, though an owner would have had to answer"

_log = logging.getLogger(__name__)


class StudyDecisions:
    """Approves and holds whole studies, within one transaction of a party's database.

    With `stands_in`, whoever runs the node holds every party's table, and nobody is there to answer. `auto_approve:
    all` then also approves a study that only the check against differencing would leave to the owner.
    """

    def __init__(self, database: sqlite3.Connection, home: Home, clock: Clock, stands_in: bool = False) -> None:
        self._database = database
        self._home = home
        self._clock = clock
        self._stands_in = stands_in
        self._arrivals = Arrivals(database)
        self._decisions = Decisions(database, home, clock)

    def screen(self, plan: Plan, now: float) -> None:
        """Check one analysis that arrived at `now`. Raises `InputError` if it is refused whatever the rest are."""
        self._decisions.check_arrival(plan, now)
        with contextlib.suppress(OverBudgetError):  # The budget is for the study as a whole.
            self._decisions.obstacle(plan)

    def settle(self, study: str) -> None:
        """Apply the policy to a study, if the analysis that has just come or ended was the last that it awaited."""
        plans = self._arrivals.pending(study, self._clock.now()) if self._arrivals.is_whole(study) else []
        if not plans:
            return
        try:
            if refusal := self._refusal(plans):
                _log.warning(f"A study was rejected: {refusal}.", extra={"study": study})
                for plan in plans:
                    self._decisions.reject(plan, refusal, "the node")
                return
            with savepoint(self._database):
                reasons = self._apply_policy(plans)
        except InputError as error:
            reasons = [str(error)]
        if reasons is not None:
            # The reasons may rest on the rows, so they are for the owner alone.
            self._database.execute("UPDATE studies SET held = ? WHERE id = ?", [" ".join(reasons), study])
            _log.info(f"A study awaits approval: mpc-party jobs show {study}", extra={"study": study})

    def approve(self, plans: Sequence[Plan], by: str, exception: str = "") -> None:
        """Approve and charge each of a study's plans. If this raises, the caller must undo its transaction."""
        if shortfall := Ledger(self._database, self._home, self._clock).shortfall(plans):
            raise InputError(f"Nothing was approved: {shortfall}.")
        for plan in plans:
            name = required(plan.study).analysis
            try:
                admit(self._home, plan)
                self._decisions.approve(plan, by, exception)
            except MisfitError as error:
                raise InputError(f"{name} does not fit: {error}. To allow it, add --exception REASON.") from None
            except InputError as error:
                raise InputError(
                    f"Nothing was approved, since this node now refuses {name}: {error}. To approve the rest, first "
                    f"reject {plan.id}."
                ) from None

    def _refusal(self, plans: list[Plan]) -> str:
        """Say why the plans together pass the budget that their study states, or the owner's, or nothing."""
        try:
            study_guarantee(required(plans[0].study).budget, {required(plan.study).analysis: plan for plan in plans})
        except JobError as error:
            return str(error)
        return Ledger(self._database, self._home, self._clock).shortfall(plans)

    def _apply_policy(self, plans: list[Plan]) -> list[str] | None:
        """Approve the plans if the policy or an allowance does. Otherwise return why not, if either might have."""
        policy = read_policy(self._home)
        adds_to = required(plans[0].study).adds_to
        if policy.auto_approve == "none" and not adds_to:
            return []
        obstacles = [_named(plan, why) for plan in plans if (why := self._obstacle(plan))]
        near_rows = [_named(plan, why) for plan in plans if (why := self._decisions.differencing(plan))]
        authorities = [self._decisions.authority(plan) for plan in plans]
        if not obstacles and near_rows and self._stands_in and policy.auto_approve == "all":
            self.approve(plans, _STAND_IN)
            return None
        reasons = obstacles + near_rows
        if not reasons and all(authorities):
            self.approve(plans, authorities[0])
            return None
        if not adds_to:
            return reasons

        allowances = Allowances(self._database, self._home, self._clock)
        if reasons := allowances.objections(adds_to, plans, policy) + reasons:
            return reasons
        allowance = required(allowances.find(adds_to))
        self.approve(plans, f"the allowance for {adds_to} from {allowance.granted_by}")
        allowances.count(adds_to, plans)
        return None

    def _obstacle(self, plan: Plan) -> str:
        if plan.rows_of(self._home.card().name):
            snapshot = Vault(self._home).fingerprint(plan.job.data.dataset)
            if snapshot != self._arrivals.tried_on(plan.id):  # Its rows were compared on another table.
                return "your data set has changed since it came"
        return self._decisions.obstacle(plan)


def _named(plan: Plan, why: str) -> str:
    return f"{required(plan.study).analysis}: {why.rstrip('.')}."
