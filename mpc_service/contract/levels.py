"""When two spellings are the same name or the same category."""

import re
import unicodedata

Level = str | bool | int | float

NUMBER_PATTERN = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"
ALWAYS_MISSING = ("", "na", "n/a", "nan", "null", "#n/a")


def composed(text: str) -> str:
    """An accent can be stored with its letter or after it."""
    return unicodedata.normalize("NFC", text)


def fold(text: str) -> str:
    """Letter case and surrounding spaces never matter."""
    return composed(text).strip().lower()


def level_key(value: Level) -> str:
    """Equal for `1`, `1.0` and `"01"`, and for `Yes` and ` yes`."""
    text = fold(str(value))
    if re.fullmatch(r"[+-]?[0-9]{1,40}", text):
        return str(int(text))
    if re.match(NUMBER_PATTERN, text):
        number = float(text)
        return str(int(number)) if number.is_integer() else repr(number)
    return text


def is_number(value: Level) -> bool:
    return re.match(NUMBER_PATTERN, level_key(value)) is not None


def level_order(value: Level) -> tuple[float, str]:
    """Numbers by size, then text."""
    return float(level_key(value)) if is_number(value) else float("inf"), level_key(value)


def spreadsheet_text(cell: str) -> str:
    """So that no spreadsheet takes it for a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) and not is_number(cell) else cell
