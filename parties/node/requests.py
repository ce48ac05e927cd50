"""The jobs that a node has been asked to take part in, and its answers.

The first plan that comes under an ID is the only one that is ever shown, approved or run under it. An approval is for
that plan on the data as it then is, and for one result.
"""

import contextlib
import logging
import math
import secrets
import shutil
import sqlite3
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Literal

from pydantic import BaseModel

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.home import Home
from mpc_service.contract import limits
from mpc_service.contract.errors import DataError, InputError, ServiceError
from mpc_service.contract.job.schema import Budget
from mpc_service.contract.members.entries import Entry, Event
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.charges import charge_for
from mpc_service.contract.privacy.reports import Breach
from mpc_service.contract.wire.stubs.control_pb2 import Answer
from parties.node import log
from parties.node.admission import admit, pretrained_refusal, read_plan
from parties.node.allowances import Allowances
from parties.node.arrivals import Arrivals
from parties.node.database import transaction
from parties.node.decisions import EXPIRED, Decisions
from parties.node.history import History, compare_ahead
from parties.node.ledger import Ledger, MisfitError, OverBudgetError
from parties.node.receipts import Receipts
from parties.node.study_decisions import StudyDecisions
from parties.node.trial import Trial, summaries, try_request

_MAX_OPEN = 10_000
_MAX_ANSWERS = 200

_log = logging.getLogger(__name__)


class Request(BaseModel):
    """One request to this node, as it stood when it was read from the database."""

    job: str
    received: float
    expires: float
    verdict: Literal["pending", "approved", "rejected"]
    reason: str
    closed: bool  # Whether the job has ended, so that nothing runs under its ID again.
    snapshot: str | None  # The hash of the file that was approved.
    split: str  # The secret from which the holdout is drawn, the same in every attempt.
    receipt: str | None  # The log's line for the release, or for the latest input that was given.
    plan: str
    is_expired: bool

    @cached_property
    def parsed(self) -> Plan:
        """The plan, parsed and validated."""
        return read_plan(self.plan)

    @property
    def secret(self) -> bytes:
        """What this node's random draws follow from, where they must be the same in every attempt."""
        return self.split.encode()

    @property
    def state(self) -> str:
        """The state that the owner is shown: pending, approved, expired, rejected, ended, or done after a release."""
        if self.receipt:
            return "done"
        if self.verdict == "rejected":
            return "rejected"
        if self.closed:
            return "ended"
        if self.is_expired:
            return "expired"
        return self.verdict

    @property
    def can_be_rejected(self) -> bool:
        """Whether a result could still leave. An attempt may outlast the request, so an expired one counts."""
        return self.state in ("pending", "approved", "expired")


