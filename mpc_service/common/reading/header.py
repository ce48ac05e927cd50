"""Checks that a file's first line is a header.

Column names are published to the other members, so a person's record must never be mistaken for them.
"""

import re
from collections.abc import Sequence

from mpc_service.contract.errors import DataError
from mpc_service.contract.levels import ALWAYS_MISSING, MARKS, fold, is_number

_FIX = "add one, or set --header-line"
_MISSING_MARKS = (*ALWAYS_MISSING, *(mark for mark in MARKS if not mark.isalpha()))
_FIGURE = re.compile(r"\W*\d[\W\d]*|\d\d?[- ]?[A-Za-z]{3}[- ]?\d{2,4}")  # Such as $37.50, 1/2/24 and 15MAR2021.


def check_header(names: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Raise if the names look like one more row of data. `rows` are the first few below them."""
    if any(is_number(name) or _FIGURE.fullmatch(name) for name in names):
        raise DataError(f"the first row is not a header, since it holds a number or a date; {_FIX}")
    columns = []
    for place, name in enumerate(names):
        values = [row[place] for row in rows if place < len(row) and row[place].strip()]
        if name and values:
            columns.append((name, values))
    # A name above a column of numbers shows a header, whatever the other names are.
    if any(fold(name) not in _MISSING_MARKS and _are_mostly_numbers(values) for name, values in columns):
        return
    if any(_splits_like_values(name, values, is_only_column=len(names) == 1) for name, values in columns):
        raise DataError(
            "the first row is not a header, or its values are separated by spaces or another character that is not "
            "read; save the file with commas and a header, or set --separator or --header-line"
        )
    # One such name is common in a header, as when `spam` is above the values `spam` and `ham`.
    if sum(_is_like_a_value(name, values) for name, values in columns) > 1:
        raise DataError(f"the first row is not a header, since it holds values that other rows hold too; {_FIX}")


def _are_mostly_numbers(values: Sequence[str]) -> bool:
    return 2 * sum(map(is_number, values)) > len(values)


def _is_like_a_value(name: str, values: Sequence[str]) -> bool:
    return fold(name) in _MISSING_MARKS or fold(name) in map(fold, values)


def _splits_like_values(name: str, values: Sequence[str], is_only_column: bool) -> bool:
    """Return whether the name splits into several fields as most values do, so that it may be a record's cells.

    If the table has other columns, one of those fields must also be a number.
    """
    pattern = _numeric_pattern(name)
    if len(pattern) < 2:
        return False
    others = [_numeric_pattern(value) for value in values]
    if is_only_column and any(pattern):  # A name of two words in a record makes the number of fields vary.
        alike = sum(len(other) > 1 and any(other) for other in others)
    elif is_only_column:
        alike = sum(len(other) == len(pattern) for other in others)
    elif any(pattern):
        alike = sum(other == pattern for other in others)
    else:
        return False
    return 2 * alike > len(values)


def _numeric_pattern(text: str) -> list[bool]:
    """Split a text into fields at spaces and punctuation, and return whether each is a number."""
    return [is_number(field) for field in re.findall(r"[\w.+-]+", text)]
