"""Saving the tables that `Client.local` is given, so that each party can register its own as a file."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mpc_service.contract.errors import InputError

_SAVEZ_PARAMETERS = {"file", "allow_pickle"}  # `numpy.savez` would take an array of such a name as its own argument.
_INSPECTED_CELLS = 100  # How many cells of a column are searched for arrays.


@contextlib.contextmanager
def as_files(tables: Mapping[str, Any]) -> Iterator[dict[str, Path]]:
    """Give a file for each party's table. Those that had to be written are removed when the context ends."""
    with tempfile.TemporaryDirectory(prefix="mpc-tables-") as folder:
        files = {}
        for index, (party, table) in enumerate(tables.items()):
            files[party] = _as_file(party, table, Path(folder, str(index)))
        yield files


def _as_file(party: str, table: Any, stem: Path) -> Path:
    if isinstance(table, str | os.PathLike):
        return Path(table)
    if isinstance(table, Mapping):
        return _save_arrays(party, table, stem.with_suffix(".npz"))
    if hasattr(table, "to_parquet") and table.columns.is_unique:
        return _save_frame(party, table, stem.with_suffix(".parquet"))
    raise InputError(f"Give {party} a DataFrame with each column once, a dictionary of arrays, or a file's path.")


def _save_arrays(party: str, arrays: Mapping[str, Any], path: Path) -> Path:
    reserved = arrays.keys() & _SAVEZ_PARAMETERS
    if reserved:
        raise InputError(f"numpy cannot save {party}'s array {reserved.pop()!r}. Rename it, or give a DataFrame.")
    np.savez(path, **arrays)
    return path


def _save_frame(party: str, frame: Any, path: Path) -> Path:
    """A named index becomes a column, unless the frame has a column of that name."""
    index_names = frame.index.names
    keeps_index = all(index_names) and not any(name in frame for name in index_names)
    frame = frame.reset_index(drop=not keeps_index).rename(columns=str)

    for column in _columns_of_type(frame, "object"):
        cells = frame[column].dropna().head(_INSPECTED_CELLS)
        if any(np.ndim(cell) > 0 for cell in cells):
            raise InputError(f"{party}'s column {column!r} holds arrays. Give a dictionary of arrays instead.")

    text_columns = _columns_of_type(frame, "object", "category")
    frame.astype(dict.fromkeys(text_columns, "string")).to_parquet(path)
    return path


def _columns_of_type(frame: Any, *types: str) -> list[str]:
    """List the columns of these dtypes. `select_dtypes` treats text differently in pandas 2 and 3."""
    return [column for column, dtype in frame.dtypes.items() if dtype.name in types]
