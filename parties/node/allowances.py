"""An owner's allowance: leave for the analyst who signed a study to add analyses to it, up to a number and a date.

What an allowance covers is not stored. It is read from the study's approved plans each time, so it shrinks when the
owner takes the approval of one back.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime
from typing import Any, NamedTuple

from mpc_service.common.clock import Clock
from mpc_service.common.home import Home
from mpc_service.common.process import one_line
from mpc_service.contract.errors import InputError, required
from mpc_service.contract.job.declarations import PARTY
from mpc_service.contract.levels import fold, level_key
from mpc_service.contract.plan.plan import Plan
from parties.node import log
from parties.node.arrivals import Arrivals
from parties.node.ledger import Ledger
from parties.node.policy import Policy, read_policy
from parties.node.vault import Vault

MAX_ANALYSES = 1000
MAX_DAYS = 731


class Allowance(NamedTuple):
    """An allowance as it stands. It holds to the end of the day `until`, in UTC."""

    study: str
    signer: str
    key: str
    most: int
    until: date
    granted_by: str
    granted: float
    withdrawn_by: str | None
    withdrawn: float | None
    used: int
    has_lapsed: bool

    @property
    def is_open(self) -> bool:
        """Whether it can still approve an analysis."""
        return not self.withdrawn_by and not self.has_lapsed and self.used < self.most

    @property
    def description(self) -> str:
        """The allowance in words, with who granted it and how much of it has been used."""
        text = (
            f"{self.signer} may add up to {self.most:,} analyses on the approved columns until {self.until}, as "
            f"allowed at {log.time_text(self.granted)} by {self.granted_by}. Added so far: {self.used:,}."
        )
        if self.withdrawn is not None:
            text += f" It was withdrawn at {log.time_text(self.withdrawn)} by {self.withdrawn_by}."
        elif self.has_lapsed:
            text += " It has lapsed."
        return one_line(text)


def why_not_grantable(policy: Policy, plan: Plan) -> str:
    """Say why the study of this plan can have no allowance, or nothing if it can."""
    if not policy.enforces:
        return "An allowance needs `disclosure: enforce` in your policy, since nobody would read the added analyses."
    if not policy.signer(plan):
        return "An allowance needs a study that was signed with one of the `signers` in your policy."
    return ""


class Allowances:
    """Grants, checks, counts and withdraws allowances, within one transaction of the node's database."""

    def __init__(self, database: sqlite3.Connection, home: Home, clock: Clock) -> None:
        self._database = database
        self._home = home
        self._clock = clock

    def find(self, study: str) -> Allowance | None:
        """Return a study's allowance, or None if it never had one."""
        row = self._database.execute("SELECT * FROM allowances WHERE study = ?", [study]).fetchone()
        if not row:
            return None
        until = date.fromisoformat(row["until"])
        stored: dict[str, Any] = dict(row) | {"until": until}
        return Allowance(**stored, used=len(self.added_jobs(study)), has_lapsed=self._today() > until)

    def added_jobs(self, study: str) -> list[str]:
        """Return the jobs that a study's allowance has approved. One that has failed since still counts."""
        rows = self._database.execute("SELECT job FROM additions WHERE study = ? ORDER BY rowid", [study])
        return [job for (job,) in rows]

    def recheck(self, plan: Plan) -> None:
        """Raise `InputError` if an allowance approved this job, and the owner has since taken away its grounds."""
        added = self._database.execute("SELECT study FROM additions WHERE job = ?", [plan.id]).fetchone()
        if not added:
            return
        policy = read_policy(self._home)
        if not policy.enforces:
            raise InputError("an allowance approved the job under limits that it no longer enforces; submit it again")
        is_trusted = required(self.find(added["study"])).key in policy.signers.values()
        if not is_trusted or any(self._beyond(Arrivals(self._database).approved(added["study"]), plan)):
            raise InputError("the allowance that approved the job no longer covers it; submit it again")

    def grant(self, plan: Plan, policy: Policy, most: int, until: date, by: str) -> None:
        """Let the signer of this plan's study add `most` analyses to it until a day, and log that."""
        if why := why_not_grantable(policy, plan):
            raise InputError(f"{why} Change that, or approve without an allowance.")
        if not 1 <= most <= MAX_ANALYSES:
            raise InputError(f"An allowance is for 1 to {MAX_ANALYSES:,} analyses. Give such a number.")
        if not 0 <= (until - self._today()).days <= MAX_DAYS:
            raise InputError(f"An allowance ends today or within {MAX_DAYS} days, in UTC. Give such a date.")
        study = required(plan.study).id
        signer = required(policy.signer(plan))
        key = policy.signers[signer]
        row = [study, signer, key, most, until.isoformat(), by, self._clock.now()]
        self._database.execute("INSERT INTO allowances VALUES (?, ?, ?, ?, ?, ?, ?, NULL, NULL)", row)
        terms = {"signer": signer, "key": key, "analyses": str(most), "until": until.isoformat()}
        log.append(self._database, self._home, self._clock, "allowed", study=study, by=by, **terms)

    def withdraw(self, study: str, by: str) -> bool:
        """End a study's allowance, and log that. Return False if it has none that stands."""
        change = "UPDATE allowances SET withdrawn_by = ?, withdrawn = ? WHERE study = ? AND withdrawn IS NULL"
        if not self._database.execute(change, [by, self._clock.now(), study]).rowcount:
            return False
        log.append(self._database, self._home, self._clock, "revoked", study=study, by=by)
        return True

    def withdraw_all(self, by: str) -> None:
        """End every allowance."""
        for (study,) in self._database.execute("SELECT study FROM allowances").fetchall():
            self.withdraw(study, by)

    def objections(self, study: str, plans: Sequence[Plan], policy: Policy) -> list[str]:
        """Say why the allowance of `study` does not cover these additions to it. It covers them all, or none."""
        allowance = self.find(study)
        if not allowance:
            return [f"You have given no allowance for {study}."]
        objections = list(self._objections_to_terms(allowance, plans, policy))
        approved = Arrivals(self._database).approved(study)
        for plan in plans:
            objections += [f"{required(plan.study).analysis}: {why}." for why in self._beyond(approved, plan)]
        return objections

    def count(self, study: str, plans: Sequence[Plan]) -> None:
        """Count these additions against the allowance of `study`, for good."""
        self._database.executemany("INSERT INTO additions VALUES (?, ?)", [(plan.id, study) for plan in plans])

    def _objections_to_terms(self, allowance: Allowance, plans: Sequence[Plan], policy: Policy) -> Iterator[str]:
        if allowance.withdrawn_by:
            yield "The allowance was withdrawn."
        if allowance.has_lapsed:
            yield f"The allowance ended on {allowance.until}."
        if allowance.used + len(plans) > allowance.most:
            yield f"The allowance has room for {allowance.most - allowance.used} more, and this adds {len(plans)}."
        if not all(plan.signed and plan.signed.is_signed_by(allowance.key) for plan in plans):
            yield f"It is not signed with the key of {allowance.signer}, whom the allowance is for."
        if allowance.key not in policy.signers.values():
            yield f"The key of {allowance.signer} is no longer in your policy."
        if not policy.enforces:
            yield "Your policy no longer enforces the disclosure limits."
        if Ledger(self._database, self._home, self._clock).is_unconfirmed:
            yield "This node was restored from a backup, so the allowance's count may be too low."

    def _beyond(self, approved: list[Plan], plan: Plan) -> Iterator[str]:
        """Yield each way in which an addition goes beyond the approved plans."""
        data = plan.job.data
        if plan.stored or plan.graph:  # A signature covers only such a model's name.
            yield "it uses a stored or uploaded model"
            return
        if plan.job.privacy:  # The disclosure limits do not apply to it, and its epsilon could be huge.
            yield "it has privacy, which no disclosure limit covers"
        snapshot = Vault(self._home).fingerprint(data.dataset) if plan.rows_of(self._home.card().name) else None
        alike = [
            other
            for other in approved
            if _table_of(other) == _table_of(plan) and self._snapshot(other.id) == snapshot and _opens_columns(other)
        ]
        if not alike:
            yield f"you approved no exact result about {data.dataset!r} as that is now, split and linked in this way"
            return
        if _tells_sites_apart(plan):
            yield "it uses `party` or asks for figures by site, which no allowance covers"
            return
        for what, terms_of in _TERMS.items():
            alike = [other for other in alike if terms_of(plan) <= terms_of(other)]
            if not alike:
                yield f"you did not approve {what} {', '.join(sorted(terms_of(plan)))}"
                return
        if further := sorted(_raw_columns(plan).difference(*map(_raw_columns, alike))):
            yield f"you did not approve the column {', '.join(further)} for such a release by these parties"

    def _snapshot(self, job: str) -> str | None:
        row = self._database.execute("SELECT snapshot FROM requests WHERE job = ?", [job]).fetchone()
        snapshot: str | None = row["snapshot"]
        return snapshot

    def _today(self) -> date:
        return datetime.fromtimestamp(self._clock.now(), UTC).date()


