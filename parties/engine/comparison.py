"""Comparison with public thresholds, and the product of its bits with a value.

The sign of X - r, for a public X and the dealer's r, is a subtraction's last borrow. For each 4-bit digit the dealer
shares a table from which the parties read whether that digit makes a borrow, and whether it passes one on. A tree of
fan-in four joins the digits. All that is opened is masked: X, the tree's inputs and the answer.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from parties.engine.arithmetic import open_masked
from parties.engine.ring import Array, Ring, blank
from parties.engine.session import Session
from parties.engine.shared import Shared

_FAN_IN = 4
# Bit v of the table for a digit r says whether v - r borrows. For the top digit it is the top bit of v - r:
_SIGNS = np.array([sum(((v - r) >> 3 & 1) << v for v in range(16)) for r in range(16)], np.uint16)


@dataclass(frozen=True, repr=False)
class Bit:
    """Secret bits, each a public bit XOR a random one that the dealer knows and the parties share in the ring."""

    session: Session
    public: Ring
    mask: Ring

    def rearrange(self, move: Callable[[Ring], Ring]) -> "Bit":
        return Bit(self.session, move(self.public), move(self.mask))

    def __invert__(self) -> "Bit":
        return Bit(self.session, self.public ^ 1, self.mask)

    def value(self) -> Shared:
        """The bits as integers, at no cost."""
        flipped = Shared(self.session, np.asarray(np.multiply(1 - 2 * self.public, self.mask)))
        return flipped + Shared.public(self.session, self.public)


def below(value: Shared, thresholds: Ring, width: int, dtype: type = np.int64) -> Bit:
    """Whether value < t for each of the thresholds, along a new first axis. Exact if abs(value - t) < 2^(width - 1).

    The bits are shared in words of `dtype`.
    An opening that the value already has saves the first round. For one threshold, n a multiple of 8 and width=44:

    Cost: rounds=4, opened=8*n+(3*8+6+1)*n//8, dealt=2*11*n+(3*30+10)*n//8+8*n
    """
    session = value.session
    digits = -(-width // 4)
    (opening,) = open_masked(value, bits=width)
    count = len(thresholds) * value.share.size

    def tables() -> Array:
        mask_digits = _digits(opening.mask.reshape(-1), width)
        made = (np.uint16(1) << mask_digits) - np.uint16(1)
        made[-1] = _SIGNS[mask_digits[-1]]
        return made

    table = session.deal(tables, (digits, value.share.size), np.uint16, xor=True)
    if session.is_dealer:
        makes = passes = np.zeros((digits, -(-count // 8)), np.uint8)
    else:
        public = _digits(opening.masked.reshape(1, -1) - thresholds.astype(value.share.dtype)[:, None], width)
        makes, passes = _look_up(session, table, public)
    while len(makes) > 1:
        makes, passes = _join(session, makes, passes)

    packed_mask = session.mask(makes[0].shape, np.uint8, xor=True)
    shape = (len(thresholds), *value.shape)
    mask = session.deal(lambda: _unpack(packed_mask, count, dtype).reshape(shape), shape, dtype)
    if session.is_dealer:
        return Bit(session, blank(shape, dtype), mask)
    (packed,) = session.open("bit", [makes[0] ^ packed_mask], xor=True)
    return Bit(session, _unpack(packed, count, dtype).reshape(shape), mask)


def select(bit: Bit, value: Shared) -> Shared:
    """The value where the bit is set, and exactly 0 elsewhere. A bit can be used any number of times.

    With the bit e XOR b and the value X - r, the dealer deals br, and b(X - r) or its complement is local.
    The bit and the value have words of one size.

    Cost: rounds=1, opened=8*n, dealt=8*n
    """
    session = value.session
    shape = np.broadcast_shapes(bit.mask.shape, value.shape)
    (opening,) = open_masked(value)
    masks = session.deal(lambda: np.multiply(bit.mask, opening.mask), shape, value.share.dtype)
    if session.is_dealer:
        return Shared(session, blank(shape, masks.dtype))
    kept = np.subtract(np.multiply(bit.mask, opening.masked), masks)
    return Shared(session, np.asarray(np.add(kept, bit.public * np.subtract(value.share, np.add(kept, kept)))))


def _digits(values: Ring, width: int) -> Array:
    """The lowest `width` bits as 4-bit digits, along a new first axis. Zeros fill the lowest digit from below."""
    count, values = -(-width // 4), values << -width % 4 if width % 4 else values
    octets = np.ascontiguousarray(values).view(np.uint8).reshape(*values.shape, values.itemsize)
    octets = np.ascontiguousarray(np.moveaxis(octets[..., : (count + 1) // 2], -1, 0))
    digits = np.empty((2 * len(octets), *values.shape), np.uint8)
    np.bitwise_and(octets, 15, out=digits[0::2])
    np.right_shift(octets, 4, out=digits[1::2])
    return digits[:count]


def _look_up(session: Session, table: Array, digits: Array) -> tuple[Array, Array]:
    """Shares of each digit's answer, and of whether an incoming borrow, which reads one entry lower, would flip it."""
    lower = table << np.uint16(1)
    lower[:-1] |= np.uint16(session.is_leader)
    lower[-1] |= table[-1] >> np.uint16(15)
    entry = np.uint16(1) << digits
    makes, passes = (
        np.packbits(((source[:, None] & entry) != 0).reshape(len(table), -1), axis=1)
        for source in (table, table ^ lower)
    )
    return makes, passes


