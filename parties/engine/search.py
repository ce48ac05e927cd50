"""Binary search of secret values among secret edges, which gives each value's flag for every edge."""

import functools
import operator

import numpy as np

from parties.engine import comparison
from parties.engine.arithmetic import multiply, open_masked
from parties.engine.bilinear import Bilinear
from parties.engine.session import Session
from parties.engine.shared import Opening, Shared

# From each list's edges and, by interval, its values' flags, to the edge in each value's interval.
_PICKED = Bilinear(functools.partial(np.einsum, "li,ilv->lv"), lambda _, flags: flags[1:])


def passed_edges(values: Shared, edges: Shared, width: int) -> Opening:
    """Flag whether each value is at least each edge of its list, and give those flags' opening in 32 bits.

    Both have a line for each list. A list's edges ascend, and number a power of two with the first, which is not used.
    The other edges run along a new first axis of the result. No value may be 2^(width - 1) from an edge.

    The flags that are known cut each list into intervals. A step picks the middle edge of each value's interval, and
    compares the two. For n values, both operands with their openings, 3 edges and width=44:

    Cost: rounds=9, opened=(2*3.875+8+8+2*4)*n, dealt=(2*(22+12.5)+8+4+8+8+2*4)*n
    """
    session = values.session
    open_masked(values, edges)
    count = edges.shape[1]
    # Only the openings are kept. No edge is picked after the last step, so its flags need only 32 bits.
    wide = Opening.zeros(session, (count // 2 + 1, *values.shape), np.int64)
    narrow = Opening.zeros(session, (count + 1, *values.shape), np.int32)
    _taken(wide, np.s_[:1]).write(Opening(np.ones(1), np.zeros(1)))  # All pass the first edge, and none the last.
    for bit in reversed(range(count.bit_length() - 1)):
        step = 1 << bit
        known = _taken(wide, np.s_[::step])
        inside = _between(session, known)
        middles = edges.rearrange(operator.itemgetter(np.s_[:, step :: 2 * step]))
        middle = middles if middles.shape[1] == 1 else multiply(middles, inside, _PICKED)
        if step > 1:
            found = _taken(wide, np.s_[step // 2 :: step])
        else:
            _taken(narrow, np.s_[::2]).write(known)
            known = _taken(narrow, np.s_[::2])
            inside = _between(session, known)
            found = _taken(narrow, np.s_[1::2])
        is_past = ~comparison.below(values - middle, np.zeros(1, np.int64), width, known.mask.dtype.type)
        passed_upper_end = Shared.from_opening(session, known.masked[1:], known.mask[1:])
        (passed_middle,) = open_masked(passed_upper_end + comparison.select(is_past, inside))
        found.write(passed_middle)
    return _taken(narrow, np.s_[1:-1])


def _taken(flags: Opening, index: slice) -> Opening:
    return flags.rearrange(operator.itemgetter(index))


def _between(session: Session, flags: Opening) -> Shared:
    """Flag the values that pass each edge and not the next."""
    mask = flags.mask[:-1] - flags.mask[1:]
    masked = flags.masked[1:] if session.is_dealer else flags.masked[:-1] - flags.masked[1:]
    return Shared.from_opening(session, masked, mask)
