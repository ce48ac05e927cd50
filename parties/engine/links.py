"""What the engine needs of the network, and how arrays cross it."""

import math
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from mpc_service.contract.plan.topology import Topology
from parties.engine.ring import Array, Shape


class Links(Protocol):
    """One node's links to the other members of a job. `transport.mesh.Mesh` provides them."""

    topology: Topology
    rank: int

    @property
    def sent(self) -> int:
        """The bytes of payload that this node has sent so far."""

    def send(self, rank: int, tag: str, data: memoryview) -> None:
        """Queue a message for the node of that rank."""

    def flush(self) -> None:
        """Send all queued messages."""

    def receive(self, rank: int, tag: str, size: int | None) -> bytes | memoryview:
        """Wait for the next message from that node, which must have this tag and, if one is given, this size."""


def bytes_of(values: Array) -> memoryview:
    """View an array as the bytes that are sent for it."""
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def receive_array(mesh: Links, rank: int, tag: str, shape: Shape, dtype: DTypeLike = np.int64) -> Array:
    """Wait for an array from that node.

    Cost: rounds=0, total=8*n
    """
    data = mesh.receive(rank, tag, math.prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(data, dtype).reshape(shape)
