"""Reading an owner's file: CSV in UTF-8 with a header, or .npz with an array for each column."""

import csv
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from mpc_service.contract import limits
from mpc_service.contract.levels import fold, is_number
from parties.data.cells import Cells
from parties.data.errors import DataError

Source = dict[str, Cells | NDArray[Any]]  # An array has more than one value for each row.

_SEPARATORS = ",;\t|"
_HEADER_CHARACTERS = 1 << 22


def read_file(path: Path) -> Source:
    try:
        if path.stat().st_size == 0:
            raise DataError("the file is empty; give one with a header and rows")
        columns = _read_npz(path) if path.suffix.lower() == ".npz" else _read_csv(path)
    except OSError as error:
        raise DataError(f"the file cannot be opened ({error.strerror}); check its path", str(error)) from None
    lengths = {len(column) for column in columns.values()}
    if len(lengths) > 1:
        raise DataError(f"the arrays {', '.join(columns)} differ in length; save one entry for each row in each")
    if not any(lengths):
        raise DataError("the file has no rows; give one with a header and rows")
    if max(lengths) > limits.ROWS:
        raise DataError(f"the file has more than the limit of {limits.ROWS:,} rows; give fewer")
    return columns


def _read_csv(path: Path) -> Source:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            line = file.readline(_HEADER_CHARACTERS)
        separator = max(_SEPARATORS, key=line.count)
        names = _checked_names(next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        table = pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(column_names=names, skip_rows=1, use_threads=False, block_size=1 << 24),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    except (UnicodeDecodeError, csv.Error, pa.ArrowInvalid) as error:
        if "Empty CSV" in str(error) or "Could not skip" in str(error):
            return {}
        raise DataError(
            "the file is not CSV in UTF-8 with as many values in each row as in the header; save it again so",
            str(error),
        ) from None
    return {name: Cells(table[name].combine_chunks()) for name in names if not name.startswith("\0")}


def _checked_names(header: list[str]) -> list[str]:
    """The names are published, so a first line that may be a person's row is refused. Nameless columns are marked."""
    names = [name.strip() for name in header]
    named = [name for name in names if name]
    numbers = [name for name in named if is_number(name)]
    numbered = numbers == [str(place) for place in range(len(numbers))] and len(numbers) > 1
    if len(named) < 2 or (numbers and not numbered):
        raise DataError("the first line is not a header that names two or more columns, none by a number; add one")
    if len(names) > limits.COLUMNS or max(map(len, names)) > 200:
        raise DataError(f"the limits are {limits.COLUMNS:,} columns and 200 characters a name; shorten the header")
    if len({fold(name) for name in named}) < len(named):
        raise DataError("two columns have the same name; rename one", f"the header is {named}")
    return [name or f"\0{place}" for place, name in enumerate(names)]


def _read_npz(path: Path) -> Source:
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = {name: archive[name] for name in archive.files}
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise DataError("the file is not an .npz of plain arrays; write it with numpy.savez", str(error)) from None
    return {name: _array_column(name, np.asarray(array)) for name, array in arrays.items()}


def _array_column(name: str, array: NDArray[Any]) -> Cells | NDArray[Any]:
    if array.ndim > 1 and array.dtype.kind in "biuf" and 0 not in array.shape[1:]:
        return array
    if array.ndim == 1 and array.dtype.kind in "biufU":
        plain = array.astype({"f": np.float64, "b": np.uint8}.get(array.dtype.kind, array.dtype))
        return Cells(pa.array(plain).cast(pa.large_string()))
    raise DataError(f"the array {name!r} must hold numbers, or one text, for each row; save it so or leave it out")
