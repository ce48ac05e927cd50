"""The gain of each candidate split as a ratio, which takes no division.

A node has the gradient G and the Hessian T, which includes twice the L2 penalty. If the right side has G_r and H_r,
with one penalty, the split gains (G_r T - G H_r)^2 / (T H_r (T - H_r)). Nodes differ in size by many orders of
magnitude, so each is scaled by powers of two. With 2^j at or just below T, s = 2^-j and q = 2^-ceil(j/2):

    distance = (G_r T - G H_r) s q
    ratio = distance^2 / (H_r s (T - H_r) s) = gain * T q^2

The last factor, the node's `unit`, is from a half to 2, and the denominator is at most 1.
"""

import operator
from typing import NamedTuple

import numpy as np

from parties.engine import comparison
from parties.engine.arithmetic import multiply, open_masked, truncate
from parties.engine.bilinear import ELEMENTWISE
from parties.engine.fixed import LIMIT_BITS
from parties.engine.ring import Ring
from parties.engine.ring32 import leading_bits
from parties.engine.shared import Shared
from parties.learning.trees.candidates import Candidates
from parties.learning.trees.terms import PRECISION

UNIT_PRECISION = 30  # Also of the other scaled values.
LEAST_BITS = 19  # Each denominator has 2 to minus this added, which keeps it positive.
LEAST_ORDER = -15  # A Hessian below 2 to this is less than one row's, so the node is empty.
_MOST_SHIFT = 32  # s q is at least 2 to minus this.
_INVERSE_PRECISION = LIMIT_BITS - 1
_COMPARED_BITS = 6  # Of the largest numerator that is in range.


class Scales(NamedTuple):
    """A level's nodes, scaled. All but `unit` have their opening, and a last axis of length 1."""

    totals: Shared  # T s q above G s q.
    inverse: Shared  # s.
    unit: Shared


def node_scales(totals: Shared) -> Scales:
    """Scale a level's nodes. `totals` has each node's G above its T."""
    orders = np.arange(LEAST_ORDER, LIMIT_BITS)
    open_masked(totals)
    hessians = totals.rearrange(lambda ring: ring[1])
    is_reached = ~comparison.below(hessians, 1 << (orders + PRECISION), PRECISION + LIMIT_BITS + 2)
    if_reached = comparison.select(is_reached.rearrange(lambda bits: bits[:, None]), totals)

    def shifted(by_order: Shared, shifts: np.ndarray) -> Shared:
        """Shift what was kept for each order that T reaches by the bits of the last. A negative number gives 0."""
        factors = np.where(shifts >= 0, 1 << np.maximum(shifts, 0), 0)
        return by_order.linear(lambda share: np.tensordot(np.diff(factors, prepend=0), share, 1))

    halves = -(-orders // 2)
    shifts = UNIT_PRECISION - PRECISION - orders - halves
    # A shift to the right is one to the left by that much less than the most, and then a truncation.
    dropped = PRECISION + _MOST_SHIFT - UNIT_PRECISION
    of_large_nodes = shifted(if_reached, np.where(shifts < 0, shifts + dropped, -1))
    unit = shifted(if_reached, LIMIT_BITS - 2 * halves).linear(lambda share: share[1])
    of_large_nodes, unit = truncate((of_large_nodes, dropped), (unit, PRECISION + LIMIT_BITS - UNIT_PRECISION))
    scaled = (shifted(if_reached, shifts) + of_large_nodes).linear(lambda share: share[::-1, :, None])
    inverse = shifted(is_reached.value(), _INVERSE_PRECISION - orders).linear(lambda share: share[:, None])
    open_masked(scaled, inverse)
    return Scales(scaled, inverse, unit)


def gain_ratios(candidates: Candidates, sums: Shared, scales: Scales, precision: int) -> tuple[Shared, Shared]:
    """Give the numerators and the denominators by node and candidate, at that precision and with their opening.

    `sums` has gradients above Hessians, by node and column. After the right side of each column of the bins come the
    penalty alone, and then the node itself.
    """
    gradients, hessians = (sums.rearrange(operator.itemgetter(kind)) for kind in range(2))
    scaled_hessian, scaled_gradient = (scales.totals.rearrange(operator.itemgetter(kind)) for kind in range(2))
    distances = multiply(gradients, scaled_hessian, ELEMENTWISE) - multiply(hessians, scaled_gradient, ELEMENTWISE)
    parts = multiply(hessians, scales.inverse, ELEMENTWISE)
    distances, parts = truncate((distances, UNIT_PRECISION), (parts, PRECISION + _INVERSE_PRECISION - UNIT_PRECISION))
    open_masked(distances, parts)

    def by_candidate(ring: Ring) -> Ring:
        """Both are linear in the sums, so only the columns needed products."""
        return candidates.right_sums(ring[:, :-2]) + ring[:, -2:-1]

    distance = distances.rearrange(by_candidate)
    right_part = parts.rearrange(by_candidate)
    left_part = parts.rearrange(lambda ring: ring[:, -1:]) - right_part
    floor = Shared.public(sums.session, np.array(1 << (2 * UNIT_PRECISION - LEAST_BITS)))
    numerators, denominators = truncate(
        (multiply(distance, distance, ELEMENTWISE), 2 * PRECISION - precision),
        (multiply(right_part, left_part, ELEMENTWISE) + floor, 2 * UNIT_PRECISION - precision),
    )
    open_masked(numerators, denominators)
    return numerators, denominators


def count_overflows(numerators: Shared, precision: int) -> Shared:
    """Count each node's numerators that are about too large to be held, or to be multiplied by a denominator.

    A numerator is a square, so one that is negative has wrapped. One of four times LIMIT can wrap back into range.
    """
    dropped = min(62 - precision, LIMIT_BITS + precision) - _COMPARED_BITS
    word_bits = 66 - (2 * PRECISION - precision)  # With its sign, what the truncation of any square leaves.
    leading = leading_bits(numerators, dropped, np.int32)
    is_below = comparison.below(leading, np.array([0, 1 << _COMPARED_BITS]), word_bits - dropped + 1)
    is_negative = is_below.rearrange(operator.itemgetter(0))
    is_too_large = ~is_below.rearrange(operator.itemgetter(1))
    return (is_negative.value() + is_too_large.value()).linear(lambda share: share.sum(1))
