"""An owner's factorisation of its own rows, in the clear: Z = QR, where the columns of Q are orthonormal.

Z has a column of ones, the chosen inputs less a centre of the owner's, and an indicator for each input that may be
missing. Whatever secret means and scales standardise and impute the pooled table, its columns are combinations of
those. All the pooled scaling and whitening can therefore act on the small R alone.

The factors come from the eigenvectors of Z'Z, which takes a tenth of the time of Householder's method. R is then not
triangular, and need not be.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from mpc_service.common.spool import Spool
from mpc_service.contract.errors import ServiceError
from mpc_service.contract.plan.layout import Part
from mpc_service.contract.plan.plan import Plan
from parties.learning.inputs import Floats, OwnRows
from parties.learning.local.blocks import VALUE_PRECISION, chunks

_MINIMUM_EIGENVALUE = 2.0**-42  # Of a site's correlation matrix. The pooled fit drops directions that are far stronger.


@dataclass(frozen=True)
class FactoredColumns:
    """Which columns of an owner's encoded rows are factored, and which of those may have missing values."""

    places: list[int]
    nullable: list[int]  # Indices into `places`.
    has_label: bool = False  # Whether the last is a numeric label.

    @classmethod
    def of(cls, plan: Plan, places: Sequence[int]) -> Self:
        """Look up which of these inputs, and of a numeric label after them, the plan may have to impute."""
        groups = [plan.design.groups[group] for group in plan.design.column_groups[list(places)]]
        nullable = [index for index, group in enumerate(groups) if plan.may_be_missing(group)]
        return cls(list(places), nullable, plan.design.label in groups)

    @property
    def width(self) -> int:
        """The columns of Z, which are those of Q too."""
        return 1 + len(self.places) + len(self.nullable)


class LocalFactor:
    """The factors of one part of an owner's rows.

    Attributes:
        centres: What was taken off each input.
        r: The square factor. A direction in which the rows do not vary has a line of zeros.
        q: The orthonormal factor, with a line for each row and none for padding. It is read by runs of rows.
    """

    def __init__(self, own: OwnRows, part: Part, slots: int, columns: FactoredColumns, encoded_width: int) -> None:
        self._own = own
        self._part = part
        self._columns = columns
        self._runs = chunks(slots, encoded_width)
        self.centres = self._find_centres()

        gram = np.zeros((columns.width, columns.width))
        rows = 0
        for block in self._blocks():
            gram += block.T @ block
            rows += len(block)
        lengths = np.sqrt(np.diag(gram))
        inverse_lengths = np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)
        eigenvalues, directions = np.linalg.eigh(gram * np.outer(inverse_lengths, inverse_lengths))
        is_kept = eigenvalues > _MINIMUM_EIGENVALUE
        roots = np.sqrt(np.where(is_kept, eigenvalues, 1))
        self.r = (directions * roots * is_kept).T * lengths
        to_q = directions / roots * is_kept * inverse_lengths[:, None]

        # Single precision halves the memory. But Q mixes the columns, so an outlying label would take digits from its
        # row's inputs, and the row's large residual would multiply that error.
        dtype = np.float64 if columns.has_label else np.float32
        self.q = Spool().zeros((rows, columns.width), dtype)
        for run, block in zip(self._runs, self._blocks(), strict=True):
            self.q[run] = block @ to_q

    @property
    def leverages(self) -> Floats:
        """Each row's leverage among its owner's. That in the pooled table is no higher."""
        leverages = np.zeros(len(self.q))
        for run in chunks(*self.q.shape):
            rows = self.q[run]
            leverages[run] = np.einsum("ij,ij->i", rows, rows)
        return leverages

    def _find_centres(self) -> Floats:
        """Take the medians of the first rows, rounded so that they go onto shares exactly."""
        sample = self._own.encoded(self._part, slice(1024))[:, self._columns.places]
        medians = [np.median(given) if len(given := values[~np.isnan(values)]) else 0.0 for values in sample.T]
        return np.ldexp(np.rint(np.ldexp(medians, VALUE_PRECISION)), -VALUE_PRECISION)

    def _blocks(self) -> Iterator[Floats]:
        """Yield Z a few rows at a time."""
        for run in self._runs:
            centred = self._own.encoded(self._part, run)[:, self._columns.places] - self.centres
            is_missing = np.isnan(centred)
            indicators = is_missing[:, self._columns.nullable]
            if np.count_nonzero(is_missing) > np.count_nonzero(indicators):
                raise ServiceError("a column that its schema calls complete has missing values; add the data set again")
            centred[is_missing] = 0
            yield np.column_stack([np.ones(len(centred)), centred, indicators])
