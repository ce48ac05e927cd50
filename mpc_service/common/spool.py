"""Keeps large arrays out of memory, in a file without a name.

The file may hold an owner's values in the clear. So it is made only in a folder that the caller has named with
`spooling_in`, which is the node's own, and it is gone when the process ends in any way. Rows are copied out of it and
never mapped, since mapped pages would count as the process's memory.
"""

import contextlib
import math
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

MEMORY_BYTES = 256 << 20  # What one spool holds in memory before it turns to its file.

_FOLDER: ContextVar[Path | None] = ContextVar("folder", default=None)


@contextlib.contextmanager
def spooling_in(folder: Path) -> Iterator[None]:
    """Let the spools that are made within the block use this folder. Any others keep everything in memory."""
    token = _FOLDER.set(folder)
    try:
        yield
    finally:
        _FOLDER.reset(token)


class SpooledArray:
    """An array in a spool's file, which is read and written by runs of its rows."""

    def __init__(self, spool: "Spool", offset: int, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.shape = shape
        self._spool = spool
        self._offset = offset
        self._dtype = np.dtype(dtype)
        self._row_bytes = self._dtype.itemsize * math.prod(shape[1:])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, run: slice) -> NDArray[Any]:
        offset, rows = self._place(run)
        values = np.empty((rows, *self.shape[1:]), self._dtype)
        unread = values.reshape(-1).view(np.uint8).data
        while unread:
            count = os.preadv(self._spool.file.fileno(), [unread], offset)
            if not count:
                raise OSError("a temporary file has been cut short")
            unread = unread[count:]
            offset += count
        return values

    def __setitem__(self, run: slice, values: NDArray[Any]) -> None:
        offset, rows = self._place(run)
        if values.shape != (rows, *self.shape[1:]):
            raise ValueError("the values do not have the shape of those rows")
        unwritten = np.ascontiguousarray(values, self._dtype).reshape(-1).view(np.uint8).data
        while unwritten:
            try:
                count = os.pwrite(self._spool.file.fileno(), unwritten, offset)
            except OSError as error:
                error.filename = self._spool.folder  # So that the message says which disk is full.
                raise
            unwritten = unwritten[count:]
            offset += count

    def _place(self, run: slice) -> tuple[int, int]:
        """Give the offset of a run in the file, and count its rows."""
        start, stop, step = run.indices(len(self))
        assert step == 1
        return self._offset + start * self._row_bytes, max(0, stop - start)


Spooled = NDArray[Any] | SpooledArray  # Code that takes either may use only its shape and runs of its rows.


class Spool:
    """Holds arrays: the first in memory, and those past MEMORY_BYTES in one file, which lasts as long as they do."""

    def __init__(self) -> None:
        self.folder = _FOLDER.get()
        self._file: IO[bytes] | None = None
        self._memory_bytes = 0
        self._file_bytes = 0

    @property
    def file(self) -> IO[bytes]:
        """The file, which is made when it is first needed."""
        if not self._file:
            self._file = tempfile.TemporaryFile(dir=self.folder, buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        return self._file

    def claim_memory(self, size: int) -> bool:
        """Count that many bytes as held in memory, if there is room for them, and tell whether there was."""
        if self.folder and self._memory_bytes + size > MEMORY_BYTES:
            return False
        self._memory_bytes += size
        return True

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Spooled:
        """Make an array of zeros, to be filled in."""
        if self.claim_memory(math.prod(shape) * np.dtype(dtype).itemsize):
            return np.zeros(shape, dtype)
        return self._in_file(shape, dtype)

    def keep(self, values: NDArray[Any]) -> Spooled:
        """Hold an array as it is, or else write it to the file."""
        return values if self.claim_memory(values.nbytes) else self.write(values)

    def write(self, values: NDArray[Any]) -> SpooledArray:
        """Write an array to the file. Call this only for one that `claim_memory` has no room for."""
        spooled = self._in_file(values.shape, values.dtype)
        spooled[:] = values
        return spooled

    def _in_file(self, shape: tuple[int, ...], dtype: DTypeLike) -> SpooledArray:
        assert self.folder
        offset = self._file_bytes
        self._file_bytes += math.prod(shape) * np.dtype(dtype).itemsize
        self.file.truncate(self._file_bytes)
        return SpooledArray(self, offset, shape, dtype)
