"""The studies that a party has been asked to take part in, each as one request, and its owner's answers to them."""

import contextlib
import sqlite3
from collections.abc import Sequence
from datetime import date
from typing import NamedTuple

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.home import Home
from mpc_service.common.process import one_line
from mpc_service.contract.errors import InputError, required
from mpc_service.contract.job.schema import Budget
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.charges import budget_conflict, charge_for
from parties.node.allowances import Allowance, Allowances, why_not_grantable
from parties.node.arrivals import Arrivals
from parties.node.database import transaction
from parties.node.decisions import Decisions
from parties.node.ledger import Ledger
from parties.node.policy import read_policy
from parties.node.requests import Request, Requests, checked_reason, read_request
from parties.node.study_decisions import StudyDecisions

# A study is in the first of these states that any of its analyses is in.
_STATES = ("pending", "approved", "done", "expired", "ended", "rejected")
_UNSEEN = "it ended before its plan came, or this node could not take that in"


class Analysis(NamedTuple):
    """One analysis of a study that this party has a part in. It has no `request` unless its plan has come."""

    name: str
    job: str
    request: Request | None
    is_awaited: bool

    @property
    def state(self) -> str:
        """The state of its request, or else whether it is still awaited or has ended."""
        if self.request:
            return self.request.state
        return "awaited" if self.is_awaited else "ended"

    @property
    def reason(self) -> str:
        """Why it was rejected or never came, if so."""
        if self.request:
            return one_line(self.request.reason)
        return "" if self.is_awaited else _UNSEEN


class Study(NamedTuple):
    """One study at this party, as it stood when it was read from the database."""

    id: str
    title: str | None
    purpose: str | None
    reference: str | None
    adds_to: str | None
    analyses: list[Analysis]
    held: str  # Why neither the policy nor an allowance approved it, if either might have.
    allowance: Allowance | None
    is_overdue: bool

    @property
    def requests(self) -> list[Request]:
        """The requests of the analyses whose plans have come. There is at least one."""
        return [analysis.request for analysis in self.analyses if analysis.request]

    @property
    def costed(self) -> list[Request]:
        """The requests that count towards the study's cost, which are all but the rejected ones."""
        return [request for request in self.requests if request.state != "rejected"]

    @property
    def plan(self) -> Plan:
        """One of its plans. They agree on who asks, on the signature and on all that they say of the study."""
        return self.requests[0].parsed

    @property
    def name(self) -> str:
        """The title on one printable line or, without one, the number of analyses."""
        count = len(self.analyses)
        return one_line(self.title or f"a study of {count} {'analysis' if count == 1 else 'analyses'}")

    @property
    def received(self) -> float:
        """When its latest plan came."""
        return max(request.received for request in self.requests)

    @property
    def expires(self) -> float:
        """When the first of the analyses that were not rejected expires."""
        return min(request.expires for request in self.costed or self.requests)

    @property
    def is_whole(self) -> bool:
        """Whether no plan is awaited any more, so that the study can be shown and answered."""
        return not any(analysis.is_awaited for analysis in self.analyses)

    @property
    def state(self) -> str:
        """The state that the owner is shown: arriving, or one of a request's."""
        if not self.is_whole:
            return "expired" if self.is_overdue else "arriving"
        return min((request.state for request in self.requests), key=_STATES.index)

    @property
    def can_be_rejected(self) -> bool:
        """Whether it is whole, and has an analysis that has neither ended nor been released."""
        return self.is_whole and any(request.can_be_rejected for request in self.requests)


