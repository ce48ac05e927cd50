"""A table's columns, of which a large table has only the one in use in memory."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mpc_service.common.reading.cells import Cells
from mpc_service.common.spool import Spool

Values = Cells | NDArray[Any]  # An array has more than one value for each row.

_TEXTS = pa.schema([("", pa.large_string())])


class SpooledTexts:
    """An Arrow array of strings in a spool's file."""

    def __init__(self, spool: Spool, texts: Any) -> None:
        message = pa.record_batch([texts], schema=_TEXTS).serialize()
        self._message = spool.write(np.frombuffer(message, np.uint8))

    def read(self) -> Any:
        """Give the array back."""
        return pa.ipc.read_record_batch(pa.py_buffer(self._message[:]), _TEXTS).column(0)


class _SpooledCells:
    """A column of single values in a spool's file, with its numbers, which are slow to work out again."""

    def __init__(self, spool: Spool, cells: Cells) -> None:
        self._spellings = SpooledTexts(spool, cells.spellings)
        self._numbers = spool.write(cells.numbers)
        self._codes = spool.write(cells.codes)
        self._lines = cells.lines
        self._key = cells.key

    def read(self) -> Cells:
        cells = Cells(self._spellings.read(), self._codes[:], self._lines, self._key)
        cells.numbers = self._numbers[:]
        return cells


class Columns(MutableMapping[str, Values]):
    """Columns by name. Those that a spool has no room for in memory are read back whenever they are asked for."""

    def __init__(self, columns: Mapping[str, Values] | None = None) -> None:
        self._spool = Spool()
        self._columns: dict[str, Values | _SpooledCells] = {}
        self._latest: tuple[_SpooledCells, Cells] | None = None  # The last that was read back or written.
        self.update(columns or {})

    def __getitem__(self, name: str) -> Values:
        column = self._columns[name]
        if not isinstance(column, _SpooledCells):
            return column
        if not (self._latest and self._latest[0] is column):
            self._latest = None  # This frees its memory first.
            self._latest = column, column.read()
        return self._latest[1]

    def __setitem__(self, name: str, column: Values) -> None:
        old = self._columns.get(name)
        if self._latest and self._latest[0] is old and self._latest[1] is column:
            return  # Most steps of the reader leave most columns as they are.
        takes_its_place = old is not None and not isinstance(old, _SpooledCells)
        if not isinstance(column, Cells) or takes_its_place or self._spool.claim_memory(column.nbytes):
            self._columns[name] = column
        else:
            self._columns[name] = spooled = _SpooledCells(self._spool, column)
            self._latest = spooled, column

    def __delitem__(self, name: str) -> None:
        del self._columns[name]

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def select(self, new_names: Mapping[str, str]) -> None:
        """Keep only the columns that have a new name, under that name."""
        self._columns = {new_name: self._columns[name] for name, new_name in new_names.items()}
