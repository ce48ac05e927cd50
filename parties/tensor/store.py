"""Getting the parties' rows onto shares, and keeping shares."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from parties.engine.arithmetic import share_rows
from parties.engine.fixed import Fixed
from parties.engine.ring import Array, Ring, blank, encode
from parties.engine.shared import Shared
from parties.engine.storage import MaskedRows
from parties.tensor.context import SESSION
from parties.tensor.secret import SecretTensor


def pool_rows(own: Array, counts: Sequence[int], precision: int) -> SecretTensor:
    """Every party's private rows, `counts[rank]` from each, stacked in rank order. The dealer passes no rows."""
    return SecretTensor(Fixed(share_rows(SESSION.get(), encode(own, precision), counts), precision, precision))


def one_each(own: Array, precision: int) -> SecretTensor:
    """Every party's private array, stacked in rank order. The dealer passes only the shape."""
    session = SESSION.get()
    return pool_rows(own[None][: not session.is_dealer], [1] * session.parties, precision)


def summed(own: Ring, precision: int) -> SecretTensor:
    """The sum of the parties' private words. Each party's own are its share, so nothing is sent."""
    session = SESSION.get()
    return SecretTensor(Fixed(Shared(session, blank(own.shape) if session.is_dealer else own), precision, precision))


def known(values: Array, precision: int) -> SecretTensor:
    """Values that every party has and the dealer lacks. Unlike with a public constant, no cost depends on them."""
    return SecretTensor(Fixed(Shared.public(SESSION.get(), encode(values, precision)), precision, precision))


def times_known(tensor: SecretTensor, factor: float, bits: int) -> SecretTensor:
    """The product with such a value, taken to `bits` fractional bits."""
    number, whole = tensor.number, encode(factor, bits)
    return SecretTensor(replace(number.linear(lambda share: share * whole), scale=number.scale + bits))


def share_of(tensor: SecretTensor) -> Ring:
    """This node's share of a settled tensor, with its precision in front."""
    return np.concatenate([[tensor.number.precision], tensor.number.ring.share.reshape(-1)])


def restore_share(tensor: SecretTensor, saved: Ring | None) -> None:
    """Put back what `share_of` gave. No opening comes with it, so the value's next use masks it afresh."""
    session, shape, precision = SESSION.get(), tensor.number.shape, tensor.number.precision
    if session.is_dealer:
        share = blank(shape)
    elif saved is not None and saved[0] == precision:
        share = saved[1:].reshape(shape)
    else:
        raise ValueError("the checkpoint does not fit the job")
    tensor.number = Fixed(Shared(session, share), precision, precision)


class RowStore:
    """A secret matrix whose rows are ready to be multiplied whenever they are read."""

    def __init__(self, rows: int, width: int, precision: int) -> None:
        self.rows = rows
        self.width = width
        self.precision = precision
        self._masked = MaskedRows(SESSION.get(), rows, width)

    def append(self, block: SecretTensor) -> None:
        self._masked.append(block.number.at(self.precision).ring)

    def weighted_sums(self, first: int, weights: SecretTensor) -> SecretTensor:
        """See `engine.storage`."""
        number = weights.number.settled()
        sums = self._masked.weighted_sums(first, number.ring)
        return SecretTensor(Fixed(sums, number.scale + self.precision, max(number.precision, self.precision)))

    def read(self, index: slice | Ring) -> SecretTensor:
        return SecretTensor(Fixed(self._masked.read(index), self.precision, self.precision))
