"""Turns durations into numbers of days, however a program wrote them."""

import re
from datetime import timedelta

import numpy as np

from mpc_service.common.reading.cells import Cells

DAYS = "days"  # The unit of a column of durations.
DAY_SECONDS = 86_400

_NUMBER = r"[0-9]+(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?"
_CLOCK = rf"([-+]?)([0-9]+):([0-9]{{2}})(?::({_NUMBER}))?"
# As pandas, Python, R and PostgreSQL write them: `3 days 04:00:00`, `3 days, 4:00:00`, `3 days` and `04:00:00`.
_SPOKEN = rf"^(?:(-?{_NUMBER}) days?)?(?:(?:^|,? ){_CLOCK})?$"
_ISO = rf"^(-?)P(?:({_NUMBER})D)?(?:T(?:({_NUMBER})H)?(?:({_NUMBER})M)?(?:({_NUMBER})S)?)?$"  # As in `PT72H00M00S`.
_NO_TIME_OF_DAY = r"day|^-?PT?[0-9]|^-|^(2[5-9]|[3-9][0-9]|[0-9]{3,}):[0-9]{2}:"


def duration_text(duration: timedelta) -> str:
    """Write a duration from a sheet or a database in a way that `as_days` reads."""
    return f"{duration / timedelta(days=1)!r} days"


def as_days(cells: Cells) -> Cells | None:
    """Return a column of durations as numbers of days, or None for any other column.

    Every value with a digit must be a duration, and one of them must be no time of day.
    """
    if not np.isnan(cells.numbers).all():
        return None
    has_digit = cells.matching("[0-9]")
    is_duration = (cells.matching(_SPOKEN) | cells.matching(_ISO)) & has_digit
    if (has_digit & ~is_duration).any() or not cells.matching(_NO_TIME_OF_DAY)[is_duration].any():
        return None
    if cells.counts[is_duration].sum() < cells.counts[~is_duration & ~cells.missing()].sum():
        return None
    texts = cells.spellings.filter(is_duration).to_pylist()
    return cells.respelt(is_duration, [f"{_days(text):.15g}" for text in texts])


def _days(text: str) -> float:
    """The sign of a spoken duration's days does not apply to its hours, as in Python's `-1 day, 23:00:00`."""
    if spoken := re.match(_SPOKEN, text):
        days, sign, *clock = spoken.groups("0")
        return float(days) + _signed(sign, _clock_days(*clock))
    iso = re.match(_ISO, text)
    assert iso
    sign, days, *clock = iso.groups("0")
    return _signed(sign, float(days) + _clock_days(*clock))


def _clock_days(hours: str, minutes: str, seconds: str) -> float:
    return (3600 * float(hours) + 60 * float(minutes) + float(seconds)) / DAY_SECONDS


def _signed(sign: str, size: float) -> float:
    return -size if sign == "-" else size
