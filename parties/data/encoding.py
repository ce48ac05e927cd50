"""An owner's rows, checked against a job and encoded as `contract.design` lays them out."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpc_service.contract.design import SPAN, Group, declared
from mpc_service.contract.job import ArrayFeature, CategoryFeature, Feature
from mpc_service.contract.levels import Level, fold, is_number, level_key
from mpc_service.contract.plan import Plan
from parties.data.cells import Cells, Flags
from parties.data.errors import DataError
from parties.data.files import Source

Floats = NDArray[np.float64]
Index = NDArray[np.int64]

_log = logging.getLogger(__name__)


class _Column:
    """One column of the job: which rows lack it, how many of each row's values were clamped, and its encoding."""

    def __init__(self, missing: Flags, clamped: NDArray[Any], encode: Callable[[Index], Floats]) -> None:
        self.missing = missing
        self.clamped = clamped
        self.encode = encode


class EncodedRows:
    """The usable rows, dealt at random into training and holdout. They are encoded a few at a time, to save memory."""

    def __init__(self, plan: Plan, party: str, source: Source, split: int) -> None:
        """`split` is the owner's secret, from which the holdout is drawn."""
        if any(len(column) > plan.rows[party] for column in source.values()):
            raise DataError("the file has more rows than its published schema says; add it again")
        data, design = plan.job.data, plan.design
        self._source = {fold(name): column for name, column in source.items()}
        self._missing = data.missing
        groups: dict[str, Group] = {group.column: group for group in design.features}
        features = {
            name: self._feature(name, feature, groups.get(name), data.incomplete == "impute")
            for name, feature in declared(data.features).items()
        }
        name = data.label.column
        label = self._number(name, design.label) if design.label else self._label(name, design.class_values)
        self._columns = [*features.values(), label]

        gaps = np.sum([column.missing for column in features.values()], axis=0)
        usable = ~label.missing & ((gaps == 0) | (data.incomplete == "impute"))
        rows = np.random.default_rng(split).permutation(np.flatnonzero(usable))
        if not len(rows):
            raise DataError("no row has a label and, under incomplete: drop, every feature; check those columns")
        held = math.ceil(len(rows) * data.holdout)
        self._parts = {"holdout": rows[:held], "training": rows[held:]}

        clamped = {name: int(column.clamped[usable].sum()) for name, column in [*features.items(), (name, label)]}
        for name, count in clamped.items():
            if count:
                _log.warning(
                    "%d values of %r lie outside its range, and were clamped.", count, name, extra={"job": plan.id}
                )
        counts = [len(rows) - held, held, (~usable).sum(), gaps[usable].sum(), sum(clamped.values())]
        self.tallies = np.array(counts, np.float64)

    def encoded(self, part: str, index: slice) -> Floats:
        rows = self._parts[part][index]
        return np.concatenate([column.encode(rows) for column in self._columns], axis=1)

    def _feature(self, name: str, feature: Feature, group: Group | None, imputes: bool) -> _Column:
        if isinstance(feature, CategoryFeature):
            values = declared(feature.values)
            cells, missing, places = self._places(name, [[value] for value in values], feature.other)
            count = len(values) + feature.other + imputes
            return _indicators(cells, missing, np.where(missing, count - 1, places), np.arange(1, count))
        if isinstance(feature, ArrayFeature):
            return self._array(name, declared(feature.shape), declared(group))
        return self._number(name, declared(group))

    def _label(self, name: str, classes: list[list[Level]]) -> _Column:
        return _indicators(*self._places(name, classes, other=False), np.arange(len(classes)))

    def _number(self, name: str, group: Group) -> _Column:
        cells = self._cells(name)
        missing = cells.missing(self._missing)
        if (text := ~missing & np.isnan(cells.numbers)).any():
            raise DataError(
                f"column {name!r} holds text or infinity where numbers are expected; correct the file (decimals take "
                "a point), list that text under data.missing, or declare the column a category",
                cells.evidence(text),
            )
        values = np.where(missing, np.nan, cells.numbers)[cells.codes, None]
        outside = (values < group.bounds[0]) | (values > group.bounds[1])
        return _Column(missing[cells.codes], outside, lambda rows: _scaled(values[rows], group))

    def _array(self, name: str, shape: Sequence[int], group: Group) -> _Column:
        array = self._find(name)
        if isinstance(array, Cells) or math.prod(array.shape[1:]) != math.prod(shape):
            raise DataError(f"column {name!r} does not hold arrays of shape {list(shape)}; correct the shape")
        values = array.reshape(len(array), -1)
        codes = [float(level_key(code)) for code in self._missing if is_number(code)]
        if (gappy := (~np.isfinite(values)).any(1) | np.any([(values == code).any(1) for code in codes], 0)).any():
            raise DataError(
                f"array {name!r} holds NaN, infinity or a code in data.missing, and arrays are not imputed; replace "
                "those values or remove their rows",
                f"the first is at index {gappy.argmax()}",
            )
        outside = (values < group.bounds[0]).sum(1) + (values > group.bounds[1]).sum(1)
        return _Column(gappy, outside, lambda rows: _scaled(values[rows].astype(np.float64), group))

    def _places(self, name: str, kinds: list[list[Level]], other: bool) -> tuple[Cells, Flags, Index]:
        """For each spelling, whether it is missing, and its place among `kinds`. A listed value is never missing."""
        cells = self._cells(name)
        known = {level_key(value): place for place, values in enumerate(kinds) for value in values}
        places = np.array([known.get(key, len(kinds)) for key in cells.keys])
        missing = cells.missing(self._missing) & (places == len(kinds))
        if not other and (unlisted := ~missing & (places == len(kinds))).any():
            raise DataError(
                f"column {name!r} holds a value that the job does not list; add it to the column's values or to "
                "data.missing, or correct the file",
                cells.evidence(unlisted),
            )
        return cells, missing, places

    def _cells(self, name: str) -> Cells:
        column = self._find(name)
        if not isinstance(column, Cells):
            raise DataError(f"column {name!r} holds arrays; give it type: array")
        return column

    def _find(self, name: str) -> Cells | NDArray[Any]:
        if fold(name) not in self._source:
            raise DataError(f"there is no column {name!r}; correct its name in the job")
        return self._source[fold(name)]


def _scaled(values: Floats, group: Group) -> Floats:
    np.clip(values, *group.bounds, out=values)
    values -= group.origin
    values /= group.unit
    return values


def _indicators(cells: Cells, missing: Flags, places: Index, wanted: Index) -> _Column:
    by_row = places[cells.codes, None]
    return _Column(missing[cells.codes], np.zeros(len(cells), bool), lambda rows: SPAN * (by_row[rows] == wanted))
