"""Drafts the schema that a party publishes for a table. It is coarse, so that no single row shows in it."""

import math
from collections import Counter
from decimal import Decimal
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from mpc_service.common.reading import names
from mpc_service.common.reading.cells import Cells, Flags
from mpc_service.common.reading.detection_limits import beyond_limits
from mpc_service.common.reading.doubts import Doubt
from mpc_service.common.reading.settings import ColumnType
from mpc_service.common.reading.source import Source
from mpc_service.contract import limits
from mpc_service.contract.errors import DataError, InputError
from mpc_service.contract.job.schema import Column, DoubtKind, Schema
from mpc_service.contract.levels import MARKS, fold, level_order
from parties.data.images import PINNED
from parties.data.review import doubts_about, marks_in

COMMON = 5  # A value is published only if at least this many rows have it.
_MAX_CODES = 100  # A column of numbers with at most this many distinct values may serve as a category too.
_MAX_WORDS = 3  # A column of numbers may have this many distinct words, for a job to list as missing.
_LONG_TEXT = 32  # The median length of a column's texts is published only from this many characters on.


class Draft(NamedTuple):
    """The schema that a table would be published with, and the doubts that its owner should settle first."""

    schema: Schema
    doubts: list[Doubt]


def draft_table(source: Source) -> Draft:
    """Infer each column's type, with a rounded range or its common values, and review it.

    The number of rows is rounded up to two significant digits, and to a multiple of ten. Of a doubt, the schema has
    only the kind.
    """
    doubts = [doubt for doubt in source.doubts if not (doubt.column and source.conversion(doubt.column).as_is)]
    columns = {}
    for name, values in source.columns.items():
        if isinstance(values, Cells):
            columns[name] = _draft_cells(source, name, values)
            doubts += doubts_about(source, name, values, columns[name])
        else:
            columns[name] = _draft_array(values)
    kinds: dict[str | None, list[Any]] = {}
    for doubt in doubts:
        if doubt.kind in get_args(DoubtKind):
            kinds.setdefault(doubt.column, []).append(doubt.kind)
    columns = {name: column.model_copy(update={"doubts": kinds.get(name, [])}) for name, column in columns.items()}

    rows = len(source.lines)
    step = max(10, 10 ** (len(str(rows)) - 2))
    return Draft(Schema(rows=math.ceil(rows / step) * step, columns=columns, doubts=kinds.get(None, [])), doubts)


def draft_schema(source: Source) -> Schema:
    """Return a table's drafted schema alone."""
    return draft_table(source).schema


def refreshed(edited: Schema, before: Schema | None, drafted: Schema, retyped: set[str]) -> Schema:
    """Bring the schema that an owner once edited into line with how the table is read now.

    It follows the draft's changes since `before` in its doubts, marks and units, so what the owner took out stays out.
    A column that this very update has `retyped` is drafted anew. No other gains a range or a value.
    """
    columns = {}
    for name, column in edited.columns.items():
        actual = drafted.find(name) or column
        if fold(name) in retyped and (actual.type, actual.verbatim) != (column.type, column.verbatim):
            columns[name] = actual
        else:
            earlier = before.find(name) if before else None
            columns[name] = _refreshed_column(column, earlier or Column(type=column.type), actual)
    earlier_doubts = before.doubts if before else []
    doubts = [kind for kind in drafted.doubts if kind in edited.doubts or kind not in earlier_doubts]
    return edited.model_copy(update={"columns": columns, "doubts": doubts})


def _refreshed_column(edited: Column, before: Column, drafted: Column) -> Column:
    """Drop the doubts and marks that are settled and, unless the column's values are hidden, add what is new."""
    doubts = [kind for kind in edited.doubts if kind in drafted.doubts]
    marks = [mark for mark in edited.missing if mark in drafted.missing or mark not in MARKS]
    facts: dict[str, Any] = {}
    if edited.type in ("number", "category"):
        doubts += [kind for kind in drafted.doubts if kind not in (*doubts, *before.doubts)]
        marks += [mark for mark in drafted.missing if mark not in (*marks, *before.missing)]
        facts["unit"] = edited.unit if drafted.unit == before.unit else drafted.unit
        facts["detection_limits"] = drafted.detection_limits
    return edited.model_copy(update=facts | {"doubts": doubts, "missing": marks})