class Studies:
    """What an owner does with studies. Each change checks the study's state in the transaction that makes it."""

    def __init__(self, home: Home, clock: Clock = SYSTEM_CLOCK) -> None:
        self._home = home
        self._clock = clock

    def has(self, study_id: str) -> bool:
        """Return whether this is the ID of a study. No job at this node then has it."""
        with transaction(self._home, writes=False) as database:
            return bool(database.execute("SELECT 1 FROM studies WHERE id = ?", [study_id]).fetchone())

    def find(self, study_id: str) -> Study:
        """Return a study. Raises `InputError` if there is none."""
        with transaction(self._home, writes=False) as database:
            return self._read(database, study_id)

    def newest(self, count: int, pending: bool) -> list[Study]:
        """Return the newest `count` studies or, with `pending`, the newest of those that await an answer."""
        unanswered = "SELECT study FROM analyses JOIN requests USING (job) WHERE verdict = 'pending' AND NOT closed"
        which = f"WHERE id IN ({unanswered})" if pending else ""
        query = f"SELECT id FROM studies {which} ORDER BY rowid DESC LIMIT ?"
        with transaction(self._home, writes=False) as database:
            return [self._read(database, study_id) for (study_id,) in database.execute(query, [count]).fetchall()]

    def additions_to(self, study_id: str) -> list[Study]:
        """Return the studies that add to this one and of which an analysis was approved, the oldest first.

        An approval that was taken back has left its snapshot, and counts, since the rows may have been read.
        """
        query = """
        SELECT id FROM studies WHERE adds_to = :id AND id != :id AND id IN (
            SELECT study FROM analyses JOIN requests USING (job) WHERE verdict = 'approved' OR snapshot IS NOT NULL
        ) ORDER BY rowid
        """
        with transaction(self._home, writes=False) as database:
            return [self._read(database, added) for (added,) in database.execute(query, {"id": study_id}).fetchall()]

    def findings(self, studies: Sequence[Study]) -> dict[str, str]:
        """Give by study, in a few words, what the trials of its open analyses found wrong."""
        findings = {}
        for study in studies:
            if found := Requests(self._home, self._clock).findings(study.requests):
                findings[study.id] = "; ".join(
                    f"{analysis.name} {found[analysis.job]}" for analysis in study.analyses if analysis.job in found
                )
        return findings

    def needs_exception(self, study: Study) -> bool:
        """Return whether a pending analysis conflicts with a budget's terms, so that approving it takes a reason."""
        party = self._home.card().name
        plans = [request.parsed for request in study.requests if request.state == "pending"]
        return any(budget_conflict(plan, self._budget(plan)) for plan in plans if plan.draws_on(party))

    def why_no_allowance(self, study: Study) -> str:
        """Say why the owner cannot give an allowance for this study, or nothing if it can."""
        return why_not_grantable(read_policy(self._home), study.plan)

    def approve(
        self, study_id: str, by: str, exception: str = "", allow: int | None = None, until: date | None = None
    ) -> None:
        """Approve all of a study's pending analyses for the owner, whom the log names as `by`, or raise for them all.

        An `exception` is the owner's reason for allowing analyses that do not fit the budget's terms. With `allow` and
        `until`, the study's signer may add that many analyses until that day.
        """
        if (allow is None) != (until is None):
            raise InputError("An allowance has both a number of analyses and a last day. Give both, or neither.")
        for request in self.find(study_id).requests:
            if request.state == "pending":
                self._prepare(request.parsed)
        with transaction(self._home) as database:
            study = self._read(database, study_id)
            if study.state != "pending":
                raise InputError(f"{study_id} is {study.state}, and only a pending request can be approved.")
            plans = Arrivals(database).pending(study_id, self._clock.now())
            StudyDecisions(database, self._home, self._clock).approve(plans, by, exception.strip())
            if allow is not None and until is not None:
                policy = read_policy(self._home)
                Allowances(database, self._home, self._clock).grant(study.plan, policy, allow, until, by)

    def reject(self, study_id: str, reason: str, by: str) -> None:
        """Reject every analysis that has not been released, approved or not, and withdraw any allowance."""
        reason = checked_reason(reason)
        with transaction(self._home) as database:
            study = self._read(database, study_id)
            if not study.can_be_rejected:
                fix = " To end its allowance, withdraw that." if study.allowance and study.allowance.is_open else ""
                raise InputError(f"{study_id} is {study.state}, so it cannot be rejected now.{fix}")
            for request in study.requests:
                if request.can_be_rejected:
                    Decisions(database, self._home, self._clock).reject(request.parsed, reason, by)
            self._withdraw(database, study_id, by)

    def withdraw_allowance(self, study_id: str, by: str) -> None:
        """End a study's allowance, and reject the analyses that it has approved and that have not been released."""
        with transaction(self._home) as database:
            self._read(database, study_id)
            if not self._withdraw(database, study_id, by):
                raise InputError(f"{study_id} has no allowance that stands. `mpc-party jobs show {study_id}` says so.")

    def _withdraw(self, database: sqlite3.Connection, study_id: str, by: str) -> bool:
        """End a study's allowance with its unreleased additions. Return False if it has none that stands."""
        allowances = Allowances(database, self._home, self._clock)
        if not allowances.withdraw(study_id, by):
            return False
        for job in allowances.added_jobs(study_id):
            request = read_request(database, job, self._clock)
            if request.can_be_rejected:
                reason = "its owner has withdrawn the allowance; submit the analysis again"
                Decisions(database, self._home, self._clock).reject(request.parsed, reason, by)
        return True

    def _prepare(self, plan: Plan) -> None:
        """Do what is too slow to hold the database's lock for: the trial, and the accounting, which is cached."""
        Requests(self._home, self._clock).try_again(plan)
        if plan.job.privacy:
            with contextlib.suppress(InputError):
                charge_for(plan, self._budget(plan))

    def _budget(self, plan: Plan) -> Budget:
        with transaction(self._home, writes=False) as database:
            return Ledger(database, self._home, self._clock).budget(plan.job.data.dataset) or Budget()

    def _read(self, database: sqlite3.Connection, study_id: str) -> Study:
        stored = database.execute("SELECT held FROM studies WHERE id = ?", [study_id]).fetchone()
        if not stored:
            raise InputError(
                f"This node has no study {study_id[:80]!r}. `mpc-party jobs list` shows those that it has."
            )
        analyses = []
        for row in database.execute("SELECT * FROM analyses WHERE study = ? ORDER BY rowid", [study_id]).fetchall():
            request = read_request(database, row["job"], self._clock) if row["arrival"] == "came" else None
            analyses.append(Analysis(row["name"], row["job"], request, is_awaited=row["arrival"] == "awaited"))
        plan = next(analysis.request.parsed for analysis in analyses if analysis.request)
        part = required(plan.study)
        return Study(
            id=study_id,
            title=part.title,
            purpose=part.purpose,
            reference=part.reference,
            adds_to=part.adds_to,
            analyses=analyses,
            held=one_line(stored["held"]),
            allowance=Allowances(database, self._home, self._clock).find(study_id),
            is_overdue=self._clock.now() > plan.expires.timestamp(),
        )
