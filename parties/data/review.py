"""Looks in each column for signs that it was misread, which only the table's owner can settle."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mpc_service.common.reading import names
from mpc_service.common.reading.cells import Cells, Flags
from mpc_service.common.reading.detection_limits import beyond_limits
from mpc_service.common.reading.doubts import Doubt
from mpc_service.common.reading.settings import Conversion
from mpc_service.common.reading.source import Source
from mpc_service.contract.job.schema import Column
from mpc_service.contract.levels import MARKS

_CATEGORY_MARKS = ("?",)  # Any of the others can be a level, as `-` is of a test and `none` of a treatment.
_SENTINEL = r"^-[1-9](\.0+)?$|^-?(9*[6-9]|7+|8+|9+\.9+)(\.0+)?$"  # Such as -1, 99, 998, 777 and 999.9.
_QUOTED = 3  # The cells that a doubt quotes.
_FEW_CODES = 12  # A column with no more whole numbers than this may hold codes, whatever its name is.
_AS_IS = "--as-is COLUMN"
_AS_NUMBER = "--type COLUMN=number"


def marks_in(cells: Cells, column: Column) -> list[str]:
    """List the marks for a missing value that a column of this type has."""
    candidates = {"number": MARKS, "empty": MARKS, "category": _CATEGORY_MARKS}.get(column.type, ())
    words = pc.utf8_lower(cells.spellings.filter(np.isnan(cells.numbers)))
    found = set(words.filter(pc.is_in(words, value_set=pa.array(candidates, words.type))).to_pylist())
    return [mark for mark in candidates if mark in found]


def doubts_about(source: Source, name: str, cells: Cells, column: Column) -> Iterator[Doubt]:
    """Yield the doubts about a column with this drafted description, but for those that its owner has settled.

    Text among numbers stops a job, so the owner cannot accept it as it is.
    """
    conversion = source.conversion(name)
    if column.type == "number":
        yield from _text_among_numbers(name, cells, column)
    if conversion.as_is:
        return
    if column.missing:
        is_marked = cells.among(column.missing)
        what = "it has what looks like a mark for a missing value"
        evidence = cells.evidence(is_marked[cells.codes], 1)
        options = ("--missing COLUMN=CODE", "--missing CODE")
        yield Doubt("marks", name, what, options, evidence, tuple(column.missing), has_private_codes=False)
    if column.type == "number":
        unscaled = source.unscaled.get(name)
        yield from _missing_codes(name, unscaled if isinstance(unscaled, Cells) else cells)
    if column.type == "number" and not conversion.type:
        yield from _not_quantities(name, cells)
    if column.type in ("category", "text") and not conversion.type and not column.verbatim:
        yield from _numbers_among_text(name, cells)
    if column.type == "id" and not conversion.type and not (names.names_an_id(name) or names.may_name_an_id(name)):
        what = "it seems to number the rows, so it is taken as an ID"
        yield Doubt("serial", name, what, ("--type COLUMN=id", _AS_NUMBER))
    if column.type in ("category", "id") or column.verbatim or _may_hold_codes(cells, column, conversion):
        yield from _merged_spellings(name, cells, column)


def _text_among_numbers(name: str, cells: Cells, column: Column) -> Iterator[Doubt]:
    is_text = np.isnan(cells.numbers) & ~cells.missing(column.missing)
    if not is_text.any():
        return
    is_limit = beyond_limits(cells)
    if is_limit.any():
        what = "it has values beyond a detection limit, and no job can use it as numbers until you say how to read them"
        options = tuple(f"--detection-limits COLUMN={way}" for way in ("limit", "half", "missing"))
        yield Doubt("detection_limits", name, what, options, cells.evidence(is_limit[cells.codes], _QUOTED))
    is_text &= ~is_limit
    if is_text.any():
        what = "it has text among its numbers, which stops a job that does not list that text as missing"
        evidence = cells.evidence(is_text[cells.codes], _QUOTED)
        codes = tuple(text[:80] for text in cells.spellings.filter(is_text)[:5].to_pylist())
        yield Doubt("text", name, what, ("--missing COLUMN=CODE", "--type COLUMN=category"), evidence, codes)


def _numbers_among_text(name: str, cells: Cells) -> Iterator[Doubt]:
    """Find a column of measurements that has too many different remarks among them to be drafted as numbers."""
    is_measured = ~np.isnan(cells.numbers)
    if is_measured.sum() <= _FEW_CODES or names.names_personal_details(name):
        return
    is_measured |= beyond_limits(cells)
    is_text = ~is_measured & ~cells.missing()
    if cells.counts[is_measured].sum() > cells.counts[is_text].sum():
        what = "most of its values are numbers, but with so many texts among them it is not read as numbers"
        evidence = cells.evidence(is_text[cells.codes], _QUOTED)
        yield Doubt("mixed", name, what, (_AS_NUMBER, _AS_IS), evidence)


def _missing_codes(name: str, cells: Cells) -> Iterator[Doubt]:
    """Find numbers such as 999, -1 and 0 that stand apart from all the others."""
    is_number = ~np.isnan(cells.numbers)
    is_sentinel = cells.matching(_SENTINEL)
    others = np.unique(cells.numbers[is_number & ~is_sentinel])
    if len(others) < 2:
        return
    # A small sentinel may be an ordinary value. Any that follows on from the others is one of them.
    low, high = others[0], others[-1]
    for number in np.unique(cells.numbers[is_sentinel]):
        if high < number <= high + 1:
            high = number
    is_common = cells.counts >= max(5, 5 * np.median(cells.counts[is_number & ~is_sentinel]))
    gap = np.maximum(cells.numbers - high, low - cells.numbers)
    is_apart = (gap > max(1, (high - low) / 2)) | ((gap > 1) & is_common)
    is_only_negative = (cells.numbers < 0) & (low >= 0) & (len(others) > 2) & ((cells.numbers < 0).sum() <= 3)
    is_code = is_sentinel & (is_apart | is_only_negative)
    is_code |= (cells.numbers == 0) & _is_far_from_zero(cells, is_number & ~is_code & (cells.numbers != 0))
    if is_code.any():
        what = "it has numbers that stand apart from the rest, as codes for a missing value do"
        codes = tuple(f"{number:.15g}" for number in np.unique(cells.numbers[is_code]))
        evidence = cells.evidence(is_code[cells.codes], _QUOTED)
        yield Doubt("missing_code", name, what, ("--missing COLUMN=CODE", _AS_IS), evidence, codes)


def _is_far_from_zero(cells: Cells, among: Flags) -> bool:
    """Return whether many different numbers all lie over a standard deviation above 0, as blood pressures do."""
    if among.sum() < 20:
        return False
    lower, upper = np.quantile(cells.numbers[among], [0.16, 0.84], weights=cells.counts[among], method="inverted_cdf")
    return bool(cells.numbers[among].min() > max(1, (upper - lower) / 2))


def _not_quantities(name: str, cells: Cells) -> Iterator[Doubt]:
    """Find whole numbers that may be IDs, or codes of categories. Either would get a slope."""
    is_number = ~np.isnan(cells.numbers)
    distinct = np.unique(cells.numbers[is_number])
    if len(distinct) <= 2 or (distinct % 1).any() or names.names_a_quantity(name):
        return
    by_row = cells.numbers[cells.codes][is_number[cells.codes]]
    has_few = len(distinct) <= min(_FEW_CODES, len(by_row) / 3)
    if has_few or names.names_a_code(name) or cells.matching("^0[0-9]").any():
        what = f"its {len(distinct):,} different whole numbers may be codes, and are read as quantities"
        yield Doubt("codes", name, what, ("--type COLUMN=category", _AS_NUMBER))
    elif _look_like_ids(by_row, distinct):
        yield Doubt("id", name, "its numbers may be IDs, and are read as quantities", ("--type COLUMN=id", _AS_NUMBER))


def _look_like_ids(by_row: NDArray[np.float64], distinct: NDArray[np.float64]) -> bool:
    """IDs rise from row to row, or all have the same large number of digits. One person's rows stand together."""
    steps = np.diff(by_row)
    if len(distinct) < 20 or distinct[0] < 0 or np.count_nonzero(steps) >= len(distinct):
        return False
    if len(f"{distinct[0]:.0f}") == len(f"{distinct[-1]:.0f}") >= 5:
        return True
    return bool((steps >= 0).all()) and (len(distinct) == len(by_row) or distinct[0] >= 1000)


