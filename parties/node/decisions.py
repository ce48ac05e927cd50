"""Deciding on a request: whether the policy approves it, and what an approval or a rejection charges and logs."""

import math
import sqlite3

from mpc_service.common.clock import Clock
from mpc_service.common.home import Home
from mpc_service.contract import limits
from mpc_service.contract.errors import InputError
from mpc_service.contract.job.schema import Budget
from mpc_service.contract.plan.plan import Plan
from parties.node import endpoints, log, queries
from parties.node.admission import admit
from parties.node.history import History
from parties.node.ledger import Ledger, MisfitError
from parties.node.lineage import reasons_to_ask
from parties.node.policy import read_policy
from parties.node.vault import Vault

EXPIRED = "the request expired; submit the job again"


class Decisions:
    """Approves and rejects stored requests, within one transaction of the node's database.

    A verdict, its charge to the privacy budget and its entry in the log are therefore stored together or not at all.
    """

    def __init__(self, database: sqlite3.Connection, home: Home, clock: Clock) -> None:
        self._database = database
        self._home = home
        self._clock = clock
        self._ledger = Ledger(database, home, clock)

    def apply_policy(self, plan: Plan, now: float) -> bool:
        """Check a request that arrived at `now`, set when it expires, and approve it if the policy does.

        Returns False if it awaits its owner. Raises `InputError` if it must be rejected.
        """
        self.check_arrival(plan, now)
        if self._home.card().name not in plan.topology.signers:
            self.approve(plan, "the dealer, which has no data")
            return True
        if self.obstacle(plan) or self.differencing(plan) or not (authority := self.authority(plan)):
            return False
        self.approve(plan, authority)
        return True

    def check_arrival(self, plan: Plan, now: float) -> None:
        """Admit a request that arrived at `now`, and set when it expires. Raises `InputError` if it is refused."""
        admit(self._home, plan, is_new=True)
        policy = read_policy(self._home)
        only_deals = self._home.card().name not in plan.topology.signers
        # A signed job's time runs from its signature, so that the front end cannot keep one for later.
        asked = min(now, plan.signed.issued) if plan.signed else now
        policy_expires = math.inf if only_deals else asked + policy.expiry_days * 86_400
        expires = min(plan.expires.timestamp(), policy_expires)
        self._database.execute("UPDATE requests SET expires = ? WHERE job = ?", [expires, plan.id])
        if now > expires:
            raise InputError(f"{EXPIRED}, and check the clocks")

    def approve(self, plan: Plan, by: str, exception: str = "") -> None:
        """Approve a request on the data as it is now, count its queries, charge the budget, and log it."""
        member = self._home.card()
        policy = read_policy(self._home)
        reasons_to_ask(self._database, self._ledger, policy, plan, member.name)  # Raises for what no one may approve.
        queries.check(self._database, policy, plan, member.name)
        endpoints.check_room(self._database, plan)
        queries.count(self._database, plan, member.name)
        snapshot = Vault(self._home).fingerprint(plan.job.data.dataset) if plan.rows_of(member.name) else None
        change = "UPDATE requests SET verdict = 'approved', told = 0, snapshot = ? WHERE job = ?"
        self._database.execute(change, [snapshot, plan.id])
        charge = self._ledger.charge(plan, exception) if member.role == "party" else None

        details = _about(plan) | {"by": by, "file_hash": snapshot or ""}
        if charge:
            details["epsilon"] = f"{charge:.6g}"
        if exception:
            details["exception"] = exception
        log.append(self._database, self._home, self._clock, "approved", **details, plan=plan.model_dump_json())

    def reject(self, plan: Plan, reason: str, by: str) -> None:
        """Reject a request, refund its charge if nothing has been opened, and log it."""
        reason = reason[: limits.REASON_CHARACTERS]
        change = "UPDATE requests SET verdict = 'rejected', told = 0, reason = ? WHERE job = ?"
        self._database.execute(change, [reason, plan.id])
        self._ledger.refund(plan.id)
        details = _about(plan) | {"by": by, "reason": reason}
        log.append(self._database, self._home, self._clock, "rejected", **details)

    def obstacle(self, plan: Plan) -> str:
        """Say which of the owner's limits the job could get round, so that only the owner may approve it.

        Returns nothing if there is none. Raises `InputError` for a job that nobody may approve.
        """
        policy = read_policy(self._home)
        party = self._home.card().name
        queries.check(self._database, policy, plan, party)
        try:
            self._ledger.check(plan)
        except MisfitError as error:
            return f"it does not fit the budget: {error}"
        if reasons := reasons_to_ask(self._database, self._ledger, policy, plan, party):
            return " ".join(reasons)
        if plan.job.serves and policy.enforces and plan.draws_on(party) and "serve" not in (policy.tasks or []):
            return "its lookups tell of single people, which the disclosure limits are there to prevent"
        if policy.escapes_gate(plan):
            return "it opens a model that has not passed your gate"
        if policy.gate and plan.job.trains and plan.job.privacy:
            budget = self._ledger.budget(plan.job.data.dataset) or Budget()
            if not budget.epsilon:
                return "with no budget, a huge epsilon would get round your gate"
        return ""

    def differencing(self, plan: Plan) -> str:
        """Say why the job's rows leave it to an owner who enforces the disclosure limits, or nothing if they do not."""
        policy = read_policy(self._home)
        if not policy.enforces:
            return ""
        found = History(self._database).compare(plan.id, policy.least_count)
        if not found.needs_owner(policy.least_count):
            return ""
        if found.is_near(policy.least_count):
            return "its result could be subtracted from another, to give a few rows' values"
        return "its rules may be a test for one person"

    def authority(self, plan: Plan) -> str:
        """Name on whose authority `auto_approve` approves a job that nothing stands against, or nobody."""
        policy = read_policy(self._home)
        if policy.auto_approve == "all":
            return "the policy"
        if plan.job.serves and "serve" not in (policy.tasks or []):  # A signer was trusted for single jobs.
            return ""
        signer = policy.signer(plan) if policy.auto_approve == "signed" else None
        if signer and _knows_the_model(plan, self._home.card().name):
            return f"the policy, for the signature of {signer}"
        return ""


def _about(plan: Plan) -> dict[str, str]:
    """Give the details by which an entry of the log names a job."""
    details = {"job": plan.id, "job_hash": plan.hash}
    if plan.study:
        details |= {"study": plan.study.id, "analysis": plan.study.analysis}
    return details


def _knows_the_model(plan: Plan, party: str) -> bool:
    """Return whether the party can vouch for the job's model itself.

    A signature covers only a model's name. Its columns, rules and layers come from the front end.
    """
    if plan.stored and not plan.model.is_baseline:
        return party in plan.stored.keepers
    return not plan.graph
