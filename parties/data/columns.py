"""Checks one of an owner's columns against what a job declares of it, and turns it into a model's inputs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpc_service.common.reading.cells import Cells, Flags, Index
from mpc_service.common.reading.spooled_columns import Values
from mpc_service.common.spool import Spool, Spooled
from mpc_service.contract.errors import DataError
from mpc_service.contract.job.design import TICK_BITS, Survival, bin_edges
from mpc_service.contract.job.resolved import ResolvedArray, ResolvedCategory, ResolvedNumber, ResolvedSurvivalLabel
from mpc_service.contract.levels import Level, is_number, level_key
from mpc_service.contract.plan.changes import FAINT, ChangeKind
from parties.data.faults import FaultHandler
from parties.learning.inputs import Floats


class Column(NamedTuple):
    """A checked column. Its inputs are built on demand for some rows, so that a wide encoding is never held whole."""

    missing: Flags  # Which rows lack a value.
    changed: Mapping[ChangeKind, NDArray[Any]]  # How many of each row's values were changed in each other way.
    raw: Callable[[Index], Floats]  # Returns the inputs of the given rows, in their raw units.

    def with_gaps(self) -> "Column":
        """Give the column with NaN for all inputs of a missing value, so that it is not taken for a reference level."""
        return self._replace(raw=lambda rows: np.where(self.missing[rows, None], np.nan, self.raw(rows)))

    def in_order(self, rows: Index, spool: Spool) -> Callable[[slice], Floats]:
        """Return the function that gives the inputs of a run of `rows`. Spooled numbers are copied in that order."""
        raw = self.raw
        if isinstance(raw, SpooledNumbers):
            return spool.keep(raw(rows)).__getitem__
        return lambda run: raw(rows[run])


@dataclass(frozen=True)
class SpooledNumbers:
    """The inputs of a number in a large job, which wait in a spool. They are quick to read only for nearby rows."""

    values: Spooled

    def __call__(self, rows: Index) -> Floats:
        """Return the inputs of the given rows, as `Column.raw` does."""
        first = int(rows.min(initial=len(self.values)))
        return np.asarray(self.values[first : int(rows.max(initial=-1)) + 1][rows - first, None])


class Checker(NamedTuple):
    """Checks the column `name` as one type or another, and returns it as a `Column`."""

    name: str
    codes: Sequence[Level]  # The job's codes for a missing value.
    included: Flags  # Only these rows can be at fault. An invalid value in another row is passed over.
    imputes: bool  # Whether missing values are imputed, so that a category has a level for them.
    for_statistics: bool  # Whether the job works out statistics, and fits no model.
    on_fault: FaultHandler
    spool: Spool | None = None  # Where a large job's numbers are kept.

    def number(self, cells: Cells, feature: ResolvedNumber) -> Column:
        """Clamp numbers to their range, and then bin them or take their logarithms if the job says so."""
        values = self._unclamped(cells)
        low, high = feature.range
        changed: dict[ChangeKind, Flags] = {"clamped": (values < low) | (values > high)}
        is_missing = np.isnan(values)
        np.clip(values, low, high, out=values)
        if feature.bins:
            edges = bin_edges(feature)
            bins = np.searchsorted(edges[1:-1], values, "right")
            return self._dummies(is_missing, bins, len(edges) - 1, changed)
        if feature.transform:
            np.log(values, out=values)
        elif self.for_statistics:
            changed["rounded"] = (values != 0) & (np.abs(values) < FAINT * (high - low))
        if self.spool:
            return Column(is_missing, changed, SpooledNumbers(self.spool.keep(values)))
        return Column(is_missing, changed, lambda rows: values[rows, None])

    def category(self, cells: Cells, feature: ResolvedCategory) -> Column:
        """Dummy-code a category, with its first level as the reference."""
        values = feature.values
        missing, levels = self._find_levels(cells, [[value] for value in values], feature.other)
        changed = _merged(missing, levels, len(values)) if feature.other and not self.for_statistics else {}
        return self._dummies(missing, levels, len(values) + feature.other, changed)

    def classes(self, cells: Cells, class_values: list[list[Level]], other: bool = False) -> Column:
        """One-hot encode a label, given the values of each class. With `other`, unlisted values form a last class."""
        missing, levels = self._find_levels(cells, class_values, other)
        all_levels = np.arange(len(class_values) + other)
        changed = _merged(missing, levels, len(class_values)) if other else {}
        return Column(missing, changed, lambda rows: _indicators(levels[rows], all_levels))

    def times(self, cells: Cells, label: ResolvedSurvivalLabel, is_private: bool) -> Column:
        """Turn survival times into their ticks and whether each is within the range. See `design.Survival`.

        A private job can raise no error about a row, so it takes a negative time as it is.
        """
        low, high = label.range
        times = self._unclamped(cells)
        if not is_private:
            self.refuse(times < 0, cells, "holds a negative survival time; correct it, or list it under data.missing")
        ticks = np.maximum(Survival.of(label).ticks_of(times), 1)
        values = np.column_stack([_tick_columns(ticks), times <= high])
        is_outside = (times < low) | (times > high)
        changed: dict[ChangeKind, Flags] = {"clamped": is_outside}
        if label.step:
            steps = times / label.step
            changed["rounded"] = ~is_outside & (np.abs(steps - np.rint(steps)) > 1e-12 * np.abs(steps))
        return Column(np.isnan(times), changed, lambda rows: values[rows])

    def starts(self, cells: Cells, stops: Cells, label: ResolvedSurvivalLabel) -> Column:
        """Turn the times after which rows are at risk into ticks. Rounding never leaves an interval without one."""
        survival = Survival.of(label)
        starts = self._unclamped(cells)
        # No code excuses a stop, or the error would test which stop a row has. A negative one has its own check.
        ends = np.where(stops.numbers < 0, np.nan, stops.numbers)[stops.codes]
        self.refuse(starts >= ends, cells, f"holds a start that is not before its {label.column!r}; correct the file")
        latest = np.maximum(survival.ticks_of(ends), 1) - (starts < label.range[1])
        values = _tick_columns(np.minimum(survival.ticks_of(starts), latest))
        return Column(np.isnan(starts), {}, lambda rows: values[rows])

    def weights(self, cells: Cells, bounds: tuple[float, float]) -> Column:
        """Clamp the rows' weights to their range, and give them as parts of its top."""
        weights = self._unclamped(cells)
        self.refuse(weights <= 0, cells, "holds a weight that is not above 0; leave such rows out with data.where")
        values = np.clip(weights, *bounds)[:, None] / bounds[1]
        is_outside = (weights < bounds[0]) | (weights > bounds[1])
        return Column(np.isnan(weights), {"clamped": is_outside}, lambda rows: values[rows])

    def array(self, array: Values, feature: ResolvedArray) -> Column:
        """Flatten each row's array, and clamp its values to their range. A missing value in one is a fault."""
        shape = feature.shape
        low, high = feature.range
        if isinstance(array, Cells) or math.prod(array.shape[1:]) != math.prod(shape):
            raise DataError(f"column {self.name!r} does not hold arrays of shape {list(shape)}; correct the shape")
        values = array.reshape(len(array), -1)
        is_missing = np.asarray((~np.isfinite(values)).any(1))
        for code in filter(is_number, self.codes):
            is_missing |= (values == float(level_key(code))).any(1)
        is_faulty = is_missing & self.included
        if is_faulty.any():
            self.on_fault(
                is_faulty,
                f"array {self.name!r} holds NaN, infinity or a code in data.missing, and arrays are not imputed; "
                "replace those values or remove their rows",
                f"the first is at index {is_faulty.argmax()}",
            )
        outside = (values < low).sum(1) + (values > high).sum(1)
        return Column(is_missing, {"clamped": outside}, lambda rows: np.clip(values[rows].astype(float), low, high))

    def _unclamped(self, cells: Cells) -> Floats:
        """Return each row's number, or NaN if it has none."""
        missing = cells.missing(self.codes)
        self.refuse(
            (~missing & np.isnan(cells.numbers))[cells.codes],
            cells,
            "holds text or infinity where numbers are expected; correct the file, list that text under data.missing, "
            "or declare the column a category",
        )
        return np.asarray(np.where(missing, np.nan, cells.numbers)[cells.codes])

    def refuse(self, is_wrong: Flags, cells: Cells, what: str) -> None:
        """Report a fault of this column, if any row that can be at fault has it."""
        is_faulty = is_wrong & self.included
        if is_faulty.any():
            self.on_fault(is_faulty, f"column {self.name!r} {what}", cells.evidence(is_faulty))

    def _find_levels(self, cells: Cells, level_values: list[list[Level]], other: bool) -> tuple[Flags, Index]:
        """Return for each row whether it is missing, and its level's place, which is past the last if it is unlisted.

        A listed value is never missing. An unlisted one is a fault, unless there is an `other` level for it.
        """
        known = {cells.key(value): level for level, values in enumerate(level_values) for value in values}
        levels = np.array([known.get(key, len(level_values)) for key in cells.keys])
        is_unlisted = levels == len(level_values)
        missing = cells.missing(self.codes) & is_unlisted
        if not other:
            self.refuse(
                (is_unlisted & ~missing)[cells.codes],
                cells,
                "holds a value that the job does not list; add it to the column's values or to data.missing, or "
                "correct the file",
            )
        return missing[cells.codes], levels[cells.codes]

    def _dummies(self, missing: Flags, levels: Index, count: int, changed: Mapping[ChangeKind, Flags]) -> Column:
        """Return indicators of all `count` levels but the first and, if values are imputed, of a missing value."""
        by_row = np.where(missing, count, levels).astype(np.int16)
        coded_levels = np.arange(1, count + self.imputes)
        return Column(missing, changed, lambda rows: _indicators(by_row[rows], coded_levels))


def _merged(missing: Flags, levels: Index, listed: int) -> dict[ChangeKind, Flags]:
    """Flag the rows that have a value, but none of the `listed` levels."""
    return {"merged": ~missing & (levels == listed)}


def _tick_columns(ticks: Floats) -> Floats:
    """Split ticks into their high and their low column, each below 1."""
    columns: Floats = np.column_stack(np.divmod(ticks, 2**TICK_BITS))
    return np.ldexp(columns, -TICK_BITS)


def _indicators(by_row: NDArray[Any], levels: NDArray[Any]) -> Floats:
    """Return a matrix with a column for each of `levels`, which is 1 in the rows that have that level."""
    return np.asarray(by_row[:, None] == levels, np.float64)
