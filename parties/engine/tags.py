"""The keyed hashes by which IDs are matched. Whoever lacks the key learns from them only which are equal."""

import hashlib
import os
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from parties.engine.ring import Ring

TAG_WORDS = 2  # Among 2^24 tags, two are equal by chance less than once in 2^80.
_TAG_BYTES = 8 * TAG_WORDS


def keyed_tags(key: bytes, ids: Sequence[bytes | None]) -> Ring:
    """Hash each ID under the key, into a row of words. Padding, which is None, gets a random tag."""
    keyed = hashlib.blake2b(key=key, digest_size=_TAG_BYTES)

    def tag_of(identifier: bytes | None) -> bytes:
        if identifier is None:
            return os.urandom(_TAG_BYTES)
        state = keyed.copy()
        state.update(identifier)
        return state.digest()

    return np.frombuffer(b"".join(map(tag_of, ids)), np.int64).reshape(-1, TAG_WORDS)


def places_of(wanted: Ring, among: Ring) -> Ring:
    """Find the place of each wanted tag among the others, or -1."""
    first, second = (
        pa.Array.from_buffers(pa.binary(_TAG_BYTES), len(tags), [None, pa.py_buffer(np.ascontiguousarray(tags))])
        for tags in (wanted, among)
    )
    return np.asarray(pc.index_in(first, second).fill_null(-1).to_numpy(), np.int64)
