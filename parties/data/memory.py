"""Gives the memory that a table was checked in back to the system."""

import ctypes

import pyarrow as pa


def release_freed_memory() -> None:
    """Have the allocators return what they keep for reuse, which after a large table is about a gigabyte."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
        trim(0)
