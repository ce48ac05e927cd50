"""Protocols on bits that are shared by XOR. The lowest bits of additive shares are such shares of the lowest bit."""

import numpy as np

from parties.engine.arithmetic import open_masked
from parties.engine.comparison import Bit, from_xor_shares
from parties.engine.ring import Array, blank, ceil_div
from parties.engine.session import Session
from parties.engine.shared import Shared

_FAN_IN = 9  # A gate's table has a bit for each pattern of its inputs.


def all_of(session: Session, shares: Array) -> Array:
    """Compute the AND along the last axis of bits that take a byte each.

    A gate's inputs are opened under a mask. The dealer deals a table with a 1 for the one pattern that then stands for
    all ones. Up to 9 inputs take one gate, and more take a tree of them. For n gates of 3 to 9 `inputs`:

    Cost: rounds=1, opened=2*n, dealt=2**inputs/8*n
    """
    while (count := shares.shape[-1]) > 1:
        gates = ceil_div(count, _FAN_IN)
        fan_in = ceil_div(count, gates)
        inputs = np.full((*shares.shape[:-1], gates * fan_in), session.is_leader, np.uint16)  # Ones pad the last gate.
        inputs[..., :count] = shares
        patterns = inputs.reshape(-1, fan_in) @ (1 << np.arange(fan_in, dtype=np.uint16))
        shares = _is_all_ones(session, patterns, fan_in).reshape(*shares.shape[:-1], gates)
    return shares[..., 0]


def _is_all_ones(session: Session, patterns: Array, fan_in: int) -> Array:
    all_ones = (1 << fan_in) - 1
    gates = np.arange(len(patterns))
    shape = (len(patterns), ceil_div(1 << fan_in, 8))
    mask = session.mask(patterns.shape, np.uint16, xor=True)

    def tables() -> Array:
        entries = ~mask & all_ones
        table = np.zeros(shape, np.uint8)
        table[gates, entries >> 3] = 1 << (entries & 7)
        return table

    table = session.deal(tables, shape, np.uint8, xor=True)
    if session.is_dealer:
        return blank(patterns.shape, np.uint8)
    (masked,) = session.open("gate", [patterns ^ mask], xor=True)
    entries = masked & all_ones
    return np.asarray((table[gates, entries >> 3] >> (entries & 7)) & 1, np.uint8)


class BitColumns:
    """A secret matrix of zeros and ones, packed so that each row can be read at a secret column for a few bits."""

    def __init__(self, matrix: Shared) -> None:
        """Keep the lowest bits of the matrix's opening. If it has one:

        Cost: rounds=0
        """
        (opening,) = open_masked(matrix)
        self._session = matrix.session
        self._rows = matrix.shape[0]
        self._mask = _packed_columns(opening.mask)
        self._masked = self._mask if matrix.session.is_dealer else _packed_columns(opening.masked)

    def read(self, selectors: Shared, members: Shared, dtype: type) -> Bit:
        """Give each row the XOR of the columns that its group selects, or 0 if it is in no group.

        Each group has a line of `selectors`, with a flag for each column, and a line of `members`, with one for each
        row. These are two Beaver multiplications modulo 2. With openings for both, n rows, and a result in 32 bits:

        Cost: rounds=2, opened=(groups+1)*n/8, dealt=(groups+1)*n/8+4*n
        """
        session = self._session
        selector, member = open_masked(selectors, members)
        shape = (selectors.shape[0], self._mask.shape[1])
        member_mask = _packed(member.mask)
        mask = session.mask(shape, np.uint8, xor=True)

        selected = session.deal(lambda: _summed(selector.mask, self._mask), shape, np.uint8, xor=True)
        own = session.deal(lambda: np.bitwise_xor.reduce(member_mask & mask), shape[1:], np.uint8, xor=True)
        if not session.is_dealer:
            selected = selected ^ _summed(selectors.share, self._masked) ^ _summed(selector.masked, self._mask)
            (masked,) = session.open("columns", [selected ^ mask], xor=True)
            own = own ^ np.bitwise_xor.reduce((_packed(member.masked) & selected) ^ (member_mask & masked))
        return from_xor_shares(session, own, (self._rows,), dtype)


def _packed(words: Array, axis: int = -1) -> Array:
    return np.packbits(words.astype(np.uint8) & 1, axis)


def _packed_columns(words: Array) -> Array:
    return np.ascontiguousarray(_packed(words, axis=0).T)


def _summed(selectors: Array, columns: Array) -> Array:
    """Multiply the lowest bits of the selectors by the packed columns, modulo 2."""
    return np.stack([np.bitwise_xor.reduce(columns[line & 1 == 1]) for line in selectors])
