"""Sums over all rows of what each row alone gives. An owner adds up its own in the clear, and the rest go on shares.

A measure is written once for both, on the operations of `local.either`.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.plan.layout import Part
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.stats.tables import Tabulation
from parties import tensor
from parties.engine.ring import Array
from parties.learning.local.blocks import chunks
from parties.learning.local.either import Block, Terms, known, reaches
from parties.learning.local.measured import Given, Maker, measure_sums, tables_of
from parties.learning.local.sums import Measure
from parties.learning.owners import Asked, Owners
from parties.learning.table.pooled import by_length, total
from parties.learning.table.shared_rows import SharedRows
from parties.tensor import SecretTensor
from parties.workers import map_on_shares


@dataclass(frozen=True)
class Sums:
    """A job's rows as a source of sums: the owners' in the clear, and any linked or contributed ones on shares."""

    plan: Plan
    owners: Owners
    shared: SharedRows | None

    @functools.cached_property
    def tables(self) -> dict[str, Tabulation]:
        """The tables that the job sums, by the names that the owners know them by."""
        return tables_of(self.plan)

    def name_of(self, table: Tabulation) -> str:
        """Name one of `tables`."""
        return next(name for name, listed in self.tables.items() if listed is table)

    def of(
        self,
        part: Part,
        maker: Maker,
        table: Tabulation | None,
        shape: tuple[int, int],
        precision: int,
        opened: tuple[float, ...] | None = None,
    ) -> SecretTensor:
        """Sum a measure of `local.measured` over all rows of a part, into a secret table of that shape.

        The measure may be of one of `tables`, and may depend on `opened` values.
        """
        if any(self.plan.layout.own_rows):
            arguments = part, maker.__name__, self.name_of(table) if table else None, shape, precision
            start = self.owners.summed(Asked(measure_sums, shape, precision, arguments), opened)
        else:  # No owner then has to stay for the opened values.
            start = tensor.known_to_parties(np.zeros(shape), precision)
        return self.with_shared(start, part, maker(Given(self.plan, table, precision, opened)), precision)

    def with_shared(self, start: SecretTensor, part: Part, measure: Measure, precision: int) -> SecretTensor:
        """Add the terms of the linked or contributed rows to the sums in `start`."""
        rows = len(self.plan.layout.shared_slots(part))
        runs = by_length(chunks(rows, self.plan.design.width + sum(start.shape)))
        blocks = (Block(*required(self.shared).read(part, index)) for index in runs)
        sums = map_on_shares(lambda block: _summed(measure(block), precision), blocks)
        return total(itertools.chain([start], sums))


def added(measured: Iterable[Terms], start: SecretTensor, precision: int) -> SecretTensor:
    """Add the terms of some secret blocks to the sums in `start`."""
    return total(itertools.chain([start], (_summed(block, precision) for block in measured)))


def _summed(block: Terms, precision: int) -> SecretTensor:
    terms = block.terms if block.terms.number.scale == 0 else block.terms.at(precision)
    product: SecretTensor = block.lines.at(0).t().matmul(terms)
    return product.at(precision)


@known.register
def _known(like: SecretTensor, values: Array, precision: int) -> SecretTensor:
    return tensor.known_to_parties(values, precision)


@reaches.register
def _reaches(column: SecretTensor, thresholds: Sequence[float]) -> SecretTensor:
    return tensor.reaches(column[:, 0], np.array(thresholds))
