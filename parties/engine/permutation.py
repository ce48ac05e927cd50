"""Reordering the rows of a secret matrix by a permutation that some of the nodes may not know."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from parties.engine.arithmetic import open_masked
from parties.engine.ring import Ring, blank
from parties.engine.session import Session
from parties.engine.shared import Shared


@dataclass(frozen=True, repr=False)
class Factor:
    """A permutation that the dealer and the party `rank` know. For the other parties, `order` is blank."""

    session: Session
    rank: int
    order: Ring

    @classmethod
    def draw(cls, session: Session, rank: int, count: int) -> Self:
        if session.is_dealer or session.rank == rank:
            return cls(session, rank, session.streams[rank if session.is_dealer else 0].permutation(count))
        return cls(session, rank, blank((count,)))

    def inverse(self) -> "Factor":
        return Factor(self.session, self.rank, inverse(self.order))

    def apply(self, value: Shared, keep: int | None = None) -> Shared:
        """The first `keep` rows of value[order]. With value = X - r, the party reorders X and the dealer deals r's.

        Cost: rounds=1, opened=8*n, dealt=8*n
        """
        session, order = self.session, self.order[:keep]
        (opening,) = open_masked(value)
        masks = session.deal(lambda: opening.mask.take(order, 0), (len(order), *value.shape[1:]))
        if session.is_dealer:
            return Shared(session, blank(masks.shape))
        return Shared(session, opening.masked.take(order, 0) - masks if session.rank == self.rank else -masks)


def factorise(session: Session, wanted: Ring, ranks: list[int]) -> list[Factor]:
    """A factor for each party in turn, which together give the dealer's `wanted`. The parties pass only its shape.

    Any but one of them are uniform and independent of `wanted`, so all the parties but one learn nothing of it.
    """
    factors = [Factor.draw(session, rank, len(wanted)) for rank in ranks[:-1]]

    def last() -> Ring:
        rest = wanted
        for factor in factors:
            rest = inverse(factor.order)[rest]
        return rest

    return [*factors, Factor(session, ranks[-1], session.hand(last, wanted.shape, [ranks[-1]]))]


class OwnOrder:
    """A permutation that the party `rank` alone knows: a random factor, and then the rest, which it announces."""

    def __init__(self, session: Session, rank: int, wanted: Ring) -> None:
        self._factor = Factor.draw(session, rank, len(wanted))
        self._rest = blank(wanted.shape)
        if not session.is_dealer:
            own = inverse(self._factor.order)[wanted] if session.rank == rank else wanted[:0]
            shapes = [(len(wanted) * (other == rank),) for other in range(session.parties)]
            self._rest = session.announce("order", own, shapes, range(session.parties))[rank]

    def apply(self, value: Shared) -> Shared:
        return self._factor.apply(value).rearrange(lambda ring: ring.take(self._rest, 0))


def inverse(order: Ring) -> Ring:
    places = np.zeros(len(order), np.int64)
    places[order] = np.arange(len(order))
    return places
