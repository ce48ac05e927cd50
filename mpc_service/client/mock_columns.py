"""Makes up the columns of a table from its published schema alone.

The columns are independent of one another. They have what the schema tells of that can make a job fail: gaps, marks
for a missing value, and levels that are too rare to be listed.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpc_service.contract.job.schema import Column, Schema
from mpc_service.contract.levels import fold, is_number, level_key

Texts = NDArray[np.str_]

IMAGES = [f"made-up-images/{number}.png" for number in range(20)]
_COMMON = 5  # A party lists a value that this many rows have.
_GAP_FRACTION = 0.04
_FEW_CODES = 10  # Whole numbers that span more than this are measurements, and not codes.
_WHOLE_SPAN = 100  # Whole numbers that span no more than this would have been published as values.
_UNKNOWN_RANGE = (0.0, 100.0)
_TEXT_CHARACTERS = 1 << 25  # A table's long texts are shortened to about this many characters in all.
_WORDS = ["made", "up", "text", "about", "nobody", "mock", "invented", "words"]


def made_up_columns(
    schema: Schema, everyone: Sequence[Schema], random: np.random.Generator, keys: Collection[str] = ()
) -> dict[str, NDArray[Any]]:
    """Make up a party's table, with text for single values and numbers for arrays.

    `everyone` has all parties' schemas of the data set. The columns in `keys` link rows, whatever their types. Row n
    has the same ID at every party, so that rows link, and each column of dates is later than the one before.
    """
    rows = schema.rows
    days = np.datetime64("2000-01-01") + random.integers(9000, size=rows)
    columns: dict[str, NDArray[Any]] = {}
    long_texts = rows * sum(bool(column.characters) for column in schema.columns.values())
    for name, column in schema.columns.items():
        if column.type == "id" or fold(name) in map(fold, keys):
            columns[name] = np.arange(1, rows + 1).astype(str)
        elif column.type == "array":
            low, high = column.range or _UNKNOWN_RANGE
            columns[name] = low + (high - low) * random.random((rows, *(column.shape or [])), np.float32)
        elif column.type == "date":
            days = days + random.integers(1, 365, size=rows)
            columns[name] = days.astype(str)
        elif column.type == "image":
            columns[name] = random.choice(IMAGES, rows)
        elif column.type == "text" and column.characters:
            length = min(column.characters, math.ceil(_TEXT_CHARACTERS / long_texts))
            columns[name] = np.array([_sentence(length, random) for _ in range(rows)])
        else:
            elsewhere = [value for other in everyone if (copy := other.find(name)) for value in copy.values or []]
            columns[name] = _cells(column, elsewhere, rows, random)
    return columns


def _cells(column: Column, elsewhere: list[str], rows: int, random: np.random.Generator) -> Texts:
    if column.type == "empty":
        return random.choice(["", *column.missing], rows)
    may_have_gaps = column.type == "number" and not column.complete
    kinds_of_gap = [*column.missing, *[""] * may_have_gaps]
    gap_rows = min(rows // 2, max(len(kinds_of_gap), round(_GAP_FRACTION * rows))) if kinds_of_gap else 0
    gaps = np.resize(np.array(kinds_of_gap, str), gap_rows)
    if column.values:
        values = _levels(column.values, _rare_values(column, elsewhere), rows - gap_rows, random)
    elif column.type == "number":
        values = _numbers(column, rows - gap_rows, random)
    else:
        values = np.array([" ".join(words) for words in random.choice(_WORDS, (rows - gap_rows, 6))])
    return random.permutation(np.concatenate([values, gaps]))


def _sentence(length: int, random: np.random.Generator) -> str:
    """Make up a text of exactly this many characters. No word has fewer than three, with its space."""
    places = random.integers(len(_WORDS), size=length // 3 + 1)
    words = " ".join(_WORDS[place] for place in places)
    return f"{words[: length - 1]}."


def _levels(common: list[str], rare: list[str], rows: int, random: np.random.Generator) -> Texts:
    """Give each rare value too few rows to be listed, and the common ones equal parts of the rest."""
    seldom = random.permutation(np.repeat(np.array(rare, str), _COMMON - 1))[: rows // 3]
    in_turn = np.resize(np.repeat(common, _COMMON), rows - len(seldom))
    return np.concatenate([in_turn, seldom])


def _rare_values(column: Column, elsewhere: list[str]) -> list[str]:
    """Guess the values that a party has not listed. Those that another party lists are the likeliest."""
    if not column.other:
        return []
    listed = set(map(level_key, column.values or []))
    known = [value for value in dict.fromkeys(elsewhere) if level_key(value) not in listed]
    if column.type != "number":
        return known or ["made-up rare value"]
    low, high = column.range or _UNKNOWN_RANGE
    known = [value for value in known if is_number(value) and low <= float(value) <= high]
    spread = dict.fromkeys(f"{number:.0f}" for number in np.linspace(math.ceil(low), math.floor(high), _WHOLE_SPAN))
    unlisted = [value for value in spread if level_key(value) not in listed]
    return unlisted if high - low > _FEW_CODES else known or unlisted[:1]


def _numbers(column: Column, rows: int, random: np.random.Generator) -> Texts:
    """Draw from a hump inside the range. Numbers that may be counts are whole."""
    low, high = column.range or _UNKNOWN_RANGE
    numbers = low + (high - low) * random.beta(2, 3, rows)
    may_be_whole = column.other or high - low > _WHOLE_SPAN
    decimals = 0 if may_be_whole else 3 - math.floor(math.log10(high - low))
    return np.array([repr(number).removesuffix(".0") for number in numbers.round(decimals).tolist()])
