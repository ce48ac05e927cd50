"""Oblivious shuffle: reorders the rows of a secret matrix by a permutation that some of the nodes do not know.

The permutation is a composition of factors, each known to one party and applied with masks that are permuted alike.
This is a variant of Chase, Ghosh and Poburinnaya, "Secret-Shared Shuffle" (ASIACRYPT 2020). Here the dealer supplies
the permuted masks, which they make by oblivious transfer.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from parties.engine.arithmetic import open_masked
from parties.engine.inputs import delivered
from parties.engine.orders import inverse, remainder_of
from parties.engine.private import Private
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
    orders = [factor.order for factor in factors]
    last_order = session.reveal_from_dealer(lambda: remainder_of(wanted, orders), wanted.shape, [last_rank])
    return [*factors, Factor(session, last_rank, last_order)]


@dataclass(frozen=True, repr=False)
class PrivatePermutation:
    """A permutation that one node alone knows: some factors, and then a remainder that only the parties know.

    - A party draws one factor with the dealer. To the other parties its remainder is then uniform.
    - An input-only owner draws a factor with each party and the dealer, since every party must lack one.
    - The dealer has a factor with each party, and needs no remainder.
    """

    factors: list[Factor]
    remainder: Ring

    @classmethod
    def known_to(cls, session: Session, rank: int, wanted: Ring) -> Self:
        """Split the permutation of a member of the core. The other nodes pass only its shape. For a party's:

        Cost: rounds=1, from_owner=8*n
        """
        parties = range(session.parties)
        if rank not in parties:
            return cls(factorise(session, wanted, list(parties)), np.arange(len(wanted)))
        factor = Factor.draw(session, rank, len(wanted))
        if session.is_dealer:
            return cls([factor], blank(wanted.shape))
        own = remainder_of(wanted, [factor.order]) if session.rank == rank else wanted[:0]
        shapes = [(len(wanted) if other == rank else 0,) for other in parties]
        return cls([factor], session.announce("order", own, shapes, parties)[rank])

    @classmethod
    def of_owner(cls, session: Session, private: Private) -> Self:
        """Split the permutation of the one owner that has a part of `private`. For an owner that is a party:

        Cost: rounds=1, from_owner=8*n
        """
        count = max(private.counts)
        rank = session.topology.owner_ranks[private.counts.index(count)]
        item = delivered(session, private, "permutation").get(rank)
        if not item:
            is_own = session.rank == rank and count > 0
            return cls.known_to(session, rank, private.own(slice(0, count)) if is_own else blank((count,)))
        orders = [stream.permutation(count) for stream in session.deliveries.streams(rank, item)]
        if session.is_party:
            orders = [orders[0] if party == session.rank else blank((count,)) for party in range(session.parties)]
        factors = [Factor(session, party, order) for party, order in enumerate(orders)]
        return cls(factors, session.deliveries.words(rank, item))

    def apply(self, value: Shared) -> Shared:
        """Compute value[wanted]. With one factor:

        Cost: rounds=1, opened=8*n, dealt=8*n
        """
        for factor in self.factors:
            value = factor.apply(value)
        return value.linear(lambda share: share.take(self.remainder, 0))

    def undo(self, value: Shared) -> Shared:
        """Compute the value that `apply` would turn into this one. With one factor:

        Cost: rounds=1, opened=8*n, dealt=8*n
        """
        value = value.linear(lambda share: share.take(inverse(self.remainder), 0))
        for factor in reversed(self.factors):
            value = factor.inverse().apply(value)
        return value


class Shuffle:
    """A uniform permutation that only the dealer knows whole. Each party knows one factor of it.

    The masked rows go from party to party, and each applies its factor and adds a mask of its own. The dealer follows
    the masks through the same factors, and deals their negative. Whatever a party receives thus has a mask that only
    the sender and the dealer know.
    """

    def __init__(self, factors: list[Factor]) -> None:
        self._session = factors[0].session
        self._factors = factors

    @classmethod
    def draw(cls, session: Session, count: int) -> Self:
        """Draw a new shuffle of that many rows, without a message."""
        return cls([Factor.draw(session, rank, count) for rank in range(session.parties)])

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
