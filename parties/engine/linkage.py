"""Record linkage by private set intersection: aligns the rows that all parties have, and none learns which they are.

This is for a job in which every owner holds shares. `engine.anchored_linkage` serves the other topologies.

The parties hash their IDs under a key that the dealer lacks. The dealer matches the hashes, and has each party's table
obliviously shuffled so that the matches come first. The parties learn how many there are, and the dealer how the tables
overlap.

This is a variant of the server-aided protocol in Kamara, Mohassel, Raykova and Sadeghian, "Scaling Private Set
Intersection to Billion-Element Sets" (Financial Cryptography 2014). Here the dealer is the server, and the intersection
stays secret-shared.
"""

import dataclasses
import hashlib
import os
from collections.abc import Sequence

import numpy as np

from parties.engine.inputs import share_rows
from parties.engine.permutation import Factor, factorise
from parties.engine.private import Private
from parties.engine.ring import Ring, blank
from parties.engine.session import Session
from parties.engine.shared import Shared
from parties.engine.tags import TAG_WORDS, keyed_tags, places_of


class Linkage:
    """The secret alignment of the parties' tables. `matches` is the size of their intersection, which is public."""

    def __init__(self, session: Session, ids: Sequence[bytes | None], sizes: Sequence[int]) -> None:
        """Intersect the IDs. `ids` has each of this party's slots, in a secret random order, with None for padding.

        The matches keep the first party's order, so another attempt with the same `ids` gives the same table.
        The parties also wait for the dealer's answer, which is not counted as a round. With n slots at each party:

        Cost: rounds=2, opened=32, to_dealer=16*n, from_dealer=8*(1+n)*parties
        """
        self._session = session
        self._sizes = sizes
        shapes = [(size, TAG_WORDS) for size in sizes]
        sizes = [size for size in sizes if size]  # The last parties may have no table.
        hashes = session.send_to_dealer("ids", self._keyed_hashes(ids), shapes)
        if session.is_dealer:
            orders, matches = _match(hashes[: len(sizes)])
        else:
            orders = [blank((size,)) for size in sizes]
            matches = 0

        # The dealer sends the shortfall. A dry run receives 0, and so assumes the largest overlap.
        everyone = range(session.parties)
        shortfall = session.reveal_from_dealer(lambda: np.array([min(sizes) - matches]), (1,), everyone)
        self.matches = min(sizes) - int(shortfall[0])

        self._factors: list[list[Factor]] = []
        for owner, order in enumerate(orders):
            others = [rank for rank in everyone if rank != owner]
            self._factors.append(factorise(session, order, [owner, *others]))

    def matched(self, owner: int, private: Private) -> Shared:
        """Secret-share the matched rows of that owner's matrix.

        With n elements in the owner's matrix, and n_matched in the result:

        Cost: rounds=parties-1, from_owner=8*n, opened=8*n*(parties-2), dealt=8*n*(parties-2)+8*n_matched
        """
        session = self._session
        first, *middle, last = self._factors[owner]

        def permuted(run: slice) -> Ring:
            """The owner knows the first factor, and applies it in the clear."""
            return private.own(slice(0, self._sizes[owner])).take(first.order[run], 0)

        rows = share_rows(session, dataclasses.replace(private, own=permuted))
        for factor in middle:
            rows = factor.apply(rows)
        return last.apply(rows, keep=self.matches)

    def scattered(self, owner: int, rows: Shared) -> Shared:
        """Move values of the matched rows back to their slots in the owner's table. Its other slots get zero.

        With n elements in the result:

        Cost: rounds=parties, opened=8*n*parties, dealt=8*n*parties
        """
        unmatched = self._sizes[owner] - self.matches
        rows = rows.linear(lambda share: np.pad(share, [(0, unmatched), (0, 0)]))
        for factor in reversed(self._factors[owner]):
            rows = factor.inverse().apply(rows)
        return rows

    def _keyed_hashes(self, ids: Sequence[bytes | None]) -> Ring:
        """Agree on a key to which every party contributes, and hash each ID under it. Padding gets a random hash."""
        session = self._session
        if session.is_dealer:
            return blank((0, TAG_WORDS))
        part = np.frombuffer(os.urandom(32), np.int64)
        parts = session.announce("linkage key", part, [part.shape] * session.parties, range(session.parties))
        key = hashlib.sha256(np.concatenate(parts).tobytes()).digest()
        return keyed_tags(key, ids)


def _match(hashes: list[Ring]) -> tuple[list[Ring], int]:
    """Return, for each table, the order that puts the rows which all tables have first, and the number of those."""
    first, *others = hashes
    places = np.stack([np.arange(len(first)), *(places_of(first, table) for table in others)])
    common = places[:, (places >= 0).all(0)]
    orders = []
    for matched, table in zip(common, hashes, strict=True):
        unmatched = np.flatnonzero(np.bincount(matched, minlength=len(table)) == 0)
        orders.append(np.concatenate([matched, unmatched]))
    return orders, common.shape[1]
