"""A statistic as a table of sums over rows: a line for each level of `by`, and a cell for each term.

A number enters as its place in the declared range, from -1 to 1, or in a `sum` as a part of the range's furthest end.
A row adds to one line, and at most 1 to each term. It adds nothing if it lacks a value that the statistic uses.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from mpc_service.contract.errors import required
from mpc_service.contract.job.design import Group, Survival, closed
from mpc_service.contract.job.statistic_settings import StatisticSettings

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Amount = Literal["none", "few", "many"]  # Few are fewer than an owner's least_count.

OTHER = "(other)"  # The level of the values that a category does not list.


@dataclass(frozen=True)
class Variable:
    """A column among the design's groups. A number's `edges` cut it into levels."""

    places: list[int]
    columns: list[int]  # Those of the pooled table, which starts with each row's weight.
    levels: list[str]
    number: Group | None = None
    edges: list[float] | None = None

    @property
    def labels(self) -> dict[str, str]:
        """The true name of the last bin by its key, if the levels are bins."""
        return {self.levels[-1]: closed(self.levels[-1])} if self.edges else {}


@dataclass(frozen=True)
class Tabulation:
    """One statistic of a plan, or one part of a baseline table, with the columns that it reads."""

    statistic: StatisticSettings
    kind: "StatisticKind"
    variables: list[Variable]
    by: Variable | None
    is_exact: bool
    survival: Survival | None = None  # The label, if the statistic is its curves.
    times: int = 0  # Of a curve. Its cells are each cause's events at each, and then the rows that are censored.
    guards_digits: bool = False  # Whether an exact value is null if it lacks digits, as from plans of format 5 on.
    name: str = ""  # That of the job's statistic which it belongs to.

    @property
    def is_centred(self) -> bool:
        """Whether the cells of squares and of their product hold centred roots and the correlation. See `moments`."""
        return self.guards_digits and any(sum(powers) == 2 for powers in self.kind.powers)

    @property
    def has_exact_times(self) -> bool:
        """Whether the table is of survival curves whose times are those of the events, and so are opened with it."""
        return bool(self.survival and self.survival.is_exact)

    @property
    def causes(self) -> int:
        """How many causes of an event the table's curves tell apart."""
        return len(required(self.survival).causes) if self.kind.is_by_cause else 1

    @property
    def has_log_rank(self) -> bool:
        """Whether the sums of a log-rank test are opened with the table, if it is exact."""
        return bool(self.times and self.lines > 1 and not self.kind.is_by_cause)

    @property
    def lines(self) -> int:
        """How many lines the table has."""
        return len(self.by.levels) if self.by else 1

    @property
    def cells(self) -> int:
        """How many cells each line has."""
        return self.kind.cells(self)

    @property
    def is_histogram(self) -> bool:
        """Whether each row adds 1 to a single cell."""
        return self.kind.is_histogram(self.is_exact)

    @property
    def terms(self) -> int:
        """How many cells one row can add to."""
        return 1 if self.is_histogram else self.cells

    @property
    def bounds(self) -> tuple[float, float]:
        """The declared range of the first column, which must be a number."""
        return required(self.variables[0].number).bounds

    def keyed(self, figures: Floats, keys: list[str] | None = None) -> Any:
        """Key figures by the levels of `by`, and then by `keys` or the statistic's own. One with a NaN is null."""
        if keys is None:
            keys = self.kind.keys(self)
        lines = []
        for line in figures:
            cells = [None if np.isnan(cell).any() else cell.tolist() for cell in line]
            lines.append(dict(zip(keys, cells, strict=True)) if keys is not None else cells[0])
        return dict(zip(self.by.levels, lines, strict=True)) if self.by else lines[0]


class StatisticKind(ABC):
    """A kind of statistic: the sums that it takes, and how its values follow from them.

    Attributes:
        name: What a job writes as its `kind`.
        column_counts: How many columns it can be given.
        needs_numbers: Whether its columns must be numbers.
        powers: For a statistic of moments, the powers of the first and the second column in each term.
        scales_from_zero: Whether a number enters as a part of its range's furthest end.
        counts_levels: Whether it gives a count for each level of its column.
        is_of_label: Whether it describes the job's survival label, and no feature.
        is_by_cause: Whether it tells the positive values of that label's event apart, as competing risks.
        has_ranks: Whether it takes `at`, and opens the values at those ranks.
        is_linear: Whether each value is a multiple of one sum, so that its noise has a known margin.
        has_parts: Whether its own table is followed by those of other statistics, for each of its columns.
        instead_under_privacy: What a job with privacy should ask for, if this kind cannot be given with noise.
    """

    name: ClassVar[str]
    column_counts: ClassVar[tuple[int, ...]] = (1,)
    needs_numbers: ClassVar[bool] = True
    powers: ClassVar[tuple[tuple[int, int], ...]] = ()
    scales_from_zero: ClassVar[bool] = False
    counts_levels: ClassVar[bool] = False
    is_of_label: ClassVar[bool] = False
    is_by_cause: ClassVar[bool] = False
    has_ranks: ClassVar[bool] = False
    is_linear: ClassVar[bool] = False
    has_parts: ClassVar[bool] = False
    instead_under_privacy: ClassVar[str | None] = None

    @property
    def sums_values(self) -> bool:
        """Whether any term holds a row's value, and not only a count."""
        return any(first or second for first, second in self.powers)

    @property
    def multiplies_columns(self) -> bool:
        """Whether any term is a product of two columns, which can give one row away."""
        return any(first and second for first, second in self.powers)

    def is_histogram(self, is_exact: bool) -> bool:
        """Whether each row adds 1 to a single cell."""
        return False

    def cells(self, table: Tabulation) -> int:
        """Count the cells of one line."""
        return len(self.powers_in(table))

    def powers_in(self, table: Tabulation) -> tuple[tuple[int, int], ...]:
        """Give the `powers` of the terms that a table has."""
        return self.powers

    @abstractmethod
    def values(self, table: Tabulation, sums: Floats) -> Floats:
        """Work out a row of values from each row of sums."""

    def keys(self, table: Tabulation) -> list[str] | None:
        """Name the values of one line, unless it has just one."""
        return None

    def resolution(self, table: Tabulation, sums: Floats, rows: int) -> float | Floats:
        """Give the size below which the digits of an exact value come from rounding, for all lines or for each."""
        return 1e-6

    def shown_values(self, shown_cells: Flags, values: Floats) -> Flags:
        """Tell which exact values may be shown, from which cells may."""
        return shown_cells[:, : values.shape[1]]

    def is_defined(self, sums: Floats) -> Flags:
        """Tell which lines have enough rows for an exact value to exist."""
        return np.ones((len(sums), 1), bool)

    def lacks_digits(self, table: Tabulation, sums: Floats, rows: int, faint_values: Amount) -> Flags:
        """Tell which exact values are so small beside their column's range that rounding leaves too few digits.

        `faint_values` says how many of the column's own values are rounded to under three digits.
        """
        return np.zeros((len(sums), 1), bool)

    def meaning_of_zero(self, name: str, table: Tabulation) -> list[str]:
        """Give any warning that goes with an exact value of 0."""
        return []

    def widened(self, table: Tabulation, intervals: Floats) -> Floats:
        """Widen noisy intervals by any error that is not noise."""
        return intervals
