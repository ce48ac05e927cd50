"""Inputs, products and truncation. All that these open is a value plus a mask that hides nothing else."""

from collections.abc import Sequence

import numpy as np

from parties.engine.ring import Array, Bilinear, Ring, blank, high_bits
from parties.engine.session import Session
from parties.engine.shared import Opening, Shared

_OFFSET_BITS = 62


def share_rows(session: Session, own: Ring, counts: Sequence[int]) -> Shared:
    """Stack the parties' private rows, `counts[rank]` from each, in rank order. The dealer passes no rows.

    An owner masks its rows from its own stream, so the result comes with its opening.

    Cost: rounds=1, opened=8*n, dealt=0
    """
    shapes = [(count, *own.shape[1:]) for count in counts]
    if session.is_dealer:
        mask = np.concatenate([stream.draw(shape) for stream, shape in zip(session.streams, shapes, strict=True)])
        return Shared.from_opening(session, blank(mask.shape), mask)
    if own.shape != shapes[session.rank]:
        raise ValueError(f"an input has shape {own.shape} where {shapes[session.rank]} was agreed")
    own_mask = session.mask(own.shape)
    masked = np.concatenate(session.announce("input", own + own_mask, shapes, range(session.parties)))
    mask = np.concatenate([own_mask if rank == session.rank else blank(shape) for rank, shape in enumerate(shapes)])
    return Shared.from_opening(session, masked, mask)


def open_masked(*values: Shared, bits: int = 64) -> list[Opening]:
    """The opening of each value. Those that have none over `bits` bits get one, together, and keep it.

    One that has an opening of its lower half, as truncation leaves, opens only the upper half of what that lacks.

    Cost: rounds=1, opened=(4 if is_half_open else 8)*n, dealt=0
    """
    session = values[0].session
    if pending := [value for value in dict.fromkeys(values) if not value.opened(bits)]:
        masks = [session.mask(value.shape, np.int32 if value.opened(32) else value.share.dtype) for value in pending]
        if session.is_dealer:
            opened = [blank(mask.shape, mask.dtype) for mask in masks]
        else:
            opened = session.open("mask", [np.add(_unopened(own), m) for own, m in zip(pending, masks, strict=True)])
        for value, masked, mask in zip(pending, opened, masks, strict=True):
            if lower := value.opened(32):
                masked = lower.masked if session.is_dealer else _raised(masked, lower.masked)
                mask = _raised(mask, lower.mask)
            value.opening = Opening(masked, mask)
    return [value.opening for value in values if value.opening]


def _unopened(value: Shared) -> Array:
    if not (lower := value.opened(32)):
        return value.share
    rest = np.asarray(np.add(value.share, lower.mask))
    if value.session.is_leader:
        rest -= lower.masked
    rest >>= 32
    return rest.astype(np.int32)


def _raised(upper: Array, lower: Ring) -> Ring:
    whole = np.asarray(np.left_shift(upper, 32, dtype=np.int64))
    whole += lower
    return whole


def multiply(left: Shared, right: Shared, product: Bilinear) -> Shared:
    """Beaver's product, exact modulo 2^64. An operand that has its opening costs nothing.

    With x = X - a and y = Y - b: xy = Xy - aY + ab, and the dealer deals ab.

    Cost: rounds=1, opened=8*(n_left+n_right), dealt=8*n
    """
    session = left.session
    shape = product.shape(left.shape, right.shape)
    first, second = open_masked(left, right)
    masks = session.deal(lambda: product.apply(first.mask, second.mask), shape)
    if session.is_dealer:
        return Shared(session, blank(shape))
    share = np.asarray(product.apply(first.masked, right.share))
    share -= product.apply(first.mask, second.masked)
    share += masks
    return Shared(session, share)


def truncate(*requests: tuple[Shared, int]) -> list[Shared]:
    """Divide each x, of magnitude below 2^62, by its 2^k, for k from 1 to 62. Unbiased, and less than one unit off.

    c = x + 2^62 + r is opened. As x + 2^62 has no top bit, the sum wrapped exactly if r has one and c has none.
    The wrap touches only the top k bits of the result, so what is left of c is an opening of the others.

    Cost: rounds=1, opened=8*n, dealt=(12 if k <= 32 else 16)*n
    """
    session = requests[0][0].session
    masks = [session.mask((value.share.size,)) for value, _ in requests]
    opened = [blank(mask.shape) for mask in masks]
    if not session.is_dealer:
        hidden = [mask + value.share.reshape(-1) for (value, _), mask in zip(requests, masks, strict=True)]
        opened = session.open("truncate", hidden)
    return [
        _shift(session, masked, mask, bits).rearrange(lambda flat, value=value: flat.reshape(value.shape))  # type: ignore[misc]
        for (value, bits), masked, mask in zip(requests, opened, masks, strict=True)
    ]


def _shift(session: Session, masked: Ring, mask: Ring, bits: int) -> Shared:
    high = session.deal(lambda: high_bits(mask, bits), mask.shape)
    top = session.deal(lambda: high_bits(mask, 63), mask.shape, np.int32 if bits <= 32 else np.int64)
    if session.is_dealer:
        return Shared(session, masked, Opening(masked, high, 64 - bits))
    masked += 1 << _OFFSET_BITS
    public = high_bits(masked, bits)
    public -= 1 << (_OFFSET_BITS - bits)
    share = np.left_shift(top * (masked >= 0), 64 - bits, dtype=np.int64)
    share -= high
    if session.is_leader:
        share += public
    return Shared(session, share, Opening(public, high, 64 - bits))