def _table_of(plan: Plan) -> tuple[object, ...]:
    """Return what decides which table a job reads, beside each party's snapshot."""
    data = plan.job.data
    ids = [fold(key) for key in data.matched_columns]
    return data.dataset, data.split, ids, data.is_approximate, data.matching, plan.contributed


def _opens_columns(plan: Plan) -> bool:
    """Return whether a job gives its recipients exact figures about its columns.

    Predictions stay with the parties. An evaluation gives only metrics, and so does a model that stays secret.
    """
    return plan.job.task in ("train", "statistics") and plan.job.release != "none" and not plan.job.privacy


def _raw_columns(plan: Plan) -> set[str]:
    data = plan.job.data
    columns = plan.columns
    if _has_idle_party_feature(plan):
        features = {name: own for name, own in (data.features or {}).items() if fold(name) != PARTY}
        columns = data.model_copy(update={"features": features}).columns
    return {f"{name} of {plan.owners[name]}" if name in plan.owners else name for name in map(fold, columns)}


def _has_idle_party_feature(plan: Plan) -> bool:
    """Return whether the feature `party`, which planning gives to statistics that name no column, affects nothing.

    It does affect them if a site's name is a code for a missing value, which can drop that site's rows.
    """
    statistics = plan.job.statistics.values()
    if not statistics or any(statistic.measured or statistic.by for statistic in statistics):
        return False
    codes = set(map(level_key, plan.job.data.missing_codes(PARTY)))
    return codes.isdisjoint(map(level_key, plan.parties))


