"""Predicts a job's rounds and traffic by running one party's program on zeros, without peers.

Control flow depends on no secret value but a regression's stopping bit. The counts are therefore those of the real
job or, if it stops early, of its shortest or its longest run.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from parties.engine.randomness import KEY_BYTES
from parties.engine.ring import Array, Ring, Shape
from parties.engine.session import Item, Session

_ITERATIONS_RUN = 2  # Of each kind. The first fills caches, and the skipped ones cost what the second did.


class _NullLinks:
    """Links that discard what is sent and receive zeros."""

    sent = 0

    def __init__(self, parties: int) -> None:
        self.parties = parties
        self.rank = 0

    def send(self, rank: int, tag: str, data: memoryview) -> None:
        """Discard the message."""

    def flush(self) -> None:
        """Do nothing, since nothing is queued."""

    def receive(self, rank: int, tag: str, size: int) -> bytes:
        return bytes(size)


class _IterationCost(NamedTuple):
    rounds: int
    opened: int
    dealt: int
    seconds: float


class CountingSession(Session):
    """A session that counts the bytes that all nodes would send, and sends nothing.

    Every published bit is `stops`: a fit stops after its first pass, or else makes all that it may.
    """

    def __init__(self, parties: int, stops: bool = False) -> None:
        super().__init__(_NullLinks(parties))
        self._stops = stops
        self.opened = parties * (parties - 1) * KEY_BYTES  # By all parties together.
        self.dealt = parties * KEY_BYTES  # By the dealer.
        self.skipped_seconds = 0.0

    def deal(self, make: Callable[[], Array], shape: Shape, dtype: DTypeLike = np.int64, xor: bool = False) -> Array:
        """Count the share that the dealer would send to the last party."""
        self.dealt += math.prod(shape) * np.dtype(dtype).itemsize
        return super().deal(make, shape, dtype, xor)

    def open(self, tag: str, shares: Sequence[Array], xor: bool = False) -> list[Array]:
        """Count the shares that each party would send to each other party."""
        self.opened += self.parties * (self.parties - 1) * sum(share.nbytes for share in shares)
        return super().open(tag, shares, xor)

    def announce(self, tag: str, own: Ring, shapes: Sequence[Shape], to: Sequence[int]) -> list[Ring]:
        """Count each party's array once for each other recipient. All arrays read as zeros, so no flag is ever set."""
        for rank, shape in enumerate(shapes):
            recipients = set(to) - {rank}
            self.opened += 8 * math.prod(shape) * len(recipients)
        return [np.zeros_like(received) for received in super().announce(tag, own, shapes, to)]

    def send_to_dealer(self, tag: str, own: Ring, shapes: Sequence[Shape]) -> list[Ring]:
        """Count the array that each party would send to the dealer."""
        self.opened += sum(8 * math.prod(shape) for shape in shapes)
        return super().send_to_dealer(tag, own, shapes)

    def hand_over(self, tag: str, own: Array, senders: Sequence[int], recipient: int) -> list[Array]:
        """Count the array of each sender."""
        self.opened += own.nbytes * len(senders)
        return super().hand_over(tag, own, senders, recipient)

    def publish_bit(self, tag: str, share: Ring) -> bool:
        """Count the share that each party would send to each other node."""
        self.opened += 8 * self.parties**2
        super().publish_bit(tag, share)
        return self._stops

    def reveal_from_dealer(self, make: Callable[[], Ring], shape: Shape, to: Sequence[int]) -> Ring:
        """Count the array that the dealer would send to each recipient."""
        self.dealt += 8 * math.prod(shape) * len(to)
        return super().reveal_from_dealer(make, shape, to)

    def alike(self, items: Iterable[Item], kind: Callable[[Item], Hashable]) -> Iterator[Item]:
        """Run only the first two iterations of each kind, and extrapolate the cost of the rest."""
        seen: Counter[Hashable] = Counter()
        costs: dict[Hashable, _IterationCost] = {}
        for item in items:
            key = kind(item)
            seen[key] += 1
            if seen[key] > _ITERATIONS_RUN:
                continue
            before = _IterationCost(self.rounds, self.opened, self.dealt, self._seconds())
            yield item
            costs[key] = _IterationCost(
                rounds=self.rounds - before.rounds,
                opened=self.opened - before.opened,
                dealt=self.dealt - before.dealt,
                seconds=self._seconds() - before.seconds,
            )
        for key, cost in costs.items():
            skipped = max(0, seen[key] - _ITERATIONS_RUN)
            self.rounds += skipped * cost.rounds
            self.opened += skipped * cost.opened
            self.dealt += skipped * cost.dealt
            self.skipped_seconds += skipped * cost.seconds

    def _seconds(self) -> float:
        """A clock that also runs through the skipped iterations, since loops can be nested."""
        return time.perf_counter() + self.skipped_seconds
