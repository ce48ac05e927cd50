"""Normalises dates to YYYY-MM-DD. A time of day follows after a space, unless it is midnight."""

import contextlib
import re
from datetime import datetime

import numpy as np
import pyarrow.compute as pc

from mpc_service.common.reading.cells import Cells
from mpc_service.common.reading.doubts import Doubt
from mpc_service.common.reading.names import may_name_an_id, names_an_id
from mpc_service.common.reading.source import Source
from mpc_service.contract.errors import DataError

_PART = "([0-9]{1,4}|[A-Za-z]{3,9})"
_DATE = rf"^{_PART}(?:[-/]|\. ?| ){_PART}(?:[-/]|[.,] ?| )([0-9]{{1,4}})((?:,? |T)[0-9]{{1,2}}:.*)?$"
# Formats for strptime, whose three parts are joined by spaces.
_UNAMBIGUOUS = ["%Y %m %d", *(f"{order} %{year}" for order in ("%d %b", "%d %B", "%b %d", "%B %d") for year in "Yy")]
_FORMATS = {
    "day-first": ["%d %m %Y", "%d %m %y", *_UNAMBIGUOUS],
    "month-first": ["%m %d %Y", "%m %d %y", *_UNAMBIGUOUS],
    "year-first": ["%y %m %d", *_UNAMBIGUOUS],
}
_SHORT_ISO = r"^[0-9]{2}-[0-9]{2}-[0-9]{2}($|[ T])"  # The one spelling in which a short year may well come first.
# Dates without separators, each with the spelling that `_DATE` matches.
_SAS_DAY = "([0-9]{1,2})([A-Za-z]{3})([0-9]{4}|[0-9]{2})"
_SAS_DATES = {f"^{_SAS_DAY}$": r"\1 \2 \3", f"^{_SAS_DAY}[: ]([0-9]{{1,2}}:.*)$": r"\1 \2 \3 \4"}
_DIGIT_DAY = "((?:19|20)[0-9]{2})(0[1-9]|1[0-2])([0-3][0-9])"
_DIGIT_DATES = {
    rf"^{_DIGIT_DAY}(?:\.0)?$": r"\1 \2 \3",
    f"^{_DIGIT_DAY}T?([0-2][0-9])([0-5][0-9])$": r"\1 \2 \3 \4:\5:00",
    f"^{_DIGIT_DAY}T?([0-2][0-9])([0-5][0-9])([0-5][0-9])$": r"\1 \2 \3 \4:\5:\6",
}
_DIGITS_ONLY = f"^{_DIGIT_DAY}[0-9.]*$"
_MINIMUM_SHARE = 0.9  # A column holds dates if this share of its values with a digit can be read as dates.


def respell_dates(source: Source, given: str | None) -> None:
    """Normalise every column of dates in place. `given` is the order of day, month and year, if the owner set it."""
    for name, cells in source.single_columns(read_as="date"):
        is_declared = source.conversion(name).type == "date"
        separated = _separated(name, cells, given if is_declared else None, is_declared)
        if not is_declared and not np.isnan(separated.numbers).any():
            continue
        dates = _normalise_dates(source, name, separated, given)
        if dates is None:
            dates = cells
        elif not is_declared and cells.matching(_DIGITS_ONLY).any():
            what = "its numbers were read as dates, with the year first"
            source.doubts.append(Doubt("dates", name, what, ("--type COLUMN=date", "--type COLUMN=number")))
        source.columns[name] = dates = _normalise_times(dates)
        if is_declared and np.isnan(dates.days).all() and not dates.missing().all():
            raise DataError(
                f"column {name!r} is not read as dates; set --dates or --missing, or give it another --type",
                cells.evidence(~cells.missing()[cells.codes]),
            )


