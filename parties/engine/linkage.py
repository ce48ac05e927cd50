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
import os

import numpy as np

from mpc_service.contract.job.matching import Matching
from parties.engine.inputs import share_rows
from parties.engine.keys import derived_key
from parties.engine.matcher import Matcher, Pairs, reaches_strengths
from parties.engine.permutation import Factor, factorise
from parties.engine.private import Private
from parties.engine.ring import Ring, blank
from parties.engine.session import Session
from parties.engine.shared import Shared
from parties.engine.tags import TAG_WORDS, Identifiers


class Linkage:
    """The secret alignment of the parties' tables. `matches` is the size of their intersection, which is public."""

    def __init__(self, session: Session, ids: Identifiers, matching: Matching, sizes: list[int]) -> None:
        """Intersect the IDs. `ids` has each of this party's slots, in a secret random order.

        The matches keep the smallest table's order, so another attempt with the same `ids` gives the same table.
        The parties also wait for the dealer's answer, which is not counted as a round. With n slots at each party,
        and one match key:

        Cost: rounds=2, opened=32, to_dealer=16*n, from_dealer=8*(1+n)*parties
        """
        self._session = session
        self._sizes = sizes
        sizes = [size for size in sizes if size]  # The last parties may have no table.
        anchor = sizes.index(min(sizes))
        pairs = self._pairs(ids, matching, anchor)
        orders = [blank((size,)) for size in sizes]
        strengths = blank((0,))
        if session.is_dealer:
            orders, strengths = _orders(pairs, sizes, anchor)
        self._reached = reaches_strengths(strengths, matching).sum(0)
        matches = len(strengths)

        # The dealer sends the shortfall. A dry run receives 0, and so assumes the largest overlap.
        everyone = range(session.parties)
        shortfall = session.reveal_from_dealer(lambda: np.array([min(sizes) - matches]), (1,), everyone)
        self.matches = min(sizes) - int(shortfall[0])

        self._factors: list[list[Factor]] = []
        for owner, order in enumerate(orders):
            others = [rank for rank in everyone if rank != owner]
            self._factors.append(factorise(session, order, [owner, *others]))

    def strengths(self) -> Shared:
        """Count the matches that reach each strength in every table, the weakest first. With n strengths:

        Cost: rounds=0, dealt=8*n
        """
        dealt = self._session.deal(lambda: self._reached, self._reached.shape)
        return Shared(self._session, blank(dealt.shape) if self._session.is_dealer else dealt)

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

    def _pairs(self, ids: Identifiers, matching: Matching, anchor: int) -> dict[int, Pairs]:
        """Send the dealer the tags of each match key in turn. It pairs the anchor's slots with each other table's."""
        session = self._session
        sizes = self._sizes
        secret = self._common_secret()
        matchers = {
            owner: Matcher(matching, sizes[anchor], size)
            for owner, size in enumerate(sizes)
            if size and owner != anchor and session.is_dealer
        }
        for match_key in matching.keys:
            own = ids.tags(derived_key(secret, f"match key {match_key}"), match_key)
            tags = session.send_to_dealer("ids", own, [(size, TAG_WORDS) for size in sizes])
            for owner, matcher in matchers.items():
                matcher.compare(match_key, tags[anchor], tags[owner])
        return {owner: matcher.pairs() for owner, matcher in matchers.items()}

    def _common_secret(self) -> bytes:
        """Agree on a secret to which every party contributes. The dealer gets none."""
        session = self._session
        if session.is_dealer:
            return b""
        part = np.frombuffer(os.urandom(32), np.int64)
        parts = session.announce("linkage key", part, [part.shape] * session.parties, range(session.parties))
        return np.concatenate(parts).tobytes()


def _orders(pairs: dict[int, Pairs], sizes: list[int], anchor: int) -> tuple[list[Ring], Ring]:
    """Give for each table the order that puts the rows which all tables have first, and the strength of each of those.

    A row is as strong as its weakest match.
    """
    strengths = np.min([own.strengths for own in pairs.values()], axis=0)
    common = np.flatnonzero(strengths)
    orders = []
    for owner, size in enumerate(sizes):
        matched = common if owner == anchor else pairs[owner].places[common]
        unmatched = np.flatnonzero(np.bincount(matched, minlength=size) == 0)
        orders.append(np.concatenate([matched, unmatched]))
    return orders, strengths[common]
