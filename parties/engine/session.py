"""The primitives that every protocol is written on: mask, deal and open.

Each party has a stream whose key only it and the dealer hold, and one with each other party, which the dealer lacks.
All keys are fresh for each session.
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
    """What a session needs of `transport.mesh.Mesh`."""

    rank: int
    parties: int

    @property
    def sent(self) -> int: ...
    def send(self, rank: int, tag: str, data: memoryview) -> None: ...
    def flush(self) -> None: ...
    def receive(self, rank: int, tag: str, size: int) -> bytes | memoryview: ...


class Session:
    """One node's part in a computation. Shares add up to the secret, or with `xor`, XOR to it."""

    def __init__(self, mesh: Links) -> None:
        """Agree on the keys. Hearing from every peer also shows that each has accepted the same job.

        Cost: rounds=1, opened=16, dealt=16
        """
        self.mesh = mesh
        self.rank = mesh.rank
        self.parties = mesh.parties
        self.is_dealer = self.rank == self.parties
        self.is_leader = self.rank == 0  # The party that adds public terms.
        self.rounds = 0
        self._peers = [rank for rank in range(self.parties) if rank != self.rank]
        fresh = {rank: os.urandom(KEY_BYTES) for rank in self._peers}
        for rank, key in fresh.items():
            mesh.send(rank, "key", memoryview(key))
        self._end_round()
        if self.is_dealer:
            self.streams = [Stream(key) for key in fresh.values()]
        else:
            self.streams = [Stream(bytes(mesh.receive(self.parties, "key", KEY_BYTES)))]
            theirs = {rank: bytes(mesh.receive(rank, "key", KEY_BYTES)) for rank in self._peers}
            self._pairs = {rank: Stream((fresh if self.rank < rank else theirs)[rank]) for rank in self._peers}

    def mask(self, shape: Shape, dtype: DTypeLike = np.int64, xor: bool = False) -> Array:
        """A party's share of a new uniform mask; at the dealer, the mask itself.

        Cost: rounds=0, opened=0, dealt=0
        """
        return combine(self.mask_parts(shape, dtype), xor)

    def mask_parts(self, shape: Shape, dtype: DTypeLike) -> list[Array]:
        """The same, but the dealer gets each party's share."""
        return [stream.draw(shape, dtype) for stream in self.streams]

    def deal(self, make: Callable[[], Array], shape: Shape, dtype: DTypeLike = np.int64, xor: bool = False) -> Array:
        """A party's share of what the dealer alone works out with `make`; at the dealer, the value itself.

        Cost: rounds=0, opened=0, dealt=8*n
        """
        last = self.parties - 1
        if self.is_dealer:
            value = make()
            drawn = combine([stream.draw(shape, dtype) for stream in self.streams[:last]], xor)
            (np.bitwise_xor if xor else np.subtract)(value, drawn, out=drawn, casting="unsafe")
            self.mesh.send(last, "deal", _bytes_of(drawn))
            return value
        if self.rank == last:
            return self._receive(self.parties, "deal", shape, dtype)
        return self.streams[0].draw(shape, dtype)

    def open(self, tag: str, shares: Sequence[Array], xor: bool = False) -> list[Array]:
        """Show the parties values that are each hidden by a new mask. The dealer has no part in it.

        Cost: rounds=1, opened=8*n, dealt=0
        """
        for share in shares:
            data = _bytes_of(share)
            for rank in self._peers:
                self.mesh.send(rank, tag, data)
        self._end_round()
        return [
            combine([share, *(self._receive(rank, tag, share.shape, share.dtype) for rank in self._peers)], xor)
            for share in shares
        ]

    def announce(self, tag: str, own: Ring, shapes: Sequence[Shape], to: Sequence[int]) -> list[Ring]:
        """Each party sends its `own` array, of its entry in `shapes`, to the parties in `to`, who get all in order.

        Cost: rounds=1, opened=8*n, dealt=0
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

    def confide(self, tag: str, own: Ring, shapes: Sequence[Shape]) -> list[Ring]:
        """Each party sends its array to the dealer, who gets all in order. Only linkage does this."""
        if not self.is_dealer:
            self.mesh.send(self.parties, tag, _bytes_of(own))
        self._end_round()
        return [self._receive(rank, tag, shape, np.int64) for rank, shape in enumerate(shapes) if self.is_dealer]

    def hand(self, make: Callable[[], Ring], shape: Shape, to: Sequence[int]) -> Ring:
        """What the dealer works out with `make`, in the clear, at the dealer and the parties in `to`."""
        if not self.is_dealer:
            return self._receive(self.parties, "hand", shape, np.int64) if self.rank in to else blank(shape)
        value = make()
        for rank in to:
            self.mesh.send(rank, "hand", _bytes_of(value))
        self.mesh.flush()
        return value

    def zero(self, shape: Shape) -> Ring:
        """A party's share of zero, which is uniform to everyone who lacks one of its pairwise keys."""
        return combine([stream.draw(shape) * (1 if self.rank < rank else -1) for rank, stream in self._pairs.items()])

    def alike(self, items: Iterable[Item], kind: Callable[[Item], Hashable]) -> Iterator[Item]:
        """The items of a loop in which those of one `kind` cost the same, and no later shape depends on how many ran.

        That lets a dry run skip most of them.
        """
        return iter(items)

    def _end_round(self) -> None:
        self.mesh.flush()
        self.rounds += 1

    def _receive(self, rank: int, tag: str, shape: Shape, dtype: DTypeLike) -> Array:
        data = self.mesh.receive(rank, tag, math.prod(shape) * np.dtype(dtype).itemsize)
        return np.frombuffer(data, dtype).reshape(shape)


def combine(shares: Sequence[Array], xor: bool = False) -> Array:
    return np.asarray(functools.reduce(np.bitwise_xor if xor else np.add, shares))


def _bytes_of(values: Array) -> memoryview:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
