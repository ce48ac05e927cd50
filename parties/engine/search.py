"""Binary search of secret values among secret edges, which gives each value's flag for every edge."""

import functools

import numpy as np

from parties.engine import comparison
from parties.engine.arithmetic import multiply, open_masked
from parties.engine.bilinear import Bilinear
from parties.engine.ring import Array
from parties.engine.shared import Shared, concatenate

# From each list's edges and, by interval, its values' flags, to the edge in each value's interval.
_PICKED = Bilinear(functools.partial(np.einsum, "li,ilv->lv"), lambda _, flags: flags[1:])


def passed_edges(values: Shared, edges: Shared, width: int) -> Shared:
    """Flag whether each value is at least each edge of its list, in 32-bit words that come with their opening.

    Both have a line for each list. A list's edges ascend, and number a power of two with the first, which is not used.
    The other edges run along a new first axis of the result. No value may be 2^(width - 1) from an edge.

    The flags that are known cut each list into intervals. A step picks the middle edge of each value's interval, and
    compares the two. For n values, both operands with their openings, 3 edges and width=44:

    Cost: rounds=9, opened=(2*3.875+8+8+2*4)*n, dealt=(2*(22+12.5)+8+4+8+8+2*4)*n
    """
    session = values.session
    open_masked(values, edges)
    bounds = np.broadcast_to(np.array([1, 0])[:, None, None], (2, *values.shape))
    passed = Shared.public_opened(session, bounds)  # All pass the first edge, and none the end.
    step = edges.shape[1] // 2
    while step:
        middles = edges.rearrange(functools.partial(_middles, step=step))
        inside = passed.rearrange(lambda flags: flags[:-1] - flags[1:])
        middle = middles if middles.shape[1] == 1 else multiply(middles, inside, _PICKED)
        if step == 1:  # No edge is picked after this, so the flags need only 32 bits.
            passed, inside = (flags.rearrange(lambda ring: ring.astype(np.int32)) for flags in (passed, inside))
        is_past = ~comparison.below(values - middle, np.zeros(1, np.int64), width, inside.share.dtype.type)
        passed_middles = passed.linear(lambda share: share[1:]) + comparison.select(is_past, inside)
        open_masked(passed_middles)
        passed = concatenate([passed, passed_middles], 0).rearrange(_interleaved)
        step //= 2
    return passed.rearrange(lambda flags: flags[1:-1])


def _middles(edges: Array, step: int) -> Array:
    return edges[:, step :: 2 * step]


def _interleaved(flags: Array) -> Array:
    """Put the flags of the new edges, which come last, between those of the old ones."""
    old = len(flags) // 2 + 1
    return flags[np.argsort(np.concatenate([np.arange(old), np.arange(old - 1) + 0.5]))]
