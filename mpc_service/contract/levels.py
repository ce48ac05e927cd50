"""Decides when two spellings are the same column name, or the same level of a category."""

import re
import unicodedata

Level = str | bool | int | float

NUMBER_PATTERN = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"
ALWAYS_MISSING = ("", "na", "n/a", "nan", "null", "#n/a")
# What else people and programs write for a missing number. A schema may publish these, since they are no one's values.
MARKS = (
    *("?", ".", "-", "--", "*", "\N{EN DASH}", "\N{EM DASH}", "\\n", "<na>", "n.a.", "none", "missing", "unknown"),
    *("#div/0!", "#value!", "#ref!", "#num!", "#null!", "#name?"),
)


def composed(text: str) -> str:
    """Return the text in Unicode normal form NFC, since an accent can be stored within its letter or after it."""
    return unicodedata.normalize("NFC", text)


def fold(text: str) -> str:
    """Return the form in which names are compared, which ignores letter case and surrounding spaces."""
    return composed(text).strip().lower()


def level_key(value: Level) -> str:
    """Return the form in which levels are compared. It is equal for `1`, `1.0` and `"01"`, and for `Yes` and ` yes`."""
    text = fold(str(value))
    if re.fullmatch(r"[+-]?[0-9]{1,40}", text):
        return str(int(text))
    if re.match(NUMBER_PATTERN, text):
        number = float(text)
        return str(int(number)) if number.is_integer() else repr(number)
    return text


def verbatim_key(value: Level) -> str:
    """Return the form in which codes are compared. A text keeps its zeros, so `"0389"` and `"389"` differ."""
    return fold(value) if isinstance(value, str) else level_key(value)


def is_number(value: Level) -> bool:
    """Return whether a level is written as a decimal number, with or without an exponent."""
    return re.match(NUMBER_PATTERN, level_key(value)) is not None


def level_order(value: Level) -> tuple[float, str]:
    """Return a sort key that puts numbers first, by size, and then texts."""
    key = level_key(value)
    size = float(key) if is_number(value) else float("inf")
    return size, verbatim_key(value)


def spreadsheet_text(cell: str) -> str:
    """Escape a CSV cell that a spreadsheet would otherwise run as a formula (CSV injection)."""
    if cell.lstrip().startswith(("=", "+", "-", "@")) and not is_number(cell):
        return f"'{cell}"
    return cell
