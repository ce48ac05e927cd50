"""Lining up the rows that all the parties have, so that none learns which of its own they are.

The parties hash their IDs under a key that the dealer lacks. The dealer matches the hashes, and has each party's table
permuted so that the matches come first. The parties learn how many there are, and the dealer how the tables overlap.
"""

import hashlib
import os
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from parties.engine.arithmetic import share_rows
from parties.engine.permutation import Factor, factorise
from parties.engine.ring import Ring, blank
from parties.engine.session import Session
from parties.engine.shared import Shared

_HASH_BYTES = 16  # Among 2^24 hashes, two are equal by chance less than once in 2^80.


class Linkage:
    def __init__(self, session: Session, ids: Sequence[bytes | None], sizes: list[int]) -> None:
        """`ids` has each of this party's slots, in a secret random order, with None for padding.

        The matches keep the first party's order, so another attempt with the same `ids` gives the same table.
        """
        self._session, self._sizes = session, sizes + [0] * (session.parties - len(sizes))  # Those have no table.
        hashes = session.confide("ids", self._hashes(ids), [(size, 2) for size in self._sizes])[: len(sizes)]
        orders, matches = _match(hashes) if session.is_dealer else ([blank((size,)) for size in sizes], 0)
        # A dry run hears 0, and so has the largest overlap.
        lacking = session.hand(lambda: np.array([min(sizes) - matches]), (1,), range(session.parties))
        self.matches = min(sizes) - int(lacking[0])
        self._factors: list[list[Factor]] = [
            factorise(session, order, [owner, *(rank for rank in range(session.parties) if rank != owner)])
            for owner, order in enumerate(orders)
        ]

    def matched(self, owner: int, own: Ring) -> Shared:
        """The matched rows of the owner's matrix. The other nodes pass one of its width, with no rows."""
        session, (first, *middle, last) = self._session, self._factors[owner]
        counts = [size * (rank == owner) for rank, size in enumerate(self._sizes)]
        rows = share_rows(session, own.take(first.order, 0) if session.rank == owner else own, counts)
        for factor in middle:
            rows = factor.apply(rows)
        return last.apply(rows, keep=self.matches)

    def scattered(self, owner: int, rows: Shared) -> Shared:
        """Values of the matched rows, moved to their slots in the owner's table. Its other slots get zero."""
        rows = rows.linear(lambda share: np.pad(share, [(0, self._sizes[owner] - self.matches), (0, 0)]))
        for factor in reversed(self._factors[owner]):
            rows = factor.inverse().apply(rows)
        return rows

    def _hashes(self, ids: Sequence[bytes | None]) -> Ring:
        session = self._session
        if session.is_dealer:
            return blank((0, 2))
        part = np.frombuffer(os.urandom(32), np.int64)
        parts = session.announce("linkage key", part, [part.shape] * session.parties, range(session.parties))
        keyed = hashlib.blake2b(key=hashlib.sha256(np.concatenate(parts).tobytes()).digest(), digest_size=_HASH_BYTES)

        def hashed(own: bytes | None) -> bytes:
            if own is None:
                return os.urandom(_HASH_BYTES)
            (state := keyed.copy()).update(own)
            return state.digest()

        return np.frombuffer(b"".join(map(hashed, ids)), np.int64).reshape(-1, 2)


def _match(hashes: list[Ring]) -> tuple[list[Ring], int]:
    """For each table, the order that puts the rows which all have first."""
    keys = [pa.Array.from_buffers(pa.binary(_HASH_BYTES), len(own), [None, pa.py_buffer(own)]) for own in hashes]
    places = np.stack(
        [np.arange(len(keys[0])), *(pc.index_in(keys[0], own).fill_null(-1).to_numpy() for own in keys[1:])]
    )
    common = places[:, (places >= 0).all(0)]
    rests = [
        np.flatnonzero(np.bincount(first, minlength=len(own)) == 0) for first, own in zip(common, keys, strict=True)
    ]
    return [np.concatenate(parts) for parts in zip(common, rests, strict=True)], common.shape[1]
