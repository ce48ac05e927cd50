"""The registry of statistics."""

from typing import NamedTuple, Self

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.job.design import level_name
from mpc_service.contract.stats import survival
from mpc_service.contract.stats.tables import Flags, Floats, StatisticKind, Tabulation

_RESOLUTION = 1e-11  # Of an exact term.
_NARROW = 1e-8  # A variance below this, where the range is -1 to 1, has few digits.
_TINY = 1e-12


class Count(StatisticKind):
    """The number of rows, or of those that have a value in a column."""

    name = "count"
    column_counts = (0, 1)
    needs_numbers = False
    powers = ((0, 0),)
    is_linear = True

    def values(self, table: Tabulation, sums: Floats) -> Floats:
        """Give the count, or 0 if noise has made it negative."""
        return np.maximum(sums, 0)


class Sum(StatisticKind):
    """The sum of a column."""

    name = "sum"
    powers = ((1, 0),)
    scales_from_zero = True
    is_linear = True

    def values(self, table: Tabulation, sums: Floats) -> Floats:
        """Undo the division by the range's furthest end."""
        low, high = table.bounds
        return np.asarray(sums * max(-low, high))

    def resolution(self, table: Tabulation, rows: int) -> float:
        """Bound the rounding error, which adds up over the rows."""
        low, high = table.bounds
        return _RESOLUTION * (max(-low, high) * rows / 10)


class Mean(StatisticKind):
    """The mean of a column."""

    name = "mean"
    powers = ((0, 0), (1, 0))

    def values(self, table: Tabulation, sums: Floats) -> Floats:
        """Convert the mean position in the range back to the column's units."""
        low, high = table.bounds
        return np.asarray(low + (_Moments.of(sums).means[0] + 1) * (high - low) / 2)[:, None]

    def resolution(self, table: Tabulation, rows: int) -> float:
        """Give a fixed fraction of the range."""
        low, high = table.bounds
        return _RESOLUTION * (high - low)

    def is_defined(self, sums: Floats) -> Flags:
        """Require at least one row."""
        return sums[:, :1] > 0


class Variance(StatisticKind):
    """The sample variance of a column."""

    name = "variance"
    powers = ((0, 0), (1, 0), (2, 0))

    def values(self, table: Tabulation, sums: Floats) -> Floats:
        """Apply Bessel's correction, and go back to the column's units."""
        low, high = table.bounds
        moments = _Moments.of(sums)
        correction = 1 + 1 / np.maximum(moments.rows - 1, 1)
        return np.asarray(moments.variances[0] * correction * ((high - low) / 2) ** 2)[:, None]

    def resolution(self, table: Tabulation, rows: int) -> float:
        """Give a fixed fraction of the largest variance that the range allows."""
        low, high = table.bounds
        return _RESOLUTION * ((high - low) ** 2 / 4)

    def is_defined(self, sums: Floats) -> Flags:
        """Require at least two rows."""
        return sums[:, :1] > 1

    def lacks_digits(self, sums: Floats) -> Flags:
        """Flag a variance that is so small beside the range that it is mostly rounding."""
        return _Moments.of(sums).is_narrow


class Histogram(StatisticKind):
    """The number of rows at each level of a category, or in each bin of a number."""

    name = "histogram"
    needs_numbers = False
    counts_levels = True
    is_linear = True

    def is_histogram(self, is_exact: bool) -> bool:
        """Return True, since each row is in one level or bin."""
        return True

    def cells(self, table: Tabulation) -> int:
        """Count one cell for each level or bin."""
        return len(table.variables[0].levels)

    def values(self, table: Tabulation, sums: Floats) -> Floats:
        """Give the counts, with 0 for any that noise has made negative."""
        return np.maximum(sums, 0)

    def keys(self, table: Tabulation) -> list[str]:
        """Name the values by their levels or bins."""
        return table.variables[0].levels


