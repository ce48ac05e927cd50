"""Predicts a job's rounds and traffic by running the leader's program on zeros, without peers.

Such a dry run also lists the arrays that the job needs of its input-only owners.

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

from mpc_service.contract.plan.topology import Topology
from parties.engine.deliveries import Deliveries, Wanted, wanted_for
from parties.engine.deliveries import Item as DeliveredItem
from parties.engine.keys import key_bytes
from parties.engine.links import Links
from parties.engine.randomness import KEY_BYTES
from parties.engine.ring import Array, Ring, Shape, blank
from parties.engine.session import Item, Session

_ITERATIONS_RUN = 2  # Of each kind. The first fills caches, and the skipped ones cost what the last did.


class _NullLinks:
    """The leader's links, which discard what is sent and receive zeros."""

    sent = 0
    rank = 0

    def __init__(self, topology: Topology) -> None:
        self.topology = topology

    def send(self, rank: int, tag: str, data: memoryview) -> None:
        """Discard the message."""

    def flush(self) -> None:
        """Do nothing, since nothing is queued."""

    def receive(self, rank: int, tag: str, size: int | None) -> bytes:
        return bytes(size or 0)


class _WantedArrays(Deliveries):
    """Lists the arrays that the program needs of input-only owners, and reads zeros for them."""

    def __init__(self, mesh: Links) -> None:
        super().__init__(mesh, {rank: [bytes(KEY_BYTES)] for rank in mesh.topology.input_only_ranks})
        self.known_bytes = 0  # Of the opened values that late arrays depend on.
        self.listed: dict[tuple[int, DeliveredItem], None] = {}

    def need(self, items: dict[int, DeliveredItem], known: tuple[float, ...] | None = None) -> None:
        """List the arrays, unless they are listed."""
        for entry in items.items():
            if entry not in self.listed:
                self.listed[entry] = None
                self.known_bytes += 8 * len(known or ())

    def words(self, rank: int, item: DeliveredItem, run: slice = slice(None)) -> Ring:
        """Give zeros."""
        return blank(item.shape)[run]


class _IterationCost(NamedTuple):
    rounds: int
    opened: int
    dealt: int
    seconds: float


class CountingSession(Session):
    """A session that counts the bytes that all nodes would send, and sends nothing.

    Every published bit is `stops`: a fit stops after its first pass, or else makes all that it may.
    """

    def __init__(self, topology: Topology, all_pairs: bool = False, stops: bool = False) -> None:
        super().__init__(_NullLinks(topology), all_pairs)
        self._stops = stops
        self.dealt, self.opened = key_bytes(topology, all_pairs)  # By the dealer, and by all other nodes together.
        self.skipped_seconds = 0.0
        self._wanted = _WantedArrays(self.mesh)
        self.deliveries = self._wanted

    @property
    def wanted(self) -> Wanted:
        """The arrays that the program has so far needed of each input-only owner."""
        wanted: Wanted = {rank: [] for rank in self.topology.input_only_ranks}
        for rank, item in self._wanted.listed:
            wanted[rank].append(item)
        return wanted

    @property
    def delivered(self) -> int:
        """The bytes that it takes to ask for those arrays and to give them. They are not among `opened`."""
        topology = self.topology
        if topology.only_sums or not topology.input_only:
            return 0
        wanted = self.wanted
        asking = sum(len(wanted_for(topology, wanted, rank)) for rank in range(1, len(topology.nodes)))
        words = sum(math.prod(item.shape) * len(item.recipients(topology, rank)) for rank, item in self._wanted.listed)
        return asking + self._wanted.known_bytes + 8 * words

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

    def pass_on(self, tag: str, make: Callable[[], Ring], shape: Shape, sender: int, to: Sequence[int]) -> Ring:
        """Count the array once for each recipient."""
        size = 8 * math.prod(shape) * len(set(to) - {sender})
        if self.topology.nodes[sender] == self.topology.dealer:
            self.dealt += size
        else:
            self.opened += size
        return super().pass_on(tag, make, shape, sender, to)

    def alike(self, items: Iterable[Item], kind: Callable[[Item], Hashable]) -> Iterator[Item]:
        """Run only the first two iterations of each kind, and extrapolate the cost of the rest.

        None is skipped while each needs new arrays of input-only owners, since those must all be listed.
        """
        runs: Counter[Hashable] = Counter()
        skips: Counter[Hashable] = Counter()
        costs: dict[Hashable, _IterationCost] = {}
        needs_arrays: dict[Hashable, bool] = {}
        for item in items:
            key = kind(item)
            if runs[key] >= _ITERATIONS_RUN and not needs_arrays[key]:
                skips[key] += 1
                continue
            runs[key] += 1
            before = _IterationCost(self.rounds, self.opened, self.dealt, self._seconds())
            listed_before = len(self._wanted.listed)
            yield item
            needs_arrays[key] = len(self._wanted.listed) > listed_before
            costs[key] = _IterationCost(
                rounds=self.rounds - before.rounds,
                opened=self.opened - before.opened,
                dealt=self.dealt - before.dealt,
                seconds=self._seconds() - before.seconds,
            )
        for key, cost in costs.items():
            skipped = skips[key]
            self.rounds += skipped * cost.rounds
            self.opened += skipped * cost.opened
            self.dealt += skipped * cost.dealt
            self.skipped_seconds += skipped * cost.seconds

    def _seconds(self) -> float:
        """A clock that also runs through the skipped iterations, since loops can be nested."""
        return time.perf_counter() + self.skipped_seconds
