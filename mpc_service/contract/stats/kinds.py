"""The registry of statistics."""

from typing import ClassVar

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.job.design import level_name
from mpc_service.contract.job.statistic_settings import TABLE_COLUMNS
from mpc_service.contract.plan.changes import FAINT
from mpc_service.contract.stats import survival
from mpc_service.contract.stats.moments import TINY, Moments
from mpc_service.contract.stats.tables import Amount, Flags, Floats, StatisticKind, Tabulation

_RESOLUTION = 1e-11  # Of an exact term.
# Standard deviations, where the range is -1 to 1. Below them a variance has under three digits, and then none.
_FAINT_DEVIATION = 2 * FAINT
_NO_DEVIATION = _RESOLUTION
_UNCENTRED_FAINT_DEVIATION = 1e-4  # As the first, for the exact sums of squares that earlier plans opened.


class _Location(StatisticKind):
    """A statistic in the units of its column, which keeps a fixed part of the range."""

    def resolution(self, table: Tabulation, sums: Floats, rows: int) -> float | Floats:
        """Give a fixed fraction of the range."""
        low, high = table.bounds
        return _RESOLUTION * (high - low)

    def lacks_digits(self, table: Tabulation, sums: Floats, rows: int, faint_values: Amount) -> Flags:
        """Flag a value that is near the resolution, unless the column's own values are well above that."""
        is_faint = np.abs(self.values(table, sums)) < self.resolution(table, sums, rows) * (FAINT / _RESOLUTION)
        return np.asarray(is_faint & (faint_values == "many"))


class Count(StatisticKind):
    """The number of rows, or of those that have a value in a column."""

    name = "count"
    column_counts: ClassVar[tuple[int, ...]] = (0, 1)
    needs_numbers = False
    powers = ((0, 0),)
    is_linear = True

    def values(self, table: Tabulation, sums: Floats) -> Floats:
        """Give the count, or 0 if noise has made it negative."""
        return np.maximum(sums, 0)


class BaselineTable(Count):
    """The "Table 1" of a paper. Its own table counts the rows of each group, and its parts describe the columns."""

    name = "table_one"
    column_counts = tuple(range(1, TABLE_COLUMNS + 1))
    has_parts = True
    instead_under_privacy = "the few means and histograms that you need"


class Sum(_Location):
    """The sum of a column."""

    name = "sum"
    powers = ((1, 0),)
    scales_from_zero = True
    is_linear = True

    def powers_in(self, table: Tabulation) -> tuple[tuple[int, int], ...]:
        """Follow an exact sum with the count of its rows, which its rounding error grows with."""
        return (*self.powers, (0, 0)) if table.guards_digits else self.powers

    def values(self, table: Tabulation, sums: Floats) -> Floats:
        """Undo the division by the range's furthest end."""
        low, high = table.bounds
        return np.asarray(sums[:, :1] * max(-low, high))

    def resolution(self, table: Tabulation, sums: Floats, rows: int) -> float | Floats:
        """Bound the rounding error, which adds up over the line's rows or, if they are not opened, over all."""
        low, high = table.bounds
        summed_rows = np.maximum(sums[:, 1:], 1) if table.guards_digits else rows
        return _RESOLUTION * (max(-low, high) * summed_rows / 10)


class Mean(_Location):
    """The mean of a column."""

    name = "mean"
    powers = ((0, 0), (1, 0))

    def values(self, table: Tabulation, sums: Floats) -> Floats:
        """Convert the mean position in the range back to the column's units."""
        low, high = table.bounds
        return np.asarray(low + (Moments.of(table, sums).means[0] + 1) * (high - low) / 2)[:, None]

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
        moments = Moments.of(table, sums)
        correction = 1 + 1 / np.maximum(moments.rows - 1, 1)
        return np.asarray(moments.variances[0] * correction * ((high - low) / 2) ** 2)[:, None]

    def resolution(self, table: Tabulation, sums: Floats, rows: int) -> float | Floats:
        """Give what a rounding error in the standard deviation makes of its square."""
        low, high = table.bounds
        largest = _RESOLUTION * ((high - low) ** 2 / 4)
        if not table.is_centred:
            return largest
        return np.asarray(largest * np.maximum(Moments.of(table, sums).least_deviation, _FAINT_DEVIATION))

    def is_defined(self, sums: Floats) -> Flags:
        """Require at least two rows."""
        return sums[:, :1] > 1

    def lacks_digits(self, table: Tabulation, sums: Floats, rows: int, faint_values: Amount) -> Flags:
        """Flag a variance that is mostly rounding, unless the values are equal to eight digits, or are all 0."""
        if not table.is_centred:
            return super().lacks_digits(table, sums, rows, faint_values)
        low, high = table.bounds
        moments = Moments.of(table, sums)
        distance_from_zero = np.abs(moments.means.T + (high + low) / (high - low))
        is_zero = (distance_from_zero < _FAINT_DEVIATION) & (faint_values == "none")
        is_constant = (moments.least_deviation < _NO_DEVIATION) & (is_zero | (distance_from_zero > 1e8 * _NO_DEVIATION))
        return np.asarray((moments.least_deviation < _FAINT_DEVIATION) & ~is_constant)

    def meaning_of_zero(self, name: str, table: Tabulation) -> list[str]:
        """Say how large a spread could still come out as 0."""
        low, high = table.bounds
        bound = _NO_DEVIATION * (high - low) / 2
        return [f"A variance of 0 in {name!r} means a standard deviation below {bound:.1g}, at this column's range."]