class Requests:
    """The life cycle of a node's requests, from their arrival to their release or their end.

    The daemon, the workers and the owner's commands all use it at once, so each change checks the request's state in
    the transaction that makes it. `StudyDecisions` explains `stands_in`.
    """

    def __init__(self, home: Home, clock: Clock = SYSTEM_CLOCK, stands_in: bool = False) -> None:
        self._home = home
        self._clock = clock
        self._stands_in = stands_in

    def find(self, job: str) -> Request:
        """Return the request for a job. Raises `InputError` if there is none."""
        with transaction(self._home, writes=False) as database:
            return read_request(database, job, self._clock)

    def released(self) -> Iterator[Request]:
        """Yield the requests that gave a result, the newest first."""
        with transaction(self._home, writes=False) as database:
            jobs = database.execute("SELECT job FROM requests WHERE receipt IS NOT NULL ORDER BY rowid DESC").fetchall()
        return (self.find(job) for (job,) in jobs)

    def newest(self, count: int, pending: bool) -> list[Request]:
        """Return the newest `count` requests or, with `pending`, the newest of those that have no verdict yet.

        The analyses of a party's studies are left out.
        """
        which = "WHERE job NOT IN (SELECT job FROM analyses)"
        if pending:
            which += " AND verdict = 'pending' AND NOT closed"
        with transaction(self._home, writes=False) as database:
            rows = database.execute(f"SELECT * FROM requests {which} ORDER BY rowid DESC LIMIT ?", [count])
            return [_request_from(row, self._clock) for row in rows]

    def receive(self, job: str, text: str) -> None:
        """Store a new request, and answer it if the policy does. Raises for one that cannot even be stored."""
        plan = read_plan(text)
        now = self._clock.now()
        if plan.id != job:
            raise InputError("the plan is that of another job")
        if plan.job.privacy and plan.draws_on(self._home.card().name):
            with contextlib.suppress(InputError):  # The accountant's slow start must not hold up other writers.
                charge_for(plan, Budget())
        trial = try_request(self._home, plan)
        try:
            self._store_and_decide(plan, now, trial, refusal=pretrained_refusal(self._home, plan))
        except OverBudgetError as error:
            # That transaction was rolled back, since finding an epsilon that fits is too slow to hold the lock for.
            self._store_and_decide(plan, now, trial, refusal=error.with_fix())

    def try_again(self, plan: Plan) -> None:
        """Try a pending job on the data as it is now, and record what it would find and which rows it would use."""
        trial = try_request(self._home, plan)
        with transaction(self._home) as database:
            if read_request(database, plan.id, self._clock).state == "pending":
                trial.record(database, plan)

    def findings(self, requests: Sequence[Request]) -> dict[str, str]:
        """Give by job, in a few words, what the trials of those requests that are still open found wrong."""
        return summaries(
            self._home, [request.parsed for request in requests if request.state in ("pending", "approved")]
        )

    def approve(self, job: str, by: str, exception: str = "") -> None:
        """Approve a pending request for the owner, whom the log names as `by`.

        An `exception` is the owner's reason for allowing a job that does not fit the budget's terms.
        """
        plan = self.find(job).parsed
        if plan.study:
            raise InputError(f"{job} is an analysis of {plan.study.id}. Read and approve that study as a whole.")
        self.try_again(plan)
        with transaction(self._home) as database:
            request = read_request(database, job, self._clock)
            if request.state != "pending":
                raise InputError(f"{job} is {request.state}, and only a pending request can be approved.")
            admit(self._home, request.parsed)
            try:
                Decisions(database, self._home, self._clock).approve(request.parsed, by, exception.strip())
            except MisfitError as error:
                raise InputError(f"The job does not fit: {error}. To allow it, add --exception REASON.") from None

    def reject(self, job: str, reason: str, by: str) -> None:
        """Reject a request for the owner. This also takes back an approval, at any time before the release."""
        reason = checked_reason(reason)
        with transaction(self._home) as database:
            request = read_request(database, job, self._clock)
            if not request.can_be_rejected:
                raise InputError(f"{job} is {request.state}, so it is too late to reject it.")
            Decisions(database, self._home, self._clock).reject(request.parsed, reason, by)

    def authorised(self, job: str) -> Request:
        """Return the request if an attempt at it may start now. Raises unless it is approved and still admissible."""
        request = self.find(job)
        _check_approved(request)
        if request.is_expired:
            raise ServiceError(EXPIRED)
        admit(self._home, request.parsed)
        with transaction(self._home, writes=False) as database:
            Allowances(database, self._home, self._clock).recheck(request.parsed)
        return request

    def opened(self, job: str) -> int:
        """Return how far the job's noisy sums may have been opened, as `spend` has recorded."""
        with transaction(self._home, writes=False) as database:
            return Ledger(database, self._home, self._clock).opened(job)

    def begin(self, plan: Plan, is_afresh: bool) -> None:
        """Check the approval and the budget before an attempt. One that starts afresh may be charged again."""
        with transaction(self._home) as database:
            self._require_approved(database, plan.id)
            Ledger(database, self._home, self._clock).begin(plan, is_afresh)

    def spend(self, job: str, reach: int) -> None:
        """Record, before they are opened, how far the job's noisy sums may be. Its charge is then never refunded."""
        with transaction(self._home) as database:
            self._require_approved(database, job)
            Ledger(database, self._home, self._clock).spend(job, reach)

    def nearly_repeats(self, job: str, least_count: int) -> bool:
        """Return whether the job's rows differ by under `least_count` from those of a job that gave a result or runs.

        The job is noted as running first. So of two that run at once, at least the later one sees the other.
        """
        with transaction(self._home) as database:
            History(database).note_running(job)
        compare_ahead(self._home, job)
        with transaction(self._home, writes=False) as database:
            return History(database).compare(job, least_count, begun_only=True).is_near(least_count)

    def breaches(self, job: str) -> list[Breach]:
        """Return the breaches that any attempt at the job has recorded."""
        with transaction(self._home, writes=False) as database:
            rows = database.execute("SELECT name, term FROM breaches WHERE job = ? ORDER BY rowid", [job])
            return [Breach(limit=limit, term=term) for limit, term in rows]

    def record_breaches(self, job: str, breaches: list[Breach], is_withheld: bool) -> None:
        """Tell the owner which disclosure limits a running job has breached."""
        outcome = "the result was withheld" if is_withheld else "the job went on"
        with transaction(self._home) as database:
            rows = [(job, breach.limit, breach.term) for breach in breaches]
            new_breaches = database.executemany("INSERT OR IGNORE INTO breaches VALUES (?, ?, ?)", rows).rowcount
            if new_breaches:
                limits_breached = ", ".join(f"{breach.limit} {breach.term}".strip() for breach in breaches)
                log.append(
                    database, self._home, self._clock, "breached", job=job, limits=limits_breached, outcome=outcome
                )
                _log.warning(f"Disclosure limits were breached, and {outcome}: {limits_breached}.", extra={"job": job})

    def record_release(self, job: str, event: Event, **details: str) -> Entry:
        """Log what is about to leave the node, and return that entry, which is the job's receipt.

        A job releases one result. A later attempt gets the first receipt back, and only if it releases the very same.
        """
        with transaction(self._home) as database:
            request = self._require_approved(database, job)
            receipts = Receipts(database, self._home, self._clock)
            return receipts.for_release(request.parsed, request.receipt, event, details)

    def record_giving(self, job: str) -> None:
        """Log that the input of an owner outside the core is about to leave. Raises unless the job is approved."""
        with transaction(self._home) as database:
            request = self._require_approved(database, job)
            log.append(database, self._home, self._clock, "giving", job=job, job_hash=request.parsed.hash)

    def record_gift(self, job: str, **details: str) -> Entry:
        """Log the input that an owner outside the core has given, and return that entry as its receipt.

        The owner may not see the job end, so from here on the job counts as released and its charge is final. Each
        attempt masks the input afresh, and so has a receipt of its own.
        """
        with transaction(self._home) as database:
            request = self._require_approved(database, job)
            receipts = Receipts(database, self._home, self._clock)
            return receipts.for_gift(request.parsed, request.receipt, details)

    def has_notice(self, job: str) -> bool:
        """Return whether the notice of how a job went has been taken in."""
        with transaction(self._home, writes=False) as database:
            return bool(database.execute("SELECT 1 FROM notices WHERE job = ?", [job]).fetchone())

    def note_notice(self, job: str) -> None:
        """Record that a job's notice has been taken in, so that sending it again cannot bring back a removed model."""
        with transaction(self._home) as database:
            database.execute("INSERT OR IGNORE INTO notices VALUES (?)", [job])

    def answers(self) -> list[Answer]:
        """Return the answers that the front end has not had yet."""
        with transaction(self._home, writes=False) as database:
            rows = database.execute("SELECT job, verdict, reason FROM requests WHERE told = 0 LIMIT ?", [_MAX_ANSWERS])
            return [Answer(**row) for row in rows]

    def mark_delivered(self, answers: Sequence[Answer]) -> None:
        """Record that the front end has had these answers. One whose verdict has changed since is still sent."""
        if answers:
            with transaction(self._home) as database:
                told = [(answer.job, answer.verdict) for answer in answers]
                database.executemany("UPDATE requests SET told = 1 WHERE job = ? AND verdict = ?", told)

    def close(self, jobs: Sequence[str]) -> None:
        """End these jobs, so that nothing runs under their IDs again.

        Their unspent charges are refunded, and their checkpoints are deleted.
        """
        with transaction(self._home) as database:
            known = []
            affected_studies = []  # The studies that now await one analysis less.
            for job in jobs:
                if database.execute("UPDATE requests SET closed = 1 WHERE job = ?", [job]).rowcount:
                    known.append(job)
                elif study := Arrivals(database).note_unseen(job):
                    affected_studies.append(study)
            for job in known:
                Ledger(database, self._home, self._clock).refund(job)
                History(database).forget_unless_released(job)
                database.execute("DELETE FROM trials WHERE job = ?", [job])
            for study in dict.fromkeys(affected_studies):
                self._study_decisions(database).settle(study)
        for job in known:
            shutil.rmtree(self._home.path / "checkpoints" / job, ignore_errors=True)

    def expire(self, running: Sequence[str]) -> None:
        """Close the requests whose time is up, but for the `running` jobs: an attempt that has begun may finish."""
        self._close_expiring_before(self._clock.now(), running, EXPIRED)

    def close_all(self, reason: str) -> None:
        """Close every open request and allowance. Requests that have given no result are rejected with this reason."""
        with transaction(self._home) as database:
            Allowances(database, self._home, self._clock).withdraw_all("the node")
        self._close_expiring_before(math.inf, [], reason)

    def _close_expiring_before(self, time: float, running: Sequence[str], reason: str) -> None:
        query = "SELECT job FROM requests WHERE closed = 0 AND expires < ?"
        with transaction(self._home, writes=False) as database:
            jobs = [job for (job,) in database.execute(query, [time]) if job not in running]
        for job in jobs:
            with transaction(self._home) as database:
                request = read_request(database, job, self._clock)
                if request.verdict != "rejected" and not request.receipt:
                    Decisions(database, self._home, self._clock).reject(request.parsed, reason, "the node")
            self.close([job])

    def _store_and_decide(self, plan: Plan, now: float, trial: Trial, refusal: str) -> None:
        """Store a request, and apply the policy to it or, given a `refusal`, reject it with that."""
        job = plan.id
        text = plan.model_dump_json()
        with transaction(self._home) as database:
            is_known = database.execute("UPDATE requests SET told = 0 WHERE job = ?", [job]).rowcount
            if is_known:  # The front end asks again, and gets the same answer again.
                earlier = read_request(database, job, self._clock)
                if earlier.plan != text or earlier.closed:
                    raise InputError("it has already had a job with this ID, and an ID is used once")
                return
            if database.execute("SELECT count(*) FROM requests WHERE closed = 0").fetchone()[0] >= _MAX_OPEN:
                raise InputError(f"it has {_MAX_OPEN:,} open requests, which is the limit; submit the job later")
            member = self._home.card()
            # A member that only deals approves each plan as it comes.
            study = plan.study if member.name in plan.topology.signers else None
            if study:
                Arrivals(database).enter(plan, member.name, trial.snapshot)
            else:
                Arrivals(database).check_single(job)
            row = [job, now, now, secrets.token_hex(16), text]
            database.execute("INSERT INTO requests VALUES (?, ?, ?, 'pending', '', 0, 0, NULL, ?, NULL, ?)", row)
            trial.record(database, plan)
            decisions = Decisions(database, self._home, self._clock)
            try:
                if refusal:
                    raise InputError(refusal)
                if study:
                    self._study_decisions(database).screen(plan, now)
                elif not decisions.apply_policy(plan, now):
                    _log.info(f"A request awaits approval: mpc-party jobs show {job}", extra={"job": job})
            except OverBudgetError:
                raise
            except InputError as error:
                private = error.private if isinstance(error, DataError) else ""
                _log.warning(f"A request was rejected: {error}. {private}", extra={"job": job})
                decisions.reject(read_request(database, job, self._clock).parsed, str(error), "the node")
            if study:
                self._study_decisions(database).settle(study.id)

    def _require_approved(self, database: sqlite3.Connection, job: str) -> Request:
        """Read a request within a transaction. Raises unless it is approved and its job has not ended."""
        request = read_request(database, job, self._clock)
        _check_approved(request)
        return request

    def _study_decisions(self, database: sqlite3.Connection) -> StudyDecisions:
        return StudyDecisions(database, self._home, self._clock, self._stands_in)


def checked_reason(reason: str) -> str:
    """Return an owner's reason for a rejection. Raises `InputError` if it is empty or too long."""
    if not 0 < len(reason.strip()) <= limits.REASON_CHARACTERS:
        raise InputError(f"Give a reason of 1 to {limits.REASON_CHARACTERS} characters. The analyst will read it.")
    return reason.strip()


def _request_from(row: sqlite3.Row, clock: Clock) -> Request:
    return Request(**row, is_expired=clock.now() > row["expires"])


def read_request(database: sqlite3.Connection, job: str, clock: Clock) -> Request:
    """Read the request for a job within a transaction. Raises `InputError` if there is none."""
    if row := database.execute("SELECT * FROM requests WHERE job = ?", [job]).fetchone():
        return _request_from(row, clock)
    raise InputError(f"This node has no request {job[:80]!r}. `mpc-party jobs list` shows those that it has.")


def _check_approved(request: Request) -> None:
    if request.verdict != "approved":
        raise ServiceError("its owner has not approved this job")
    if request.closed:
        raise ServiceError("this job has ended, and an approval is used once")
