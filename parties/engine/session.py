"""The primitives that every protocol is written on: draw a mask, deal correlated randomness, open a masked value.

Each party has a pseudorandom stream whose key only it and the dealer hold. It also has one with each other party, whose
key the dealer lacks. All keys are fresh for each session.
"""

import functools
import math
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from parties.engine.randomness import KEY_BYTES, Stream
from parties.engine.ring import Array, Ring, Shape, blank

Item = TypeVar("Item")


class Links(Protocol):
    """What a session needs of the network. `transport.mesh.Mesh` provides it. The dealer's rank is `parties`."""

    rank: int
    parties: int

    @property
    def sent(self) -> int:
        """The bytes of payload that this node has sent so far."""

    def send(self, rank: int, tag: str, data: memoryview) -> None:
        """Queue a message for the node of that rank."""

    def flush(self) -> None:
        """Send all queued messages."""

    def receive(self, rank: int, tag: str, size: int) -> bytes | memoryview:
        """Wait for the next message from that node, which must have this tag and size."""


class Session:
    """One node's part in a computation: its rank, its links and its keys.

    Shares add up to the secret. Where a method is called with `xor`, they XOR to it.
    """

    def __init__(self, mesh: Links) -> None:
        """Agree on the keys. Hearing from every peer also shows that each has accepted the same job.

        Cost: rounds=1, opened=16, from_dealer=16*parties
        """
        self.mesh = mesh
        self.rank = mesh.rank
        self.parties = mesh.parties
        self.is_dealer = self.rank == self.parties
        self.is_leader = self.rank == 0  # The party that adds public terms.
        self.rounds = 0
        self._peers = [rank for rank in range(self.parties) if rank != self.rank]

        own_keys = {rank: os.urandom(KEY_BYTES) for rank in self._peers}
        for rank, key in own_keys.items():
            mesh.send(rank, "key", memoryview(key))
        self._end_round()
        if self.is_dealer:
            self.streams = [Stream(key) for key in own_keys.values()]
            return

        dealer_key = bytes(mesh.receive(self.parties, "key", KEY_BYTES))
        self.streams = [Stream(dealer_key)]
        self._pairwise_streams: dict[int, Stream] = {}
        for rank in self._peers:
            their_key = bytes(mesh.receive(rank, "key", KEY_BYTES))
            # Each pair uses the key that the lower rank drew.
            self._pairwise_streams[rank] = Stream(own_keys[rank] if self.rank < rank else their_key)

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
            self.mesh.send(last, "deal", _bytes_of(share))
            return value
        if self.rank == last:
            return self._receive(self.parties, "deal", shape, dtype)
        return self.streams[0].draw(shape, dtype)

    def open(self, tag: str, shares: Sequence[Array], xor: bool = False) -> list[Array]:
        """Reconstruct values at every party. Each must be hidden by a new mask. The dealer does not call this.

        Cost: rounds=1, opened=8*n
        """
        for share in shares:
            data = _bytes_of(share)
            for rank in self._peers:
                self.mesh.send(rank, tag, data)
        self._end_round()
        values = []
        for share in shares:
            theirs = (self._receive(rank, tag, share.shape, share.dtype) for rank in self._peers)
            values.append(combine([share, *theirs], xor))
        return values

    def announce(self, tag: str, own: Ring, shapes: Sequence[Shape], to: Sequence[int]) -> list[Ring]:
        """Send each party's `own` array, as it is, to the parties in `to`. The dealer does not call this.

        `shapes` has the shape of each party's array. A recipient gets all the arrays in rank order, and another party
        gets an empty list. With every party as a recipient:

        Cost: rounds=1, opened=8*n
        """
        for rank in self._peers:
            if rank in to:
                self.mesh.send(rank, tag, _bytes_of(own))
        self._end_round()
        if self.rank not in to:
            return []
        return [
            own if rank == self.rank else self._receive(rank, tag, shape, np.int64) for rank, shape in enumerate(shapes)
        ]

    def send_to_dealer(self, tag: str, own: Ring, shapes: Sequence[Shape]) -> list[Ring]:
        """Send each party's array to the dealer, who gets all in rank order. Only record linkage does this.

        Cost: rounds=1, to_dealer=8*n
        """
        if not self.is_dealer:
            self.mesh.send(self.parties, tag, _bytes_of(own))
        self._end_round()
        if not self.is_dealer:
            return []
        return [self._receive(rank, tag, shape, np.int64) for rank, shape in enumerate(shapes)]

    def hand_over(self, tag: str, own: Array, senders: Sequence[int], recipient: int) -> list[Array]:
        """Send each sender's masked array to one party, who gets them all. The dealer does not call this.

        Cost: rounds=1, total=8*n*senders
        """
        if self.rank in senders:
            self.mesh.send(recipient, tag, _bytes_of(own))
        self._end_round()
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
                self.mesh.send(rank, tag, _bytes_of(shares[0]))
        self._end_round()
        shares += [self._receive(rank, tag, (1,), np.int64) for rank in self._peers]
        return bool(combine(shares)[0])

    def reveal_from_dealer(self, make: Callable[[], Ring], shape: Shape, to: Sequence[int]) -> Ring:
        """Give the parties in `to`, in the clear, what the dealer computes with `make`. Other parties get a blank.

        Cost: rounds=0, from_dealer=8*n*recipients
        """
        if not self.is_dealer:
            return self._receive(self.parties, "hand", shape, np.int64) if self.rank in to else blank(shape)
        value = make()
        for rank in to:
            self.mesh.send(rank, "hand", _bytes_of(value))
        self.mesh.flush()
        return value

    def zero(self, shape: Shape) -> Ring:
        """Draw this party's share of zero, with which shares are re-randomised.

        The share is uniform to everyone who lacks one of this party's pairwise keys, as the dealer does.
        """
        terms = []
        for rank, stream in self._pairwise_streams.items():
            sign = 1 if self.rank < rank else -1
            terms.append(stream.draw(shape) * sign)
        return combine(terms)

    def alike(self, items: Iterable[Item], kind: Callable[[Item], Hashable]) -> Iterator[Item]:
        """Iterate over `items`, and declare that iterations of one `kind` cost the same.

        No later shape may depend on how many iterations ran. That lets `engine.cost_model` skip most of them.
        """
        return iter(items)

    def _end_round(self) -> None:
        self.mesh.flush()
        self.rounds += 1

    def _receive(self, rank: int, tag: str, shape: Shape, dtype: DTypeLike) -> Array:
        data = self.mesh.receive(rank, tag, math.prod(shape) * np.dtype(dtype).itemsize)
        return np.frombuffer(data, dtype).reshape(shape)


def combine(shares: Sequence[Array], xor: bool = False) -> Array:
    """Add shares up, or XOR them."""
    return np.asarray(functools.reduce(np.bitwise_xor if xor else np.add, shares))


def _bytes_of(values: Array) -> memoryview:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
