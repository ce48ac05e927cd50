"""A column of single values, held as its distinct spellings and which of them each row has."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mpc_service.contract.levels import ALWAYS_MISSING, NUMBER_PATTERN, Level, is_number, level_key

Flags = NDArray[np.bool_]


class Cells:
    """All but `codes` and `evidence` is by spelling. Index with `codes` to have it by row."""

    def __init__(self, text: Any) -> None:
        encoded = pc.dictionary_encode(pc.utf8_trim_whitespace(text))
        self.spellings = encoded.dictionary
        self.codes: NDArray[np.int32] = encoded.indices.to_numpy()

    def __len__(self) -> int:
        return len(self.codes)

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        return np.bincount(self.codes, minlength=len(self.spellings))

    @cached_property
    def numbers(self) -> NDArray[np.float64]:
        """NaN for what is not a finite number."""
        numeric = pc.if_else(self.matching(NUMBER_PATTERN), self.spellings, "nan")
        values = pc.cast(numeric, pa.float64()).to_numpy()
        return np.where(np.isfinite(values), values, np.nan)

    @cached_property
    def keys(self) -> list[str]:
        return [level_key(spelling) for spelling in self.spellings.to_pylist()]

    def matching(self, pattern: str) -> Flags:
        return np.asarray(pc.match_substring_regex(self.spellings, pattern))

    def missing(self, codes: Iterable[Level] = ()) -> Flags:
        words = [*ALWAYS_MISSING, *(level_key(code) for code in codes)]
        as_text: Flags = np.asarray(pc.is_in(pc.utf8_lower(self.spellings), pa.array(words)))
        return as_text | np.isin(self.numbers, [float(word) for word in words if is_number(word)])

    def evidence(self, faulty: Flags) -> str:
        """For the owner alone: the first rows with one of these spellings."""
        rows = np.flatnonzero(faulty[self.codes])
        shown = ", ".join(f"row {row + 1} has {self.spellings[self.codes[row]].as_py()[:80]!r}" for row in rows[:5])
        return f"{len(rows)} in all, counting from the first row under the header: {shown}"
