"""The one path by which a result leaves its secret shares.

Before it, a job opens only noisy sums, the verdicts of the disclosure limits and a regression's stopping bits.
"""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mpc_service.contract.members.entries import Entry
from mpc_service.contract.models.cards import Opened, Output, decoded
from mpc_service.contract.plan.outputs import SALT_BYTES, kept_of, predictions_of, verdict_of
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.receipts import commitment, result_hash
from mpc_service.contract.tasks.opening import outputs_of
from parties.engine.ring import Ring
from parties.engine.session import Session
from parties.learning.local.progress import Shares
from parties.learning.table.pooled import Outputs

_RECEIPT_BYTES = 4096  # A receipt is padded to this, since every message's size must be known in advance.


class Released(NamedTuple):
    """What a party has after a release.

    A recipient has all the parties' shares and receipts. Any other party has its own share to pass on, or nothing.
    """

    shares: list[bytes]
    receipts: list[bytes]
    predictions: Opened
    is_withheld: bool = False


def output_shares(session: Session, plan: Plan, outputs: Outputs) -> Shares:
    """Return this party's re-randomised shares of exactly what the plan names.

    Those are the result with a salt for its commitment, a model that stays secret, the gate's verdict, and each party's
    predictions.
    """
    layouts = {"outputs": outputs_of(plan), "kept": kept_of(plan), "verdict": verdict_of(plan)}
    layouts |= {name: {name: output} for name, output in predictions_of(plan).items()}
    shares = {name: _share(session, outputs, layout) for name, layout in layouts.items() if layout}
    salt = _words(os.urandom(SALT_BYTES))
    shares["outputs"] = np.concatenate([shares["outputs"], salt])
    return shares


def _share(session: Session, outputs: Outputs, named: dict[str, Output]) -> Ring:
    """Flatten the named outputs into one share, and re-randomise it.

    A sharing of zero is added, so that the share says nothing even to the dealer, who knows all the masks.
    """
    if any(tuple(outputs[name].shape) != output.shape for name, output in named.items()):
        raise RuntimeError("the outputs are not those that the job releases")
    rings = [outputs[name].number.at(output.precision).ring for name, output in named.items()]
    if session.is_dealer:
        return _words(b"")
    share = np.concatenate([ring.share.reshape(-1) for ring in rings])
    return np.asarray(share + session.zero(share.shape))


def release(session: Session, plan: Plan, shares: Shares, record: Callable[[str], Entry | None]) -> Released:
    """Send this party's shares to the recipients that the plan names, once `record` has logged the result's hash.

    Each party has stored its share before it commits to it. So if any party gets past the commitments, all can repeat
    this after an interruption with the same bytes, and no second result is ever opened.
    """
    everyone = range(session.parties)

    def announce(label: str, words: Ring, recipients: Sequence[int]) -> Sequence[Ring]:
        return session.announce(label, words, [words.shape] * session.parties, recipients)

    share = shares["outputs"]
    commitments = announce("commitment", _words(commitment(share.tobytes())), everyone)
    entry = record(result_hash([words.tobytes() for words in commitments]))

    predictions = Opened()
    for party, (name, output) in zip(plan.prediction_recipients, predictions_of(plan).items(), strict=True):
        if received := announce("predictions", shares[name], [plan.parties.index(party)]):
            predictions = decoded({name: output}, np.sum(received, axis=0))

    is_withheld = False
    if plan.job.gate:
        verdict_shares = session.announce("verdict", shares["verdict"], [(1,)] * session.parties, everyone)
        is_withheld = bool(np.sum(verdict_shares))
    if not plan.job.to_parties:
        return Released([share.tobytes()], [], predictions, is_withheld)

    receipt = (entry.line if entry else "").encode().ljust(_RECEIPT_BYTES)
    recipients = [plan.parties.index(name) for name in plan.job.to_parties]
    message = np.concatenate([_words(receipt), share])
    messages = [words.tobytes() for words in announce("release", message, recipients)]
    return Released(
        shares=[content[_RECEIPT_BYTES:] for content in messages],
        receipts=[content[:_RECEIPT_BYTES] for content in messages],
        predictions=predictions,
        is_withheld=is_withheld,
    )


def _words(data: bytes) -> Ring:
    return np.frombuffer(data, np.int64)