class Deviation(Variance):
    """The sample standard deviation. It is no kind of its own, but another reading of an exact variance's table."""

    def values(self, table: Tabulation, sums: Floats) -> Floats:
        """Take the root of the variance."""
        return np.sqrt(super().values(table, sums))

    def resolution(self, table: Tabulation, sums: Floats, rows: int) -> float | Floats:
        """Give a fixed fraction of the range."""
        low, high = table.bounds
        return _RESOLUTION * (high - low)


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


class Quantiles(_Location):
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
        sizes = np.maximum(np.diff(running), TINY)
        passed = [((rank[:, None] - running[:, :-1]) / sizes).clip(0, 1).mean(1) for rank in ranks.T]
        return np.asarray(2 * np.column_stack(passed) - 1)


class Correlation(StatisticKind):
    """Pearson's correlation of two columns."""

    name = "correlation"
    column_counts = (2,)
    powers = ((0, 0), (1, 0), (0, 1), (2, 0), (0, 2), (1, 1))

    def values(self, table: Tabulation, sums: Floats) -> Floats:
        """Give the correlation."""
        return required(Moments.of(table, sums).correlation)[:, None]

    def resolution(self, table: Tabulation, sums: Floats, rows: int) -> float | Floats:
        """Keep six decimals, or as many as rounding leaves of the narrower column."""
        if not table.is_centred:
            return 1e-6
        deviation = np.maximum(Moments.of(table, sums).least_deviation, _FAINT_DEVIATION)
        return np.asarray(np.maximum(1e-6, _RESOLUTION / 10 / deviation))

    def is_defined(self, sums: Floats) -> Flags:
        """Require at least two rows."""
        return sums[:, :1] > 1

    def lacks_digits(self, table: Tabulation, sums: Floats, rows: int, faint_values: Amount) -> Flags:
        """Flag the lines in which a column is constant, or its variance is mostly rounding."""
        least = _FAINT_DEVIATION if table.is_centred else _UNCENTRED_FAINT_DEVIATION
        return Moments.of(table, sums).least_deviation < least


class SurvivalCurves(StatisticKind):
    """Kaplan-Meier curves of the job's label."""

    name = "survival"
    column_counts = (0,)
    is_of_label = True

    def is_histogram(self, is_exact: bool) -> bool:
        """Return True, since each row ends once, in an event or by censoring."""
        return True

    def cells(self, table: Tabulation) -> int:
        """Count a cell for each cause's events at each time, and then one for the rows that are censored at each."""
        return (table.causes + 1) * table.times

    def values(self, table: Tabulation, sums: Floats) -> Floats:
        """Estimate the curve from noisy counts. An exact curve has figures of its own."""
        return survival.noisy_curve(*np.split(sums, 2, axis=1))

    def keys(self, table: Tabulation) -> list[str]:
        """Name the values by their steps. Exact times are named when they are opened."""
        return [level_name(required(table.survival).time_of(tick)) for tick in range(1, table.times + 1)]


class CumulativeIncidence(SurvivalCurves):
    """Aalen-Johansen curves of the job's label, one for each positive value of its event."""

    name = "incidence"
    is_by_cause = True
    instead_under_privacy = "kind: survival, which takes all causes as one"


STATISTICS: dict[str, StatisticKind] = {
    kind.name: kind
    for kind in [
        Count(),
        Sum(),
        Mean(),
        Variance(),
        Histogram(),
        Quantiles(),
        Correlation(),
        SurvivalCurves(),
        CumulativeIncidence(),
        BaselineTable(),
    ]
}
