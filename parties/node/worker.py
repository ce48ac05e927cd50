"""Runs one attempt at one job on one node. It has a process to itself, because CrypTen keeps process-wide state.

Only a member of the core loads torch, and only for a job on shares.
"""

import contextlib
import dataclasses
import functools
import logging
import tempfile
from collections.abc import Iterator

import numpy as np

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.home import Home
from mpc_service.contract.errors import DataError, InputError, ServiceError, required
from mpc_service.contract.kinds import words_of
from mpc_service.contract.members.entries import Entry
from mpc_service.contract.plan.outputs import predictions_of
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.disclosure_limits import DisclosureError
from mpc_service.contract.privacy.reports import Breach
from mpc_service.contract.receipts import seal
from mpc_service.contract.tasks.additions import opens_stopping_bits
from mpc_service.contract.tasks.opening import outputs_of, reconstruct
from mpc_service.contract.version import VERSION
from mpc_service.contract.wire.outcome import Failure, Outcome, Usage
from mpc_service.contract.wire.stubs.peer_pb2 import PullRequest
from parties.data.embedding import EmbeddingOptions
from parties.data.encoding import encode_table
from parties.data.predictions import predictions_csv
from parties.engine.aggregation import SecureSum
from parties.engine.giving import give
from parties.engine.ring import Ring
from parties.engine.session import Session
from parties.learning.aggregated.program import compute_sums
from parties.learning.inputs import Floats, Inputs
from parties.learning.local.faults import AbsentOwnerError
from parties.learning.local.progress import Progress, Report, Shares
from parties.learning.local.site import Site
from parties.node.checkpoints import Checkpoints, latest, step_of
from parties.node.database import StorageError
from parties.node.models import HeldModel, Models
from parties.node.notices import Notice, seal_notices
from parties.node.own_inputs import public_model, read_inputs
from parties.node.policy import read_policy
from parties.node.release import Released, hand_in_receipts, output_shares, recipient_ranks, release
from parties.node.requests import Request, Requests
from parties.node.vault import Vault
from parties.transport.errors import PeerLostError
from parties.transport.mesh import Mesh
from parties.transport.tunnels import Routes

CHECKPOINT_ROUNDS = 2000  # Parties count rounds alike, so they save at the same steps without a message.

_log = logging.getLogger(__name__)


def attempt_job(
    home: Home, job: str, attempt: str, routes: Routes, report: Report, clock: Clock = SYSTEM_CLOCK, threads: int = 1
) -> Outcome:
    """Make one attempt at an approved job, and return its outcome, which may be a failure.

    Only the text of a `ServiceError` leaves the node. That of any other exception may hold a private value, and goes to
    the log alone. `threads` are for embedding.
    """
    member = home.identity().member
    about = {"job": job, "attempt": attempt}
    who = f"party {member.name}" if member.role == "party" else "the dealer"
    request = None
    notice = Notice()
    try:
        try:
            request = Requests(home, clock).authorised(job)
            outcome = _Attempt(home, request, attempt, EmbeddingOptions(report, threads), notice, clock).run(routes)
            return _with_notices(outcome, home, request.parsed, notice)
        except OSError as error:
            raise StorageError(error.strerror) from error
    except PeerLostError as error:
        _log.warning(str(error), exc_info=error.__cause__, extra=about)
        hint = " The cause may also be the relay." if {error.peer, member.name} & routes.through.keys() else ""
        failure = Failure(message=f"{error}{hint}", may_pass=True, peer=error.peer)
    except DisclosureError as error:
        failure = Failure(message=str(error), is_input=True)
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
            may_pass=isinstance(error, StorageError),
        )
    except Exception as error:
        _log.exception("The attempt failed.", extra=about)
        failure = Failure(message=f"At {who}: {type(error).__name__}. That node's log has the details.")
    failure.has_started = request is not None
    outcome = Outcome(failure=failure)
    return _with_notices(outcome, home, request.parsed, notice) if request and notice.breaches else outcome


def _with_notices(outcome: Outcome, home: Home, plan: Plan, notice: Notice) -> Outcome:
    """Have the leader add what the owners that hold no shares must be told."""
    if home.card().name == plan.topology.leader:
        outcome.notices = seal_notices(home, plan, notice)
    return outcome


