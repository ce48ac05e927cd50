"""The one way by which a result leaves the shares. On the way there, only `privacy.mechanism` opens anything."""

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mpc_service.contract.entries import Entry
from mpc_service.contract.outputs import SALT_BYTES, Output, outputs_of, weights_of
from mpc_service.contract.plan import Plan
from mpc_service.contract.receipts import commitment, result_hash
from parties.engine.ring import Ring
from parties.engine.session import Session
from parties.learning.table import Outputs

_RECEIPT_BYTES = 4096  # Messages have sizes that all know in advance.


class Released(NamedTuple):
    """A recipient has all parties' shares and receipts. Any other party has its own, or nothing, to pass on."""

    shares: list[bytes]
    receipts: list[bytes]


def output_share(session: Session, plan: Plan, outputs: Outputs) -> Ring:
    """This party's share of the outputs that the plan names, and a salt. The dealer gets nothing.

    A sharing of zero is added, so that a share says nothing even to the dealer, who knows all the masks.
    """
    named = outputs_of(plan)
    due = {name: output.shape for name, output in (named | weights_of(plan)).items()}
    if {name: tuple(tensor.shape) for name, tensor in outputs.items()} != due:
        raise RuntimeError("the outputs are not those that the job releases")
    return _share(session, outputs, named)


def kept_share(session: Session, plan: Plan, outputs: Outputs) -> Ring:
    """The same for a model that stays as shares: its scaling and its weights."""
    return _share(session, outputs, {name: outputs_of(plan)[name] for name in ("means", "gains")} | weights_of(plan))


def _share(session: Session, outputs: Outputs, named: dict[str, Output]) -> Ring:
    rings = [outputs[name].number.at(output.precision).ring for name, output in named.items()]
    if session.is_dealer:
        return _words(b"")
    share = np.concatenate([ring.share.reshape(-1) for ring in rings])
    return np.concatenate([share + session.zero(share.shape), _words(os.urandom(SALT_BYTES))])


def release(session: Session, plan: Plan, share: Ring, record: Callable[[str], Entry | None]) -> Released:
    """Hand the share to the recipients that the plan names, once `record` has written down the result's hash.

    Each party has stored its share before it commits to it. So if any party gets past the commitments, all can repeat
    this after an interruption with the same bytes, and no second result is ever opened.
    """
    everyone = range(session.parties)
    own = _words(commitment(share.tobytes()))
    commitments = session.announce("commitment", own, [own.shape] * session.parties, everyone)
    entry = record(result_hash([words.tobytes() for words in commitments]))
    if not plan.job.to_parties:
        return Released([share.tobytes()], [])
    message = np.concatenate([_words((entry.line if entry else "").encode().ljust(_RECEIPT_BYTES)), share])
    recipients = [plan.parties.index(name) for name in plan.job.to_parties]
    parts = [
        part.tobytes() for part in session.announce("release", message, [message.shape] * len(everyone), recipients)
    ]
    return Released([part[_RECEIPT_BYTES:] for part in parts], [part[:_RECEIPT_BYTES] for part in parts])


def _words(data: bytes) -> Ring:
    return np.frombuffer(data, np.int64)
