"""Hashes each row of a snapshot to 64 bits, by which the same row is recognised in a later snapshot.

A fingerprint follows from all the row's cells and their columns' names, and not from the order of rows or columns.
Fingerprints are stored, so this arithmetic must not change. They hide nothing, and stay on the node.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from mpc_service.common.reading.cells import Cells
from mpc_service.common.reading.spooled_columns import Values
from mpc_service.contract.levels import fold
from parties.data.snapshot import Snapshot

Fingerprints = NDArray[np.uint64]

_CHUNK_CELLS = 1 << 20


def row_fingerprints(snapshot: Snapshot) -> Fingerprints:
    """Return each row's fingerprint. Rows that are equal in every cell are told apart by their order."""
    sums = np.zeros(len(snapshot), np.uint64)
    for name, column in snapshot.all_columns():
        sums += _mix(_hash_column(column) ^ _hash_texts([fold(name)]))
    order = np.argsort(sums, kind="stable")
    earlier_copies = np.arange(len(sums)) - np.searchsorted(sums[order], sums[order])
    sums[order] += earlier_copies.astype(np.uint64)
    return sums


def _hash_column(column: Values) -> Fingerprints:
    """Return 64 bits for each row: a number's own bits, or a hash of a text or an array."""
    if isinstance(column, Cells):
        by_spelling = column.numbers.astype(np.float64).view(np.uint64)
        is_text = np.isnan(column.numbers)
        by_spelling[is_text] = _hash_texts(column.spellings.filter(is_text).to_pylist())
        return by_spelling[column.codes]
    cells = column.reshape(len(column), -1)
    positions = _mix(np.arange(1, 1 + cells.shape[1], dtype=np.uint64))
    blocks = np.array_split(cells, 1 + cells.size // _CHUNK_CELLS)
    return np.concatenate([_mix(block.astype(np.float64).view(np.uint64) ^ positions).sum(1) for block in blocks])


def _hash_texts(texts: list[str]) -> Fingerprints:
    return np.frombuffer(b"".join(hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts), "<u8")


def _mix(words: Fingerprints) -> Fingerprints:
    """Apply the output function of SplitMix64, under which every bit of a word affects every other."""
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(words ^ words >> np.uint64(31))
