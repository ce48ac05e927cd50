"""The schema that a party publishes for a file. It is coarse, so that no one row shows in it."""

import math
from collections import Counter
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpc_service.contract import limits
from mpc_service.contract.levels import level_order
from mpc_service.contract.schema import Column, Schema
from parties.data.cells import Cells, Flags
from parties.data.files import Source

COMMON = 5  # A value is published only if at least this many rows have it.
_MOST_CODES = 100  # A column of numbers with no more kinds of value than this may serve as a category too.


def draft_schema(source: Source) -> Schema:
    rows = len(next(iter(source.values())))
    step = max(10, 10 ** (len(str(rows)) - 2))
    columns = {
        name: _of_cells(column) if isinstance(column, Cells) else _of_array(column) for name, column in source.items()
    }
    return Schema(rows=-(-rows // step) * step, columns=columns)


def _of_array(array: NDArray[Any]) -> Column:
    finite = array[np.isfinite(array)] if array.dtype.kind == "f" else array
    bounds = _outward(float(finite.min()), float(finite.max())) if finite.size else (0, 1)
    return Column(type="array", shape=list(array.shape[1:]), range=bounds)


def _of_cells(cells: Cells) -> Column:
    """Marks such as `?` may be a job's code for missing, so they do not stop a column from being one of numbers."""
    present = ~cells.missing()
    numeric = ~np.isnan(cells.numbers)
    words = present & ~numeric & cells.matching(r"[\pL\pN]")
    if cells.counts[numeric].sum() > cells.counts[words].sum():
        bounds = _outward(float(cells.numbers[numeric].min()), float(cells.numbers[numeric].max()))
        is_coded = numeric.sum() <= _MOST_CODES and (cells.numbers[numeric] % 1 == 0).all()
        values, other = _common_values(cells, numeric) if is_coded else (None, False)
        return Column(type="number", range=bounds, values=values or None, other=other)
    if not words.any() and cells.spellings.filter(present).to_pylist() in ([], ["?"], ["-"], ["."]):
        return Column(type="empty")
    frequent = cells.counts[present & (cells.counts >= COMMON)]
    if len(frequent) > limits.LEVELS or 2 * frequent.sum() < cells.counts[present].sum():
        return Column(type="text")
    values, other = _common_values(cells, present)
    return Column(type="category", values=values, other=other)


def _common_values(cells: Cells, among: Flags) -> tuple[list[str], bool]:
    """The values that are not rare, each in its commonest spelling, and whether any was left out."""
    counts: Counter[str] = Counter()
    spelt: dict[str, str] = {}
    for place in sorted(np.flatnonzero(among), key=lambda place: -cells.counts[place]):
        key = cells.keys[place]
        counts[key] += int(cells.counts[place])
        spelt.setdefault(key, cells.spellings[place].as_py() if np.isnan(cells.numbers[place]) else key)
    common = [spelt[key] for key, count in counts.items() if count >= COMMON and len(key) <= 200]
    return sorted(common, key=level_order), len(common) < len(counts)


def _outward(low: float, high: float) -> tuple[float, float]:
    """Round outward to multiples of the power of ten at or below the span."""
    low, high = (min(max(end, -1e300), 1e300) for end in (low, high))
    span = max(high - low, 1e-9 * abs(high)) if high > low else abs(high) or 1
    step = Decimal(10) ** math.floor(math.log10(span))
    first, last = math.floor(Decimal(repr(low)) / step), math.ceil(Decimal(repr(high)) / step)
    return float(first * step), float(max(last, first + 1) * step)
