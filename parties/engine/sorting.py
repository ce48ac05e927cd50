"""A stable radix sort on shares, whose rounds do not depend on the number of rows.

It follows Asharov, Hamada, Ikarashi, Kikuchi, Nof, Pinkas, Takahashi and Tomida, "Efficient Secure Three-Party Sorting
with Applications to Data Analysis and Heavy Hitters" (CCS 2022). For each digit, from the lowest, running counts give
every row's destination. The rows are shuffled, and then their destinations are opened. Destinations are always a
permutation, whatever words the keys hold, so under a fresh shuffle they are a uniform one and tell nothing.

Reading the digits off additive shares, with no conversion to bits, is our own. Once the lower digits have been taken
off a key they are zero, so the next digit of key + mask is the sum of the key's and the mask's, with no carry.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parties.engine.arithmetic import open_masked
from parties.engine.permutation import Shuffle
from parties.engine.ring import Array, Ring, blank
from parties.engine.session import Session
from parties.engine.shared import Shared

_DIGIT_BITS = 2  # A wider digit saves rounds, and costs more traffic for each bit.


class Key(NamedTuple):
    """A secret vector of whole numbers. Only their lowest `bits` bits count."""

    values: Shared
    bits: int


class SecretOrder:
    """The permutation that sorts some keys. No node knows it, and it can be applied any number of times."""

    def __init__(self, keys: Sequence[Key]) -> None:
        """Sort by the first key, and by each later one among equals. Rows that are equal in all keep their order.

        For one key of 2 * `digits` bits, up to 32:

        Cost: rounds=(3+parties)*digits+1+parties, total=4*((5*pairs+6*parties+1)*digits+pairs+2*parties-1)*n
        """
        session = keys[0].values.session
        (count,) = keys[0].values.shape
        dtype = np.int32 if max(key.bits for key in keys) <= 32 else np.int64
        sources = Shared.public(session, np.arange(count))
        columns = [sources.share, *(key.values.share for key in keys)]
        table = np.column_stack(columns).astype(dtype)
        for key in reversed(keys):
            digits = [(shift, min(_DIGIT_BITS, key.bits - shift)) for shift in range(0, key.bits, _DIGIT_BITS)]
            for shift, bits in session.alike(digits, lambda digit: digit[1]):
                table = _sorted_by_digit(session, table, shift, bits)
            table = table[:, :-1]

        self._shuffle = Shuffle.draw(session, count)
        shuffled_sources = self._shuffle.apply(Shared(session, table[:, 0].astype(np.int32)))
        self._places = _opened_inverse(shuffled_sources)  # Where each original row is, among the shuffled sorted rows.

    def apply(self, rows: Shared) -> Shared:
        """Put rows that are in the keys' original order into the sorted one.

        Cost: rounds=parties, total=8*(2*parties-1)*n
        """
        session = rows.session
        if not session.is_dealer:
            shuffled = np.empty_like(rows.share)
            shuffled[self._places] = rows.share
            rows = Shared(session, shuffled)
        return self._shuffle.undo(rows)

    def undo(self, rows: Shared) -> Shared:
        """Put sorted rows back into the keys' original order.

        Cost: rounds=parties, total=8*(2*parties-1)*n
        """
        shuffled = self._shuffle.apply(rows)
        return shuffled if rows.session.is_dealer else shuffled.linear(lambda share: share[self._places])


def _sorted_by_digit(session: Session, table: Array, shift: int, bits: int) -> Array:
    """Sort shares of a table by one digit of its last column, whose lower digits are zero, and take that digit off."""
    count = len(table)
    radix = 1 << bits
    (key,) = open_masked(Shared(session, table[:, -1]))
    others = np.arange(1, radix, dtype=table.dtype)

    # The dealer one-hot encodes its mask's digit. The indicator of 0 follows from the others.
    def mask_indicators() -> Array:
        return np.asarray(((key.mask >> shift) & (radix - 1))[:, None] == others, table.dtype)

    indicators = session.deal(mask_indicators, (count, radix - 1), table.dtype)
    candidates = blank((count, radix), np.int32)
    if not session.is_dealer:
        # The key's digit is the public one less the mask's. That relation is its own inverse.
        rotation = ((key.masked[:, None] >> shift) - np.arange(radix)) & (radix - 1)
        by_mask = np.column_stack([int(session.is_leader) - indicators.sum(1, dtype=table.dtype), indicators])
        by_digit = np.take_along_axis(by_mask, rotation, 1)
        table[:, -1] -= (by_digit[:, 1:] @ others) << shift
        # A row with some digit goes after all rows with lower digits, and after the earlier rows with the same.
        running = by_digit.T.cumsum(dtype=np.int32).reshape(radix, count).T
        candidates = np.take_along_axis(running, rotation, 1)

    destinations = _chosen(session, candidates, indicators.astype(np.int32))
    shuffled = Shuffle.draw(session, count).apply(Shared(session, np.column_stack([destinations, table]))).share
    order = _opened_inverse(Shared(session, shuffled[:, 0].astype(np.int32)))
    return shuffled[:, 1:] if session.is_dealer else shuffled[order, 1:]


def _chosen(session: Session, candidates: Array, indicators: Array) -> Array:
    """Give shares of one candidate from each row: the first, unless the dealer's indicators pick a later one."""
    (gaps,) = open_masked(Shared(session, candidates[:, 1:] - candidates[:, :1]))
    chosen_mask = session.deal(lambda: np.einsum("ij,ij->i", indicators, gaps.mask), (len(candidates),), np.int32)
    return np.asarray(candidates[:, 0] + np.einsum("ij,ij->i", indicators, gaps.masked) - chosen_mask)


def _opened_inverse(shuffled: Shared) -> Ring:
    """Open a freshly shuffled permutation, and invert it. The dealer knows the shuffle, so it must not hear this."""
    session = shuffled.session
    if session.is_dealer:
        return blank(shuffled.shape)
    (permutation,) = session.open("order", [shuffled.share])
    return np.argsort(permutation)
