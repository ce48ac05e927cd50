"""Drafts the schema that a party publishes for a table. It is coarse, so that no single row shows in it."""

import math
import re
from collections import Counter
from decimal import Decimal
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from mpc_service.common.reading.cells import Cells, Flags
from mpc_service.common.reading.source import Source
from mpc_service.contract import limits
from mpc_service.contract.errors import InputError
from mpc_service.contract.job.schema import Column, Schema
from mpc_service.contract.levels import level_order
from parties.data.images import PINNED

COMMON = 5  # A value is published only if at least this many rows have it.
_MAX_CODES = 100  # A column of numbers with at most this many distinct values may serve as a category too.
_MAX_WORDS = 3  # A column of numbers may have this many distinct words, for a job to list as missing.
# These are matched with a column's name, in lower case and with a space between its words.
_PERSONAL = re.compile(
    r"\b((sur|first|last|full|fore|vor|nach|user)?name|nom|prénom|e ?mail|(tele)?phone|mobile|address|street|iban)\b"
)
_PERSON = "(patient|subject|person|participant|customer|client|member|account|employee|user|household)"
_KEY = "(id|key|nbr|nr|no|num|number|#)"
_ALWAYS_ID = re.compile(rf"\b((p|pat|u?subj|study|case|record)?id|mrn|ssn|uuid|guid|{_PERSON} ?{_KEY})$|^{_PERSON}$")
_CODE = re.compile(r"\b(type|kind|class|category|status|source|reason|disposition) id$")  # Of a thing, not of a person.
_MAYBE_ID = re.compile(rf"\b{_KEY}$|#$")


def draft_schema(source: Source) -> Schema:
    """Infer each column's type, with a rounded range or its common values.

    The number of rows is rounded up to two significant digits, and to a multiple of ten.
    """
    rows = len(source.lines)
    step = max(10, 10 ** (len(str(rows)) - 2))
    rounded_rows = math.ceil(rows / step) * step
    columns = {
        name: _draft_cells(name, column) if isinstance(column, Cells) else _draft_array(column)
        for name, column in source.columns.items()
    }
    return Schema(rows=rounded_rows, columns=columns)


def check_schema(edited: Schema, drafted: Schema, rows: int) -> None:
    """Refuse a schema that an owner has edited, if it cannot describe the table.

    An owner may publish less than the draft, or other ranges and values.
    """
    faults = []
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
    if faults:
        raise InputError(f"The schema does not fit the table: {'; '.join(faults)}. Give --schema one that does.")


def _draft_array(array: NDArray[Any]) -> Column:
    finite = array[np.isfinite(array)] if array.dtype.kind == "f" else array
    bounds = _round_outward(float(finite.min()), float(finite.max())) if finite.size else (0, 1)
    return Column(type="array", shape=list(array.shape[1:]), range=bounds)


def _draft_cells(name: str, cells: Cells) -> Column:
    """Infer the type of a column of single values, and what to publish of it.

    Marks such as `?` may be a job's code for a missing value, so they do not stop a column from being one of numbers.
    """
    is_present = ~cells.missing()
    if is_present.any() and cells.matching(PINNED)[is_present].all():
        return Column(type="image")
    is_number = ~np.isnan(cells.numbers)
    is_word = is_present & ~is_number
    if is_word.any():
        is_word &= cells.matching(r"[\pL\pN]")
    if hidden := _hidden_type(name, cells, is_number, is_word):
        return Column(type=hidden)
    if cells.counts[is_number].sum() > cells.counts[is_word].sum() and is_word.sum() <= _MAX_WORDS:
        return _draft_number(cells, is_number)
    if not is_word.any() and cells.spellings.filter(is_present).to_pylist() in ([], ["?"], ["-"], ["."]):
        return Column(type="empty")
    common_counts = cells.counts[is_present & (cells.counts >= COMMON)]
    if len(common_counts) > limits.LEVELS or 2 * common_counts.sum() < cells.counts[is_present].sum():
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
    title = _as_words(name)
    if _PERSONAL.search(title) and (is_word.any() or np.abs(numbers).min() > 1e4):
        return "text"
    if _ALWAYS_ID.search(title) and not _CODE.search(title):
        return "id"
    if _MAYBE_ID.search(title) and distinct > min(_MAX_CODES, rows / 2):
        return "id"
    is_serial_number = distinct == rows > _MAX_CODES and not is_word.any() and np.ptp(numbers) < 2 * rows
    return "id" if is_serial_number else None


def _as_words(name: str) -> str:
    """Split a name like `patientID_2` into words in lower case, with a space between them and without digits."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W\d_]+|#", spaced.lower()))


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