def _join(session: Session, makes: Array, passes: Array) -> tuple[Array, Array]:
    """One level of the tree, in one round: m3 + p3(m2 + p2(m1 + p1 m0)) and p3 p2 p1 p0 for each group of digits."""
    fan = min(_FAN_IN, len(makes))
    groups = -(-len(makes) // fan)
    inputs: Array = np.zeros((2, groups * fan, makes.shape[1]), np.uint8)
    inputs[1] = 255 * session.is_leader  # A digit that pads the last group passes every borrow on.
    inputs[0, : len(makes)], inputs[1, : len(makes)] = makes, passes
    inputs = inputs.reshape(2, groups, fan, -1).swapaxes(1, 2)
    masks = session.mask(inputs.shape, np.uint8, xor=True)
    public = masks if session.is_dealer else session.open("borrow", [inputs ^ masks], xor=True)[0]
    rows = 2 if groups > 1 else 1  # The last level needs no product of the p.
    joined = _horner(session, public[:rows, 0], masks[:rows, 0], public[:, 1:], masks[:, 1:])
    return joined[0], joined[-1]


def _horner(session: Session, firsts: Array, first_masks: Array, later: Array, later_masks: Array) -> Array:
    """Shares of ((a0 p1 + m1) p2 + m2)... for the first a0, and of a0 p1 p2... for a second. `later` has m and p.

    Each bit is a public bit plus a mask. The dealer deals a table of the masks' products, which doubles with each p.
    The parties fold it in half for each, which multiplies its entries by that p.
    """
    starts, steps = 1 + len(firsts), later.shape[1]
    table = np.empty(((starts + 1 << steps) - 1, *firsts.shape[1:]), np.uint8)

    def products() -> Array:
        table[0], table[1:starts], size = 255, first_masks, starts
        for addend, factor in zip(*later_masks, strict=True):
            np.bitwise_and(table[:size], factor, out=table[size : 2 * size])
            table[2 * size], size = addend, 2 * size + 1
        return table[1:]

    dealt = session.deal(products, table[1:].shape, np.uint8, xor=True)
    if session.is_dealer:
        return firsts
    table[0], table[1:] = 255 * session.is_leader, dealt
    added = np.zeros_like(firsts[0])
    for addend, factor in zip(later[0, ::-1], later[1, ::-1], strict=True):
        size = len(table) // 2
        added ^= table[-1] ^ addend & table[0]
        table = table[:size] & factor ^ table[size:-1]
    shares: Array = table[1:] ^ firsts & table[0]
    shares[0] ^= added
    return shares


def _unpack(packed: Array, count: int, dtype: type) -> Array:
    return np.unpackbits(packed, count=count).astype(dtype)
