"""Oblivious shuffle: reorders the rows of a secret matrix by a permutation that some of the nodes do not know.

The permutation is a composition of factors, each known to one party and applied with masks that are permuted alike.
This is a variant of Chase, Ghosh and Poburinnaya, "Secret-Shared Shuffle" (ASIACRYPT 2020). Here the dealer supplies
the permuted masks, which they make by oblivious transfer.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from parties.engine.arithmetic import open_masked
from parties.engine.ring import Array, Ring, blank
from parties.engine.session import Session, combine
from parties.engine.shared import Shared


@dataclass(frozen=True, repr=False)
class Factor:
    """A permutation that the dealer and the party `rank` know. For the other parties, `order` is blank."""

    session: Session
    rank: int
    order: Ring

    @classmethod
    def draw(cls, session: Session, rank: int, count: int) -> Self:
        """Draw a uniform permutation from the stream that this party shares with the dealer, without a message."""
        if session.is_dealer:
            order = session.streams[rank].permutation(count)
        elif session.rank == rank:
            order = session.streams[0].permutation(count)
        else:
            order = blank((count,))
        return cls(session, rank, order)

    def inverse(self) -> "Factor":
        """Return the factor that undoes this one."""
        return Factor(self.session, self.rank, inverse(self.order))

    def apply(self, value: Shared, keep: int | None = None) -> Shared:
        """Compute the first `keep` rows of value[order].

        With value = X - r, the party permutes X and the dealer deals the permuted r.

        Cost: rounds=1, opened=8*n, dealt=8*n_kept
        """
        session = self.session
        order = self.order[:keep]
        (opening,) = open_masked(value)
        permuted_mask = session.deal(lambda: opening.mask.take(order, 0), (len(order), *value.shape[1:]))
        if session.is_dealer:
            return Shared(session, blank(permuted_mask.shape))
        if session.rank == self.rank:
            return Shared(session, opening.masked.take(order, 0) - permuted_mask)
        return Shared(session, -permuted_mask)


def factorise(session: Session, wanted: Ring, ranks: list[int]) -> list[Factor]:
    """Split the dealer's permutation `wanted` into a factor for each party in turn. The parties pass only its shape.

    Any but one of the factors are uniform and independent of `wanted`, so all the parties but one learn nothing of it.
    Only the last factor is sent.

    Cost: rounds=0, from_dealer=8*n
    """
    *first_ranks, last_rank = ranks
    factors = [Factor.draw(session, rank, len(wanted)) for rank in first_ranks]

    def remainder() -> Ring:
        order = wanted
        for factor in factors:
            order = inverse(factor.order)[order]
        return order

    last_order = session.reveal_from_dealer(remainder, wanted.shape, [last_rank])
    return [*factors, Factor(session, last_rank, last_order)]


class PrivatePermutation:
    """A permutation that the party `rank` alone knows.

    It is a random factor followed by a remainder. The party announces the remainder to the other parties, to whom it is
    uniform. The dealer knows the factor, and never sees the remainder.
    """

    def __init__(self, session: Session, rank: int, wanted: Ring) -> None:
        """Split that party's permutation `wanted`. The other nodes pass only its shape.

        Cost: rounds=1, from_owner=8*n
        """
        self._factor = Factor.draw(session, rank, len(wanted))
        self._remainder = blank(wanted.shape)
        if not session.is_dealer:
            own = inverse(self._factor.order)[wanted] if session.rank == rank else wanted[:0]
            shapes = [(len(wanted) if other == rank else 0,) for other in range(session.parties)]
            self._remainder = session.announce("order", own, shapes, range(session.parties))[rank]

    def apply(self, value: Shared) -> Shared:
        """Compute value[wanted].

        Cost: rounds=1, opened=8*n, dealt=8*n
        """
        return self._factor.apply(value).rearrange(lambda ring: ring.take(self._remainder, 0))


class Shuffle:
    """A uniform permutation that only the dealer knows whole. Each party knows one factor of it.

    The masked rows go from party to party, and each applies its factor and adds a mask of its own. The dealer follows
    the masks through the same factors, and deals their negative. Whatever a party receives thus has a mask that only
    the sender and the dealer know.
    """

    def __init__(self, session: Session, count: int) -> None:
        self._session = session
        self._factors = [Factor.draw(session, rank, count) for rank in range(session.parties)]

    def apply(self, rows: Shared) -> Shared:
        """Permute the rows, in words of any size. For words of 8 bytes:

        Cost: rounds=parties, total=8*(2*parties-1)*n
        """
        return self._passed_on(rows.share, self._factors)

    def undo(self, rows: Shared) -> Shared:
        """Permute the rows by the inverse.

        Cost: rounds=parties, total=8*(2*parties-1)*n
        """
        return self._passed_on(rows.share, [factor.inverse() for factor in reversed(self._factors)])

    def _passed_on(self, share: Array, factors: list[Factor]) -> Shared:
        session = self._session
        senders = [factor.rank for factor in factors[1:]]
        if session.is_dealer:
            mask = blank(share.shape, share.dtype)
            for factor in factors:
                mask = combine([mask, *(session.streams[rank].draw(share.shape, share.dtype) for rank in senders)])
                mask = mask.take(factor.order, 0)
                senders = [factor.rank]
            session.deal(lambda: -mask, share.shape, share.dtype)
            return Shared(session, blank(share.shape, share.dtype))

        held = share
        for factor in factors:
            is_sender = session.rank in senders
            sent = held + session.mask(share.shape, share.dtype) if is_sender else held
            received = session.hand_over("shuffle", sent, senders, factor.rank)
            if is_sender:
                held = blank(share.shape, share.dtype)
            elif session.rank == factor.rank:
                held = combine([held, *received]).take(factor.order, 0)
            senders = [factor.rank]
        return Shared(session, held + session.deal(held.view, share.shape, share.dtype))


def inverse(order: Ring) -> Ring:
    """Invert a permutation in the clear."""
    places = np.zeros(len(order), np.int64)
    places[order] = np.arange(len(order))
    return places
