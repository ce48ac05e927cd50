"""The Gram matrix of the pooled table, and the table with its columns whitened."""

import functools

import numpy as np

from mpc_service.contract.models.scaling import padded_size
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.disclosure_limits import tabular_inputs
from parties.learning.linear_algebra import PRECISION, Whitening, checked_whitening
from parties.learning.local.blocks import chunks
from parties.learning.local.factors import BASIS_LENGTH
from parties.learning.table.pooled import Table, by_length, total
from parties.tensor import SecretTensor

FACTOR_PRECISION = 24  # Of a whitening factor, when it multiplies rows.


class Gram:
    """The Gram matrix of a table's weight and tabular inputs, and after them of a numeric label, over the padded size.

    The disclosure limits and Newton's method both need it, and it is worked out when the first of them asks.

    Args:
        plan: The job.
        table: The rows that are on shares, if any are.
        maps: The factors of the other rows, as `FactoredRows` has them. Nothing is sent for any such row.
    """

    def __init__(self, plan: Plan, table: Table | None, maps: SecretTensor | None = None) -> None:
        self.table = table
        self.size = padded_size(plan.layout.size)
        self.columns = np.array([0, *(1 + place for place in tabular_inputs(plan))])
        self._design = plan.design
        self._maps = maps

    @functools.cached_property
    def matrix(self) -> SecretTensor:
        """The Gram matrix itself. Each column's squares add up to at most about the number of rows."""
        terms = []
        if self._maps is not None:
            stacked = self._maps.reshape(-1, self._maps.size(2))
            terms.append(stacked.t() @ stacked * BASIS_LENGTH**2)
        if self.table:
            store = self.table.store
            columns = np.append(self.columns, store.width - 1) if self._design.label else self.columns
            blocks = (store.read(index)[:, columns] for index in by_length(chunks(store.rows, len(columns))))
            summed = total(block.t().matmul(block, bound=2 * self.size) for block in blocks)
            terms.append(summed * (1 / self.size))
        return total(term.at(PRECISION) for term in terms)

    @functools.cached_property
    def whitening(self) -> Whitening:
        """The factor that whitens the weight and the inputs, without the label."""
        return checked_whitening(self.matrix[: len(self.columns), : len(self.columns)])


def whitened_block(block: SecretTensor, factor: SecretTensor, size: int, precision: int) -> SecretTensor:
    """Whiten a block of rows by a `factor` that has FACTOR_PRECISION fractional bits."""
    return block.matmul(factor, bound=2 * np.sqrt(size)).at(precision)


def white_precision(size: int) -> int:
    """Give the most fractional bits at which the squares of a whitened column can be summed exactly."""
    return min(20, 29 - size.bit_length() // 2)
