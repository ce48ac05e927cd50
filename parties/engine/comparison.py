"""Secure comparison with public thresholds, and oblivious selection by its result.

The sign of X - r, for a public X and the dealer's r, follows from the borrows of that subtraction. For each 4-bit digit
the dealer shares a lookup table from which the parties read whether that digit generates a borrow, and whether it
propagates one. A borrow-lookahead tree of fan-in four joins the digits, or one gate if there are at most six. All that
is opened is masked: X, the tree's inputs and the answer.

The construction is our own. Its tree uses one-round multi-input AND gates, as in Patra, Schneider, Suresh and Yalame,
"ABY2.0: Improved Mixed-Protocol Secure Two-Party Computation" (USENIX Security 2021).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from parties.engine.arithmetic import open_masked
from parties.engine.ring import Array, Ring, Shape, blank, ceil_div
from parties.engine.session import Session
from parties.engine.shared import Shared

_FAN_IN = 4
_LARGEST_SINGLE_GROUP = 6  # Its table has 95 bits, where two levels would take 67 and another round.
# Bit v of the table for a digit r says whether v - r borrows. For the top digit it is the top bit of v - r:
_SIGN_TABLES = np.array([sum((((v - r) >> 3) & 1) << v for v in range(16)) for r in range(16)], np.uint16)


@dataclass(frozen=True, repr=False)
class Bit:
    """Secret bits, each a public bit XOR a random one that the dealer knows and the parties share in the ring."""

    session: Session
    public: Ring
    mask: Ring

    def rearrange(self, move: Callable[[Ring], Ring]) -> "Bit":
        """Index, transpose or reshape the bits."""
        return Bit(self.session, move(self.public), move(self.mask))

    def __invert__(self) -> "Bit":
        return Bit(self.session, self.public ^ 1, self.mask)

    def value(self) -> Shared:
        """Convert the bits to additive shares of 0 or 1, locally: e XOR b = e + (1 - 2e) b."""
        signed_mask = Shared(self.session, np.asarray(np.multiply(1 - 2 * self.public, self.mask)))
        return signed_mask + Shared.public(self.session, self.public)


def below(value: Shared, thresholds: Ring, width: int, dtype: type = np.int64) -> Bit:
    """Test whether value < t for each public threshold t. The thresholds run along a new first axis.

    The result is exact if abs(value - t) < 2^(width - 1). Its bits are shared in words of `dtype`. An opening that the
    value already has saves the first round. For width=44:

    Cost: rounds=4, opened=8*n+thresholds*(3*8+6+1)*n/8, dealt=2*11*n+thresholds*((3*30+10)/8+8)*n
    """
    packed = below_as_xor_shares(value, thresholds, width)
    return from_xor_shares(value.session, packed, (len(thresholds), *value.shape), dtype)


def below_as_xor_shares(value: Shared, thresholds: Ring, width: int) -> Array:
    """Compare as `below` does, and leave the results as XOR shares, flat and packed in bytes. For width=44:

    Cost: rounds=3, opened=8*n+thresholds*(3*8+6)*n/8, dealt=2*11*n+thresholds*(3*30+10)/8*n
    """
    session = value.session
    digits = ceil_div(width, 4)
    count = len(thresholds) * value.share.size
    (opening,) = open_masked(value, bits=width)

    def borrow_tables() -> Array:
        mask_digits = _digits(opening.mask.reshape(-1), width)
        tables = (np.uint16(1) << mask_digits) - np.uint16(1)
        tables[-1] = _SIGN_TABLES[mask_digits[-1]]
        return tables

    table = session.deal(borrow_tables, (digits, value.share.size), np.uint16, xor=True)
    if session.is_dealer:
        generates = propagates = np.zeros((digits, ceil_div(count, 8)), np.uint8)
    else:
        column = thresholds.astype(value.share.dtype)[:, None]
        public_digits = _digits(opening.masked.reshape(1, -1) - column, width)
        generates, propagates = _look_up(session, table, public_digits)
    while len(generates) > 1:
        generates, propagates = _join(session, generates, propagates)
    return np.asarray(generates[0])


def from_xor_shares(session: Session, packed: Array, shape: Shape, dtype: type) -> Bit:
    """Open packed bits under random ones that are shared both by XOR and in words of `dtype`. For 64-bit words:

    Cost: rounds=1, opened=n/8, dealt=8*n
    """
    count = math.prod(shape)
    packed_mask = session.mask(packed.shape, np.uint8, xor=True)
    mask = session.deal(lambda: _unpack(packed_mask, count, dtype).reshape(shape), shape, dtype)
    if session.is_dealer:
        return Bit(session, blank(shape, dtype), mask)
    (masked,) = session.open("bit", [packed ^ packed_mask], xor=True)
    return Bit(session, _unpack(masked, count, dtype).reshape(shape), mask)


def select(bit: Bit, value: Shared) -> Shared:
    """Keep the value where the bit is set, and give exactly 0 elsewhere. A bit can be used any number of times.

    With the bit e XOR b and the value X - r, the dealer deals br. Then b(X - r), or its complement, is local.
    The bit and the value must have words of one size.

    Cost: rounds=1, opened=8*n, dealt=8*n
    """
    session = value.session
    shape = np.broadcast_shapes(bit.mask.shape, value.shape)
    (opening,) = open_masked(value)
    mask_product = session.deal(lambda: np.multiply(bit.mask, opening.mask), shape, value.share.dtype)
    if session.is_dealer:
        return Shared(session, blank(shape, mask_product.dtype))
    # With k = bx, the result is k + e (x - 2k).
    kept = np.subtract(np.multiply(bit.mask, opening.masked), mask_product)
    correction = bit.public * np.subtract(value.share, np.add(kept, kept))
    return Shared(session, np.asarray(np.add(kept, correction)))


def _digits(values: Ring, width: int) -> Array:
    """Split the lowest `width` bits into 4-bit digits, along a new first axis. Zeros pad the lowest from below."""
    count = ceil_div(width, 4)
    padding = 4 * count - width
    if padding:
        values = values << padding
    octets = np.ascontiguousarray(values).view(np.uint8).reshape(*values.shape, values.itemsize)
    octets = np.ascontiguousarray(np.moveaxis(octets[..., : ceil_div(count, 2)], -1, 0))
    digits = np.empty((2 * len(octets), *values.shape), np.uint8)
    np.bitwise_and(octets, 15, out=digits[0::2])
    np.right_shift(octets, 4, out=digits[1::2])
    return digits[:count]


def _look_up(session: Session, table: Array, digits: Array) -> tuple[Array, Array]:
    """Read XOR shares of each digit's generate and propagate bits, packed in bytes.

    An incoming borrow reads one entry lower in the table. The digit propagates it if that flips the answer.
    """
    with_borrow = table << np.uint16(1)
    with_borrow[:-1] |= np.uint16(session.is_leader)
    with_borrow[-1] |= table[-1] >> np.uint16(15)
    entry = np.uint16(1) << digits

    def read(source: Array) -> Array:
        bits = (source[:, None] & entry) != 0
        return np.packbits(bits.reshape(len(table), -1), axis=1)

    return read(table), read(table ^ with_borrow)


def _join(session: Session, generates: Array, propagates: Array) -> tuple[Array, Array]:
    """Evaluate one level of the tree, in one round.

    Each group of four digits generates g3 + p3(g2 + p2(g1 + p1 g0)) and propagates p3 p2 p1 p0.
    """
    count = len(generates)
    fan_in = count if count <= _LARGEST_SINGLE_GROUP else _FAN_IN
    groups = ceil_div(count, fan_in)
    inputs: Array = np.zeros((2, groups * fan_in, generates.shape[1]), np.uint8)
    inputs[1] = _share_of_ones(session)  # A digit that pads the last group propagates every borrow.
    inputs[0, :count] = generates
    inputs[1, :count] = propagates
    inputs = inputs.reshape(2, groups, fan_in, -1).swapaxes(1, 2)
    masks = session.mask(inputs.shape, np.uint8, xor=True)
    public = masks if session.is_dealer else session.open("borrow", [inputs ^ masks], xor=True)[0]
    outputs = 2 if groups > 1 else 1  # The last level needs no propagate bit.
    joined = _horner(session, public[:outputs, 0], masks[:outputs, 0], public[:, 1:], masks[:, 1:])
    return joined[0], joined[-1]


def _horner(session: Session, firsts: Array, first_masks: Array, later: Array, later_masks: Array) -> Array:
    """Compute shares of ((g0 p1 + g1) p2 + g2)... and, if `firsts` has p0 besides g0, of p0 p1 p2...

    `later` has the g and the p of the other digits. Each bit is a public bit plus a mask. The dealer deals a table of
    the masks' products, which doubles with each p. The parties fold it in half for each, which multiplies its entries
    by that p.
    """
    initial_size = 1 + len(firsts)  # The constant 1, and the first digit's masks.
    steps = later.shape[1]
    final_size = ((initial_size + 1) << steps) - 1
    table = np.empty((final_size, *firsts.shape[1:]), np.uint8)

    def mask_products() -> Array:
        table[0] = 255
        table[1:initial_size] = first_masks
        size = initial_size
        for generate_mask, propagate_mask in zip(*later_masks, strict=True):
            np.bitwise_and(table[:size], propagate_mask, out=table[size : 2 * size])
            table[2 * size] = generate_mask
            size = 2 * size + 1
        return table[1:]

    dealt = session.deal(mask_products, table[1:].shape, np.uint8, xor=True)
    if session.is_dealer:
        return firsts
    table[0] = _share_of_ones(session)
    table[1:] = dealt
    generated_later = np.zeros_like(firsts[0])
    for generate, propagate in zip(later[0, ::-1], later[1, ::-1], strict=True):
        size = len(table) // 2
        generated_later ^= table[-1] ^ (generate & table[0])
        table = (table[:size] & propagate) ^ table[size:-1]
    shares: Array = table[1:] ^ (firsts & table[0])
    shares[0] ^= generated_later
    return shares


def _share_of_ones(session: Session) -> int:
    """Return this node's XOR share of a byte whose bits are all set."""
    return 255 if session.is_leader else 0


def _unpack(packed: Array, count: int, dtype: type) -> Array:
    return np.unpackbits(packed, count=count).astype(dtype)
