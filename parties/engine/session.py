"""The primitives that every protocol is written on: draw a mask, deal correlated randomness, open a masked value.

In the engine, a party is a holder of shares. Each has a pseudorandom stream whose key only it and the dealer hold. It
also has one with each other party, whose key the dealer lacks. All keys are fresh for each session.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from parties.engine.deliveries import Deliveries
from parties.engine.keys import agree_on_keys, mask_seeds
from parties.engine.links import Links, bytes_of, receive_array
from parties.engine.randomness import Stream
from parties.engine.ring import Array, Ring, Shape, blank

Item = TypeVar("Item")


class Session:
    """One node's part in a computation: its rank, its links and its keys.

    Shares add up to the secret. Where a method is called with `xor`, they XOR to it.

    Attributes:
        parties: How many nodes hold shares. They have the first ranks, and the dealer has the next.
        streams: At a party, the stream that it shares with the dealer. At the dealer, that of each party.
        deliveries: What the input-only owners have given, as far as this node knows it.
    """

    def __init__(self, mesh: Links, all_pairs: bool = False) -> None:
        """Agree on the keys. Hearing from every peer also shows that each has accepted the same job.

        Input-only owners have keys with each other only with `all_pairs`.

        Cost: rounds=1, opened=16, from_dealer=16*parties
        """
        self.mesh = mesh
        self.topology = topology = mesh.topology
        self.rank = mesh.rank
        self.member = topology.nodes[self.rank]
        self.parties = len(topology.holders)
        self.is_dealer = self.member == topology.dealer
        self.is_party = self.rank < self.parties
        self.is_leader = self.rank == 0  # The party that adds public terms.
        self.rounds = 1
        self._peers = [rank for rank in range(self.parties) if rank != self.rank]

        self._pairwise_streams = {rank: Stream(key) for rank, key in agree_on_keys(mesh, all_pairs).items()}
        if self.is_dealer:
            self.streams = [self._pairwise_streams[rank] for rank in self._peers]
        else:
            self.streams = [self._pairwise_streams[self.parties]] if topology.dealer else []
        self.deliveries = Deliveries(mesh, mask_seeds(mesh, self.key_with))

    def key_with(self, rank: int) -> bytes:
        """Draw a key that only this node and that one have. Both must call this at the same point."""
        return self._pairwise_streams[rank].key()

    def mask(self, shape: Shape, dtype: DTypeLike = np.int64, xor: bool = False) -> Array:
        """Draw a new uniform mask. A party gets its share, and the dealer gets the mask itself.

        Cost: rounds=0
        """
        return combine(self.mask_parts(shape, dtype), xor)

    def mask_parts(self, shape: Shape, dtype: DTypeLike) -> list[Array]:
        """Draw a new uniform mask as a list of shares. A party gets its own, and the dealer gets every party's."""
        return [stream.draw(shape, dtype) for stream in self.streams]

    def deal(self, make: Callable[[], Array], shape: Shape, dtype: DTypeLike = np.int64, xor: bool = False) -> Array:
        """Secret-share correlated randomness, which only the dealer computes, by calling `make`.

        A party gets its share, and the dealer gets the value itself. All parties but the last draw their shares from
        their streams, so only the last share is sent.

        Cost: rounds=0, dealt=8*n
        """
        last = self.parties - 1
        if self.is_dealer:
            value = make()
            share = combine([stream.draw(shape, dtype) for stream in self.streams[:last]], xor)
            subtract = np.bitwise_xor if xor else np.subtract
            subtract(value, share, out=share, casting="unsafe")  # The sum of the other shares becomes the last one.
            self.mesh.send(last, "deal", bytes_of(share))
            return value
        if self.rank == last:
            return self._receive(self.parties, "deal", shape, dtype)
        return self.streams[0].draw(shape, dtype)

    def open(self, tag: str, shares: Sequence[Array], xor: bool = False) -> list[Array]:
        """Reconstruct values at every party. Each must be hidden by a new mask. The dealer does not call this.

        Cost: rounds=1, opened=8*n
        """
        for share in shares:
            data = bytes_of(share)
            for rank in self._peers:
                self.mesh.send(rank, tag, data)
        self.end_round()
        values = []
        for share in shares:
            theirs = (self._receive(rank, tag, share.shape, share.dtype) for rank in self._peers)
            values.append(combine([share, *theirs], xor))
        return values

    def announce(self, tag: str, own: Ring, shapes: Sequence[Shape], to: Sequence[int]) -> list[Ring]:
        """Send each party's `own` array, as it is, to the nodes in `to`. Any other node calls this only to listen.

        `shapes` has the shape of each party's array. A recipient gets all the arrays in rank order, and another node
        gets an empty list. With every party as a recipient:

        Cost: rounds=1, opened=8*n
        """
        for rank in to:
            if self.is_party and rank != self.rank:
                self.mesh.send(rank, tag, bytes_of(own))
        self.end_round()
        if self.rank not in to:
            return []
        return [
            own if rank == self.rank else self._receive(rank, tag, shape, np.int64) for rank, shape in enumerate(shapes)
        ]

    def pass_on(self, tag: str, make: Callable[[], Ring], shape: Shape, sender: int, to: Sequence[int]) -> Ring:
        """Send what the `sender` computes with `make`, as it is, to the nodes in `to`. Other nodes get a blank.

        Any nodes with a link can use this. Several such messages can share a round, which the caller then ends.

        Cost: rounds=0, total=8*n*recipients
        """
        if self.rank == sender:
            value = make()
            for rank in to:
                if rank != sender:
                    self.mesh.send(rank, tag, bytes_of(value))
            self.mesh.flush()
            return value
        if self.rank not in to:
            return blank(shape)
        self.mesh.flush()  # The sender may be waiting for something that is queued here.
        return self._receive(sender, tag, shape, np.int64)

    def open_to_core(self, tag: str, share: Ring) -> Ring:
        """Reconstruct a value at the parties and at a dealer that is an owner. Any other dealer gets zeros.

        That discloses the value, so the job's description must name it. The shares are re-randomised first.

        Cost: rounds=1, opened=8*n
        """
        value = np.zeros(share.shape, np.int64)
        if self.is_party:
            renewed = np.asarray(share + self.zero(share.shape))
            value = combine(self.announce(tag, renewed, [share.shape] * self.parties, range(self.parties)))
        if self.topology.dealer_is_owner:
            told = self.pass_on(tag, value.view, share.shape, 0, [self.parties])
            return told if self.is_dealer else value
        return value

    def send_to_dealer(self, tag: str, own: Ring, shapes: Sequence[Shape]) -> list[Ring]:
        """Send each party's array to the dealer, who gets all in rank order. Only record linkage does this.

        Cost: rounds=1, to_dealer=8*n
        """
        if not self.is_dealer:
            self.mesh.send(self.parties, tag, bytes_of(own))
        self.end_round()
        if not self.is_dealer:
            return []
        return [self._receive(rank, tag, shape, np.int64) for rank, shape in enumerate(shapes)]

    def hand_over(self, tag: str, own: Array, senders: Sequence[int], recipient: int) -> list[Array]:
        """Send each sender's masked array to one party, who gets them all. The dealer does not call this.

        Cost: rounds=1, total=8*n*senders
        """
        if self.rank in senders:
            self.mesh.send(recipient, tag, bytes_of(own))
        self.end_round()
        if self.rank != recipient:
            return []
        return [self._receive(rank, tag, own.shape, own.dtype) for rank in senders]

    def publish_bit(self, tag: str, share: Ring) -> bool:
        """Reconstruct one secret bit at every node, the dealer included, so that control flow may depend on it.

        That discloses the bit, so the job's description must name it. The shares are re-randomised first.

        Cost: rounds=1, total=8*parties*parties
        """
        shares = []
        if not self.is_dealer:
            shares.append(share.reshape(1) + self.zero((1,)))
            for rank in [*self._peers, self.parties]:
                self.mesh.send(rank, tag, bytes_of(shares[0]))
        self.end_round()
        shares += [self._receive(rank, tag, (1,), np.int64) for rank in self._peers]
        return bool(combine(shares)[0])

    def reveal_from_dealer(self, make: Callable[[], Ring], shape: Shape, to: Sequence[int]) -> Ring:
        """Give the parties in `to`, in the clear, what the dealer computes with `make`. Other parties get a blank.

        Cost: rounds=0, from_dealer=8*n*recipients
        """
        return self.pass_on("hand", make, shape, self.parties, to)

    def zero(self, shape: Shape) -> Ring:
        """Draw this party's share of zero, with which shares are re-randomised.

        The share is uniform to everyone who lacks one of this party's pairwise keys, as the dealer does.
        """
        terms = []
        for rank in self._peers:
            sign = 1 if self.rank < rank else -1
            terms.append(self._pairwise_streams[rank].draw(shape) * sign)
        return combine(terms)

    def alike(self, items: Iterable[Item], kind: Callable[[Item], Hashable]) -> Iterator[Item]:
        """Iterate over `items`, and declare that iterations of one `kind` cost the same.

        No later shape may depend on how many iterations ran. That lets `engine.cost_model` skip most of them.
        """
        return iter(items)

    def end_round(self) -> None:
        """Send all that is queued, and count a round.

        Cost: rounds=1, total=0
        """
        self.mesh.flush()
        self.rounds += 1

    def _receive(self, rank: int, tag: str, shape: Shape, dtype: DTypeLike) -> Array:
        return receive_array(self.mesh, rank, tag, shape, dtype)


def combine(shares: Sequence[Array], xor: bool = False) -> Array:
    """Add shares up, or XOR them."""
    return np.asarray(functools.reduce(np.bitwise_xor if xor else np.add, shares))