def _separated(name: str, cells: Cells, order: str | None, is_declared: bool) -> Cells:
    """Put spaces between the parts of dates that have none, such as `15MAR2021` and `20200125`.

    An ID can look like the latter. Digits are read in another `order` only if the owner says that they are dates.
    """
    rewrites = dict(_SAS_DATES)
    if order in ("day-first", "month-first"):
        rewrites[r"^([0-9]{1,2})([0-9]{2})([0-9]{4})$"] = r"\1 \2 \3"
    elif is_declared or not (names_an_id(name) or may_name_an_id(name)):
        rewrites |= _DIGIT_DATES
    if not cells.matching("|".join(rewrites)).any():  # Most columns have none, and this takes one pass.
        return cells
    for pattern, replacement in rewrites.items():
        if (matches := cells.matching(pattern)).any():
            texts = pc.replace_substring_regex(cells.spellings.filter(matches), pattern, replacement)
            cells = cells.respelt(matches, texts)
    return cells


def _normalise_dates(source: Source, name: str, cells: Cells, given: str | None) -> Cells | None:
    """Rewrite a column's dates as ISO dates, in the order under which the most rows are valid, or return None."""
    is_iso = ~np.isnan(cells.days)
    is_candidate = cells.matching(_DATE) & ~is_iso
    if not is_candidate.any():
        return None
    texts = cells.spellings.filter(is_candidate).to_pylist()
    orders = [given] if given else _possible_orders(cells)
    readings = {order: _parse_dates(texts, _FORMATS[order]) for order in orders}
    valid_rows = {}
    for order, dates in readings.items():
        is_valid = [bool(date) for date in dates]
        valid_rows[order] = cells.counts[is_candidate][is_valid].sum()
    best = max(orders, key=lambda order: valid_rows[order])

    rows_with_dates = valid_rows[best] + cells.counts[is_iso].sum()
    rows_with_digits = cells.counts[~cells.missing() & cells.matching(r"\pN")].sum()
    if rows_with_dates < _MINIMUM_SHARE * rows_with_digits:
        return None
    for order, dates in readings.items():
        if dates == readings[best]:
            continue
        if valid_rows[order] == valid_rows[best] or _parses_another(dates, readings[best]):
            raise DataError(
                f"column {name!r} has dates that can be read two ways; set --dates to {' or '.join(orders)}",
                cells.evidence(is_candidate[cells.codes]),
            )
    if any(dates != readings[best] for dates in readings.values()):
        source.guesses[f"dates of {name}"] = best
    return cells.respelt(is_candidate, [date or text for date, text in zip(readings[best], texts, strict=True)])


def _possible_orders(cells: Cells) -> list[str]:
    orders = ["day-first", "month-first"]
    if cells.matching(_SHORT_ISO).any():
        orders.append("year-first")
    return orders


def _normalise_times(cells: Cells) -> Cells:
    """Put a space in place of ISO's `T`, and drop a zero fraction of a second and the time of midnight."""
    has_time = ~np.isnan(cells.days) & cells.matching(":")
    if not has_time.any():
        return cells
    texts = cells.spellings.filter(has_time)
    texts = pc.replace_substring_regex(texts, r"^(.{10})T", r"\1 ")
    texts = pc.replace_substring_regex(texts, r"\.0+$", "")
    texts = pc.replace_substring_regex(texts, r" 0?0:00(:00)?$", "")
    return cells.respelt(has_time, texts)


def _parses_another(rival: list[str], best: list[str]) -> bool:
    """Return whether the rival order makes a date of any value that the best order cannot."""
    return any(theirs and not ours for theirs, ours in zip(rival, best, strict=True))


def _parse_dates(texts: list[str], formats: list[str]) -> list[str]:
    """Return each text as an ISO date, a space and its time of day, or as a blank if it is not a date."""
    iso_days: dict[str, str] = {}  # strptime is slow, and many times may share a day.
    dates = []
    for found in map(re.compile(_DATE).match, texts):
        if not found:
            dates.append("")
            continue
        *parts, time = found.groups("")
        day = " ".join(parts)
        if day not in iso_days:
            iso_days[day] = _parse_day(day, formats)
        dates.append(f"{iso_days[day]} {time.lstrip(', T')}" if iso_days[day] else "")
    return dates


def _parse_day(text: str, formats: list[str]) -> str:
    for form in formats:
        with contextlib.suppress(ValueError):
            return datetime.strptime(text, form).date().isoformat()
    return ""
