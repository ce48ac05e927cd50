"""A column of single values, dictionary-encoded so that the work on each distinct spelling is done once."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mpc_service.contract.levels import (
    ALWAYS_MISSING,
    NUMBER_PATTERN,
    Level,
    composed,
    is_number,
    level_key,
    verbatim_key,
)

Flags = NDArray[np.bool_]  # A boolean mask.
Index = NDArray[np.int64]  # Positions or counts.

_ISO_DATE = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}($|[ T][0-9])"


class Cells:
    """A column as its distinct `spellings`, an Arrow array of strings, and the place of each row's among them.

    `codes` has that place for each row, and `lines` has each row's line in its file. Every other array has one entry
    for each spelling: index it with `codes` to have one for each row. `key` gives the form in which its values are
    compared with levels.
    """

    def __init__(
        self, spellings: Any, codes: NDArray[np.int32], lines: Index, key: Callable[[Level], str] = level_key
    ) -> None:
        self.key = key
        self.spellings = spellings
        self.codes = codes
        self.lines = lines

    @classmethod
    def of(cls, values: Any, lines: Index) -> Self:
        """Encode an Arrow array of any type that can be cast to text. A null becomes a blank."""
        encoded = pc.dictionary_encode(values)
        spellings = pa.concat_arrays([_as_texts(encoded.dictionary), pa.array([""], pa.large_string())])
        blank = len(spellings) - 1
        codes = encoded.indices.cast(pa.int32()).fill_null(blank).to_numpy()
        is_used = np.bincount(codes, minlength=len(spellings)) > 0
        new_codes = np.cumsum(is_used, dtype=np.int32) - 1
        return cls(spellings.filter(is_used), new_codes[codes], lines).respelt()

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def nbytes(self) -> int:
        """The memory that the column takes, with its numbers and counts."""
        return int(self.codes.nbytes + self.spellings.nbytes + 16 * len(self.spellings))

    def respelt(self, where: Flags | None = None, new: Any = None) -> Self:
        """Return the column with the spellings that `where` marks replaced by `new`, which has one for each mark.

        All spellings are also trimmed and put in Unicode normal form, and those that are then equal are merged.
        """
        text = self.spellings
        if where is not None:
            text = pc.replace_with_mask(text, pa.array(where), pa.array(new, pa.large_string()))
        tidy = pc.utf8_trim_whitespace(text.fill_null(""))
        if not pc.all(pc.string_is_ascii(tidy)).as_py():
            tidy = pa.array(map(composed, tidy.to_pylist()), pa.large_string())
        if tidy.equals(self.spellings):
            return self
        encoded = pc.dictionary_encode(tidy)
        return type(self)(encoded.dictionary, encoded.indices.to_numpy()[self.codes], self.lines, self.key)

    def verbatim(self) -> Self:
        """Return the column as one of codes, in which `0389` and `389` are different levels."""
        return type(self)(self.spellings, self.codes, self.lines, verbatim_key)

    def with_values(self, by_row: Mapping[int, str]) -> Self:
        """Return the column with other values in some of its rows."""
        codes = self.codes.copy()
        codes[list(by_row)] = len(self.spellings) + np.arange(len(by_row))
        spellings = pa.concat_arrays([self.spellings, pa.array(by_row.values(), pa.large_string())])
        return self.of(spellings.take(codes), self.lines)

    @cached_property
    def counts(self) -> Index:
        """The number of rows that have each spelling."""
        return np.bincount(self.codes, minlength=len(self.spellings))

    @cached_property
    def numbers(self) -> NDArray[np.float64]:
        """Each spelling as a float, or NaN if it is not a finite number."""
        numeric = pc.if_else(self.matching(NUMBER_PATTERN), self.spellings, "nan")
        values = pc.cast(numeric, pa.float64()).to_numpy()
        return np.where(np.isfinite(values), values, np.nan)

    @cached_property
    def days(self) -> NDArray[np.float64]:
        """Each spelling's ISO date as the number YYYYMMDD, or NaN if it is not such a date."""
        digits = pc.replace_substring(pc.utf8_slice_codeunits(self.spellings, 0, 10), "-", "")
        numeric = pc.if_else(self.matching(_ISO_DATE), digits, "nan")
        return np.asarray(pc.cast(numeric, pa.float64()))

    @cached_property
    def keys(self) -> list[str]:
        """Each spelling's key, by which it is compared with the levels that a job lists."""
        return [self.key(spelling) for spelling in self.spellings.to_pylist()]

    def matching(self, pattern: str) -> Flags:
        """Return which spellings contain a match of a regular expression, in RE2's syntax."""
        return np.asarray(pc.match_substring_regex(self.spellings, pattern))

    def among(self, values: Iterable[Level]) -> Flags:
        """Return which spellings are the same level as one of `values`, as the column's key judges it."""
        keys = {self.key(value) for value in values}
        found: Flags = np.asarray(pc.is_in(pc.utf8_lower(self.spellings), pa.array([*keys], pa.large_string())))
        # That is fast, but misses other spellings of a number, and Arrow lowers a few letters unlike Python. Such
        # spellings are compared one by one. Equal floats are not enough, since long integers that differ can have them.
        unsure = np.isin(self.numbers, [float(key) for key in keys if is_number(key)])
        if not all(map(str.isascii, keys)):
            unsure |= self.matching("[^ -~]")
        for place in np.flatnonzero(unsure):
            found[place] = self.key(self.spellings[place].as_py()) in keys
        return found

    def missing(self, codes: Iterable[Level] = ()) -> Flags:
        """Return which spellings stand for a missing value: those that always do, and any of `codes`."""
        return self.among([*ALWAYS_MISSING, *codes])

    def evidence(self, faulty: Flags, quoted: int = 10) -> str:
        """Count the rows that are `faulty`, and quote the first few. The text is for the data's owner alone."""
        rows = np.flatnonzero(faulty)
        examples = []
        for row in rows[:quoted]:
            spelling = self.spellings[self.codes[row]].as_py()
            examples.append(f"line {self.lines[row]} has {spelling[:80]!r}")
        return f"{len(rows):,} in all: {', '.join(examples)}"


def _as_texts(values: Any) -> Any:
    """Cast an Arrow array to text. A whole float may be an ID, so it gets all its digits and no exponent."""
    texts = values.cast(pa.large_string())
    if not pa.types.is_floating(values.type):
        return texts
    numbers = values.cast(pa.float64())
    is_whole = pc.and_(pc.equal(numbers, pc.floor(numbers)), pc.less(pc.abs(numbers), 2.0**53))
    integers = pc.if_else(is_whole, numbers, 0.0).cast(pa.int64())
    return pc.if_else(is_whole, integers.cast(texts.type), texts)
