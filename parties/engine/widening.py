"""Exact conversions from shares in a small ring to the ring of 64 bits. They are our own.

A secret must be below a quarter of its ring in magnitude. With that quarter added it has no top bit. So a sum of the
secret and a mask has wrapped exactly if the mask has a top bit and the sum has none, as in `arithmetic.truncate`.
"""

import numpy as np

from parties.engine.arithmetic import open_masked
from parties.engine.ring import Array, Ring, blank
from parties.engine.session import Session, combine
from parties.engine.shared import Shared

_OFFSET = 1 << 30


def widened(*words: Shared) -> list[Shared]:
    """Convert 32-bit words of magnitude below 2^30. They come with their opening.

    Cost: rounds=2, opened=(8+two/8)*n, dealt=(8-4*two)*n
    """
    if words[0].session.parties > 2:
        return _widened_among_many(words)
    wide = _lifted_between_two(words)
    open_masked(*wide)
    return wide


def lifted(words: Shared) -> Shared:
    """Convert words of 16 or 32 bits, without a message if they have their opening. The result has none.

    Cost: rounds=0, dealt=16*n
    """
    session = words.session
    mask = _mask_times(words, 1)
    if session.is_dealer:
        return Shared(session, blank(words.shape))
    return Shared(session, _masked(words) - mask if session.is_leader else -mask)


def times_narrow(words: Shared, factor: Shared) -> Shared:
    """Multiply words of 16 or 32 bits by a secret of 64, with a Beaver triple. If both have their opening:

    Cost: rounds=0, dealt=32*n
    """
    session = words.session
    _, opening = open_masked(words, factor)
    mask = _mask_times(words, 1)
    mask_product = _mask_times(words, opening.mask)
    if session.is_dealer:
        return Shared(session, blank(mask_product.shape))
    return Shared(session, _masked(words) * factor.share - opening.masked * mask + mask_product)


def _masked(words: Shared) -> Ring:
    """Give the opened words as integers, each of which is the secret plus what `_mask_times` shares."""
    (opening,) = open_masked(words)
    quarter = 1 << (8 * opening.masked.itemsize - 2)
    return np.subtract(_unsigned(opening.masked + quarter), quarter, dtype=np.int64)


def _mask_times(words: Shared, factor: Ring | int) -> Ring:
    """Share the dealer's factor times the words' mask, with the ring's size taken off that where the sum wrapped."""
    session = words.session
    (opening,) = open_masked(words)
    bits = 8 * opening.mask.itemsize
    shape = np.broadcast_shapes(words.shape, np.shape(factor))
    whole = session.deal(lambda: np.multiply(_unsigned(opening.mask), factor, dtype=np.int64), shape)
    top = session.deal(lambda: (opening.mask < 0) * np.left_shift(factor, bits), shape)
    if session.is_dealer:
        return whole
    return np.asarray(whole - top * (opening.masked + (1 << (bits - 2)) >= 0))


def _unsigned(words: Array) -> Array:
    return words.view(f"u{words.itemsize}")


def _lifted_between_two(words: tuple[Shared, ...]) -> list[Shared]:
    """Two shares of a secret without a top bit wrap exactly if either has one. That is t0 + t1 - t0 t1.

    Each party opens its top bit t under a bit b from its own stream, as e. The dealer deals b0 b1, and
    t0 t1 = e0 t1 + e1 (t0 - e0) + (1 - 2 e0) (1 - 2 e1) b0 b1. Only 32 bits of the wrap's shares matter.
    """
    session = words[0].session
    count = sum(value.share.size for value in words)
    masks: list[Array] = session.mask_parts(((count + 7) // 8,), np.uint8)
    both_masks = session.deal(lambda: np.unpackbits(np.bitwise_and(*masks), count=count), (count,), np.uint32)
    if session.is_dealer:
        return [Shared(session, blank(value.shape)) for value in words]

    shares = np.concatenate([value.share.reshape(-1) for value in words]).view(np.uint32)
    if session.is_leader:
        shares += _OFFSET
    tops = np.packbits(shares >= 1 << 31)
    own = tops ^ masks[0]
    (differing,) = session.open("wrap", [own], xor=True)
    theirs = own ^ differing

    def unpacked(bits: Array) -> Array:
        return np.unpackbits(bits, count=count).view(np.int8)

    own_term = unpacked(tops & ~theirs)
    if session.is_leader:
        own_term += unpacked(own & theirs)
    negated_wraps = both_masks.view(np.int32) * (1 - 2 * unpacked(differing))
    negated_wraps -= own_term
    wide = _join_halves(negated_wraps, shares)
    if session.is_leader:
        wide -= _OFFSET
    parts = np.split(wide, np.cumsum([value.share.size for value in words[:-1]]))
    return [Shared(session, part.reshape(value.shape)) for part, value in zip(parts, words, strict=True)]


def _widened_among_many(words: tuple[Shared, ...]) -> list[Shared]:
    """Open the words under a mask r, and then whether that wrapped, under the upper half of the result's mask.

    The dealer deals r's top bit, and what its shares carry.
    """
    session = words[0].session
    low_masks = [session.mask_parts(value.shape, np.uint32) for value in words]
    high_masks = [session.mask_parts(value.shape, np.uint32) for value in words]
    if session.is_dealer:
        return [_deal_widening(session, low, combine(high)) for low, high in zip(low_masks, high_masks, strict=True)]

    masked_shares = [np.add(value.share.view(np.uint32), low) for value, (low,) in zip(words, low_masks, strict=True)]
    lower_halves = session.open("words", masked_shares)

    masks = []
    masked_wraps = []
    for lower, (low,), (high,) in zip(lower_halves, low_masks, high_masks, strict=True):
        # A party never calls the first argument of `deal`.
        carries = session.deal(high.view, high.shape, np.uint32)
        masks.append(_join_halves(carries + high, low))
        top_bit = session.deal(high.view, high.shape, np.uint32)
        high += top_bit * (lower + _OFFSET < 1 << 31)
        masked_wraps.append(high)
    upper_halves = session.open("wrap", masked_wraps)

    results = []
    for upper, lower, mask in zip(upper_halves, lower_halves, masks, strict=True):
        borrow = lower + _OFFSET < _OFFSET  # Taking the offset off again borrows where adding it wrapped.
        results.append(Shared.from_opening(session, _join_halves(upper - borrow, lower), mask))
    return results


def _deal_widening(session: Session, low_parts: list[Array], high: Array) -> Shared:
    """Do the dealer's part of `widened`: deal the negated carries of the low mask's shares, and its top bit."""
    low = low_parts[0]
    carries = np.zeros_like(high)
    for part in low_parts[1:]:
        low = np.add(low, part)
        carries -= low < part
    session.deal(lambda: carries, low.shape, np.uint32)
    session.deal(lambda: low >> 31, low.shape, np.uint32)
    return Shared.from_opening(session, blank(low.shape), _join_halves(high, low))


def _join_halves(high: Array, low: Array) -> Ring:
    whole = np.left_shift(high, 32, dtype=np.int64)
    whole |= low
    return np.asarray(whole)