def check_schema(edited: Schema, drafted: Schema, source: Source) -> None:
    """Refuse a schema that an owner has edited, if it cannot describe the table.

    An owner may publish less than the draft, or other ranges and values.
    """
    faults = []
    rows = len(source.lines)
    names = {fold(name): name for name in source.columns}
    if edited.rows < rows:
        faults.append(f"rows must be at least {rows:,}")
    if edited.budget:
        faults.append("it has a budget, which `mpc-party budget set` sets")
    if edited.gate:
        faults.append("it has a gate, which policy.yaml sets")
    for name, column in edited.columns.items():
        actual = drafted.find(name)
        if not actual:
            faults.append(f"the table has no column {name!r}")
        elif column.shape != actual.shape or (column.type == "array") != (actual.type == "array"):
            faults.append(f"{name!r} has the type {actual.type} and the shape {actual.shape}")
        elif (column.type == "image") != (actual.type == "image"):
            faults.append(f"{name!r} has the type {actual.type}")
        elif column.complete and not actual.complete:
            faults.append(f"{name!r} is not complete")
        elif column.range and column.range[0] >= column.range[1]:
            faults.append(f"the range of {name!r} must be [low, high]")
        elif _lists_stale_values(column, source, names[fold(name)]):
            faults.append(f"{name!r} is not read as the values listed (`--type COLUMN=category` keeps its spellings)")
    if faults:
        raise InputError(f"The schema does not fit the table: {'; '.join(faults)}. Give --schema one that does.")


def _lists_stale_values(column: Column, source: Source, name: str) -> bool:
    """Return whether a category's values match no cell, or have the sign that was taken off its cells."""
    cells = source.columns[name]
    if column.type != "category" or not column.values or not isinstance(cells, Cells) or cells.missing().all():
        return False
    unit = source.units.get(name)
    with_unit = [value for value in column.values if unit and unit in value]
    return not cells.among(with_unit or column.values).any()


def _draft_array(array: NDArray[Any]) -> Column:
    finite = array[np.isfinite(array)] if array.dtype.kind == "f" else array
    bounds = _round_outward(float(finite.min()), float(finite.max())) if finite.size else (0, 1)
    return Column(type="array", shape=list(array.shape[1:]), range=bounds)


def _draft_cells(source: Source, name: str, cells: Cells) -> Column:
    """Describe a column of single values, with the type that its owner gave it or else an inferred one."""
    conversion = source.conversion(name)
    if conversion.type:
        column = _declared_column(name, cells, conversion.type)
    else:
        column = _inferred_column(name, cells, may_be_id=name not in source.units, holds_codes=name in source.coded)
    keeps_marks_as_levels = conversion.as_is and column.type == "category"
    facts: dict[str, Any] = {"missing": [] if keeps_marks_as_levels else marks_in(cells, column)}
    if column.type == "number":
        facts |= {"unit": source.units.get(name), "detection_limits": conversion.detection_limits}
    if column.type == "text":
        facts["characters"] = _rounded_length(cells)
    return column.model_copy(update=facts)


def _rounded_length(cells: Cells) -> int | None:
    """Return the median length of the texts, rounded up to a power of two, or None if they are few or short."""
    is_present = ~cells.missing()
    lengths = np.asarray(pc.utf8_length(cells.spellings))
    by_row = np.repeat(lengths[is_present], cells.counts[is_present])
    if len(by_row) < COMMON:
        return None
    median = float(np.median(by_row))
    if median < _LONG_TEXT:
        return None
    rounded: int = 2 ** math.ceil(math.log2(median))
    return min(rounded, limits.CELL_CHARACTERS)  # A conversion may have made the texts longer than a file's can be.


def _declared_column(name: str, cells: Cells, kind: ColumnType) -> Column:
    is_present = ~cells.missing()
    if not is_present.any():
        return Column(type="empty")
    if kind == "number":
        is_number = ~np.isnan(cells.numbers)
        if not is_number.any():
            evidence = cells.evidence(is_present[cells.codes])
            raise DataError(f"column {name!r} holds no number; give it another --type, or convert it", evidence)
        return _draft_number(cells, is_number)
    if kind == "code":
        return _draft_levels(cells.verbatim(), is_present, is_declared=True).model_copy(update={"verbatim": True})
    if kind == "category":
        column = _draft_levels(cells, is_present, is_declared=True)
        if column.type != "category":
            raise DataError(
                f"column {name!r} has no values that {COMMON} rows share, or over {limits.LEVELS} of them; give it "
                "another --type, or group its values with --map"
            )
        return column
    return Column(type=kind)


