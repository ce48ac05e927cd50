"""A party's copies of the results that left it. A node has only its share of a result, so it asks the front end.

A copy makes a party a recipient of the pooled result. Each party therefore signs, in its receipt, which parties its
policy lets have one, and a party gets a copy only if every receipt names it.
"""

import logging
import sqlite3
from pathlib import Path
from typing import NamedTuple

from mpc_service.common.home import Home
from mpc_service.contract import receipts
from mpc_service.contract.errors import ServiceError, required
from mpc_service.contract.members.entries import Entry
from mpc_service.contract.results.result import Result
from mpc_service.contract.wire.copies import copied_to, is_copied
from parties.node.database import transaction
from parties.node.received import save_model
from parties.node.requests import Request

_NO_COPY = "This node has not been given a copy of the result"
_WHY_NONE = {
    "due": "the job has not ended, or the node has not reached the front end since",
    "none": "the job failed after the shares had left, or another party's `recipients` does not name this party",
    "refused": "what the front end sent was not the result that this node signed for. The node's log has the details",
}

_log = logging.getLogger(__name__)


class Released(NamedTuple):
    """What left the node for one job, as its receipt says, with the result itself or else the reason for its lack."""

    time: str
    recipients: str
    sent: str  # In a sentence.
    result: Result | None
    why_none: str
    is_input: bool = False  # Whether the node only gave its input, and had no part in opening the result.


def next_due(home: Home) -> str | None:
    """Return the oldest job that has ended and whose result this node has yet to ask for."""
    query = "SELECT job FROM copies JOIN requests USING (job) WHERE state = 'due' AND closed ORDER BY copies.rowid"
    with transaction(home, writes=False) as database:
        row = database.execute(query).fetchone()
    return row["job"] if row else None


def keep_copy(home: Home, request: Request, content: bytes) -> None:
    """Store what the front end sent as a job's result, if it is that. Either way, the node does not ask again."""
    state = "none"
    if content:
        try:
            onnx = _verified_copy(home, request, content)
        except ServiceError as error:
            _log.error(f"The front end's copy of a result was refused. {error}", extra={"job": request.job})
            state = "refused"
        else:
            if onnx:
                save_model(home, request.parsed, onnx)
            home.write(str(_result_file(request.job)), content)
            state = "kept"
    with transaction(home) as database:
        database.execute("UPDATE copies SET state = ? WHERE job = ?", [state, request.job])


def released_result(home: Home, request: Request) -> Released:
    """Return what left the node for a request that has a receipt."""
    receipt = Entry.model_validate_json(required(request.receipt))
    result = None
    why_none = ""
    path = home.path / _result_file(request.job)
    if path.exists():
        content = path.read_bytes()
        try:
            _check_own(request, receipts.verify(content))
            result = Result.model_validate_json(content)
        except ServiceError as error:
            why_none = f"{path} has changed since it was stored. {error}"
    else:
        with transaction(home, writes=False) as database:
            why_none = f"{_NO_COPY}: {_why_none(database, request, home.card().name)}."
    recipients = ", ".join(request.parsed.job.to_parties) or "analyst"
    if copies := copied_to(receipt):
        recipients += f", with a copy for each of {', '.join(copies)} that the other parties allow too"
    return Released(receipt.time, recipients, _sent(receipt), result, why_none, receipt.event == "gave")


def _sent(receipt: Entry) -> str:
    if receipt.event == "gave":
        return f"The node gave its input, masked, whose hash is {receipt.details['input_hash']}."
    if receipt.event == "dealt":
        return "The node only dealt, and sent no share of the result."
    return f"The node sent its shares of: {receipt.details.get('outputs', '')}."


def _why_none(database: sqlite3.Connection, request: Request, party: str) -> str:
    plan = request.parsed
    if row := database.execute("SELECT state FROM copies WHERE job = ?", [request.job]).fetchone():
        return _WHY_NONE.get(row["state"], "the copy that it had has been deleted")
    if party not in plan.parties:
        return "it had no data in the job"
    if plan.job.serves:
        return "the job opened a scoring endpoint, which `mpc-party endpoints list` shows"
    if plan.job.predicts:
        return f"the job gave predictions, and any for this party are in results/{plan.id}"
    if plan.job.to_parties:
        return f"it went to {', '.join(plan.job.to_parties)} alone, if the job gave one"
    if not is_copied(plan):
        return "the job ran under an earlier release, whose owners approved no copies"
    return "`recipients` in your policy did not name this party"


def _verified_copy(home: Home, request: Request, content: bytes) -> bytes:
    """Check a result against this node's own roster and receipt, and return any model that it holds."""
    verified = receipts.verify(content)
    _check_own(request, verified)
    theirs = verified.receipts.roster
    ours = home.roster()
    for name in [*request.parsed.topology.signers, verified.receipts.sealed_by]:
        member = ours.find(name)
        if not member or member.attestation or member.public_key != required(theirs.find(name)).public_key:
            raise receipts.VerificationError(f"its key of {name} is not the one in this node's roster")
    party = home.card().name
    if objectors := [entry.node for entry in verified.receipts.entries if party not in copied_to(entry)]:
        raise ServiceError(f"The policy of {', '.join(objectors)} does not let this party have it.")
    return verified.onnx


def _check_own(request: Request, verified: receipts.Verified) -> None:
    """A receipt from the core has the hashes of the plan and of all the shares, so it fixes every figure.

    That of an input fixes the plan, and for the figures its owner relies on the core's receipts.
    """
    if request.receipt not in [entry.line for entry in verified.receipts.entries]:
        raise receipts.VerificationError("it lacks the receipt that this node signed for the job")


def _result_file(job: str) -> Path:
    return Path("results", job, "result.json")
