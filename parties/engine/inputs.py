"""Input sharing, for an owner in any role. Every input comes with its opening, so no product has to open it again.

- A holder masks its rows from the stream that it shares with the dealer, and sends them to the other holders.
- The dealer inputs x as the opening 0 under the mask -x, which it deals. Each holder gets a uniform share.
- An input-only owner has sent its masked rows at the start. See `engine.deliveries`.
"""

import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from parties.engine.deliveries import Item
from parties.engine.private import Private
from parties.engine.ring import Ring, Shape, blank
from parties.engine.session import Session, combine
from parties.engine.shared import Shared


def share_rows(session: Session, private: Private, run: slice = slice(None)) -> Shared:
    """Secret-share a run of the owners' stacked rows. With n elements from each party:

    Cost: rounds=1, opened=8*n
    Cost with a dealing owner: rounds=1, total=3*8*n
    """
    return _shared(session, private, session.topology.owner_ranks, run)


def share_known(session: Session, rank: int, values: Ring) -> Shared:
    """Secret-share values that the member of the core with that rank knows. The other nodes pass only their shape.

    Cost: rounds=1, from_owner=8*n
    """
    private = Private("", (len(values),), values.shape[1:], values.__getitem__)
    return _shared(session, private, [rank], slice(None))


def share_sum(session: Session, private: Private) -> Shared:
    """Share the sum of the owners' arrays, of which each has one. A holder's own is its share, so it sends nothing.

    Cost: rounds=0
    Cost with a dealing owner: rounds=0, total=8*n
    """
    shape = private.row_shape
    row = slice(0, 1)
    terms = [np.zeros(shape, np.int64)]
    if session.rank in session.topology.owner_ranks and session.is_party:
        terms.append(_own(private, row).reshape(shape))
    if session.topology.dealer_is_owner:
        terms.append(session.deal(lambda: _own(private, row).reshape(shape), shape))
    for rank, item in delivered(session, private).items():
        terms.append(Shared.from_opening(session, *delivered_opening(session, rank, item, row)).share.reshape(shape))
    return Shared(session, blank(shape) if session.is_dealer else combine(terms))


def delivered(session: Session, private: Private, kind: Literal["rows", "permutation"] = "rows") -> dict[int, Item]:
    """Give by rank the parts of an array that input-only owners have, and make sure that they have arrived.

    Cost: rounds=0
    """
    topology = session.topology
    items = {
        rank: Item(kind=kind, name=private.name, shape=(count, *private.row_shape), is_late=private.known is not None)
        for rank, count in zip(topology.owner_ranks, private.counts, strict=True)
        if count and rank in topology.input_only_ranks
    }
    session.deliveries.need(items, private.known)
    return items


def delivered_opening(session: Session, rank: int, item: Item, run: slice) -> tuple[Ring, Ring]:
    """Give a run of an input-only owner's masked rows, and this node's part of their mask."""
    return session.deliveries.words(rank, item, run), combine(session.deliveries.mask_parts(rank, item, run))


def _shared(session: Session, private: Private, ranks: Sequence[int], run: slice) -> Shared:
    """`ranks` has the node that knows each of the stacked parts."""
    runs = dict(zip(ranks, runs_by_owner(private.counts, run), strict=True))
    openings = _from_holders(session, private, [runs.get(rank, slice(0, 0)) for rank in range(session.parties)])
    items = delivered(session, private) if max(ranks) > session.parties else {}
    for rank, own_run in runs.items():
        shape = _shape(private, own_run)
        if rank in openings or not shape[0]:
            continue
        if rank == session.parties:
            openings[rank] = blank(shape), _dealt_negative(session, private, own_run)
        else:
            openings[rank] = delivered_opening(session, rank, items[rank], own_run)

    nothing = blank((0, *private.row_shape))
    in_order = [(nothing, nothing), *(openings[rank] for rank in ranks if rank in openings)]
    mask = np.concatenate([mask for _, mask in in_order])
    masked = blank(mask.shape) if session.is_dealer else np.concatenate([masked for masked, _ in in_order])
    return Shared.from_opening(session, masked, mask)


def _from_holders(session: Session, private: Private, runs: list[slice]) -> dict[int, tuple[Ring, Ring]]:
    """Give the masked rows of each holder, and this node's part of their mask."""
    shapes = [_shape(private, run) for run in runs]
    if session.is_dealer:
        return {rank: (blank(shape), session.streams[rank].draw(shape)) for rank, shape in enumerate(shapes)}
    own_mask = session.mask(shapes[session.rank])
    heard = session.announce("input", _own(private, runs[session.rank]) + own_mask, shapes, range(session.parties))
    return {
        rank: (masked, own_mask if rank == session.rank else blank(masked.shape)) for rank, masked in enumerate(heard)
    }


def _dealt_negative(session: Session, private: Private, run: slice) -> Ring:
    return session.deal(lambda: np.negative(_own(private, run)), _shape(private, run))


def _own(private: Private, run: slice) -> Ring:
    shape = _shape(private, run)
    own = private.own(run) if shape[0] else blank(shape)
    if own.shape != shape:
        raise ValueError(f"an input has shape {own.shape} where {shape} was agreed")
    return own


def _shape(private: Private, run: slice) -> Shape:
    return run.stop - run.start, *private.row_shape


def runs_by_owner(counts: Sequence[int], run: slice) -> list[slice]:
    """Cut a run of the stacked rows into each owner's part of it, counted from that owner's first row."""
    start, stop, _ = run.indices(sum(counts))
    firsts = itertools.accumulate(counts, initial=0)
    return [
        slice(min(max(start - first, 0), count), min(max(stop - first, 0), count))
        for first, count in zip(firsts, counts, strict=False)
    ]
