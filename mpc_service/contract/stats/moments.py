"""Means, variances and correlations, from the two forms that the cells of their tables take."""

from typing import NamedTuple, Self

import numpy as np

from mpc_service.contract.stats.tables import Floats, Tabulation

TINY = 1e-12


class Moments(NamedTuple):
    """By line: the count, each column's mean and variance of its places, and the correlation of two columns."""

    rows: Floats
    means: Floats
    variances: Floats  # Divided by the count.
    correlation: Floats | None

    @classmethod
    def of(cls, table: Tabulation, cells: Floats) -> Self:
        """Read the cells, and keep each figure to what is possible.

        After the count and each column's sum come the sums of squares and then of the product. A centred table has in
        their place the root of each sum of squared distances from the mean, and the correlation.
        """
        columns = len(table.variables)
        rows = np.maximum(cells[:, 0], TINY)
        means = (cells[:, 1 : 1 + columns].T / rows).clip(-1, 1)
        second = cells[:, 1 + columns : 1 + 2 * columns].T
        variances = second**2 / rows
        if not table.is_centred:
            variances = (second / rows - means[: len(second)] ** 2).clip(TINY, 1)
        if columns == 1:
            return cls(rows, means, variances, None)
        correlation = cells[:, -1]
        if not table.is_centred:
            correlation = (correlation / rows - means[0] * means[1]) / np.sqrt(variances[0] * variances[1])
        return cls(rows, means, variances, correlation.clip(-1, 1))

    @property
    def least_deviation(self) -> Floats:
        """A column with each line's smallest standard deviation."""
        return np.asarray(np.sqrt(self.variances.min(axis=0))[:, None])
