"""An input-only owner's side of a job on shares. `engine.deliveries` is the core's side.

The owner answers whatever the leader asks of the job's rows. Whatever that is, the rows go under fresh masks, and a
permutation behind fresh factors, so no single member of the core learns anything from the answer.
"""

from collections.abc import Callable

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.job.matching import MatchKey
from parties.engine.deliveries import WANTED, Item
from parties.engine.links import bytes_of
from parties.engine.orders import remainder_of
from parties.engine.ring import Ring
from parties.engine.session import Session, combine
from parties.engine.tags import Identifiers

Answer = Callable[[str, tuple[float, ...] | None], Callable[[slice], Ring]]  # From a name and the known values.


def give(session: Session, answer: Answer, ids: Identifiers | None, match_keys: list[MatchKey]) -> None:
    """Send each array that the leader wants. If the job matches IDs, `ids` are those of this owner's slots.

    Cost with an input-only owner: rounds=0, total=asking+2*8*n
    """
    mesh = session.mesh
    items = WANTED.validate_json(bytes(mesh.receive(0, "wanted", None)))[session.rank]
    if len(set(items)) < len(items):  # The second would have the masks of the first.
        raise RuntimeError("the leader asks for one input twice")
    if any(item.kind == "tags" and item.match_key not in match_keys for item in items):
        raise RuntimeError("the leader asks for a match key that the job does not have")
    for item in sorted(items, key=lambda item: item.is_late):
        hidden: Callable[[slice], Ring]
        known = None
        if item.is_late:
            mesh.flush()
            known = tuple(np.frombuffer(mesh.receive(0, "known", None), np.float64).tolist())
        if item.kind == "tags":
            key = session.key_with(session.topology.rank_of(item.name))
            hidden = required(ids).tags(key, item.match_key).__getitem__
        else:
            hidden = _hidden(session, item, answer(item.name, known))
        for run in item.runs:
            words = hidden(run)
            if words.shape != (run.stop - run.start, *item.shape[1:]):
                raise ValueError(f"an input has shape {words.shape} where rows of {item.shape} were agreed")
            for rank in item.recipients(session.topology, session.rank):
                mesh.send(rank, item.kind, bytes_of(words))
    mesh.flush()


def _hidden(session: Session, item: Item, own: Callable[[slice], Ring]) -> Callable[[slice], Ring]:
    """Give the function from a run of rows to what is sent for them."""
    deliveries = session.deliveries
    if item.kind == "permutation":
        (count,) = item.shape
        factors = [stream.permutation(count) for stream in deliveries.streams(session.rank, item)]
        return remainder_of(own(slice(0, count)), factors).__getitem__
    return lambda run: combine([own(run), *deliveries.mask_parts(session.rank, item, run)])
