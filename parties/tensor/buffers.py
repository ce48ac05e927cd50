"""Secret matrices that are filled, permuted and read in pieces, and operations on several tensors at once."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parties.engine import ordering
from parties.engine.arithmetic import multiply, open_masked
from parties.engine.bilinear import ELEMENTWISE
from parties.engine.bounding import bounded
from parties.engine.fixed import Fixed
from parties.engine.permutation import PrivatePermutation
from parties.engine.private import Private
from parties.engine.ring import Array, Ring, blank
from parties.engine.shared import Shared
from parties.engine.stays_behind import StaysBehind
from parties.tensor.context import SESSION
from parties.tensor.secret import SecretTensor

WORD_PRECISION = 32


class SecretBuffer(StaysBehind):
    """A writable secret matrix. It keeps shares with no opening, so a cell may be written again."""

    def __init__(self, rows: int, width: int, precision: int) -> None:
        self.rows = rows
        self.width = width
        self.precision = precision
        self._session = SESSION.get()
        self._share = blank((rows, width)) if self._session.is_dealer else np.zeros((rows, width), np.int64)

    def __setitem__(self, key: Any, block: SecretTensor) -> None:
        ring = block.number.at(self.precision).ring
        if not self._session.is_dealer:
            self._share[key] = ring.share

    def __getitem__(self, key: Any) -> SecretTensor:
        return from_words(Shared(self._session, self._share[key]), self.precision)


def private_permutation(private: Private) -> Callable[[SecretTensor], SecretTensor]:
    """Return a function that permutes secret rows by an order that one owner has, and no other node learns."""
    order = PrivatePermutation.of_owner(SESSION.get(), private)
    return lambda rows: moved(rows, order.apply)


def linear(tensor: SecretTensor, function: Callable[[Ring], Ring]) -> SecretTensor:
    """Apply a function that only adds and subtracts elements. On the way, its sums may pass the limit on magnitudes."""
    return SecretTensor(tensor.number.linear(function))


def padded(tensor: SecretTensor, around: list[tuple[int, int]]) -> SecretTensor:
    """Pad with that many zeros before and after, in each dimension."""
    return linear(tensor, lambda ring: np.pad(ring, around))


def kept_where(flags: SecretTensor, tensors: Sequence[SecretTensor]) -> list[SecretTensor]:
    """Keep each tensor whose secret flag is 1, and zero the others. All take one round, and nothing is rounded."""
    numbers = [tensor.number for tensor in tensors]
    gates = flags.at(0).number.ring
    open_masked(gates, *(number.ring for number in numbers))
    kept = []
    for place, number in enumerate(numbers):
        gate = gates.rearrange(operator.itemgetter(place))
        kept.append(SecretTensor(number.with_ring(multiply(gate, number.ring, ELEMENTWISE))))
    return kept


def each_positive(tensors: Sequence[SecretTensor]) -> list[SecretTensor]:
    """Test whether each value of each tensor is above 0, in the rounds of one comparison."""
    flags = SecretTensor.cat([tensor.reshape(-1) for tensor in tensors]).gt(0)
    results = []
    start = 0
    for tensor in tensors:
        end = start + tensor.nelement()
        results.append(flags[start:end].reshape(tuple(tensor.shape)))
        start = end
    return results


def reaches(values: SecretTensor, thresholds: Array) -> SecretTensor:
    """Test whether each value of a vector is at least each public threshold. Those run along a second dimension."""
    return SecretTensor(ordering.as_number(~ordering.below(values.number, thresholds), 0)).t()


def from_untrusted_shares(share: Ring, top: int) -> tuple[SecretTensor, SecretTensor, SecretTensor]:
    """Turn a contributor's untrusted shares into values in range, with flags for being present and being clamped.

    A value is its word over 2^WORD_PRECISION. See `engine.bounding`.
    """
    value, present, clamped = bounded(Shared(SESSION.get(), share), top)
    return from_words(value, WORD_PRECISION), from_words(present, 0), from_words(clamped, 0)


def moved(tensor: SecretTensor, move: Callable[[Shared], Shared]) -> SecretTensor:
    """Apply a protocol that only moves rows."""
    number = tensor.number.settled()
    return from_words(move(number.ring), number.precision)


def from_words(ring: Shared, precision: int) -> SecretTensor:
    """Make the tensor that shared words stand for, if they have that many fractional bits."""
    return SecretTensor(Fixed(ring, precision, precision))