def _inferred_column(name: str, cells: Cells, may_be_id: bool, holds_codes: bool) -> Column:
    """Infer the type of a column of single values, and what to publish of it.

    Marks such as `?` may be a job's code for a missing value, so they do not stop a column from being one of numbers.
    Nor do values beyond a detection limit.
    """
    is_present = ~cells.missing()
    if is_present.any() and cells.matching(PINNED)[is_present].all():
        return Column(type="image")
    is_number = ~np.isnan(cells.numbers)
    is_word = is_present & ~is_number
    if is_word.any():
        is_word &= cells.matching(r"[\pL\pN]")
    if may_be_id and (hidden := _hidden_type(name, cells, is_number, is_word)):
        return Column(type=hidden)
    if holds_codes:
        return _draft_levels(cells.verbatim(), is_present).model_copy(update={"verbatim": True})
    is_measured = is_number
    if is_number.any() and is_word.any():
        is_measured = is_number | beyond_limits(cells)
        is_word &= ~is_measured
    if cells.counts[is_measured].sum() > cells.counts[is_word].sum() and is_word.sum() <= _MAX_WORDS:
        return _draft_number(cells, is_number)
    if not is_word.any() and cells.spellings.filter(is_present).to_pylist() in ([], ["?"], ["-"], ["."]):
        return Column(type="empty")
    return _draft_levels(cells, is_present)


def _draft_levels(cells: Cells, is_present: Flags, is_declared: bool = False) -> Column:
    """Describe a category, or a text if its values are too many or, unless its owner says otherwise, mostly rare."""
    common_counts = cells.counts[is_present & (cells.counts >= COMMON)]
    are_mostly_rare = 2 * common_counts.sum() < cells.counts[is_present].sum()
    if not 0 < len(common_counts) <= limits.LEVELS or (are_mostly_rare and not is_declared):
        return Column(type="text")
    values, other = _common_values(cells, is_present)
    return Column(type="category", values=values, other=other)


def _draft_number(cells: Cells, is_number: Flags) -> Column:
    """Publish a rounded range and, if the column has only a few integers, the common ones as possible levels."""
    numbers = cells.numbers[is_number]
    bounds = _round_outward(float(numbers.min()), float(numbers.max()))
    is_complete = not cells.counts[~is_number | cells.missing()].any()
    values: list[str] = []
    other = False
    if len(numbers) <= _MAX_CODES and (numbers % 1 == 0).all():
        values, other = _common_values(cells, is_number)
    return Column(type="number", range=bounds, values=values or None, other=other, complete=is_complete)


def _hidden_type(name: str, cells: Cells, is_number: Flags, is_word: Flags) -> Literal["date", "id", "text"] | None:
    """Return the column's type if it is one of which no value is published, and otherwise None.

    A person with several rows makes a name or an ID a common value, so the column's name is judged too.
    """
    distinct = (is_number | is_word).sum()
    rows = cells.counts[is_number | is_word].sum()
    numbers = cells.numbers[is_number]
    if is_word.any() and 2 * cells.counts[~np.isnan(cells.days)].sum() > rows:
        return "date"
    if distinct <= 2 or (numbers % 1).any():
        return None
    if names.names_personal_details(name) and (is_word.any() or np.abs(numbers).min() > 1e4):
        return "text"
    if names.names_an_id(name):
        return "id"
    if names.may_name_an_id(name) and distinct > min(_MAX_CODES, rows / 2):
        return "id"
    is_serial_number = distinct == rows > _MAX_CODES and not is_word.any() and np.ptp(numbers) < 2 * rows
    return "id" if is_serial_number else None


def _common_values(cells: Cells, among: Flags) -> tuple[list[str], bool]:
    """Return the values that are not rare, each in its commonest spelling, and whether any value was left out."""
    counts: Counter[str] = Counter()
    spellings: dict[str, str] = {}
    for place in sorted(np.flatnonzero(among), key=lambda place: -cells.counts[place]):
        key = cells.keys[place]
        counts[key] += int(cells.counts[place])
        if key not in spellings:
            spellings[key] = cells.spellings[place].as_py() if np.isnan(cells.numbers[place]) else key
    common = [spellings[key] for key, count in counts.items() if count >= COMMON and len(key) <= 200]
    return sorted(common, key=level_order), len(common) < len(counts)


def _round_outward(low: float, high: float) -> tuple[float, float]:
    """Widen a range to multiples of the power of ten at or below its span, to blur its extreme values."""
    low, high = (min(max(end, -1e300), 1e300) for end in (low, high))
    span = max(high - low, 1e-9 * abs(high)) if high > low else (abs(high) or 1)
    step = Decimal(10) ** math.floor(math.log10(span))
    first = math.floor(Decimal(repr(low)) / step)
    last = math.ceil(Decimal(repr(high)) / step)
    return float(first * step), float(max(last, first + 1) * step)
