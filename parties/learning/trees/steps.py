"""Newton's step at each node of a tree, -G / (H + l2), from which its leaves and the gains of its splits follow."""

import operator

import numpy as np

from parties.engine import comparison, series
from parties.engine.arithmetic import multiply, open_masked, truncate
from parties.engine.bilinear import ELEMENTWISE
from parties.engine.fixed import LIMIT_BITS
from parties.engine.functions import SERIES
from parties.engine.shared import Shared, concatenate
from parties.learning.trees.gains import LEAST_ORDER
from parties.learning.trees.terms import PRECISION

STEP_PRECISION = 20
_LARGEST_LOGIT_BITS = 6  # A classifier's step is at most 2 to this.
_FACTOR_PRECISION = 25  # Of both factors of a step, which is below 2^11.
_TOP_ORDER = LIMIT_BITS - 1


def newton_steps(sums: Shared, is_classifier: bool) -> Shared:
    """Give each node's step. `sums` has G above H + l2. An empty node's step is 0.

    Both are divided by the power of two at or just below the second, whose reciprocal is then a short series.
    """
    normaliser, clamped = _normaliser_and_clamped(sums, is_classifier)
    (scaled,) = truncate((multiply(clamped, normaliser, ELEMENTWISE), PRECISION + _TOP_ORDER - _FACTOR_PRECISION))
    gradients, mantissas = (scaled.rearrange(operator.itemgetter(kind)) for kind in range(2))
    inverses = series.evaluate(SERIES["reciprocal"][1], mantissas, _FACTOR_PRECISION)
    (inverses,) = truncate((inverses, series.SERIES_SCALE - _FACTOR_PRECISION))
    quotients = multiply(gradients, inverses, ELEMENTWISE)
    (steps,) = truncate((quotients.linear(np.negative), 2 * _FACTOR_PRECISION - STEP_PRECISION))
    return steps


def _normaliser_and_clamped(sums: Shared, is_classifier: bool) -> tuple[Shared, Shared]:
    """Give 2^-j for the power 2^j at or just below each Hessian, and the sums with a classifier's gradients clamped.

    The first has _TOP_ORDER fractional bits. One comparison serves both.
    """
    open_masked(sums)
    gradients, hessians = (sums.rearrange(operator.itemgetter(kind)) for kind in range(2))
    orders = np.arange(LEAST_ORDER, LIMIT_BITS)
    limits = hessians.rearrange(lambda ring: ring << _LARGEST_LOGIT_BITS)
    margins = limits - gradients.rearrange(lambda ring: np.stack([ring, -ring]))
    excesses = hessians - Shared.public_opened(sums.session, 1 << (orders[:, None] + PRECISION))
    width = PRECISION + LIMIT_BITS + _LARGEST_LOGIT_BITS + 2
    is_negative = comparison.below(concatenate([margins, excesses], 0), np.zeros(1, np.int64), width)

    is_reached = ~is_negative.rearrange(lambda bits: bits[0, 2:])
    rises = np.diff(1 << (_TOP_ORDER - orders), prepend=0)
    normaliser = is_reached.value().linear(lambda share: rises @ share)
    if not is_classifier:
        return normaliser, sums
    overshoots = comparison.select(is_negative.rearrange(lambda bits: bits[0, :2]), margins)
    return normaliser, sums + overshoots.linear(lambda share: np.outer([1, 0], share[0] - share[1]))
