"""Runs one attempt at one job on one node. It has a process to itself, because CrypTen keeps process-wide state.

Only a member of the core loads torch, and only for a job on shares.
"""

import contextlib
import dataclasses
import functools
import logging
import tempfile
from collections.abc import Iterator

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.home import Home
from mpc_service.common.spool import spooling_in
from mpc_service.contract.errors import DataError, InputError, ServiceError
from mpc_service.contract.members.entries import Entry
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.disclosure_limits import DisclosureError
from mpc_service.contract.tasks.additions import opens_stopping_bits
from mpc_service.contract.version import VERSION
from mpc_service.contract.wire.outcome import Failure, Outcome, Usage
from mpc_service.contract.wire.stubs.peer_pb2 import PullRequest, Resumption
from parties.data.embedding import EmbeddingOptions
from parties.engine.aggregation import SecureSum
from parties.engine.ring import Ring
from parties.engine.session import Session
from parties.learning.aggregated.program import compute_sums
from parties.learning.inputs import Inputs
from parties.learning.local.faults import AbsentOwnerError
from parties.learning.local.progress import Progress, Report, Shares
from parties.learning.local.site import Site
from parties.node.attestation.checking import check_dealer
from parties.node.checkpoints import Checkpoints, latest, step_of
from parties.node.database import StorageError
from parties.node.endpoints import Endpoints
from parties.node.gifts import Gifts
from parties.node.models import HeldModel, Models
from parties.node.notices import Notice, seal_notices
from parties.node.own_inputs import public_model, read_inputs
from parties.node.received import save_predictions, save_result
from parties.node.release import Released, listed_outputs, output_shares, recipient_ranks, release
from parties.node.requests import Request, Requests
from parties.node.vault import Vault
from parties.transport.errors import PeerLostError
from parties.transport.mesh import Mesh
from parties.transport.tunnels import Routes
from parties.workers.hosts import WorkerLostError
from parties.workers.pool import Pool

CHECKPOINT_ROUNDS = 2000  # Parties count rounds alike, so they save at the same steps without a message.

_log = logging.getLogger(__name__)


