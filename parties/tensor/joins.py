"""Matching the owners' rows by their IDs, on secret tensors."""

from functools import cached_property

from mpc_service.contract.job.matching import Matching
from parties.engine.alignment import Alignment
from parties.engine.anchored_linkage import AnchoredLinkage
from parties.engine.fixed import Fixed
from parties.engine.linkage import Linkage
from parties.engine.private import Private
from parties.engine.tags import Identifiers
from parties.tensor.buffers import moved
from parties.tensor.context import SESSION
from parties.tensor.secret import SecretTensor


class Join:
    """The inner join of the owners' tables on their IDs, by private set intersection. See `engine.linkage`.

    Args:
        ids: The IDs in this node's slots. Without them, any slots that it has are padding.
        matching: The rule by which they match.
        sizes: How many slots each owner has.
        seed: A secret of this node's that is the same in every attempt, so that the joined table is too.
    """

    def __init__(self, ids: Identifiers | None, matching: Matching, sizes: list[int], seed: bytes) -> None:
        session = SESSION.get()
        ids = ids or _padding(matching, sizes)
        self._linkage = (
            Linkage(session, ids, matching, sizes)
            if session.topology.all_hold_shares
            else AnchoredLinkage(session, ids, matching, sizes, seed)
        )
        self.matches = self._linkage.matches

    @cached_property
    def strengths(self) -> SecretTensor:
        """How many matches reach each strength, the weakest first."""
        return SecretTensor(Fixed(self._linkage.strengths(), 0, 0))

    def matched(self, private: Private, precision: int) -> SecretTensor:
        """Secret-share the matched rows of a matrix that one owner has."""
        owner = private.counts.index(max(private.counts))
        return SecretTensor(Fixed(self._linkage.matched(owner, private), precision, precision))

    def scattered(self, owner: int, rows: SecretTensor) -> SecretTensor:
        """Move values of the matched rows back to their slots in the owner's table. Its other slots get zero."""
        return moved(rows, lambda ring: self._linkage.scattered(owner, ring))


def partners_rows(
    ids: Identifiers | None, matching: Matching, sizes: list[int], target: int, source: int, rows: SecretTensor
) -> SecretTensor:
    """Give each slot of the owner `target` the row of its match at the owner `source`, or zeros if it has none."""
    alignment = Alignment(SESSION.get(), ids or _padding(matching, sizes), matching, sizes, target, source)
    has_match = SecretTensor(Fixed(alignment.flags, 0, 0))[:, :1]
    return moved(rows, alignment.to_target) * has_match


def _padding(matching: Matching, sizes: list[int]) -> Identifiers:
    session = SESSION.get()
    slots = dict(zip(session.topology.owner_ranks, sizes, strict=True)).get(session.rank, 0)
    return Identifiers.padding(matching.columns, slots)
