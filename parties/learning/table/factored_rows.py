"""A regression's rows. The owners' own stay in the clear as the factors of `table.local_factor`, and only R is shared.

Linked and contributed rows have no owner to factor them, and form a standardised table on shares.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np

from mpc_service.common.reading.cells import Flags
from mpc_service.contract.errors import required
from mpc_service.contract.job.design import SPAN, TICK_BITS
from mpc_service.contract.models.scaling import padded_size
from mpc_service.contract.plan.layout import Part
from parties.engine.private import Private
from parties.engine.randomness import Stream
from parties.engine.ring import Ring, ceil_div
from parties.learning.inputs import Floats
from parties.learning.linear_algebra import PRECISION
from parties.learning.local.blocks import VALUE_PRECISION, chunks
from parties.learning.local.progress import Report
from parties.learning.table.local_factor import FactoredColumns, LocalFactor
from parties.learning.table.pooled import Table
from parties.learning.table.pooling import shared_blocks, standardised_table
from parties.learning.table.sums import Sums
from parties.tensor import OwnedRowStore, SecretTensor, linear, own_rank, pool_rows, share_one_per_party

# An owner's basis is Q times this and the root of the size. Being below 1, it leaves room for rounding in every sum.
BASIS_LENGTH = 31 / 32
SCORING_PRECISION = 24  # Of rows that are only multiplied by coefficients, and need no room for a Gram matrix.
_DITHER_BITS = 16
_DITHERS_IN_A_WORD = 4


class FactoredRows:
    """One part of a regression's rows: every owner's slots in rank order, and then the shared rows.

    Attributes:
        size: The power of two that sums over the rows are divided by.
        slots: How many slots each owner has.
        local: This owner's factors, if it has rows.
        maps: For each owner, the matrix that takes its basis to the standardised weight, inputs and numeric label.
            It is None if no owner has rows of its own.
        table: The shared rows, if there are any.
    """

    def __init__(self, sums: Sums, part: Part, scaling: tuple[SecretTensor, SecretTensor], report: Report) -> None:
        self.plan = plan = sums.plan
        self.size = padded_size(plan.layout.size)
        self.slots = plan.layout.own_slots(part)
        self._sums = sums
        self._part = part
        self.columns = FactoredColumns.of(plan, range(len(plan.design.column_groups)))
        self.local: LocalFactor | None = None
        self.maps: SecretTensor | None = None
        self.table: Table | None = None
        stage = f"sharing {part} rows"

        if any(self.slots):
            report(stage, 0, sum(self.slots))
            if sums.own:
                self.local = LocalFactor(sums.own, part, self.slots[own_rank()], self.columns, plan.design.width)
            self.maps = self.maps_under(*scaling)
        if shared_rows := len(plan.layout.shared_slots(part)):
            blocks = shared_blocks(plan, sums.shared, part)
            self.table = standardised_table(
                plan, blocks, shared_rows, scaling, lambda done: report(stage, done, shared_rows)
            )

    @property
    def basis_scale(self) -> float:
        """What takes an owner's Q to its basis."""
        return BASIS_LENGTH * math.sqrt(self.size)

    def share_bases(self, precision: int) -> OwnedRowStore:
        """Send each owner's basis, masked. It is rounded at random, so that rounding follows no column's pattern."""
        dither = Stream.fresh()
        width = self.columns.width

        def rounded(index: slice) -> Ring:
            words = np.zeros((index.stop - index.start, width), np.int64)
            if self.local:
                scaled = np.multiply(self.local.q[index], self.basis_scale * 2.0**precision, dtype=np.float64)
                draws = dither.rows(index, ceil_div(width, _DITHERS_IN_A_WORD)).view(np.uint16)
                scaled += (draws[: len(scaled), :width] + 0.5) * 2.0**-_DITHER_BITS
                words[: len(scaled)] = np.floor(scaled)
            return words

        return OwnedRowStore(Private("", tuple(self.slots), (width,), rounded), precision, self.size)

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

    @functools.cached_property
    def own_label(self) -> Floats:
        """This owner's label in the clear, unless it is a number, with a line for each of its rows."""
        design = self.plan.design
        return self._own_columns(list(range(design.width - design.unscaled_label_width, design.width))) / SPAN

    def label_blocks(self) -> Iterator[SecretTensor]:
        """Yield the label. Nothing is sent unless it is read."""
        yield self.label

    def encoded(self, column: int) -> SecretTensor:
        """Give one column of the table as it is encoded, before it is standardised. It may have no missing value."""
        return self._pooled(self._own_columns([column]), [column], 1, VALUE_PRECISION)

    def pool_flags(self, own: Flags) -> SecretTensor:
        """Share a flag for each of the owners' own rows, as a column. That of padding is 0."""
        own_slots = sum(self.slots[own_rank() : own_rank() + 1])
        return pool_rows(np.pad(1.0 * own, (0, own_slots - len(own)))[:, None], self.slots, 0)

    def maps_under(self, means: SecretTensor, inverse_scales: SecretTensor) -> SecretTensor:
        """Share each owner's R, and take it from the owner's centres to the pooled means and scales."""
        width = self.columns.width
        inputs = len(self.columns.places)
        own = np.zeros((width + 1, width))  # The centres go along in a last line.
        if self.local:
            own[:-1] = self.local.r / self.basis_scale
            own[-1, :inputs] = self.local.centres
        shared = share_one_per_party(own, PRECISION)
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
        own = np.column_stack([np.ones(len(self.own_label)), self.own_label])
        return self._pooled(own, columns, SPAN, TICK_BITS if design.survival else 0)

    def _own_columns(self, columns: list[int]) -> Floats:
        """Give some of the table's columns, other than the weight, for this owner's rows."""
        if not (self.local and columns):
            return np.zeros((len(self.local.q) if self.local else 0, len(columns)))
        own = required(self._sums.own)
        runs = chunks(self.slots[own_rank()], self.plan.design.width)
        return np.concatenate([own.encoded(self._part, run)[:, np.subtract(columns, 1)] for run in runs])

    def _pooled(self, own: Floats, columns: list[int], unit: float, precision: int) -> SecretTensor:
        """Share the owners' values, and add those columns of the shared rows over `unit`."""
        parts = []
        if any(self.slots):
            own_slots = sum(self.slots[own_rank() : own_rank() + 1])
            parts.append(pool_rows(np.pad(own, [(0, own_slots - len(own)), (0, 0)]), self.slots, precision))
        if self.table:
            values = required(self._sums.shared).columns(self._part, columns)
            parts.append((values * (1 / unit)).at(precision))
        return SecretTensor.cat(parts)
