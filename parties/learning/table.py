"""The pooled table on shares, and the way that an owner's rows enter it. `contract.design` gives its columns."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from mpc_service.contract.design import Design
from parties.tensor import RowStore, SecretTensor

Floats = NDArray[np.float64]
Part = Literal["training", "holdout"]
Outputs = dict[str, SecretTensor]
Report = Callable[[str, int, int], None]  # The stage, and how much of it is done out of how much.

_CHUNK_CELLS = 1 << 17


class OwnRows(Protocol):
    """A node's own rows, in the clear."""

    @property
    def tallies(self) -> Floats:
        """Its count of each of `contract.outputs.TALLIES`."""

    def encoded(self, part: Part, index: slice) -> Floats:
        """Inputs and label for those of the slots `index` that hold a row. NaN is a missing value."""


class Rows(NamedTuple):
    weight: SecretTensor
    inputs: SecretTensor
    label: SecretTensor


@dataclass(frozen=True)
class Table:
    store: RowStore
    design: Design

    def read(self, index: slice | NDArray[np.int64]) -> Rows:
        block, end = self.store.read(index), 1 + self.design.inputs
        return Rows(block[:, :1], block[:, 1:end], block[:, end:])

    def __iter__(self) -> Iterator[Rows]:
        return (self.read(index) for index in chunks(self.store.rows, self.store.width))


def chunks(rows: int, width: int) -> list[slice]:
    """Runs of rows that keep the work on `width` columns small in memory."""
    step = max(128, _CHUNK_CELLS // width)
    return [slice(start, min(rows, start + step)) for start in range(0, rows, step)]


def total(terms: Iterator[SecretTensor]) -> SecretTensor:
    return functools.reduce(SecretTensor.__add__, terms)
