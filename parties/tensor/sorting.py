"""Sorting secret rows, and sums over the runs of equal keys that sorting makes. None of this rounds anything."""

from collections.abc import Callable, Sequence

import numpy as np

from parties.engine import comparison
from parties.engine.fixed import Fixed
from parties.engine.shared import Shared
from parties.engine.sorting import Key, SecretOrder
from parties.tensor.buffers import linear
from parties.tensor.secret import SecretTensor


class Order:
    """The secret order of a stable sort. See `engine.sorting`."""

    def __init__(self, *keys: tuple[SecretTensor, int]) -> None:
        """Each key is a vector of whole numbers from 0, with the bits that they take. The first counts the most."""
        self._order = SecretOrder([Key(values.number.at(0).ring, bits) for values, bits in keys if bits])

    def sorted(self, rows: SecretTensor) -> SecretTensor:
        """Put rows that are in the keys' original order into the sorted one."""
        return _permuted(rows, self._order.apply)

    def unsorted(self, rows: SecretTensor) -> SecretTensor:
        """Put sorted rows back into the keys' original order."""
        return _permuted(rows, self._order.undo)


class Runs:
    """The runs of adjacent rows that end where a secret flag is set, as it must be in the last row.

    A table of runs has as many lines as there are rows: one for each run in turn, and then lines of zeros.
    """

    def __init__(self, is_end: SecretTensor) -> None:
        self._ends_first = Order((is_end.neg() + 1, 1))
        self.is_run = self._ends_first.sorted(is_end.at(0).unsqueeze(1)).masked()

    def last(self, rows: SecretTensor) -> SecretTensor:
        """Make the table of each run's last row."""
        return self.cleared(self._ends_first.sorted(rows))

    def totals(self, rows: SecretTensor) -> SecretTensor:
        """Make the table of the sums over each run's rows."""
        at_ends = self._ends_first.sorted(running_sums(rows))
        return self.cleared(linear(at_ends, lambda ring: np.diff(ring, axis=0, prepend=0)))

    def spread(self, table: SecretTensor) -> SecretTensor:
        """Give each row the line of its run."""
        falls = linear(table, lambda ring: -np.diff(ring, axis=0, append=0))
        return running_sums(self._ends_first.unsorted(falls), from_end=True)

    def cleared(self, table: SecretTensor) -> SecretTensor:
        """Set the lines after the last run to zero."""
        return table.mul(self.is_run, bound=1)


def running_sums(rows: SecretTensor, from_end: bool = False) -> SecretTensor:
    """Add to each row all the earlier ones, or all the later ones. On the way, the sums may pass any limit."""
    direction = -1 if from_end else 1
    return linear(SecretTensor(rows.number.settled()), lambda ring: ring[::direction].cumsum(0)[::direction])


def gaps_reach(ascending: SecretTensor, bits: int, gaps: Sequence[int]) -> SecretTensor:
    """Test whether each of some sorted whole numbers of that many bits is at least each gap below the next.

    The gaps run along the first dimension. The last number passes every test.
    """
    ring = ascending.number.at(0).ring
    past_the_end = Shared.public(ring.session, np.array([(1 << bits) + max(gaps)]))
    differences = Shared(ring.session, np.diff(ring.share, append=past_the_end.share))
    is_nearer = comparison.below(differences, np.array(gaps), bits + 2)
    return SecretTensor(Fixed((~is_nearer).value(), 0, 0))


def _permuted(rows: SecretTensor, permute: Callable[[Shared], Shared]) -> SecretTensor:
    number = rows.number.truncate_pending()
    return SecretTensor(number.with_ring(permute(number.ring)))
