"""Reading an owner's file: CSV in UTF-8 with a header, or .npz with an array for each column."""

import csv
import itertools
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mpc_service.contract import limits
from mpc_service.contract.levels import fold, is_number
from parties.data.cells import Cells
from parties.data.errors import DataError

Source = dict[str, Cells | NDArray[Any]]  # An array has more than one value for each row.

_SEPARATORS = ",;\t|"
_HEADER_CHARACTERS = 1 << 12  # Enough to tell the separator by.
_BLOCK_CELLS = 1 << 18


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
    """Strictly, so that a stray quote mark cannot swallow the rows after it."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader([])
        try:
            separator = csv.Sniffer().sniff(file.readline(_HEADER_CHARACTERS), _SEPARATORS).delimiter
            file.seek(0)
            reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
            names = _header(next(reader))
            blocks: list[list[Any]] = [[] for _ in names]
            rows = (_whole(row, len(names)) for row in reader if any(row))
            while block := list(itertools.islice(rows, max(1, _BLOCK_CELLS // len(names)))):
                for column, values in zip(blocks, zip(*block, strict=True), strict=True):
                    column.append(pa.array(values, pa.large_string()))
        except (UnicodeDecodeError, csv.Error) as error:
            raise DataError(
                "the file is not CSV in UTF-8 with a header on its first line, closed quotes, and as many values in "
                "each row as in the header; save it again so",
                f"near line {max(1, reader.line_num)}: {error}",
            ) from None
    return {name: _text_column(name, column) for name, column in zip(names, blocks, strict=True) if name and column}


def _header(line: list[str]) -> list[str]:
    """The names are published, so a first line that looks like a person's row is refused."""
    names = [name.strip() for name in line]
    if sum(map(bool, names)) < 2 or any(map(is_number, names)):
        raise DataError("the first line is not a header that names two or more columns, none by a number; add one")
    _check_names([name for name in names if name])
    return names


def _check_names(names: list[str]) -> None:
    if len(names) > limits.COLUMNS or any(len(name) > 200 for name in names):
        raise DataError(f"the limits are {limits.COLUMNS:,} columns and 200 characters a name; shorten the header")
    if len({fold(name) for name in names}) < len(names):
        raise DataError("two columns have the same name, letter case aside; rename one", f"the names are {names}")


def _whole(row: list[str], width: int) -> list[str]:
    if len(row) != width:
        raise csv.Error(f"{len(row)} values under {width} names")
    return row


def _text_column(name: str, blocks: list[Any]) -> Cells:
    """`1,234` can be read two ways, and must not pass for a category."""
    cells = Cells(pa.concat_arrays(blocks))
    blocks.clear()
    commas = cells.matching(r"^[+-]?[0-9][0-9.,]*,[0-9][0-9.]*$")
    if commas.any() and (commas | cells.missing() | ~np.isnan(cells.numbers) | ~cells.matching(r"[\pL\pN]")).all():
        raise DataError(
            f"column {name!r} has numbers with commas; save them with a decimal point and no thousands separator",
            cells.evidence(commas),
        )
    return cells


def _read_npz(path: Path) -> Source:
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = {name: archive[name] for name in archive.files}
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise DataError("the file is not an .npz of plain arrays; write it with numpy.savez", str(error)) from None
    _check_names(list(arrays))
    return {name: _array_column(name, np.asarray(array)) for name, array in arrays.items()}


def _array_column(name: str, array: NDArray[Any]) -> Cells | NDArray[Any]:
    if array.ndim > 1 and array.dtype.kind in "biuf" and 0 not in array.shape[1:]:
        return array
    if array.ndim == 1 and array.dtype.kind in "biufU":
        plain = array.astype({"float16": np.float32, "bool": np.uint8}.get(array.dtype.name, array.dtype))
        return Cells(pa.array(plain).cast(pa.large_string()))
    raise DataError(f"the array {name!r} must hold numbers, or one text, for each row; save it so or leave it out")
