"""Aligns one owner's table to another's by their IDs, through a member of the core who owns neither.

The two owners tag their IDs under keys that only they have, and each has its slots in a secret random order. The
matcher pairs the tags. It inputs the pairing as a private permutation, with secret flags for the slots that have a
match. So neither owner learns which of its rows matched, and the matcher learns only how the tables overlap.
"""

import numpy as np

from mpc_service.contract.job.matching import Matching, MatchKey
from parties.engine.deliveries import Item
from parties.engine.inputs import share_known
from parties.engine.matcher import Matcher, reaches_strengths
from parties.engine.orders import completed
from parties.engine.permutation import PrivatePermutation
from parties.engine.ring import Ring, blank
from parties.engine.session import Session
from parties.engine.shared import Shared
from parties.engine.tags import TAG_WORDS, Identifiers


class Alignment:
    """The secret pairing of the slots of the owner `source` with those of the owner `target`.

    Attributes:
        flags: For each of the target's slots, whether it has a match of at least each strength, the weakest first.
    """

    def __init__(
        self, session: Session, ids: Identifiers, matching: Matching, sizes: list[int], target: int, source: int
    ) -> None:
        """`ids` are those of this node's slots, and `sizes` has the number of every owner's.

        With n slots at each, one match key, and the dealer as the matcher:

        Cost: rounds=2, total=8*(2*2*n+n+n)
        """
        self._session = session
        self._ids = ids
        self._sizes = sizes
        self._target_slots = sizes[target]
        self._source_slots = sizes[source]
        self._slots = max(sizes[target], sizes[source])
        topology = session.topology
        self._matcher_rank = topology.rank_of(topology.matcher_of(topology.owners[target], topology.owners[source]))
        is_matcher = session.rank == self._matcher_rank

        matcher = Matcher(matching, sizes[target], sizes[source])
        for match_key in matching.keys:
            target_tags = self._tags_at_matcher(match_key, target, source)
            source_tags = self._tags_at_matcher(match_key, source, target)
            if is_matcher:
                matcher.compare(match_key, target_tags, source_tags)
        session.end_round()

        order = blank((self._slots,))
        flags = blank((sizes[target], len(matching.strengths)))
        if is_matcher:
            pairs = matcher.pairs()
            order = completed(pairs.places, self._slots)
            flags = reaches_strengths(pairs.strengths, matching)
        self._permutation = PrivatePermutation.known_to(session, self._matcher_rank, order)
        self.flags = share_known(session, self._matcher_rank, flags)

    def to_target(self, rows: Shared) -> Shared:
        """Move a row for each of the source's slots to its partner's. A slot without a match gets any row.

        Where the dealer is the matcher:

        Cost: rounds=parties, opened=8*n*parties, dealt=8*n*parties
        """
        return self._permutation.apply(self._padded(rows)).linear(lambda share: share[: self._target_slots])

    def to_source(self, rows: Shared) -> Shared:
        """Move the rows back. Those of the target's slots that have no match must be zero.

        Cost: rounds=parties, opened=8*n*parties, dealt=8*n*parties
        """
        return self._permutation.undo(self._padded(rows)).linear(lambda share: share[: self._source_slots])

    def _padded(self, rows: Shared) -> Shared:
        missing = self._slots - rows.shape[0]
        if not missing:  # The rows then keep any opening that they have.
            return rows
        return rows.linear(lambda share: np.pad(share, [(0, missing), (0, 0)]))

    def _tags_at_matcher(self, match_key: MatchKey, owner: int, partner: int) -> Ring:
        """Give the matcher an owner's tags, under a new key that the owner draws with its partner."""
        session = self._session
        topology = session.topology
        rank = topology.owner_ranks[owner]
        shape = (self._sizes[owner], TAG_WORDS)
        if rank in topology.input_only_ranks:
            item = Item(kind="tags", name=topology.owners[partner], shape=shape, match_key=match_key)
            session.deliveries.need({rank: item})
            return session.deliveries.words(rank, item)

        def own_tags() -> Ring:
            return self._ids.tags(session.key_with(topology.owner_ranks[partner]), match_key)

        return session.pass_on("ids", own_tags, shape, rank, [self._matcher_rank])