def attempt_job(
    home: Home,
    job: str,
    attempt: str,
    routes: Routes,
    report: Report,
    clock: Clock = SYSTEM_CLOCK,
    threads: int = 1,
    device: str = "cpu",
    pool: Pool | None = None,
) -> Outcome:
    """Make one attempt at an approved job, and return its outcome, which may be a failure.

    Only the text of a `ServiceError` leaves the node. That of any other exception may hold a private value, and goes to
    the log alone. `threads` and `device` are for the owner's work in the clear, such as embedding. `pool` has any
    further workers, which share the threads.
    """
    pool = pool or Pool()
    effort = EmbeddingOptions(report, max(1, threads // pool.size), device)
    member = home.identity().member
    about = {"job": job, "attempt": attempt}
    who = f"party {member.name}" if member.role == "party" else "the dealer"
    request = None
    is_withheld_by_limits = False
    try:
        try:
            request = Requests(home, clock).authorised(job)
            with pool.in_use(), spooling_in(home.path):
                return _Attempt(home, request, attempt, effort, clock).run(routes, pool)
        except OSError as error:
            raise StorageError(error.strerror) from error
    except PeerLostError as error:
        _log.warning(str(error), exc_info=error.__cause__, extra=about)
        hint = " The cause may also be the relay." if {error.peer, member.name} & routes.through.keys() else ""
        failure = Failure(message=f"{error}{hint}", may_pass=True, peer=error.peer)
    except DisclosureError as error:
        failure = Failure(message=str(error), is_input=True)
        is_withheld_by_limits = True
    except AbsentOwnerError as error:
        lines = [f"At party {name}: {text}. The owner's log has the details." for name, text in error.messages.items()]
        failure = Failure(message="\n".join(lines), is_input=True)
    except ServiceError as error:
        private = error.private if isinstance(error, DataError) else ""
        _log.error(f"{error} {private}", extra=about)
        hint = ". The owner's log has the details" if private else ""
        failure = Failure(
            message=f"At {who}: {error}{hint}".rstrip(".") + ".",
            is_input=isinstance(error, InputError),
            may_pass=isinstance(error, StorageError | WorkerLostError),
        )
    except Exception as error:
        _log.exception("The attempt failed.", extra=about)
        failure = Failure(message=f"At {who}: {type(error).__name__}. That node's log has the details.")
    failure.has_started = request is not None
    if not request or failure.may_pass:
        return Outcome(failure=failure)
    notice = Notice(is_withheld_by_limits=is_withheld_by_limits)
    return Outcome(failure=failure, notices=_notices(home, request.parsed, notice))


def _notices(home: Home, plan: Plan, notice: Notice) -> dict[str, bytes]:
    """Have the leader seal what the owners that hold no shares must be told, with the breaches of all attempts."""
    if home.card().name != plan.topology.leader or plan.topology.all_hold_shares:
        return {}
    return seal_notices(home, plan, notice.model_copy(update={"breaches": Requests(home).breaches(plan.id)}))


class _Attempt:
    """The steps of one attempt: connect to the peers, compute or resume, release, and store what stays here."""

    def __init__(self, home: Home, request: Request, attempt: str, effort: EmbeddingOptions, clock: Clock) -> None:
        self._home = home
        self._name = home.card().name
        self._clock = clock
        self._requests = Requests(home, clock)
        self._request = request
        self._plan: Plan = request.parsed
        self._topology = self._plan.topology
        self._attempt = attempt
        self._effort = effort
        self._report: Report = effort.report
        self._checkpoints = Checkpoints(home, request.job, attempt)
        self._last_step = self._plan.model.steps + 1  # What the checkpoint of the outputs is numbered.
        self._usage = Usage()
        self._receipt: Entry | None = None
        self._receipt_details: dict[str, str] = {}  # What this node's receipt has, whichever its role.

    def run(self, routes: Routes, pool: Pool) -> Outcome:
        """Connect to the peers, compute the job's outputs on shares, and release them."""
        plan = self._plan
        topology = self._topology
        usage = self._usage
        started = self._clock.monotonic()
        membership, attestation = check_dealer(self._home, plan, self._clock)
        self._receipt_details = {"version": VERSION} | (attestation.receipt_details if attestation else {})
        digest = plan.digest(membership.roster().members_of(topology.nodes))
        hello = PullRequest(attempt=self._attempt, digest=digest, version=VERSION, checkpoints=self._checkpoints.held)
        hello.workers = pool.size
        if self._name in topology.signers:
            hello.opened = self._requests.opened(plan.id)
        released = Released([], [], {})
        dealer_listens = plan.matches_ids or opens_stopping_bits(plan)
        with Mesh(membership, topology, hello, routes, dealer_listens) as mesh:
            session = Session(mesh, plan.needs_all_pairs)
            gifts = Gifts(self._requests, self._request, session, mesh, self._receipt_details)
            try:
                with pool.sharing(session, mesh, self._effort.threads):
                    shares = self._shares(session, gifts, mesh.resumption)
            except (DisclosureError, AbsentOwnerError):
                mesh.finish()  # Every other owner in the core must still hear of it.
                raise
            if self._name not in topology.signers:
                self._requests.record_release(plan.id, "dealt")
            elif self._name in topology.core or session.rank in recipient_ranks(plan):
                released = release(session, plan, shares, self._record, gifts.handed_in)
        usage.seconds = self._clock.monotonic() - started
        usage.rounds = session.rounds
        usage.bytes = mesh.sent

        kept = plan.withheld() if released.is_withheld else plan
        # A secret model is stored only now, when it is sure that every holder's shares are of the same attempt.
        keeps_model = kept.job.release == "none"
        if keeps_model and session.is_party:
            Models(self._home).keep(HeldModel(kept.model.card, shares["kept"]))
        if plan.job.serves:
            self._open_endpoint(shares)
        for opened in released.predictions.values():
            save_predictions(self._home, self._request, opened)
        if plan.job.to_parties and released.shares:
            save_result(self._home, membership, plan, released, attestation)
        return Outcome(
            usage=usage,
            share=b"" if plan.job.to_parties else b"".join(released.shares),
            receipt=self._receipt or gifts.receipt,
            attestation=attestation if session.is_leader else None,
            is_withheld=released.is_withheld,
            notices=_notices(self._home, plan, Notice(keeps_model=keeps_model)),
        )

    def _open_endpoint(self, shares: Shares) -> None:
        """Open the job's endpoint. If the owner has withdrawn the model or the rows meanwhile, close it again."""
        plan = self._plan
        card = plan.model.card
        endpoints = Endpoints(self._home, self._clock)
        endpoints.open(plan, shares.get("served"))
        try:
            if self._name in card.keepers:
                Models(self._home).check(plan, card)
            if plan.rows_of(self._name):
                Vault(self._home).find(plan.job.data.dataset)
        except InputError:
            endpoints.close(plan.id, "it withdrew the model or its rows", "the node")

    def _shares(self, session: Session, gifts: Gifts, resumption: Resumption) -> Shares:
        """Return a holder's shares of the outputs, computed from the start or from the common checkpoint.

        Any other node does its part, and gets none.
        """
        plan = self._plan
        topology = self._topology
        checkpoint = latest(set(resumption.checkpoints))
        progress = self._progress(session, checkpoint, resumption.opened)
        if progress.first_step == self._last_step:
            gifts.close(is_new=False)
            return progress.saved
        is_in_core = self._name in topology.core
        if self._name in topology.signers:
            if self._request.receipt and is_in_core:
                raise ServiceError("it has released this job's result, which a peer has lost; submit the job again")
            self._requests.begin(plan, is_afresh=not checkpoint)

        if is_in_core and not plan.only_sums:
            shares = output_shares(session, plan, self._compute_on_shares(session, gifts, progress))
            progress.save(self._last_step, shares)
            return shares

        own = self._read()
        gifts.announce()
        words = {}
        if plan.only_sums:
            own = dataclasses.replace(own, model=self._public_model(topology.signers))
            words = compute_sums(plan, own, SecureSum(session), progress, self._training(session))
            self._usage.steps = progress.steps
        else:
            self._report("giving input", 0, 1)
            gifts.give(self._name, own)
        gifts.sign()
        shares = output_shares(session, plan, words)
        progress.save(self._last_step, shares)
        gifts.close()
        return shares

    def _progress(self, session: Session, checkpoint: str | None, opened: int) -> Progress:
        """Link the program to this node. `opened` is the furthest that the job's noisy sums are recorded as opened."""
        plan = self._plan
        progress = Progress(
            report=self._report,
            spent=opened if checkpoint else 0,
            first_step=step_of(checkpoint) if checkpoint else 0,
            saved=self._checkpoints.resume(checkpoint),
        )
        self._usage.first_step = min(max(progress.first_step, progress.spent - 1), plan.model.steps)
        saved_at = 0

        def is_due() -> bool:
            nonlocal saved_at
            if session.rounds - saved_at < CHECKPOINT_ROUNDS:
                return False
            saved_at = session.rounds
            return True

        if self._name in self._topology.checkpoint_keepers:
            progress.is_due = is_due
            progress.save = self._checkpoints.save
        if self._name in self._topology.signers:
            progress.spend = functools.partial(self._requests.spend, plan.id)
            progress.tell_owner = functools.partial(self._requests.record_breaches, plan.id)
        return progress

    def _compute_on_shares(self, session: Session, gifts: Gifts, link: Progress) -> dict[str, Ring]:
        """Take the input-only owners' arrays, if there are such owners, and run the program."""
        from parties.learning.program import NodeInputs
        from parties.learning.progress import JobProgress
        from parties.node import on_shares

        plan = self._plan
        progress = JobProgress(**vars(link))
        with contextlib.ExitStack() as stack:
            if self._topology.input_only:
                self._report("taking input", 0, 1)
                session.deliveries.collect(
                    wanted=lambda: on_shares.wanted_arrays(plan, progress),
                    spool=stack.enter_context(tempfile.TemporaryFile(dir=self._home.path)),
                    when_complete=gifts.close,
                )
            is_owner = self._name in self._topology.owners
            site = Site(self._name, plan, self._read(), self._request.secret) if is_owner else None
            inputs = NodeInputs(site, self._public_model(self._topology.holders), self._request.secret)
            words = on_shares.output_words(session, plan, inputs, progress, self._training(session))
        self._usage.steps = progress.steps
        return words

    def _read(self) -> Inputs:
        """Gather this node's inputs. It has none unless it is one of the job's parties."""
        self._report("reading", 0, 1)
        if self._name not in self._topology.owners:
            return Inputs()
        own = read_inputs(self._home, self._requests, self._request, self._effort)
        self._report("reading", 1, 1)
        return own

    def _public_model(self, users: tuple[str, ...]) -> Ring | None:
        return public_model(self._home, self._plan) if self._name in users else None

    def _record(self, result_hash: str) -> Entry:
        """Log the release before any share leaves, and return that entry as this party's receipt."""
        plan = self._plan
        self._receipt = self._requests.record_release(
            plan.id,
            "opened",
            result_hash=result_hash,
            recipients=", ".join(plan.job.to_parties) or "analyst",
            outputs=listed_outputs(plan),
            **self._receipt_details,
        )
        return self._receipt

    @contextlib.contextmanager
    def _training(self, session: Session) -> Iterator[None]:
        """Measure the time, the rounds and the traffic of the training that runs inside this block."""
        started = self._clock.monotonic()
        rounds = session.rounds
        sent = session.mesh.sent
        yield
        self._usage.training_seconds = self._clock.monotonic() - started
        self._usage.training_rounds = session.rounds - rounds
        self._usage.training_bytes = session.mesh.sent - sent
