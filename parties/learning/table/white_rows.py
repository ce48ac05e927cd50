"""A regression's design matrix in whitened coordinates, and the three products that Newton's method needs of it."""

import functools
from collections.abc import Iterator

from mpc_service.contract.errors import required
from parties.engine.stays_behind import StaysBehind
from parties.learning.local.blocks import chunks
from parties.learning.table.factored_rows import SCORING_PRECISION, FactoredRows
from parties.learning.table.gram import FACTOR_PRECISION, white_precision, whitened_block
from parties.learning.table.pooled import by_length, total
from parties.tensor import ExactRows, OwnedRowStore, RowStore, SecretTensor, SharedRowStore

_EXACT_BITS = 61  # A weighted Gram matrix has this many for the rows' count, two entries and a limb of the weight.
_WIDE_LIMB = 17  # One limb of this size holds a logistic weight.
_NARROW_LIMB = 11
_LEAST_PRECISION = 12
_MOST_PRECISION = 20


def row_precision(size: int, is_fine: bool) -> int:
    """Choose the fractional bits of the whitened rows. Finer rows leave narrower limbs, so a pass sends more."""
    spare = _EXACT_BITS - (size.bit_length() - 1) - (_NARROW_LIMB if is_fine else _WIDE_LIMB)
    return min(_MOST_PRECISION, max(_LEAST_PRECISION, spare // 2))


class WhiteRows(StaysBehind):
    """The leading columns of the standardised table times `factor`, whose columns' squares add up to at most the size.

    An owner's rows are its basis times a small secret matrix, and are never formed. Shared rows are multiplied out.
    """

    def __init__(self, rows: FactoredRows, factor: SecretTensor, precision: int) -> None:
        self.size = rows.size
        self.columns = factor.size(1)
        self.precision = precision
        self._source = rows
        self._factor = factor
        self._owned: OwnedRowStore | None = None
        self._shared: ExactRows | None = None
        if rows.maps is not None:
            owners, width, _ = rows.maps.shape
            self._stacked_maps = rows.maps[..., : len(factor)].reshape(owners * width, -1) @ factor
            self._maps = self._stacked_maps.reshape(owners, width, -1)
            self._transposed_maps = self._stacked_maps.t()
            self._owned = rows.share_bases(precision)
        if rows.table:
            source = rows.table.store
            self._store = RowStore(source.rows, self.columns, precision)
            rounded = factor.at(FACTOR_PRECISION)
            for index in by_length(chunks(source.rows, source.width)):
                self._store.append(whitened_block(source.read(index)[:, : len(factor)], rounded, self.size, precision))
            self._shared = SharedRowStore(self._store, self.size)
        self._own_rows = sum(rows.slots)
        self.rows = self._own_rows + (self._shared.rows if self._shared else 0)

    @property
    def bases(self) -> OwnedRowStore:
        """The owners' masked rows, each in its owner's basis, for code that runs only if the owners have rows."""
        return required(self._owned)

    def to_bases(self, coefficients: SecretTensor) -> SecretTensor:
        """Take whitened coefficients to each owner's basis."""
        return (self._stacked_maps @ coefficients).reshape(len(self._maps), -1, coefficients.size(1))

    def times(self, coefficients: SecretTensor, in_full: bool = False) -> SecretTensor:
        """Give each row's linear predictors, one for each column of coefficients. See `ExactRows.times`."""
        parts = []
        if self._owned:
            parts.append(self._owned.times(self.to_bases(coefficients), in_full))
        if self._shared:
            parts.append(self._shared.times(coefficients.unsqueeze(0), in_full))
        return SecretTensor.cat(parts)

    def finely_times(self, coefficients: SecretTensor) -> SecretTensor:
        """Give the linear predictors with less rounding. The rows are shared again, with more bits."""
        return WhiteRows(self._source, self._factor, SCORING_PRECISION).times(coefficients, in_full=True)

    def moments(
        self, values: SecretTensor, weights: SecretTensor, bits: tuple[int, int]
    ) -> tuple[SecretTensor, SecretTensor]:
        """Give X'v / size, and a stack of X' diag(w) X / size for each column of weights. See `ExactRows.moments`."""
        parts = []
        if self._owned:
            own = slice(self._own_rows)
            parts.append(self.from_bases(*self._owned.moments(values[own], weights[own], bits)))
        if self._shared:
            rest = slice(self._own_rows, None)
            sums, grams = self._shared.moments(values[rest], weights[rest], bits)
            parts.append((sums[0], grams[0]))
        return total(sums for sums, _ in parts), total(grams for _, grams in parts)

    def from_bases(self, sums: SecretTensor, grams: SecretTensor) -> tuple[SecretTensor, SecretTensor]:
        """Take each owner's moments from its basis to the whitened coordinates, and add them up."""
        owners, count, width, _ = grams.shape
        halfway = (grams.reshape(owners, count * width, width) @ self._maps).reshape(owners, count, width, -1)
        side_by_side = SecretTensor.cat([sums, halfway.transpose(1, 2).reshape(owners, width, -1)], 2)
        mapped = self._transposed_maps @ side_by_side.reshape(owners * width, -1)
        first_gram = sums.size(2)
        return mapped[:, :first_gram], mapped[:, first_gram:].reshape(self.columns, count, -1).transpose(0, 1)

    @functools.cached_property
    def formed(self) -> RowStore:
        """All the rows on shares, for work that needs more than their sums. An owner's take 90 bytes a cell."""
        if not self._owned:
            return self._store
        store = RowStore(self.rows, self.columns, max(self.precision, white_precision(self.size)))
        for block in self._formed_blocks():
            store.append(block)
        return store

    def _formed_blocks(self) -> Iterator[SecretTensor]:
        own = self.bases.times(self._maps)
        for index in by_length(chunks(self._own_rows, self.columns)):
            yield own[index]
        if self._shared:
            for index in by_length(chunks(self._store.rows, self.columns)):
                yield self._store.read(index)