def _tells_sites_apart(plan: Plan) -> bool:
    """Return whether a job's figures can describe single sites.

    A row's site is known to a job only through the column `party` and these keys. That an approved job has them too
    is not enough. Beside the same term `party`, another label gives each site's mean of that label, and even an exact
    repeat can draw another holdout.
    """
    job = plan.job
    has_heterogeneity = bool(job.model and job.model.heterogeneity)
    return PARTY in _raw_columns(plan) or job.by_party or job.data.folds == "party" or has_heterogeneity


def _parties(plan: Plan) -> set[str]:
    """Name the parties as one term. Fewer are not covered, since the difference of two results gives the rest's."""
    return {", ".join(sorted(plan.parties))}


def _roles(plan: Plan) -> set[str]:
    """Name the dealer and the holders as one term, since together they decide who could read the rows."""
    topology = plan.topology
    return {f"{topology.dealer or 'nobody'} dealing and {', '.join(sorted(topology.holders))} holding the shares"}


def _recipients(plan: Plan) -> set[str]:
    return set(plan.job.to_parties or ["analyst"])


# An addition may use a column only on terms on which a single approved analysis uses it.
_TERMS = {
    "an analysis by exactly the parties": _parties,
    "an analysis with": _roles,
    "a release to": _recipients,
}