class Quantiles(StatisticKind):
    """Quantiles of a column: exact ones from order statistics, and private ones from a noisy histogram."""

    name = "quantiles"
    has_ranks = True

    def is_histogram(self, is_exact: bool) -> bool:
        """Return True under privacy, where the quantiles are read off a histogram."""
        return not is_exact

    def cells(self, table: Tabulation) -> int:
        """Count the bins under privacy, or else the count of rows and the two values around each quantile."""
        if table.is_exact:
            return 1 + 2 * len(table.statistic.thousandths)
        return len(table.variables[0].levels)

    def values(self, table: Tabulation, sums: Floats) -> Floats:
        """Interpolate linearly, between two order statistics or within a bin."""
        low, high = table.bounds
        places = self._between_ranks(table, sums) if table.is_exact else self._within_bins(table, sums)
        return np.asarray(low + (places.clip(-1, 1) + 1) * (high - low) / 2)

    def keys(self, table: Tabulation) -> list[str]:
        """Name the values by the levels of the quantiles that the job asked for."""
        return [f"{part / 1000:g}" for part in table.statistic.thousandths]

    def resolution(self, table: Tabulation, rows: int) -> float:
        """Give a fixed fraction of the range."""
        low, high = table.bounds
        return _RESOLUTION * (high - low)

    def shown_values(self, shown_cells: Flags, values: Floats) -> Flags:
        """Tell which quantiles may be shown. The first cell is the count of rows, and is not a value."""
        return shown_cells[:, 1 : 1 + values.shape[1]]

    def is_defined(self, sums: Floats) -> Flags:
        """Require at least one row."""
        return sums[:, :1] > 0

    def widened(self, table: Tabulation, intervals: Floats) -> Floats:
        """Move each end of an interval out to a bin's edge, since a value can be anywhere in its bin."""
        edges = np.array(table.variables[0].edges)
        bins = np.searchsorted(edges[1:-1], intervals, "right")
        return np.stack([edges[bins[..., 0]], edges[bins[..., 1] + 1]], axis=-1)

    @staticmethod
    def _between_ranks(table: Tabulation, cells: Floats) -> Floats:
        lower, upper = np.split(cells[:, 1:], 2, axis=1)
        fraction = (cells[:, :1] - 1) * table.statistic.thousandths % 1000 / 1000
        return np.asarray(lower + (upper - lower) * fraction)

    @staticmethod
    def _within_bins(table: Tabulation, counts: Floats) -> Floats:
        running = np.pad(counts, [(0, 0), (1, 0)]).cumsum(1)
        ranks = np.maximum(running[:, -1:], 0) * table.statistic.thousandths / 1000
        running.sort(axis=1)  # Noise can make a count negative.
        sizes = np.maximum(np.diff(running), _TINY)
        passed = [((rank[:, None] - running[:, :-1]) / sizes).clip(0, 1).mean(1) for rank in ranks.T]
        return np.asarray(2 * np.column_stack(passed) - 1)


class Correlation(StatisticKind):
    """Pearson's correlation of two columns."""

    name = "correlation"
    column_counts = (2,)
    powers = ((0, 0), (1, 0), (0, 1), (2, 0), (0, 2), (1, 1))

    def values(self, table: Tabulation, sums: Floats) -> Floats:
        """Divide the covariance by both standard deviations."""
        count, means, variances = _Moments.of(sums)
        covariance = sums[:, 5] / count - means[0] * means[1]
        return np.asarray(covariance / np.sqrt(variances[0] * variances[1])).clip(-1, 1)[:, None]

    def is_defined(self, sums: Floats) -> Flags:
        """Require at least two rows, and some variance in both columns."""
        return (sums[:, :1] > 1) & ~self.lacks_digits(sums)

    def lacks_digits(self, sums: Floats) -> Flags:
        """Flag a variance that is so small beside the range that it is mostly rounding."""
        return _Moments.of(sums).is_narrow


class SurvivalCurves(StatisticKind):
    """Kaplan-Meier curves of the job's label."""

    name = "survival"
    column_counts = (0,)
    is_of_label = True

    def is_histogram(self, is_exact: bool) -> bool:
        """Return True, since each row ends once, in an event or by censoring."""
        return True

    def cells(self, table: Tabulation) -> int:
        """Count a cell for the events at each time, and then one for the rows that are censored at each."""
        return 2 * table.times

    def values(self, table: Tabulation, sums: Floats) -> Floats:
        """Estimate the curve from noisy counts. An exact curve has figures of its own."""
        return survival.noisy_curve(*np.split(sums, 2, axis=1))

    def keys(self, table: Tabulation) -> list[str]:
        """Name the values by their steps. Exact times are named when they are opened."""
        return [level_name(required(table.survival).time_of(tick)) for tick in range(1, table.times + 1)]


STATISTICS: dict[str, StatisticKind] = {
    kind.name: kind
    for kind in [Count(), Sum(), Mean(), Variance(), Histogram(), Quantiles(), Correlation(), SurvivalCurves()]
}


class _Moments(NamedTuple):
    """The count, and by column the mean and the variance of its places, each kept to what is possible."""

    rows: Floats
    means: Floats
    variances: Floats

    @classmethod
    def of(cls, sums: Floats) -> Self:
        rows = np.maximum(sums[:, 0], _TINY)
        columns = 2 if sums.shape[1] > 3 else 1
        means = (sums[:, 1 : 1 + columns].T / rows).clip(-1, 1)
        squares = sums[:, 1 + columns : 1 + 2 * columns].T / rows
        return cls(rows, means, (squares - means[: len(squares)] ** 2).clip(_TINY, 1))

    @property
    def is_narrow(self) -> Flags:
        return np.asarray(np.min(self.variances, axis=0)[:, None] < _NARROW)
