"""Runs one attempt at one job on one node. It has a process to itself, because CrypTen keeps process-wide state."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator

import numpy as np
import torch

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.home import Home
from mpc_service.contract.errors import DataError, InputError, ServiceError, required
from mpc_service.contract.kinds import words_of
from mpc_service.contract.kinds.nearest import baseline_words
from mpc_service.contract.members.entries import Entry
from mpc_service.contract.plan.outputs import predictions_of
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.disclosure_limits import DisclosureError
from mpc_service.contract.receipts import seal
from mpc_service.contract.tasks.additions import opens_stopping_bits
from mpc_service.contract.tasks.opening import outputs_of, reconstruct
from mpc_service.contract.version import VERSION
from mpc_service.contract.wire.outcome import Failure, Outcome, Usage
from mpc_service.contract.wire.stubs.peer_pb2 import PullRequest
from parties.data.embedding import EmbeddingOptions, load_embedder
from parties.data.encoding import encode_table
from parties.data.imputation import SiteImputer
from parties.data.predictions import predictions_csv
from parties.engine.session import Session
from parties.learning.inputs import Floats, Inputs
from parties.learning.local.progress import Report, Shares
from parties.learning.local.site import Site
from parties.learning.program import Brought, compute
from parties.learning.progress import JobProgress
from parties.node.checkpoints import Checkpoints, latest, step_of
from parties.node.database import StorageError
from parties.node.models import HeldModel, Models
from parties.node.policy import read_policy
from parties.node.release import Released, output_shares, release
from parties.node.requests import Request, Requests
from parties.node.uploads import fetch_model, fetch_shares
from parties.node.vault import Vault
from parties.tensor import computing
from parties.transport.errors import PeerLostError
from parties.transport.mesh import Mesh
from parties.transport.tunnels import Routes

CHECKPOINT_ROUNDS = 2000  # Parties count rounds alike, so they save at the same steps without a message.

_log = logging.getLogger(__name__)


def attempt_job(
    home: Home, job: str, attempt: str, routes: Routes, report: Report, clock: Clock = SYSTEM_CLOCK
) -> Outcome:
    """Make one attempt at an approved job, and return its outcome, which may be a failure.

    Only the text of a `ServiceError` leaves the node. That of any other exception may hold a private value, and goes to
    the log alone.
    """
    member = home.identity().member
    about = {"job": job, "attempt": attempt}
    who = f"party {member.name}" if member.role == "party" else "the dealer"
    request = None
    try:
        try:
            request = Requests(home, clock).authorised(job)
            return _Attempt(home, request, attempt, report, clock).run(routes)
        except OSError as error:
            raise StorageError(error.strerror) from error
    except PeerLostError as error:
        _log.warning(str(error), exc_info=error.__cause__, extra=about)
        hint = " The cause may also be the relay." if {error.peer, member.name} & routes.through.keys() else ""
        failure = Failure(message=f"{error}{hint}", may_pass=True, peer=error.peer)
    except DisclosureError as error:
        failure = Failure(message=str(error), is_input=True)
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
    return Outcome(failure=failure)


class _Attempt:
    """The steps of one attempt: connect to the peers, compute or resume, release, and store what stays here."""

    def __init__(self, home: Home, request: Request, attempt: str, report: Report, clock: Clock) -> None:
        self._home = home
        self._clock = clock
        self._requests = Requests(home, clock)
        self._request = request
        self._plan: Plan = request.parsed
        self._attempt = attempt
        self._report = report
        self._checkpoints = Checkpoints(home, request.job, attempt)
        self._last_step = self._plan.model.steps + 1  # What the checkpoint of the outputs is numbered.
        self._usage = Usage()
        self._receipt: Entry | None = None

    def run(self, routes: Routes) -> Outcome:
        """Connect to the peers, compute the job's outputs on shares, and release them."""
        plan = self._plan
        usage = self._usage
        started = self._clock.monotonic()
        members = self._home.roster().workers(plan.parties)
        hello = PullRequest(
            attempt=self._attempt, digest=plan.digest(members), version=VERSION, checkpoints=self._checkpoints.held
        )
        if self._home.card().role == "party":
            hello.opened = self._requests.opened(plan.id)
        released = Released([], [], {})
        with Mesh(self._home, plan.topology, hello, routes, plan.by_columns or opens_stopping_bits(plan)) as mesh:
            session = Session(mesh)
            try:
                shares = self._shares(session, latest(set(mesh.resumption.checkpoints)), mesh.resumption.opened)
            except DisclosureError:
                mesh.finish()  # Every other owner must still get the verdict.
                raise
            if session.is_dealer:
                self._requests.record_release(plan.id, "dealt")
            else:
                released = release(session, plan, shares, self._record)
        usage.seconds = self._clock.monotonic() - started
        usage.rounds = session.rounds
        usage.bytes = mesh.sent

        kept = plan.withheld() if released.is_withheld else plan
        # A secret model is stored only now, when it is sure that every party's shares are of the same attempt.
        if kept.job.release == "none" and not session.is_dealer:
            Models(self._home).keep(HeldModel(kept.model.card, shares["kept"]))
        for opened in released.predictions.values():
            self._save_predictions(opened)
        if plan.job.to_parties and released.shares:
            self._save_result(released)
        share = b"" if plan.job.to_parties else b"".join(released.shares)
        return Outcome(usage=usage, share=share, receipt=self._receipt, is_withheld=released.is_withheld)

    def _shares(self, session: Session, checkpoint: str | None, opened: int) -> Shares:
        """Return this party's shares of the outputs, computed from the start or from the parties' common checkpoint.

        `opened` is the furthest that any party has recorded the job's noisy sums as opened.
        """
        plan = self._plan
        requests = self._requests
        first_step = step_of(checkpoint) if checkpoint else 0
        spent = opened if checkpoint else 0
        saved = self._checkpoints.resume(checkpoint)
        self._usage.first_step = min(max(first_step, spent - 1), plan.model.steps)
        if first_step == self._last_step:
            return saved
        if self._request.receipt and not session.is_dealer:
            raise ServiceError("it has released this job's result, which a peer has lost; submit the job again")
        saved_at = 0

        def is_due() -> bool:
            nonlocal saved_at
            if session.is_dealer or session.rounds - saved_at < CHECKPOINT_ROUNDS:
                return False
            saved_at = session.rounds
            return True

        progress = JobProgress(self._report, is_due, spent=spent, first_step=first_step, saved=saved)
        brought = Brought()
        self._report("reading", 0, 1)
        if not session.is_dealer:
            requests.begin(plan, is_afresh=not checkpoint)
            progress.save = self._checkpoints.save
            progress.spend = functools.partial(requests.spend, plan.id)
            progress.tell_owner = functools.partial(requests.record_breaches, plan.id)
            own = self._read()
            seed = self._request.split.encode()
            brought = Brought(Site(self._home.card().name, plan, own, seed), own.model, seed)
        with computing(session):
            outputs = compute(plan, brought, progress, self._training(session))
            shares = output_shares(session, plan, outputs)
        self._usage.steps = progress.steps
        if not session.is_dealer:
            self._checkpoints.save(self._last_step, shares)
        return shares

    def _read(self) -> Inputs:
        """Gather this party's inputs: its encoded rows, its shares of contributed rows, a model, and its limits."""
        plan = self._plan
        name = self._home.card().name
        policy = read_policy(self._home)
        own = Inputs()
        if plan.rows[name]:
            snapshot = Vault(self._home).read(plan.job.data.dataset, self._request.snapshot)
            effort = EmbeddingOptions(self._report, torch.get_num_threads())
            own = encode_table(plan, name, snapshot, self._request.split, effort, policy.enforced_count)
            own = dataclasses.replace(own, identifiers=frozenset(policy.identifiers_in(plan, name, snapshot.published)))
            if plan.job.imputes_multiply:
                own = dataclasses.replace(own, imputer=SiteImputer(plan, required(own.rows), self._request.split))
            self._report("reading", 1, 1)
        # A private job is held to the published size alone, which admission has checked.
        if own.tallies is not None and not plan.job.privacy and not plan.job.predicts:
            policy.check_rows(own.tallies[0])
        shares = fetch_shares(self._home, plan.id, plan.contributed) if plan.contributed else None
        card = plan.stored
        if card and name in card.holders:
            own = dataclasses.replace(own, model=Models(self._home).checked_weights(plan, card))
        elif card and plan.model.is_baseline:
            feature = next(iter(plan.job.data.embedded.values()))
            words = baseline_words(card, load_embedder(feature, threads=1))
            own = dataclasses.replace(own, model=np.frombuffer(words, "<i8"))
        elif card and not card.holders:
            own = dataclasses.replace(own, model=fetch_model(self._home, plan.id, card))
        # An owner who enforces the limits has approved any such job in person, and the analyst need not be told.
        if not policy.enforces and self._requests.nearly_repeats(plan.id, policy.least_count):
            own = dataclasses.replace(own, overlapping=frozenset([name]))
        return dataclasses.replace(
            own,
            shares=shares,
            least_rows=policy.least_rows,
            least_count=policy.least_count,
            enforces=policy.enforces and plan.draws_on(name),
        )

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
        own = encode_table(plan, self._home.card().name, snapshot, self._request.split, enforced_count=enforced_count)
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
        if onnx and self._plan.job.trains and (card := self._plan.model.card).holders == [self._home.card().name]:
            words = words_of(card, reconstruct(self._plan, released.shares))
            Models(self._home).keep(HeldModel(card, np.frombuffer(words, "<i8")))
        self._home.write(f"results/{self._plan.id}/result.json", result.model_dump_json(indent=2).encode())
