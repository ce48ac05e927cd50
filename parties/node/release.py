"""The one path by which a result leaves its secret shares.

Before it, a job opens only noisy sums, the verdicts of the disclosure limits, a regression's stopping bits, which
contributors' uploads could be opened, and the public text of any fault in the rows of owners outside the core.
An endpoint that a job has opened answers its callers through `node.serving`, within the terms that the job names.
"""

import itertools
import json
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.members.entries import Entry
from mpc_service.contract.models.cards import Opened, Output, count_of, decoded
from mpc_service.contract.plan.endpoint import Endpoint
from mpc_service.contract.plan.outputs import SALT_BYTES, kept_of, predictions_of, verdict_of
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.receipts import commitment, result_hash
from mpc_service.contract.tasks.opening import outputs_of
from parties.engine.ring import Ring, blank
from parties.engine.session import Session
from parties.learning.local.progress import Shares

_RECEIPT_WORDS = 1024  # A receipt is padded to this, since every message's size must be known in advance.
_LISTED_BYTES = 2400  # For its outputs. The rest has room for the longest names of the most parties.
_COMMITMENT_WORDS = 4


class Released(NamedTuple):
    """What a node has after a release.

    A recipient has all the holders' shares and all the signers' receipts. Any other holder has its own share to pass
    on, or nothing.
    """

    shares: list[bytes]
    receipts: list[bytes]
    predictions: Opened
    is_withheld: bool = False


def layouts_of(plan: Plan) -> dict[str, dict[str, Output]]:
    """Lay out all that leaves the program.

    That is the result, a model that stays secret, the gate's verdict, an endpoint's shares, and each party's
    predictions.
    """
    layouts = {"outputs": outputs_of(plan), "kept": kept_of(plan), "verdict": verdict_of(plan)}
    if plan.job.serves:
        layouts["served"] = Endpoint(plan).served
    layouts |= {name: {name: output} for name, output in predictions_of(plan).items()}
    return {name: layout for name, layout in layouts.items() if layout}


def output_shares(session: Session, plan: Plan, words: dict[str, Ring]) -> Shares:
    """Return a holder's re-randomised shares of exactly what the plan names. Any other node has none.

    The result gets a salt for its commitment. A sharing of zero is added, so that the shares say nothing even to the
    dealer, who knows all the masks.
    """
    if not session.is_party:
        return {}
    shares = {}
    for name, layout in layouts_of(plan).items():
        if any(words[output].shape != layout[output].shape for output in layout):
            raise RuntimeError("the outputs are not those that the job releases")
        share = np.concatenate([words[output].reshape(-1) for output in layout])
        shares[name] = np.asarray(share + session.zero(share.shape))
    shares["outputs"] = np.concatenate([shares["outputs"], _words(os.urandom(SALT_BYTES))])
    return shares


def listed_outputs(plan: Plan) -> str:
    """Name the outputs with their shapes, as far as a receipt has room. The plan's hash fixes them all anyway."""
    items = [f"{name} {list(output.shape)}" for name, output in (outputs_of(plan) | predictions_of(plan)).items()]
    lengths = itertools.accumulate(len(json.dumps(item)) for item in items)  # The quotes stand in for a separator.
    listed = [item for item, length in zip(items, lengths, strict=True) if length <= _LISTED_BYTES]
    if len(listed) < len(items):
        listed.append(f"and {len(items) - len(listed)} more")
    return ", ".join(listed)


def recipient_ranks(plan: Plan) -> list[int]:
    """Give the ranks of the parties that get predictions or the result from the holders."""
    return [plan.topology.rank_of(name) for name in [*plan.prediction_recipients, *plan.job.to_parties]]


def hand_in_receipts(session: Session, own: Entry | None) -> dict[int, bytes]:
    """Send each input-only owner's receipt for what it gave to the leader, who gets them by rank."""
    topology = session.topology
    leader = topology.rank_of(topology.leader)
    padded = _padded(own)
    receipts = {}
    for rank in topology.input_only_ranks:
        receipts[rank] = session.pass_on("receipt", padded.view, padded.shape, rank, [leader]).tobytes()
    return receipts if session.is_leader else {}


def release(
    session: Session, plan: Plan, shares: Shares, record: Callable[[str], Entry | None], given: dict[int, bytes]
) -> Released:
    """Send the holders' shares to the recipients that the plan names, once `record` has logged the result's hash.

    The holders and a dealing owner call this, and so does an input-only owner that is a recipient. `given` is what
    `hand_in_receipts` gave.

    Each holder has stored its share before it commits to it. So if any gets past the commitments, all can repeat this
    after an interruption with the same bytes, and no second result is ever opened.
    """
    topology = plan.topology
    holders = [topology.rank_of(name) for name in topology.holders]
    leader = topology.rank_of(topology.leader)
    signing_core = [topology.rank_of(name) for name in topology.core if name in topology.signers]

    def announce(label: str, own: Ring | None, words: int, recipients: list[int]) -> list[Ring]:
        own = blank((words,)) if own is None else own
        return session.announce(label, own, [(words,)] * len(holders), recipients)

    share = shares.get("outputs")
    committed = None if share is None else _words(commitment(share.tobytes()))
    commitments = announce("commitment", committed, _COMMITMENT_WORDS, signing_core)
    receipt = _padded(record(result_hash([words.tobytes() for words in commitments])) if commitments else None)
    receipts = dict(given)
    if topology.dealer_is_owner:  # It has no share to hold back, so the holders wait for its receipt.
        dealer = topology.rank_of(required(topology.dealer))
        receipts[dealer] = session.pass_on("receipt", receipt.view, receipt.shape, dealer, holders).tobytes()
        session.end_round()

    predictions = Opened()
    for party, (name, output) in zip(plan.prediction_recipients, predictions_of(plan).items(), strict=True):
        if received := announce("predictions", shares.get(name), count_of({name: output}), [topology.rank_of(party)]):
            predictions = decoded({name: output}, np.sum(received, axis=0))

    is_withheld = False
    if plan.job.gate:
        is_withheld = bool(np.sum(announce("verdict", shares.get("verdict"), 1, holders)))
    if not plan.job.to_parties:
        return Released([] if share is None else [share.tobytes()], [], predictions, is_withheld)

    recipients = [topology.rank_of(name) for name in plan.job.to_parties]
    message = None if share is None else np.concatenate([receipt, share])
    share_words = count_of(outputs_of(plan)) + SALT_BYTES // 8
    messages = announce("release", message, _RECEIPT_WORDS + share_words, recipients)
    receipts |= {rank: words[:_RECEIPT_WORDS].tobytes() for rank, words in enumerate(messages)}
    signers = [topology.rank_of(name) for name in topology.signers]
    for rank in signers:
        if rank not in holders:  # The leader passes on the receipts of those who hold no shares.
            known = _words(receipts[rank]) if session.is_leader else receipt
            receipts[rank] = session.pass_on("receipt", known.view, receipt.shape, leader, recipients).tobytes()
    return Released(
        shares=[words[_RECEIPT_WORDS:].tobytes() for words in messages],
        receipts=[receipts[rank] for rank in signers] if messages else [],
        predictions=predictions,
        is_withheld=is_withheld,
    )


def _padded(receipt: Entry | None) -> Ring:
    return _words((receipt.line if receipt else "").encode().ljust(8 * _RECEIPT_WORDS))


def _words(data: bytes) -> Ring:
    return np.frombuffer(data, np.int64)
