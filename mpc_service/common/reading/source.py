"""A table as it was read, and the checks of its size and its names."""

import itertools
import shlex
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mpc_service.common.reading.cells import Cells, Index
from mpc_service.common.reading.doubts import Doubt
from mpc_service.common.reading.settings import ColumnType, Conversion
from mpc_service.common.reading.spooled_columns import Columns, Values
from mpc_service.contract import limits
from mpc_service.contract.errors import DataError
from mpc_service.contract.levels import fold


@dataclass
class Source:
    """A table's columns by name, with what its owner needs in order to check that it was read correctly."""

    columns: Columns
    lines: Index  # The line of each row in its file.
    guesses: dict[str, str] = field(default_factory=dict)  # The settings that were used, by name.
    failed: list[tuple[int, str]] = field(default_factory=list)  # The lines that were left out, each with its reason.
    typed: set[str] = field(default_factory=set)  # The columns whose numbers were not stored as text.
    coded: set[str] = field(default_factory=set)  # The columns of codes, among which 0389 and 389 differ.
    nested: set[str] = field(default_factory=set)  # The columns with lists or objects, which are kept as JSON.
    amounts: set[str] = field(default_factory=set)  # The columns whose numbers had the sign of a currency.
    omitted: dict[str, str] = field(default_factory=dict)  # The columns that cannot be read, each with its reason.
    absent: list[str] = field(default_factory=list)  # The columns that the settings name and the table lacks.
    original_names: list[str] = field(default_factory=list)  # Before any column was renamed or left out.
    doubts: list[Doubt] = field(default_factory=list)
    places: dict[str, int] = field(default_factory=dict)  # Each column's place in its row, if the file has rows.
    labels: dict[str, dict[str, str]] = field(default_factory=dict)  # The file's value labels, by column and code.
    units: dict[str, str] = field(default_factory=dict)  # The unit that a column's values were written with.
    unscaled: Columns = field(default_factory=Columns)  # The numbers that were converted to another unit.
    conversions: dict[str, Conversion] = field(default_factory=dict)  # The owner's settings, by a column's new name.
    _repeated: dict[str, str] = field(default_factory=dict)  # For a column that was given a number, its own name.

    def add(self, name: str, column: Values, is_typed: bool = False) -> str:
        """Add a column, and return the name that options know it by. A second column `x` is `x (2)` to them."""
        numbered = (f"{name} ({number})" for number in itertools.count(2))
        key = next(key for key in itertools.chain([name], numbered) if key not in self.columns)
        if key != name:
            self._repeated[key] = name
        self.columns[key] = column
        if is_typed:
            self.typed.add(key)
        return key

    def select(self, conversions: Mapping[str, Conversion]) -> None:
        """Leave out and rename columns as their conversions say. The names must then differ, letter case aside."""
        kept = [key for key in self.columns if not conversions[key].leave_out]
        if not kept:
            raise DataError("no column is left that can be read; give a table that has some")
        names = {key: conversions[key].name or self._repeated.get(key, key) for key in kept}
        _check_distinct(names)
        self.conversions = {names[key]: conversions[key] for key in kept}
        self.columns.select(names)
        self.typed = {names[key] for key in kept if key in self.typed}
        self.nested = {names[key] for key in kept if key in self.nested}
        self.labels = {names[key]: self.labels[key] for key in kept if key in self.labels}
        self.units = {names[key]: self.units[key] for key in kept if key in self.units}
        self.omitted = {name: why for name, why in self.omitted.items() if not conversions[name].leave_out}
        doubts = [doubt for doubt in self.doubts if doubt.column is None or doubt.column in names]
        self.doubts = [doubt._replace(column=doubt.column and names[doubt.column]) for doubt in doubts]

    def conversion(self, name: str) -> Conversion:
        """Return the owner's settings for a column."""
        return self.conversions.get(name, Conversion())

    def single_columns(self, read_as: ColumnType | None = None) -> Iterator[tuple[str, Cells]]:
        """Yield the columns of single values. With `read_as`, omit those of codes or of another given type."""
        for name in self.columns:
            is_wanted = not read_as or (name not in self.coded and self.conversion(name).type in (None, read_as))
            if is_wanted and isinstance(column := self.columns[name], Cells):
                yield name, column


def check_names(names: Sequence[str], earlier: int = 0) -> None:
    """Refuse column names that are too long, or too many together with the `earlier` ones."""
    if earlier + len(names) > limits.COLUMNS or any(len(name) > 200 for name in names):
        raise DataError(f"the limits are {limits.COLUMNS:,} columns and 200 characters a name; shorten the header")


def _check_distinct(names: Mapping[str, str]) -> None:
    """Refuse a table whose columns would share a name. `names` has each new name by the one that options use."""
    first_keys: dict[str, str] = {}
    pairs = []
    for key, name in names.items():
        first = first_keys.setdefault(fold(name), key)
        if first != key:
            options = f"--rename {shlex.quote(f'{key}=NAME')} or --leave-out {shlex.quote(key)}"
            pairs.append(f"{names[first]!r} and {name!r} (add {options})")
    if pairs:
        more = f", and {len(pairs) - 5:,} more" if len(pairs) > 5 else ""
        raise DataError(f"two columns have the same name, letter case aside: {', '.join(pairs[:5])}{more}")


def check_size(rows: int, columns: int) -> None:
    """Refuse a table with too many rows or cells."""
    if rows > limits.ROWS or rows * columns > limits.CELLS:
        raise DataError(
            f"the table passes the limit of {limits.ROWS:,} rows or {limits.CELLS:,} cells; give fewer, or save it as "
            "CSV or Parquet, which may have more"
        )


def check_large_size(rows: int, columns: int) -> None:
    """Refuse a table with too many rows or cells even to be read a column at a time."""
    if rows > limits.LARGE_ROWS or rows * columns > limits.LARGE_CELLS:
        limit = f"{limits.LARGE_ROWS:,} rows or {limits.LARGE_CELLS:,} cells"
        raise DataError(f"the table passes the limit of {limit}; give fewer")


def check_column_bytes(size: int) -> None:
    """Refuse a column that is too large to be held in memory by itself."""
    if size > limits.FILE_BYTES:
        raise DataError(
            f"one column's values pass the limit of {limits.FILE_BYTES:,} bytes; give fewer or shorter ones"
        )


def check_bytes(size: int, limit: int = limits.FILE_BYTES) -> None:
    """Refuse a file whose size, compressed or not, passes the limit."""
    if size > limit:
        raise DataError(f"the file, packed or unpacked, passes the limit of {limit:,} bytes; give a smaller one")


def too_long_error(line: int | None = None, column: str | None = None) -> DataError:
    """Return the error for a value or a row with too many characters."""
    limit = f"the limit of {limits.CELL_CHARACTERS:,} characters"
    if column:
        return DataError(f"a value of {column!r} passes {limit}; shorten it, or add --leave-out {shlex.quote(column)}")
    return DataError(
        f"a value passes {limit}, or a row that of {limits.ROW_CHARACTERS:,}; shorten it, or close its quotes",
        f"near line {line}",
    )


def unpacked_size(path: Path) -> int:
    """Return the uncompressed size that a zip archive declares.

    Reading a member stops at its declared size, so a zip bomb cannot pass this.
    """
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())
