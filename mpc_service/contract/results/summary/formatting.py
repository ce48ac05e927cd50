"""Writes numbers as journals print them, with the digits that their precision warrants."""

import math

from mpc_service.contract.models.fitted import Interval

Cell = float | Interval | None

NOT_AVAILABLE = "n/a"
HIDDEN = "hidden"  # For a count, where a dash would be read as 0.
NOT_ESTIMABLE = "not estimable"
LEFT_OUT = "left out"
LARGEST_RATIO = 10_000

_SIGNIFICANCE_LEVELS = (0.1, 0.05, 0.01, 0.005, 0.001)
_MOST_DECIMALS = 8  # Beyond these, a number is written with an exponent.


def figure(value: Cell, digits: int) -> str:
    """Format a count in full, and any other number or an interval to that many significant digits."""
    if value is None:
        return NOT_AVAILABLE
    if isinstance(value, tuple):
        return " to ".join(figure(end, digits) for end in value)
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.{digits}g}"


def count_text(count: float | None) -> str:
    """Format a number of rows, which is null only if the disclosure limits hide it."""
    return HIDDEN if count is None else f"{count:,.0f}"


def fixed(value: float | None, decimals: int) -> str:
    """Format a number with that many decimals, or with an exponent if it would be too long."""
    if value is None:
        return NOT_AVAILABLE
    if decimals > _MOST_DECIMALS or abs(value) >= 1e12:
        return f"{value:.2e}"
    return f"{value:z,.{decimals}f}"


def decimals_of(scale: float | None, digits: int = 2) -> int:
    """Give the decimals at which a number of this size has that many significant digits."""
    if not scale or not math.isfinite(scale):
        return digits
    return max(0, digits - 1 - math.floor(math.log10(abs(scale))))


def percent_text(share: float | None, decimals: int = 1) -> str:
    """Format a share from 0 to 1 as a percentage."""
    return NOT_AVAILABLE if share is None else f"{share:z.{decimals}%}"


def p_value_text(p: float | None) -> str:
    """Format a p-value with two or three decimals, or as many more as keep it off a significance level."""
    if p is None:
        return NOT_AVAILABLE
    if p < 0.001:
        return "<0.001"
    if p > 0.99:
        return ">0.99"
    decimals = 2 if p >= 0.1 else 3
    while round(p, decimals) in _SIGNIFICANCE_LEVELS and p not in _SIGNIFICANCE_LEVELS:
        decimals += 1
    return f"{p:.{decimals}f}"


def p_value_phrase(p: float | None) -> str:
    """Write a p-value for a sentence, as "p = 0.032" or "p < 0.001"."""
    text = p_value_text(p)
    return f"p {text[0]} {text[1:]}" if text[0] in "<>" else f"p = {text}"


def estimate_text(value: float | None, interval: Interval | None) -> str:
    """Format an estimate with any interval, as "0.94 (0.67 to 1.22)". The interval's width sets the digits."""
    if value is None or not interval:
        return figure(value, 4)
    decimals = decimals_of((interval[1] - interval[0]) / 4)
    low, high = (_beside(end, 0, decimals) for end in interval)
    return f"{fixed(value, decimals)} ({low} to {high})"


def error_text(value: float | None, standard_error: float | None) -> str:
    """Format an estimate with any standard error, as "0.94 (0.14)"."""
    if value is None or not standard_error:
        return figure(value, 4)
    decimals = decimals_of(standard_error)
    return f"{fixed(value, decimals)} ({fixed(standard_error, decimals)})"


def ratio_text(ratio: float | None, interval: Interval | None) -> str:
    """Format a ratio with any interval, as "2.57 (1.95 to 3.39)". A narrow interval gets more decimals."""
    if ratio is None:
        return NOT_AVAILABLE
    if not interval:
        return _ratio(ratio, max(2, decimals_of(ratio - 1)))
    decimals = max(2, decimals_of((interval[1] - interval[0]) / 5, 1))
    low, high = (_ratio(end, decimals, is_end=True) for end in interval)
    if low == high and is_off_scale(ratio):
        return low
    return f"{_ratio(ratio, decimals)} ({low} to {high})"


def is_off_scale(ratio: float) -> bool:
    """Tell whether a ratio is too far from 1 to be printed."""
    return not 1 / LARGEST_RATIO <= ratio <= LARGEST_RATIO


def _ratio(ratio: float, decimals: int, is_end: bool = False) -> str:
    if is_off_scale(ratio):
        return f">{LARGEST_RATIO:,}" if ratio > 1 else f"<{1 / LARGEST_RATIO:g}"
    if ratio >= 100 and decimals == 2:
        return fixed(ratio, 0)
    decimals = max(decimals, decimals_of(ratio))
    if decimals > _MOST_DECIMALS:
        return f"{ratio:.{decimals}f}"
    return _beside(ratio, 1, decimals) if is_end else fixed(ratio, decimals)


def _beside(end: float, no_effect: float, decimals: int) -> str:
    """Format the end of an interval with the decimals that show on which side of no effect it lies."""
    while round(end, decimals) == no_effect != end and decimals <= _MOST_DECIMALS:
        decimals += 1
    return f"{end:.{decimals}f}" if no_effect else fixed(end, decimals)


def counted(count: int, noun: str) -> str:
    """Write a count with its noun, in the singular or the plural."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
