"""Sums over all rows of what each row alone gives. An owner adds up its own in the clear, and the rest go on shares.

A measure is written once for both, on the operations of `local.either`.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.plan.layout import Part
from mpc_service.contract.plan.plan import Plan
from parties import tensor
from parties.engine.ring import Array
from parties.learning.inputs import OwnRows
from parties.learning.local.blocks import chunks
from parties.learning.local.either import Block, Terms, known, reaches
from parties.learning.local.sums import Measure, own_sums
from parties.learning.table.pooled import by_length, total
from parties.learning.table.shared_rows import SharedRows
from parties.tensor import SecretTensor, summed


@dataclass(frozen=True)
class Sums:
    """A job's rows as a source of sums: this owner's in the clear, and any linked or contributed ones on shares."""

    plan: Plan
    own: OwnRows | None
    shared: SharedRows | None

    def of(self, part: Part, measure: Measure, shape: tuple[int, int], precision: int) -> SecretTensor:
        """Sum a measure over all rows of a part, into a secret table of that shape."""
        words = own_sums(self.plan, self.own, part, measure, shape, precision)
        return self.with_shared(summed(words, precision), part, measure, precision)

    def with_shared(self, start: SecretTensor, part: Part, measure: Measure, precision: int) -> SecretTensor:
        """Add the terms of the linked or contributed rows to the sums in `start`."""
        rows = len(self.plan.layout.shared_slots(part))
        runs = by_length(chunks(rows, self.plan.design.width + sum(start.shape)))
        measured = (measure(Block(*required(self.shared).read(part, index))) for index in runs)
        return added(measured, start, precision)


def added(measured: Iterable[Terms], start: SecretTensor, precision: int) -> SecretTensor:
    """Add the terms of some secret blocks to the sums in `start`."""

    def of_block(block: Terms) -> SecretTensor:
        terms = block.terms if block.terms.number.scale == 0 else block.terms.at(precision)
        product: SecretTensor = block.lines.at(0).t().matmul(terms)
        return product.at(precision)

    return total(itertools.chain([start], map(of_block, measured)))


@known.register
def _known(like: SecretTensor, values: Array, precision: int) -> SecretTensor:
    return tensor.known_to_parties(values, precision)


@reaches.register
def _reaches(column: SecretTensor, thresholds: Sequence[float]) -> SecretTensor:
    return tensor.reaches(column[:, 0], np.array(thresholds))
