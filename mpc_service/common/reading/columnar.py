"""Reads the files that store typed columns: Parquet and NumPy's .npz."""

import contextlib
import math
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mpc_service.common.reading.cells import Cells
from mpc_service.common.reading.durations import DAY_SECONDS, DAYS
from mpc_service.common.reading.rows import text_of
from mpc_service.common.reading.settings import Settings
from mpc_service.common.reading.source import (
    Source,
    check_bytes,
    check_column_bytes,
    check_large_size,
    check_names,
    check_size,
    unpacked_size,
)
from mpc_service.common.reading.spooled_columns import Columns
from mpc_service.contract import limits
from mpc_service.contract.errors import DataError

_DAMAGED = (ValueError, TypeError, KeyError, EOFError, SyntaxError, MemoryError, zipfile.BadZipFile, zlib.error)
_TICKS_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def read_parquet(path: Path, _: Settings) -> Source:
    """Read a Parquet file, one column at a time. Any unnamed index from pandas is left out."""
    from pyarrow import parquet

    try:
        metadata = parquet.read_metadata(path)
        schema = metadata.schema.to_arrow_schema()
        check_names(schema.names)
        check_large_size(metadata.num_rows, metadata.num_columns)
        groups = [metadata.row_group(place) for place in range(metadata.num_row_groups)]
        check_bytes(sum(group.total_byte_size for group in groups), limits.LARGE_FILE_BYTES)
        for place in range(metadata.num_columns):
            check_column_bytes(sum(group.column(place).total_uncompressed_size for group in groups))
        source = Source(Columns(), np.arange(1, metadata.num_rows + 1))
        texts = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
        with parquet.ParquetFile(path, read_dictionary=texts) as file:
            for place, field in enumerate(schema):
                name = field.name.strip()
                if name.startswith("__index_level_") or not metadata.num_rows:
                    continue
                if pa.types.is_nested(field.type):
                    source.omitted[name] = "it holds lists or records; save them as columns, or as an .npz array"
                elif "pandas.period" in (str(field.type) + str(field.metadata)):
                    source.omitted[name] = "it holds pandas periods; save them as dates"
                else:
                    _add_column(source, name, file.reader.read_column(place).combine_chunks())
    except pa.ArrowException as error:
        raise DataError("the file is not Parquet with plain columns; save it again", type(error).__name__) from None
    return source


def read_npz(path: Path, _: Settings) -> Source:
    """Read an .npz archive, whose arrays each have one entry for every row. Nothing in it is unpickled."""
    try:
        check_bytes(unpacked_size(path))
        with np.load(path, allow_pickle=False) as archive:
            check_names(archive.files)
            arrays = {name: np.atleast_1d(archive[name]) for name in archive.files}
    except _DAMAGED as error:
        raise DataError("the file is not an .npz of plain arrays; write it with numpy.savez", str(error)) from None
    lengths = {len(array) for array in arrays.values()}
    if len(lengths) > 1:
        raise DataError(f"the arrays {', '.join(arrays)} differ in length; save one entry for each row in each")
    rows = max(lengths, default=0)
    width = sum(math.prod(array.shape[1:]) for array in arrays.values())
    check_size(rows, width)
    source = Source(Columns(), np.arange(1, rows + 1))
    for name, array in arrays.items():
        if array.ndim > 1 and array.dtype.kind in "biuf" and 0 not in array.shape[1:]:
            source.add(name, array)
        else:
            _add_column(source, name, _single_values(name, array))
    return source


def _single_values(name: str, array: NDArray[Any]) -> Any:
    """Return a NumPy array with one value for each row as an Arrow array."""
    if array.ndim == 1 and array.dtype.kind in "mM" and np.datetime_data(array.dtype)[0] in ("W", "D", "h", "m"):
        array = array.astype(f"{array.dtype.kind}8[s]")  # Arrow has no coarser unit.
    if array.ndim == 1 and array.dtype.kind in "biufUmM":
        dtype = np.dtype(np.uint8) if array.dtype.kind == "b" else array.dtype.newbyteorder("=")
        with contextlib.suppress(pa.ArrowNotImplementedError):
            return pa.array(array.astype(dtype))
    raise DataError(f"the array {name!r} must hold numbers, or one text, for each row; save it so or leave it out")


def _add_column(source: Source, name: str, values: Any) -> None:
    """Add an Arrow array to a table. A duration becomes days, and a column that has no form as text is left out."""
    if isinstance(values.type, pa.UuidType):
        values = pa.array([text_of(value) for value in values.to_pylist()], pa.large_string())
    elif isinstance(values.type, pa.BaseExtensionType):  # JSON, for one, is stored as text.
        values = values.storage
    elif pa.types.is_dictionary(values.type) and pa.types.is_primitive(values.type.value_type):
        values = values.dictionary_decode()
    is_duration = pa.types.is_duration(values.type)
    if is_duration:
        ticks = values.cast(pa.int64()).cast(pa.float64(), safe=False)
        values = pc.divide(ticks, float(DAY_SECONDS * _TICKS_A_SECOND[values.type.unit]))
    elif pa.types.is_float16(values.type):
        values = values.cast(pa.float32())
    elif pa.types.is_null(values.type):
        values = values.cast(pa.large_string())
    try:
        cells = Cells.of(values, source.lines)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        source.omitted[name] = "it holds binary data"
        return
    key = source.add(name, cells, is_typed=pa.types.is_floating(values.type) or pa.types.is_decimal(values.type))
    if is_duration:
        source.units[key] = DAYS
