"""Record linkage for two holders and a dealer, any of whom may have a table. No node learns which of its rows matched.

`engine.linkage` has the dealer match all tables, which would show a dealing owner the matches of its own. Here the
smallest table is the anchor, and each other table is aligned to it as `engine.alignment` says. The flags of all tables
are multiplied, shuffled, and opened to the holders alone. Each holder lacks one factor of the shuffle, so it sees only
how many are set. The dealer knows the shuffle, and is told only that number.

A matcher learns how the tables that it matches overlap with the anchor. This construction is our own.
"""

import functools

import numpy as np

from mpc_service.contract.job.matching import Matching
from parties.engine.alignment import Alignment
from parties.engine.arithmetic import multiply
from parties.engine.bilinear import ELEMENTWISE
from parties.engine.inputs import share_rows
from parties.engine.keys import derived_key
from parties.engine.permutation import Factor, Shuffle
from parties.engine.private import Private
from parties.engine.randomness import KEY_BYTES, Stream
from parties.engine.ring import Ring, blank
from parties.engine.session import Session, combine
from parties.engine.shared import Shared
from parties.engine.tags import Identifiers


class AnchoredLinkage:
    """The secret alignment of the owners' tables. `matches` is the size of their intersection, which is public."""

    def __init__(self, session: Session, ids: Identifiers, matching: Matching, sizes: list[int], seed: bytes) -> None:
        """Intersect the IDs. `ids` has each of this node's slots, and `sizes` the number of every owner's.

        The shuffle follows from the holders' secret `seed`s, so another attempt with the same gives the same table.
        With n slots at each of three owners, who are the core:

        Cost with a dealing owner: rounds=8, total=8*(18*n+5)
        """
        self._session = session
        self._sizes = sizes
        ranks = session.topology.owner_ranks
        tables = [owner for owner, size in enumerate(sizes) if size]
        self._anchor = min(tables, key=lambda owner: (sizes[owner], ranks[owner]))
        slots = sizes[self._anchor]

        self._alignments = {
            owner: Alignment(session, ids, matching, sizes, self._anchor, owner)
            for owner in tables
            if owner != self._anchor
        }
        flags = (alignment.flags for alignment in self._alignments.values())
        self._reaches = functools.reduce(lambda left, right: multiply(left, right, ELEMENTWISE), flags)
        is_common = self._reaches.linear(lambda share: share[:, 0])

        self._shuffle = Shuffle([_lasting_factor(session, rank, slots, seed) for rank in range(session.parties)])
        # The complement is opened, since a dry run reads zeros and must assume the largest overlap.
        is_left_out = self._shuffle.apply(Shared.public(session, np.ones(slots, np.int64)) - is_common)
        self._places: Ring = blank((0,))
        if session.is_party:
            shares = session.announce(
                "matches", is_left_out.share, [(slots,)] * session.parties, range(session.parties)
            )
            self._places = np.flatnonzero(combine(shares) == 0)
        told = session.pass_on("matches", lambda: np.array([len(self._places)]), (1,), 0, [session.parties])
        self.matches = int(told[0]) if session.is_dealer else len(self._places)

    def strengths(self) -> Shared:
        """Count the matches that reach each strength in every table, the weakest first."""
        return self._reaches.linear(lambda share: share.sum(0))

    def matched(self, owner: int, private: Private) -> Shared:
        """Secret-share the matched rows of that owner's matrix. For the anchor's, with n elements:

        Cost with a dealing owner: rounds=3, total=32*n
        """
        session = self._session
        rows = share_rows(session, private)
        if owner != self._anchor:
            rows = self._alignments[owner].to_target(rows)
        shuffled = self._shuffle.apply(rows)
        if session.is_dealer:
            return Shared(session, blank((self.matches, *private.row_shape)))
        return shuffled.linear(lambda share: share[self._places])

    def scattered(self, owner: int, rows: Shared) -> Shared:
        """Move values of the matched rows back to their slots in the owner's table. Its other slots get zero.

        For the anchor's table, with n elements in the result:

        Cost with a dealing owner: rounds=2, total=24*n
        """
        session = self._session
        slots = self._sizes[self._anchor]
        spread = np.zeros((slots, rows.shape[1]), np.int64)
        if session.is_party:
            spread[self._places] = rows.share
        aligned = self._shuffle.undo(Shared(session, spread))
        if owner == self._anchor:
            return aligned
        return self._alignments[owner].to_source(aligned)


def _lasting_factor(session: Session, rank: int, count: int, seed: bytes) -> Factor:
    """Have a holder draw a permutation from its seed, and give the dealer the key to it."""

    def key() -> Ring:
        return np.frombuffer(derived_key(seed, "linkage shuffle"), np.int64)

    words = session.pass_on("shuffle key", key, (KEY_BYTES // 8,), rank, [session.parties])
    is_known = session.is_dealer or session.rank == rank
    return Factor(session, rank, Stream(words.tobytes()).permutation(count) if is_known else blank((count,)))
