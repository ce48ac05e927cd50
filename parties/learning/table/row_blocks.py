"""The owners' rows in blocks, so that a pass over any number of them holds the secret vectors of only one block."""

from collections.abc import Iterator
from typing import NamedTuple

from parties.learning.table.factored_rows import FactoredRows
from parties.tensor import OwnedRowStore, SecretTensor


class RowBlock(NamedTuple):
    """A run of the owners' slots, with all that a pass needs of them. It can be sent to a worker.

    Attributes:
        bases: Their masked rows, each in its owner's basis.
        is_row: A column with 1 for each row, and 0 for padding.
        label: The label's columns, unless it is a number.
        size: The power of two that sums over all the rows are divided by.
    """

    bases: OwnedRowStore
    is_row: SecretTensor
    label: SecretTensor
    size: int


def row_blocks(rows: FactoredRows, bases: OwnedRowStore) -> Iterator[RowBlock]:
    """Yield the blocks one at a time. Their results must be summed, since a dry run skips most of them."""
    for run, flags_and_label in rows.labelled_runs():
        yield RowBlock(bases.part(run), flags_and_label[:, :1], flags_and_label[:, 1:], rows.size)
