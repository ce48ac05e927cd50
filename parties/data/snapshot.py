"""Stores a table as a party keeps it: an Arrow file of what was read, so that no guess is ever made twice.

Format 1 is one Arrow file. A table that is too large to be held whole has format 2: an Arrow file for each column, one
after another, and then one without rows that names the columns and says where each starts. Any other table keeps
format 1, so that its fingerprint is the same in every release, as the ledger of privacy budgets needs.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import feather
from pydantic import BaseModel

from mpc_service.common.reading.cells import Cells, Flags, Index
from mpc_service.common.reading.source import Source
from mpc_service.common.reading.spooled_columns import Values
from mpc_service.contract import limits
from mpc_service.contract.errors import DataError, ServiceError
from mpc_service.contract.job.schema import Schema
from mpc_service.contract.levels import fold
from parties.data.draft import draft_schema
from parties.data.duplicates import Duplicates, repeats, types_of
from parties.data.images import without_pins

_WHOLE = b"1"
_BY_COLUMNS = b"2"


class TableOptions(BaseModel):
    """An owner's settings for a table, other than how to read it."""

    images: Path | None = None  # The folder that its file names are in, if not the table's own.
    duplicates: Duplicates = "keep"


def serialise_snapshot(source: Source, duplicates: Duplicates = "keep") -> Iterator[bytes]:
    """Serialise a table as the pieces of a snapshot's file.

    The setting for duplicates is stored too, so that an approval of the snapshot is for those very rows.
    """
    is_large = _is_large(source)
    metadata = {b"format": _BY_COLUMNS if is_large else _WHOLE}
    if duplicates != "keep":
        metadata[b"duplicates"] = json.dumps([duplicates, types_of(draft_schema(source))]).encode()
    if not is_large:
        yield _arrow_file(list(_stored_columns(source)), metadata)
        return
    fields = []
    edges = [0]
    for field, array in _stored_columns(source):
        piece = _arrow_file([(field, array)], {})
        fields.append(field)
        edges.append(edges[-1] + len(piece))
        yield piece
    sink = pa.BufferOutputStream()
    pa.ipc.new_file(sink, pa.schema(fields, metadata | {b"edges": json.dumps(edges).encode()})).close()
    yield bytes(sink.getvalue())


def _is_large(source: Source) -> bool:
    rows = len(source.lines)
    if rows > limits.ROWS or rows * len(source.columns) > limits.CELLS:
        return True
    text_bytes = sum(cells.spellings.nbytes - 8 * len(cells.spellings) for _, cells in source.single_columns())
    return bool(text_bytes > limits.FILE_BYTES)


def _stored_columns(source: Source) -> Iterator[tuple[pa.Field, pa.Array]]:
    """Yield the rows' lines, and then each column. One of cells is a dictionary of spellings, each with its number."""
    yield pa.field("", pa.int64()), pa.array(source.lines)
    for name, column in source.columns.items():
        if isinstance(column, Cells):
            spellings = pa.StructArray.from_arrays([column.spellings, pa.array(column.numbers)], ["text", "number"])
            array = pa.DictionaryArray.from_arrays(column.codes, spellings)
            yield pa.field(name, array.type), array
        else:
            flat = column.astype(column.dtype.newbyteorder("="), copy=False).reshape(-1)
            array = pa.FixedSizeListArray.from_arrays(flat, column[0].size)
            yield pa.field(name, array.type, metadata={"shape": json.dumps(column.shape[1:])}), array


def _arrow_file(columns: list[tuple[pa.Field, pa.Array]], metadata: dict[bytes, bytes]) -> bytes:
    table = pa.table([array for _, array in columns], pa.schema([field for field, _ in columns], metadata))
    sink = pa.BufferOutputStream()
    feather.write_feather(table, sink, compression="lz4", chunksize=len(table))
    return bytes(sink.getvalue())


class Snapshot:
    """A stored table, whose columns are read from its file one at a time, as they are asked for.

    Only the columns of the `published` schema can be asked for by name, so a job can use no other.
    """

    def __init__(self, path: Path, published: Schema, images: Path | None, cache: Path) -> None:
        self.published = published
        self.images = images  # The folder of the images that its columns name.
        self.cache = cache  # The database of its texts' and images' embeddings.
        self._file = pa.OSFile(str(path))
        self._schema = pa.ipc.open_file(self._file).schema
        if self._schema.metadata.get(b"format") not in (_WHOLE, _BY_COLUMNS):
            raise ServiceError("its data was stored by a later release; run that release")
        self._edges: list[int] = json.loads(self._schema.metadata.get(b"edges", "[]"))
        names = set(map(fold, published.columns))
        self._places = {
            fold(name): place for place, name in enumerate(self._schema.names) if place and fold(name) in names
        }
        self.lines = self._read(0).to_numpy()

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, name: str) -> bool:
        return fold(name) in self._places

    def __getitem__(self, name: str) -> Values:
        column = self.pinned(name)
        published = self.published.find(name)
        if isinstance(column, Cells) and published and published.type == "image":
            return without_pins(column)
        return column

    def pinned(self, name: str) -> Values:
        """Return a published column as it is stored, with the hash in front of any image's name."""
        if name not in self:
            raise DataError(f"there is no column {name!r}; correct its name in the job")
        return self._column(self._places[fold(name)])

    def all_columns(self) -> Iterator[tuple[str, Values]]:
        """Yield every column with its name, including those that are not published."""
        return ((name, self._column(place)) for place, name in enumerate(self._schema.names) if place)

    def repeats(self, units: Index) -> Flags:
        """Return the rows that the owner has jobs leave out, as duplicates of another in the same one of `units`.

        Columns that are not published are compared too.
        """
        setting = self._schema.metadata.get(b"duplicates")
        if not setting:
            return np.zeros(len(self), bool)
        likeness, types = json.loads(setting)
        return repeats(lambda name: self._column(self._schema.names.index(name, 1)), types, likeness, units)

    def _column(self, place: int) -> Values:
        stored = self._read(place)
        if metadata := self._schema.field(place).metadata:
            return np.asarray(stored.values).reshape(-1, *json.loads(metadata[b"shape"]))
        cells = Cells(stored.dictionary.field("text"), stored.indices.to_numpy(), self.lines)
        cells.numbers = stored.dictionary.field("number").to_numpy()
        return cells

    def _read(self, place: int) -> pa.Array:
        file = self._file
        if self._edges:
            start, end = self._edges[place : place + 2]
            file = pa.py_buffer(file.read_at(end - start, start))
        options = pa.ipc.IpcReadOptions(included_fields=[0 if self._edges else place], use_threads=False)
        return pa.ipc.open_file(file, options=options).get_batch(0).column(0)
