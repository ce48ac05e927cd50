"""The pooled table on shares. `contract.job.design` gives its columns."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpc_service.contract.job.design import Design
from parties.learning.local.blocks import chunks
from parties.learning.table.arrays import CentredArray
from parties.tensor import RowStore, SecretBuffer, SecretTensor, alike, linear
from parties.workers import map_on_shares

Outputs = dict[str, SecretTensor]


class Rows(NamedTuple):
    """A block of the pooled table. The weight is 1 for a row, and 0 for padding."""

    weight: SecretTensor
    inputs: SecretTensor
    label: SecretTensor


@dataclass(frozen=True)
class Table:
    """The standardised rows of all owners on shares, which are read a block at a time."""

    store: RowStore
    design: Design
    far: SecretTensor | None = None  # Under a stored scaling: the groups with values that it cannot hold.
    array: CentredArray | None = None  # The inputs, if `store` lacks them. The model must then scale them.

    def read(self, index: slice | NDArray[np.int64]) -> Rows:
        """Read some slots, split into weight, inputs and label."""
        block = self.store.read(index)
        if self.array:
            return Rows(block[:, :1], self.array.read(index), block[:, 1:])
        end = 1 + self.design.inputs
        return Rows(block[:, :1], block[:, 1:end], block[:, end:])

    def __iter__(self) -> Iterator[Rows]:
        return (self.read(index) for index in by_length(chunks(self.store.rows, self.design.width)))

    def class_weights(self) -> SecretTensor:
        """Compute the class weights under which each class counts alike, and all rows together as they did."""
        counts = total(chunk.label.sum(0) for chunk in self).at(40)
        return (counts.reciprocal() * (counts.sum() * (1 / self.design.classes))).at(20)


def with_reference(scores: SecretTensor, classes: int) -> SecretTensor:
    """Give a score for each class, by adding a 0 for the reference class if the model leaves that out."""
    return scores if scores.size(1) == classes else SecretTensor.cat([scores[:, :1] * 0, scores], 1)


def by_length(runs: Iterable[slice]) -> Iterator[slice]:
    """Iterate over chunks whose results are summed or stored, so that a dry run may skip most of one length."""
    return alike(runs, lambda run: run.stop - run.start)


def by_rows(
    function: Callable[..., Sequence[SecretTensor]], matrices: Sequence[SecretTensor | RowStore], cost: int
) -> list[SecretTensor]:
    """Apply a function that treats each row alone to the same rows of some matrices, and gather its matrices.

    The rows go in chunks. `cost` says how wide the function's work is, in cells a row. The chunks are split over
    the workers, so the function must follow the rules of `workers.pool`.
    """

    def chunk(index: slice) -> list[SecretTensor]:
        return [own.read(index) if isinstance(own, RowStore) else own[index] for own in matrices]

    def of_chunk(item: tuple[slice, list[SecretTensor]]) -> tuple[slice, list[SecretTensor]]:
        index, columns = item
        blocks = list(function(*columns))
        SecretTensor.settle(blocks)
        return index, [without_opening(block) for block in blocks]

    first = matrices[0]
    rows = first.rows if isinstance(first, RowStore) else len(first)
    runs = chunks(rows, cost)
    if len(runs) == 1:
        return list(function(*chunk(runs[0])))
    buffers: list[SecretBuffer] = []
    for index, blocks in map_on_shares(of_chunk, ((index, chunk(index)) for index in by_length(runs))):
        buffers = buffers or [SecretBuffer(rows, block.size(1), block.number.precision) for block in blocks]
        for buffer, block in zip(buffers, blocks, strict=True):
            buffer[index] = block
    return [buffer[:] for buffer in buffers]


def without_opening(tensor: SecretTensor) -> SecretTensor:
    """Keep only a tensor's shares, which are all that a buffer stores, so that a worker sends back no more."""
    return linear(tensor, np.asarray)


def total(terms: Iterator[SecretTensor]) -> SecretTensor:
    """Add up secret tensors one at a time, so that they are never all in memory."""
    return functools.reduce(SecretTensor.__add__, terms)
