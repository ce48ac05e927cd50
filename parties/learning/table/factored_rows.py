"""A regression's rows. The owners' own stay in the clear as the factors of `local.local_factor`, and only R is shared.

Linked and contributed rows have no owner to factor them, and form a standardised table on shares.
"""

import functools
from collections.abc import Iterator

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.job.design import SPAN, TICK_BITS
from mpc_service.contract.models.scaling import padded_size
from mpc_service.contract.plan.layout import Part
from parties.engine.ring import Ring
from parties.engine.stays_behind import StaysBehind
from parties.learning.linear_algebra import PRECISION
from parties.learning.local.blocks import VALUE_PRECISION, chunks
from parties.learning.local.factors import all_columns, basis, square_factor
from parties.learning.local.progress import Report
from parties.learning.local.rows import encoded_column, flags_and_label
from parties.learning.owners import Asked
from parties.learning.table.pooled import Table
from parties.learning.table.pooling import shared_blocks, standardised_table
from parties.learning.table.sums import Sums
from parties.tensor import OwnedRowStore, SecretTensor, alike, linear

SCORING_PRECISION = 24  # Of rows that are only multiplied by coefficients, and need no room for a Gram matrix.
BLOCK_ROWS = 1 << 17  # The rows whose secret vectors a pass holds at once. Each further block adds about five rounds.


class FactoredRows(StaysBehind):
    """One part of a regression's rows: every owner's slots in their order, and then the shared rows.

    Attributes:
        size: The power of two that sums over the rows are divided by.
        slots: How many slots each owner has.
        owners: The owners of those.
        maps: For each owner, the matrix that takes its basis to the standardised weight, inputs and numeric label.
            It is None if no owner has rows of its own.
        table: The shared rows, if there are any.
    """

    def __init__(self, sums: Sums, part: Part, scaling: tuple[SecretTensor, SecretTensor], report: Report) -> None:
        self.plan = plan = sums.plan
        self.size = padded_size(plan.layout.size)
        self.slots = plan.layout.own_slots(part)
        self.owners = sums.owners
        self._shared = sums.shared
        self._part = part
        self.columns = all_columns(plan)
        self.maps: SecretTensor | None = None
        self.table: Table | None = None
        stage = f"sharing {part} rows"

        if any(self.slots):
            report(stage, 0, sum(self.slots))
            self.maps = self.maps_under(*scaling)
        if shared_rows := len(plan.layout.shared_slots(part)):
            blocks = shared_blocks(plan, sums.shared, part)
            self.table = standardised_table(
                plan, blocks, shared_rows, scaling, lambda done: report(stage, done, shared_rows)
            )

    def share_bases(self, precision: int) -> OwnedRowStore:
        """Have each owner send its basis, masked."""
        asked = Asked(basis, (self.columns.width,), precision, (self._part, precision))
        return self.owners.stored(asked, self.slots, self.size)

    @functools.cached_property
    def is_row(self) -> SecretTensor:
        """A column with 1 for each row, and 0 for padding."""
        return self._flags_and_label[:, :1]

    @functools.cached_property
    def label(self) -> SecretTensor:
        """The label's columns, exactly: a number as it is encoded, and any other as the table has it."""
        if self.plan.design.label:
            return self.encoded(self.plan.design.width - 1)
        return self._flags_and_label[:, 1:]

    def label_blocks(self) -> Iterator[SecretTensor]:
        """Yield the label in blocks, to be summed. Nothing is sent unless it is read."""
        if self.plan.is_large:
            yield from (flags_and_label[:, 1:] for _, flags_and_label in self.labelled_runs())
        else:
            yield self.label

    def labelled_runs(self) -> Iterator[tuple[slice, SecretTensor]]:
        """Cut the owners' slots into runs whose results are summed, each with `is_row` beside a label of classes.

        A large job holds these columns for one run at a time, so its owners share them afresh whenever they are read.
        """
        firsts = np.cumsum([0, *self.slots])
        share = self.owners.runs(self._asked_flags_and_label, self.slots)
        runs = chunks(sum(self.slots), 1, BLOCK_ROWS)
        for run in alike(runs, lambda run: tuple(np.diff(firsts.clip(run.start, run.stop)))):  # By owner, its rows.
            yield run, share(run) if self.plan.is_large else self._flags_and_label[run]

    def encoded(self, column: int) -> SecretTensor:
        """Give one column of the table as it is encoded, before it is standardised. It may have no missing value."""
        return self._pooled(Asked(encoded_column, (1,), VALUE_PRECISION, (self._part, column)), [column], 1)

    def maps_under(self, means: SecretTensor, inverse_scales: SecretTensor) -> SecretTensor:
        """Share each owner's R, and take it from the owner's centres to the pooled means and scales."""
        width = self.columns.width
        inputs = len(self.columns.places)
        shared = self.owners.each(Asked(square_factor, (width + 1, width), PRECISION, (self._part,)))
        factors = shared[:, :-1]

        def presence(ring: Ring) -> Ring:
            present = np.repeat(ring[..., :1], inputs, 2)
            present[..., self.columns.nullable] -= ring[..., 1 + inputs :]
            return present

        groups = self.plan.design.column_groups
        shifts = shared[:, -1:, :inputs] - means[groups]
        present = linear(factors, presence) if self.columns.nullable else factors[..., :1]
        centred = factors[..., 1 : 1 + inputs] + shifts * present
        return SecretTensor.cat([factors[..., :1], centred * inverse_scales[groups]], 2).at(PRECISION)

    @functools.cached_property
    def _flags_and_label(self) -> SecretTensor:
        design = self.plan.design
        columns = [0, *range(design.width - design.unscaled_label_width, design.width)]
        return self._pooled(self._asked_flags_and_label, columns, SPAN)

    @property
    def _asked_flags_and_label(self) -> Asked:
        design = self.plan.design
        precision = TICK_BITS if design.survival else 0
        return Asked(flags_and_label, (1 + design.unscaled_label_width,), precision, (self._part,))

    def _pooled(self, asked: Asked, columns: list[int], unit: float) -> SecretTensor:
        """Share the owners' values, and add those columns of the shared rows over `unit`."""
        parts = []
        if any(self.slots):
            parts.append(self.owners.rows(asked, self.slots))
        if self.table:
            values = required(self._shared).columns(self._part, columns)
            parts.append((values * (1 / unit)).at(asked.precision))
        return SecretTensor.cat(parts)
