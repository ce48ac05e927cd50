"""Getting the parties' rows onto shares, and keeping them there."""

from collections.abc import Sequence

from parties.engine.arithmetic import share_rows
from parties.engine.fixed import Fixed
from parties.engine.ring import Array, Ring, encode
from parties.engine.storage import MaskedRows
from parties.tensor.context import SESSION
from parties.tensor.secret import SecretTensor


def pool_rows(own: Array, counts: Sequence[int], precision: int) -> SecretTensor:
    """Every party's private rows, `counts[rank]` from each, stacked in rank order. The dealer passes no rows."""
    return SecretTensor(Fixed(share_rows(SESSION.get(), encode(own, precision), counts), precision, precision))


class RowStore:
    """A secret matrix whose rows are ready to be multiplied whenever they are read."""

    def __init__(self, rows: int, width: int, precision: int) -> None:
        self.rows = rows
        self.width = width
        self.precision = precision
        self._masked = MaskedRows(SESSION.get(), rows, width)

    def append(self, block: SecretTensor) -> None:
        self._masked.append(block.number.at(self.precision).ring)

    def read(self, index: slice | Ring) -> SecretTensor:
        return SecretTensor(Fixed(self._masked.read(index), self.precision, self.precision))
