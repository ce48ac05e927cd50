"""One attempt at one job on one node. It has a process to itself, because CrypTen keeps process-wide state."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from mpc_service.contract.assembly import assemble
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.identity import Home
from mpc_service.contract.outcome import Failure, Outcome, Usage
from mpc_service.contract.plan import Plan
from parties.data.encoding import EncodedRows
from parties.data.errors import DataError
from parties.engine.session import Session
from parties.learning.program import train
from parties.learning.table import Report
from parties.node.admission import admit
from parties.node.release import release
from parties.node.vault import Vault
from parties.tensor import computing
from parties.transport.errors import PeerLostError
from parties.transport.mesh import Mesh

_log = logging.getLogger(__name__)


def attempt_job(home: Home, attempt: str, plan_text: str, report: Report) -> Outcome:
    """Only the text of a ServiceError leaves the node. Any other may hold a value, and goes to the log."""
    member = home.identity().member
    who = f"party {member.name}" if member.role == "party" else "the dealer"
    try:
        return _run(home, attempt, admit(home, plan_text), report)
    except PeerLostError as error:
        _log.warning("Attempt %s: %s", attempt, error, exc_info=error.__cause__)
        failure = Failure(message=str(error), peer=error.peer)
    except ServiceError as error:
        private = error.private if isinstance(error, DataError) else ""
        _log.error("Attempt %s: %s %s", attempt, error, private)
        hint = ". The owner's log has the details" if private else ""
        failure = Failure(message=f"At {who}: {error}{hint}".rstrip(".") + ".", is_input=isinstance(error, InputError))
    except Exception as error:
        _log.exception("Attempt %s failed.", attempt)
        failure = Failure(message=f"At {who}: {type(error).__name__}. That node's log has the details.")
    return Outcome(failure=failure)


def _run(home: Home, attempt: str, plan: Plan, report: Report) -> Outcome:
    identity, members = home.identity(), home.roster().workers(plan.parties)
    started = time.monotonic()
    with Mesh(identity, members, attempt, plan.digest(members)) as mesh:
        session = Session(mesh)
        report("reading", 0, 1)
        own = None
        if not session.is_dealer:
            own = EncodedRows(plan, identity.member.name, Vault(home).read(plan.job.data.dataset))
        usage = Usage()
        with computing(session):
            outputs = train(plan, own, session.rank, report, _training(session, usage))
            shares = release(session, plan, outputs)
    usage.seconds, usage.rounds, usage.bytes = time.monotonic() - started, session.rounds, mesh.sent
    if plan.job.release == "analyst":
        return Outcome(usage=usage, share=b"".join(shares))
    if shares:
        _keep_result(home, plan, shares)
    return Outcome(usage=usage)


@contextmanager
def _training(session: Session, usage: Usage) -> Iterator[None]:
    started, rounds, sent = time.monotonic(), session.rounds, session.mesh.sent
    yield
    usage.training_seconds = time.monotonic() - started
    usage.training_rounds, usage.training_bytes = session.rounds - rounds, session.mesh.sent - sent


def _keep_result(home: Home, plan: Plan, shares: list[bytes]) -> None:
    """Why a fit failed is a fact about the pooled rows, so it too is for the recipients alone."""
    try:
        result, onnx = assemble(plan, shares)
    except ServiceError as error:
        raise DataError("the job gave no model", str(error)) from None
    home.write(f"results/{plan.id}/model.onnx", onnx)
    home.write(f"results/{plan.id}/result.json", result.model_dump_json(indent=2).encode())
