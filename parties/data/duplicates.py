"""Finds the rows that duplicate an earlier one, exactly or nearly.

A near duplicate may differ in its IDs, in its images' file names, and slightly in its texts. Two texts are near if,
apart from letter case and punctuation, the Jaccard similarity of their four-byte shingles is about 0.8 or more. MinHash
estimates that similarity, and locality-sensitive hashing finds the pairs that are worth comparing.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from mpc_service.common.reading.cells import Cells, Flags, Index
from mpc_service.common.reading.spooled_columns import Values
from mpc_service.contract.job.schema import Schema
from parties.data.images import content_of

Duplicates = Literal["keep", "exact", "near"]

_HASHES = 64  # The length of a MinHash signature.
_BANDS = 16  # So that a band is four hashes of 16 bits, and can be compared as one uint64.
_MULTIPLIERS = np.frombuffer(hashlib.shake_128(b"MinHash").digest(4 * _HASHES), "<u4") | np.uint32(1)
_MINIMUM_SIMILARITY = 0.8
_CHUNK_BYTES = 1 << 20


def types_of(schema: Schema) -> dict[str, str]:
    """Return each column's type by its name, as `repeats` takes them."""
    return {name: column.type for name, column in schema.columns.items()}


def repeats(read: Callable[[str], Values], types: dict[str, str], likeness: Duplicates, units: Index) -> Flags:
    """Return which rows duplicate an earlier row of the same unit. The answer for a row depends on no other unit.

    `read` returns a column by its name. The rows start in one cluster for each unit, which is then split by one column
    after another. A cluster is known by its first row.
    """
    # Different people often have the same numbers and categories, so there only the IDs can tell them apart.
    if likeness == "near" and {"text", "image", "array"} & set(types.values()):
        texts_last = sorted(types.items(), key=lambda item: item[1] == "text")
        types = {name: kind for name, kind in texts_last if kind != "id"}
    rows = np.arange(len(units))
    clusters = _split(units, np.zeros_like(units))
    for name, kind in types.items():
        if (clusters == rows).all():
            break
        column = read(name)
        if not isinstance(column, Cells):
            clusters = _split(clusters, _factorise(hashlib.sha256(row.tobytes()).digest() for row in column))
        elif likeness == "near" and kind == "text":
            clusters = _split_by_text(clusters, column)
        elif likeness == "near" and kind == "image":
            contents = _factorise(map(content_of, column.spellings.to_pylist()))
            clusters = _split(clusters, contents[column.codes])
        else:
            clusters = _split(clusters, column.codes)
    return np.asarray(clusters != rows)


def near_clusters(texts: Cells) -> Index:
    """Return for each text the place of the first one that it is near, which may be its own."""
    return _split_by_text(np.zeros(len(texts), np.int64), texts)


def _split(clusters: Index, codes: NDArray[Any]) -> Index:
    """Return for each row the first row that has both the same cluster and the same code."""
    _, firsts, places = np.unique(clusters << 32 | codes, return_index=True, return_inverse=True)
    return np.asarray(firsts[places])


def _factorise(values: Iterable[object]) -> Index:
    """Number the distinct values in the order in which they appear, and return each value's number."""
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values])


def _split_by_text(clusters: Index, cells: Cells) -> Index:
    """Split clusters into rows whose texts are near, and return for each row the first of its new cluster.

    Rows that agree in a whole band of their signatures are compared with the first of them.
    """
    rows = np.flatnonzero(np.bincount(clusters)[clusters] > 1)  # A row that is alone already needs no signature.
    texts, codes = np.unique(cells.codes[rows], return_inverse=True)
    signatures = _minhash(cells.spellings.take(texts))
    firsts = np.arange(len(clusters))
    for band in signatures.view(np.uint64).reshape(-1, _BANDS).T:
        _, buckets = np.unique(band, return_inverse=True)
        candidates = _split(clusters[rows], buckets[codes])
        later = np.flatnonzero(candidates != np.arange(len(rows)))
        similarity = (signatures[codes[later]] == signatures[codes[candidates[later]]]).mean(1)
        later = later[similarity >= _MINIMUM_SIMILARITY]
        firsts[rows[later]] = np.minimum(firsts[rows[later]], rows[candidates[later]])
    # A row may be near an earlier one that is itself near a third. Each such chain is followed to its start.
    while (firsts[firsts] != firsts).any():
        firsts = firsts[firsts]
    return firsts


def _minhash(texts: Any) -> NDArray[np.uint16]:
    """Return the MinHash signature of each text in an Arrow array. It keeps the low 16 bits of each minimum."""
    plain = pc.replace_substring_regex(pc.utf8_lower(texts), r"[\pP\pZ\s]+", " ")
    plain = pc.utf8_trim_whitespace(plain)
    padded = [text.encode().ljust(4) for text in plain.to_pylist()]  # Each has at least one shingle.
    lengths = np.array([len(text) for text in padded])
    signatures = np.empty((len(padded), _HASHES), np.uint16)
    chunk_edges = np.flatnonzero(np.diff(np.cumsum(lengths) // _CHUNK_BYTES, prepend=-1, append=-1))
    for first, last in itertools.pairwise(chunk_edges):
        joined = b"".join(padded[first:last])
        shingle_counts = lengths[first:last] - 3
        text_starts = np.cumsum(shingle_counts) - shingle_counts
        # This view has the four bytes from every offset as one integer. Those that span two texts are skipped.
        windows = np.ndarray(len(joined) - 3, "<u4", joined, strides=(1,))
        offsets = np.arange(shingle_counts.sum()) + 3 * np.arange(last - first).repeat(shingle_counts)
        shingles = windows[offsets] * _MULTIPLIERS[0]
        shingles ^= shingles >> 15
        for place, multiplier in enumerate(_MULTIPLIERS):
            signatures[first:last, place] = np.minimum.reduceat(shingles * multiplier, text_starts)
    return signatures
