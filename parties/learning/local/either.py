"""The operations in which a measure is written once, for an owner's rows in the clear and for rows on shares.

Those that are no method of a secret tensor dispatch on their first argument. `table.sums` registers their secret forms.
"""

from collections.abc import Sequence
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np

from parties.engine.ring import Array

Either = Any  # A SecretTensor, or a Clear.


class Clear(np.ndarray[Any, np.dtype[np.float64]]):
    """An array of doubles with those methods of a secret tensor that measures use. Take its sizes from `shape`."""

    def sum(self, dim: int, keepdim: bool = False) -> "Clear":  # type: ignore[override]
        """Sum along a dimension."""
        return clear(np.asarray(self).sum(dim, keepdims=keepdim))

    def mean(self, dim: int, keepdim: bool = False) -> "Clear":  # type: ignore[override]
        """Average along a dimension."""
        return clear(np.asarray(self).mean(dim, keepdims=keepdim))

    def neg(self) -> "Clear":
        """Negate each element."""
        return clear(-self)

    def abs(self) -> "Clear":
        """Take each element's absolute value."""
        return clear(np.abs(self))

    def clamp(self, low: float, high: float) -> "Clear":
        """Replace each element by the nearest number from `low` to `high`."""
        return clear(self.clip(low, high))

    def words(self, precision: int) -> "Clear":
        """Give the whole numbers that stand for the values at this precision."""
        return clear(np.rint(self * 2.0**precision))

    def masked(self) -> "Clear":
        """Give the same values, since those in the clear need no opening."""
        return self


def clear(values: Array) -> Clear:
    """Make an array into what a measure takes."""
    return np.asarray(values, np.float64).view(Clear)


class Block(NamedTuple):
    """Some encoded rows, in the clear or on shares. A slot without a row is all zero."""

    values: Either  # The table's columns, encoded.
    present: Either  # By group, and last for the row itself.

    @property
    def weight(self) -> Either:
        """A column with 1 for each row, and 0 for each empty slot."""
        return self.present[:, -1:]


class Terms(NamedTuple):
    """What a block adds to a table of sums: each row adds its `terms` to the line that has a 1 in its `lines`."""

    lines: Either
    terms: Either


def cat(columns: Sequence[Either]) -> Either:
    """Join columns side by side, whether they are secret or in the clear."""
    return clear(np.concatenate(columns, 1)) if isinstance(columns[0], Clear) else columns[0].cat(columns, 1)


def at(values: Either, precision: int) -> Either:
    """Bring secret values to that many fractional bits. Values in the clear stay as they are."""
    return values if isinstance(values, Clear) else values.at(precision)


@singledispatch
def known(like: Either, values: Array, precision: int) -> Either:
    """Make values that all parties know into a tensor of the same kind as `like`. See `tensor.known_to_parties`."""
    return clear(values)


@singledispatch
def reaches(column: Either, thresholds: Sequence[float]) -> Either:
    """Test whether each row's one value is at least each threshold."""
    return clear(column >= np.array(thresholds))


def binned(column: Either, edges: Sequence[float], weight: Either) -> Either:
    """One-hot encode each row's bin, among those that the rising `edges` part. A row of weight 0 is in none."""
    inner = [reaches(column, edges) * weight] if edges else []
    reached = cat([weight, *inner, weight * 0])
    return reached[:, :-1] - reached[:, 1:]
