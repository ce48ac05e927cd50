"""The pooled table on shares, and the way that an owner's rows enter it. `contract.design` gives its columns."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from mpc_service.contract.design import Design
from mpc_service.contract.outputs import TALLIES
from parties.tensor import RowStore, SecretTensor, alike

Floats = NDArray[np.float64]
Part = Literal["training", "holdout"]
Outputs = dict[str, SecretTensor]

_CHUNK_CELLS = 1 << 17


class OwnRows(Protocol):
    """A node's own rows, in the clear."""

    @property
    def tallies(self) -> Floats:
        """Its count of each of `contract.outputs.TALLIES`."""

    def encoded(self, part: Part, index: slice) -> Floats:
        """Inputs and label for those of the slots `index` that hold a row. NaN is a missing value."""


@dataclass(frozen=True)
class NoRows:
    """What a dry run brings: padding alone."""

    design: Design

    @property
    def tallies(self) -> Floats:
        return np.zeros(len(TALLIES))

    def encoded(self, part: Part, index: slice) -> Floats:
        return np.zeros((0, self.design.width - 1))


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
        return (self.read(index) for index in by_length(chunks(self.store.rows, self.store.width)))


def chunks(rows: int, width: int) -> list[slice]:
    """Runs of rows that keep the work on `width` columns small in memory."""
    step = max(128, _CHUNK_CELLS // width)
    return [slice(start, min(rows, start + step)) for start in range(0, rows, step)]


def by_length(runs: Iterable[slice]) -> Iterator[slice]:
    """For a loop over chunks that sums or stores its results, so that a dry run may skip most."""
    return alike(runs, lambda run: run.stop - run.start)


def total(terms: Iterator[SecretTensor]) -> SecretTensor:
    return functools.reduce(SecretTensor.__add__, terms)
