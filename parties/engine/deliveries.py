"""What the core has of the input-only owners' arrays. `engine.giving` is the owners' side.

Such an owner sends X = x + A0 + A1 to both holders, where the mask A0 follows from a seed that it shares with the first
holder, and A1 from one with the second. The dealer has both seeds, and never gets X. So X is the opening of x under a
mask that the holders share and the dealer knows, as any protocol of the engine would have left it.

The leader asks for all of a job's arrays at its start, so that the owners can then leave. The holders keep what they
were sent in a file without a name, and read it as the program needs it.
"""

import math
import os
from collections.abc import Callable
from typing import IO, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, TypeAdapter

from mpc_service.contract.errors import required
from mpc_service.contract.job.matching import MatchKey
from mpc_service.contract.plan.topology import Topology
from parties.engine.keys import derived_key
from parties.engine.links import Links, bytes_of
from parties.engine.randomness import Stream
from parties.engine.ring import Ring, blank

_MESSAGE_WORDS = 1 << 17


class Item(BaseModel):
    """One array that an input-only owner is asked for.

    Attributes:
        kind: "rows" are masked. A "permutation" is split as `engine.permutation` says. "tags" are keyed hashes of IDs.
        name: That of the `Private` array or, for tags, the owner with whom the key is shared.
        shape: The shape of this owner's part.
        is_late: Whether it depends on opened values, which the owner must wait for.
        match_key: For tags, the ID columns that they are of.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    kind: Literal["rows", "permutation", "tags"] = "rows"
    name: str
    shape: tuple[int, ...]
    is_late: bool = False
    match_key: MatchKey = ()

    @property
    def width(self) -> int:
        """The words in one row."""
        return math.prod(self.shape[1:])

    @property
    def runs(self) -> list[slice]:
        """The rows of each message."""
        step = max(1, _MESSAGE_WORDS // max(1, self.width))
        return [slice(start, min(self.shape[0], start + step)) for start in range(0, self.shape[0], step)]

    def recipients(self, topology: Topology, owner: int) -> list[int]:
        """Give the ranks that the owner of that rank sends this to."""
        if self.kind == "tags":
            return [topology.rank_of(topology.matcher_of(topology.nodes[owner], self.name))]
        return list(range(len(topology.holders)))


Wanted = dict[int, list[Item]]  # By the rank of each input-only owner.
WANTED = TypeAdapter(Wanted)


def wanted_for(topology: Topology, wanted: Wanted, rank: int) -> bytes:
    """Write what the leader tells a node of the arrays that it wants. An input-only owner hears only of its own."""
    told = {rank: wanted[rank]} if rank in topology.input_only_ranks else wanted
    return WANTED.dump_json(told, exclude_defaults=True)


class Deliveries:
    """The arrays of the input-only owners, whose ranks the methods take, and the masks that this node has of them."""

    def __init__(self, mesh: Links, seeds: dict[int, list[bytes]]) -> None:
        self._mesh = mesh
        self._seeds = seeds
        self._awaited: Wanted = {}
        self._offsets: dict[tuple[int, Item], int] = {}
        self._spool: IO[bytes] | None = None
        self._when_complete: Callable[[], object] = lambda: None

    def collect(self, wanted: Callable[[], Wanted], spool: IO[bytes], when_complete: Callable[[], object]) -> None:
        """Ask the owners for their arrays, and write all but the late ones to `spool`. Only the leader calls `wanted`.

        `when_complete` is called once no owner has anything left to give. With `asking` bytes of lists:

        Cost with an input-only owner: rounds=0, total=asking+2*8*n
        """
        mesh = self._mesh
        if mesh.rank == 0:
            self._awaited = wanted()
            for rank in range(1, len(mesh.topology.nodes)):
                mesh.send(rank, "wanted", memoryview(wanted_for(mesh.topology, self._awaited, rank)))
            mesh.flush()
        else:
            self._awaited = WANTED.validate_json(bytes(mesh.receive(0, "wanted", None)))
        self._spool = spool
        self._when_complete = when_complete
        self._take(lambda item: not item.is_late)

    def need(self, items: dict[int, Item], known: tuple[float, ...] | None = None) -> None:
        """Declare that the program reads these owners' parts of one array. If it is late, they get `known` and give it.

        Only a late array costs anything:

        Cost with an input-only owner: rounds=0, total=8*known+2*8*n
        """
        late = [rank for rank, item in items.items() if item in self._awaited[rank]]
        if late:
            if self._mesh.rank == 0:
                for rank in late:
                    self._mesh.send(rank, "known", bytes_of(np.array(required(known), np.float64)))
            self._mesh.flush()
            self._take(lambda item: item in items.values())

    def words(self, rank: int, item: Item, run: slice = slice(None)) -> Ring:
        """Read some rows of what an owner sent. A node that they were not sent to gets a blank."""
        start, stop, _ = run.indices(item.shape[0])
        shape = (stop - start, *item.shape[1:])
        if (rank, item) not in self._offsets:
            raise RuntimeError("the program reads an input that its dry run did not ask for")
        if self._mesh.rank not in item.recipients(self._mesh.topology, rank):
            return blank(shape)
        offset = self._offsets[rank, item] + 8 * start * item.width
        content = os.pread(required(self._spool).fileno(), 8 * math.prod(shape), offset)
        return np.frombuffer(content, np.int64).reshape(shape)

    def streams(self, rank: int, item: Item) -> list[Stream]:
        """Give the streams of an array's masks: a holder's own or, at the dealer and the owner, that of each holder."""
        return [Stream(key) for key in self.keys(rank, item)]

    def keys(self, rank: int, item: Item) -> list[bytes]:
        """Give the keys of those streams."""
        return [derived_key(seed, item.model_dump_json()) for seed in self._seeds[rank]]

    def mask_parts(self, rank: int, item: Item, run: slice) -> list[Ring]:
        """Give the shares of the mask of some rows, from each of `streams`."""
        shape = (run.stop - run.start, *item.shape[1:])
        return [stream.rows(run, item.width).reshape(shape) for stream in self.streams(rank, item)]

    def _take(self, is_due: Callable[[Item], bool]) -> None:
        """Receive the awaited arrays that are due. All nodes go through the owners in one order."""
        mesh = self._mesh
        spool = required(self._spool)
        for rank, items in self._awaited.items():
            for item in filter(is_due, items):
                self._offsets[rank, item] = spool.tell()
                if mesh.rank in item.recipients(mesh.topology, rank):
                    for run in item.runs:
                        spool.write(mesh.receive(rank, item.kind, 8 * (run.stop - run.start) * item.width))
            self._awaited[rank] = [item for item in items if not is_due(item)]
        spool.flush()
        if not any(self._awaited.values()):
            self._when_complete()