def _may_hold_codes(cells: Cells, column: Column, conversion: Conversion) -> bool:
    return column.type in ("number", "text") and not conversion.type and bool(cells.matching("^0[0-9]").any())


def _merged_spellings(name: str, cells: Cells, column: Column) -> Iterator[Doubt]:
    """Find spellings that count as one value.

    `Yes` and `yes` are surely the same. Spellings that differ in their leading zeros, or in the case of one or two
    letters as genotypes do, may well not be, and only they are a doubt that the schema publishes.
    """
    keys = pc.utf8_lower(cells.spellings)
    if not column.verbatim:
        keys = pc.replace_substring_regex(keys, r"^\+?0*([0-9]+)(?:(\.[0-9]*[1-9])0*|\.0*)?$", r"\1\2")
    groups = pc.dictionary_encode(keys).indices.to_numpy()
    is_merged = (np.bincount(groups)[groups] > 1) & ~cells.missing()
    if not is_merged.any():
        return
    has_zeros = is_merged & cells.matching("^0[0-9]")
    is_short = is_merged & cells.matching(r"^\pL{1,2}$") & ~cells.among(["no"])
    is_suspect = has_zeros | is_short
    shown = np.unique(groups[is_suspect if is_suspect.any() else is_merged])[:_QUOTED]
    evidence = "; ".join(
        " and ".join(repr(text[:80]) for text in cells.spellings.filter(groups == group)[:4].to_pylist())
        for group in shown
    )
    options: tuple[str, ...] = (_AS_IS,)
    if column.type != "id":
        are_numbers = not np.isnan(cells.numbers[is_merged]).all()
        options = ("--type COLUMN=code" if are_numbers else "--map FILE", *options)
    kind = "spellings" if is_suspect.any() else "harmless_spellings"
    yield Doubt(kind, name, "it has different spellings that count as one value", options, evidence)
