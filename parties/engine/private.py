"""The description of a private input, which every node has, whether or not it knows any of the values."""

from collections.abc import Callable
from dataclasses import dataclass

from parties.engine.ring import Ring


@dataclass(frozen=True, repr=False)
class Private:
    """An array of which each owner has some rows in the clear. They are stacked in the order of the owners.

    Attributes:
        name: What the array is, in terms that an owner outside the core can answer. One name means one array.
        counts: How many rows each owner has.
        row_shape: The shape of one row.
        own: Gives a run of this node's own rows, the same each time. It is called only for rows that the node has.
        known: Opened values that the array depends on. The dealer may lack them, so they are no part of the name.
    """

    name: str
    counts: tuple[int, ...]
    row_shape: tuple[int, ...]
    own: Callable[[slice], Ring]
    known: tuple[float, ...] | None = None