class _Attempt:
    """The steps of one attempt: connect to the peers, compute or resume, release, and store what stays here.

    It fills in `notice` as it goes.
    """

    def __init__(
        self, home: Home, request: Request, attempt: str, effort: EmbeddingOptions, notice: Notice, clock: Clock
    ) -> None:
        self._home = home
        self._name = home.card().name
        self._clock = clock
        self._requests = Requests(home, clock)
        self._request = request
        self._plan: Plan = request.parsed
        self._topology = self._plan.topology
        self._attempt = attempt
        self._secret = request.split.encode()  # It is the same in every attempt.
        self._effort = effort
        self._report: Report = effort.report
        self._notice = notice
        self._checkpoints = Checkpoints(home, request.job, attempt)
        self._last_step = self._plan.model.steps + 1  # What the checkpoint of the outputs is numbered.
        self._usage = Usage()
        self._receipt: Entry | None = None
        self._given: dict[int, bytes] = {}  # At the leader, the receipts of the input-only owners by rank.

    def run(self, routes: Routes) -> Outcome:
        """Connect to the peers, compute the job's outputs on shares, and release them."""
        plan = self._plan
        topology = self._topology
        usage = self._usage
        started = self._clock.monotonic()
        digest = plan.digest(self._home.roster().members_of(topology.nodes))
        hello = PullRequest(attempt=self._attempt, digest=digest, version=VERSION, checkpoints=self._checkpoints.held)
        if self._name in topology.owners:
            hello.opened = self._requests.opened(plan.id)
        released = Released([], [], {})
        with Mesh(self._home, topology, hello, routes, plan.by_columns or opens_stopping_bits(plan)) as mesh:
            session = Session(mesh, plan.needs_all_pairs)
            try:
                shares = self._shares(session, mesh)
            except (DisclosureError, AbsentOwnerError):
                mesh.finish()  # Every other owner in the core must still hear of it.
                raise
            if self._name not in topology.signers:
                self._requests.record_release(plan.id, "dealt")
            elif self._name in topology.core or session.rank in recipient_ranks(plan):
                released = release(session, plan, shares, self._record, self._given)
        usage.seconds = self._clock.monotonic() - started
        usage.rounds = session.rounds
        usage.bytes = mesh.sent

        kept = plan.withheld() if released.is_withheld else plan
        # A secret model is stored only now, when it is sure that every holder's shares are of the same attempt.
        if kept.job.release == "none" and session.is_party:
            Models(self._home).keep(HeldModel(kept.model.card, shares["kept"]))
            self._notice.keeps_model = True
        for opened in released.predictions.values():
            self._save_predictions(opened)
        if plan.job.to_parties and released.shares:
            self._save_result(released)
        share = b"" if plan.job.to_parties else b"".join(released.shares)
        return Outcome(usage=usage, share=share, receipt=self._receipt, is_withheld=released.is_withheld)

    def _shares(self, session: Session, mesh: Mesh) -> Shares:
        """Return a holder's shares of the outputs, computed from the start or from the common checkpoint.

        Any other node does its part, and gets none.
        """
        plan = self._plan
        topology = self._topology
        checkpoint = latest(set(mesh.resumption.checkpoints))
        progress = self._progress(session, checkpoint, mesh.resumption.opened)
        if progress.first_step == self._last_step:
            self._close_input(session, mesh, is_new=False)
            return progress.saved
        if self._request.receipt and self._name in topology.core and self._name in topology.signers:
            raise ServiceError("it has released this job's result, which a peer has lost; submit the job again")
        if self._name in topology.signers:
            self._requests.begin(plan, is_afresh=not checkpoint)

        if plan.only_sums:
            own = dataclasses.replace(self._read(), model=self._public_model(topology.signers))
            words = compute_sums(plan, own, SecureSum(session), progress, self._training(session))
            self._usage.steps = progress.steps
        elif self._name in topology.core:
            words = self._compute_on_shares(session, mesh, progress)
        else:
            words = {}
            self._give(session, progress)
        shares = output_shares(session, plan, words)
        progress.save(self._last_step, shares)
        if plan.only_sums or self._name not in topology.core:
            self._close_input(session, mesh)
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
            progress.tell_owner = self._tell_owner
        return progress

    def _compute_on_shares(self, session: Session, mesh: Mesh, link: Progress) -> dict[str, Ring]:
        """Take the input-only owners' arrays, if there are such owners, and run the program."""
        from parties.learning.program import Brought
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
                    when_complete=lambda: self._close_input(session, mesh),
                )
            is_owner = self._name in self._topology.owners
            site = Site(self._name, plan, self._read(), self._secret) if is_owner else None
            brought = Brought(site, self._public_model(self._topology.holders), self._secret)
            words = on_shares.output_words(session, plan, brought, progress, self._training(session))
        self._usage.steps = progress.steps
        return words

    def _give(self, session: Session, progress: Progress) -> None:
        """Give this owner's input to the core, which could then open noisy sums of it at any time."""
        own = self._read()
        if own.fault:  # The core tells the analyst, once the disclosure limits have passed.
            _log.error(f"{own.fault} {own.fault.private}", extra={"job": self._plan.id, "attempt": self._attempt})
        if self._plan.job.privacy:
            progress.spend(1)
        self._report("giving input", 0, 1)
        site = Site(self._name, self._plan, own, self._secret)
        give(session, site.answer, site.ids)

    def _close_input(self, session: Session, mesh: Mesh, is_new: bool = True) -> None:
        """Have each input-only owner sign what it gave, and let those go that are to receive nothing.

        If the input is not new, the receipts are those of the attempt that took it.
        """
        plan = self._plan
        if self._name in self._topology.input_only:
            if is_new or not self._request.receipt:
                self._receipt = self._requests.record_gift(plan.id, mesh.input_hash(session.rank), VERSION)
            else:
                self._receipt = Entry.model_validate_json(self._request.receipt)
        hashes = {rank: mesh.input_hash(rank) for rank in self._topology.input_only_ranks}
        self._given = hand_in_receipts(session, self._receipt)
        for rank, line in self._given.items():
            if is_new and Entry.model_validate_json(line).details.get("input_hash") != hashes[rank]:
                raise ServiceError(f"{self._topology.nodes[rank]} has signed for other input than it gave")
        staying = recipient_ranks(plan) if session.is_party else []
        mesh.dismiss(rank for rank in hashes if rank not in staying)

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

    def _tell_owner(self, breaches: list[Breach], is_withheld: bool) -> None:
        self._notice.breaches += breaches
        self._notice.is_withheld_by_limits |= is_withheld
        self._requests.record_breaches(self._plan.id, breaches, is_withheld)

    def _record(self, result_hash: str) -> Entry:
        """Log the release before any share leaves, and return that entry as this party's receipt."""
        plan = self._plan
        outputs = outputs_of(plan) | predictions_of(plan)
        self._receipt = self._requests.record_release(
            plan.id,
            "opened",
            result_hash=result_hash,
            version=VERSION,
            recipients=", ".join(plan.job.to_parties) or "analyst",
            outputs=", ".join(f"{name} {list(output.shape)}" for name, output in outputs.items()),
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

    def _save_predictions(self, opened: Floats) -> None:
        """Write this party's predictions as CSV. If a check has failed they are all empty, and the job fails."""
        plan = self._plan
        snapshot = Vault(self._home).read(plan.job.data.dataset, self._request.snapshot)
        enforced_count = read_policy(self._home).enforced_count
        own = encode_table(plan, self._name, snapshot, self._request.split, enforced_count=enforced_count)
        places = required(own.places)
        self._home.write(f"results/{plan.id}/predictions.csv", predictions_csv(plan, snapshot, places, opened))
        if own.notes:
            self._home.write(f"results/{plan.id}/warnings.txt", "".join(f"{note}\n" for note in own.notes).encode())

    def _save_result(self, released: Released) -> None:
        """Reconstruct and store a result that was released to this party.

        Why a fit failed is a fact about the pooled rows, so it too is for the recipients alone.
        """
        entries = [Entry.model_validate_json(line) for line in released.receipts]
        try:
            result, onnx = seal(self._home, self._plan, released.shares, entries, cost=None)
        except ServiceError as error:
            raise DataError("the job gave no result", str(error)) from None
        if onnx:
            self._home.write(f"results/{self._plan.id}/model.onnx", onnx)
        if onnx and self._plan.job.trains and (card := self._plan.model.card).holders == [self._name]:
            words = words_of(card, reconstruct(self._plan, released.shares))
            Models(self._home).keep(HeldModel(card, np.frombuffer(words, "<i8")))
        self._home.write(f"results/{self._plan.id}/result.json", result.model_dump_json(indent=2).encode())
