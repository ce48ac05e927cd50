"""Record linkage for two holders and a dealer, any of whom may have a table. No node learns which of its rows matched.

`engine.linkage` has the dealer match all tables, which would show a dealing owner the matches of its own. Here the
smallest table is the anchor, and each other table is matched against it by a member of the core who owns neither:

1. The two owners tag their IDs under a key that only they have. Each has its slots in a secret random order.
2. The matcher finds the permutation that aligns the table to the anchor's slots. It inputs that as a private
   permutation, with a secret flag for each slot that has a match.
3. The flags of all tables are multiplied, shuffled, and opened to the holders alone. Each holder lacks one factor of
   the shuffle, so it sees only how many are set. The dealer knows the shuffle, and is told only that number.

A matcher learns how the tables that it matches overlap with the anchor. This construction is our own.
"""

import functools
from collections.abc import Sequence

import numpy as np

from parties.engine.arithmetic import multiply
from parties.engine.bilinear import ELEMENTWISE
from parties.engine.deliveries import Item
from parties.engine.inputs import share_known, share_rows
from parties.engine.keys import derived_key
from parties.engine.permutation import Factor, PrivatePermutation, Shuffle
from parties.engine.private import Private
from parties.engine.randomness import KEY_BYTES, Stream
from parties.engine.ring import Ring, blank
from parties.engine.session import Session, combine
from parties.engine.shared import Shared
from parties.engine.tags import TAG_WORDS, keyed_tags, places_of


class AnchoredLinkage:
    """The secret alignment of the owners' tables. `matches` is the size of their intersection, which is public."""

    def __init__(self, session: Session, ids: Sequence[bytes | None], sizes: Sequence[int], seed: bytes) -> None:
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

        self._alignments: dict[int, PrivatePermutation] = {}
        flags = []
        for owner in tables:
            if owner != self._anchor:
                self._alignments[owner], has_match = self._align(owner, ids)
                flags.append(has_match)
        is_common = functools.reduce(lambda left, right: multiply(left, right, ELEMENTWISE), flags)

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

    def matched(self, owner: int, private: Private) -> Shared:
        """Secret-share the matched rows of that owner's matrix. For the anchor's, with n elements:

        Cost with a dealing owner: rounds=3, total=32*n
        """
        session = self._session
        rows = share_rows(session, private)
        if owner != self._anchor:
            rows = self._alignments[owner].apply(rows).linear(lambda share: share[: self._sizes[self._anchor]])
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
        padded = aligned.linear(lambda share: np.pad(share, [(0, self._sizes[owner] - slots), (0, 0)]))
        return self._alignments[owner].undo(padded)

    def _align(self, owner: int, ids: Sequence[bytes | None]) -> tuple[PrivatePermutation, Shared]:
        """Have a table matched against the anchor. Give its alignment, and the flag of each of the anchor's slots."""
        session = self._session
        topology = session.topology
        matcher = topology.rank_of(topology.matcher_of(topology.owners[self._anchor], topology.owners[owner]))
        anchor_tags = self._tags_at(matcher, self._anchor, owner, ids)
        own_tags = self._tags_at(matcher, owner, self._anchor, ids)
        session.end_round()

        order = blank((len(own_tags),))
        has_match = blank((len(anchor_tags),))
        if session.rank == matcher:
            places = places_of(anchor_tags, own_tags)
            order = _completed(places, len(own_tags))
            has_match = (places >= 0).astype(np.int64)
        return PrivatePermutation.known_to(session, matcher, order), share_known(session, matcher, has_match)

    def _tags_at(self, matcher: int, owner: int, partner: int, ids: Sequence[bytes | None]) -> Ring:
        """Give the matcher an owner's tags, under the key that the owner has with its partner."""
        session = self._session
        topology = session.topology
        rank = topology.owner_ranks[owner]
        shape = (self._sizes[owner], TAG_WORDS)
        if rank in topology.input_only_ranks:
            item = Item(kind="tags", name=topology.owners[partner], shape=shape)
            session.deliveries.need({rank: item})
            return session.deliveries.words(rank, item)

        def own_tags() -> Ring:
            return keyed_tags(session.key_with(topology.owner_ranks[partner]), ids)

        return session.pass_on("ids", own_tags, shape, rank, [matcher])


def _completed(places: Ring, size: int) -> Ring:
    """Make a permutation of that size which starts with `places`. Rows that are left over fill the gaps, marked -1."""
    order = np.pad(places, (0, size - len(places)), constant_values=-1)
    is_gap = order < 0
    left_over = np.flatnonzero(np.bincount(order[~is_gap], minlength=size) == 0)
    order[is_gap] = left_over[: np.count_nonzero(is_gap)]
    return order


def _lasting_factor(session: Session, rank: int, count: int, seed: bytes) -> Factor:
    """Have a holder draw a permutation from its seed, and give the dealer the key to it."""

    def key() -> Ring:
        return np.frombuffer(derived_key(seed, "linkage shuffle"), np.int64)

    words = session.pass_on("shuffle key", key, (KEY_BYTES // 8,), rank, [session.parties])
    is_known = session.is_dealer or session.rank == rank
    return Factor(session, rank, Stream(words.tobytes()).permutation(count) if is_known else blank((count,)))
