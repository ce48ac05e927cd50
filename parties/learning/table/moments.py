"""Standard deviations and correlations that keep their digits, however wide the declared range is.

The square of a number has twice its bits, so rounding each row's square would lose any spread below 2^-20 of the range.
Each number is therefore split into two limbs, whose products are whole numbers that the ring sums and centres exactly.

The exact sums are not for opening. Their low bits are a checksum of the rows, by which a few small whole numbers could
be guessed. A root has no more bits than the numbers themselves.
"""

import itertools
from typing import NamedTuple

import numpy as np

from mpc_service.contract.plan.outputs import EXACT_PRECISION
from mpc_service.contract.stats.tables import Tabulation
from parties.learning.local.limbs import HIGH_BITS, LOW_BITS, in_limbs, limb_pairs
from parties.learning.local.measured import of_limbs
from parties.learning.table.sums import Sums
from parties.tensor import SecretTensor

_STEP_BITS = 9  # A column whose squares sum to less than 1 is scaled up by this, once or twice.
_LEAST_SQUARES_BITS = -38  # Squares that sum to less, once scaled, count as 0.
_CORRELATION_PRECISION = 24


class Moments(NamedTuple):
    """The moments of one or two numbers' places in their ranges. Each has a row for each line of a table."""

    rows: SecretTensor
    sums: SecretTensor
    means: SecretTensor
    roots: SecretTensor  # Of the sum of squared distances from the mean.
    correlation: SecretTensor  # Without a column, if there is one number.

    @property
    def cells(self) -> SecretTensor:
        """The cells of the statistic's table."""
        return SecretTensor.cat([self.rows, self.sums, self.roots, self.correlation], 1)


def centred_moments(sums: Sums, table: Tabulation) -> Moments:
    """Work out the moments of a variance's or a correlation's table, over the training rows."""
    numbers = len(table.variables)
    limbs = 2 * numbers
    pairs = limb_pairs(table)
    summed = sums.of("training", of_limbs, table, (table.lines, 1 + limbs + len(pairs)), 0)
    rows = summed[:, :1]
    limb_sums = summed[:, 1 : 1 + limbs]

    words = limb_sums[:, :numbers] * 2**LOW_BITS + limb_sums[:, numbers:]
    place_sums = (words * 2.0 ** -(HIGH_BITS + LOW_BITS)).at(EXACT_PRECISION)
    inverse = rows.at(EXACT_PRECISION).reciprocal(is_signed=False)
    means = place_sums * inverse
    means = (means + (place_sums - means * rows) * inverse).at(EXACT_PRECISION)  # Makes up for the reciprocal's error.

    # The sum of (x - a)(y - b) is the sum of xy, less a times the sum of y, less b times the sum of x - a.
    centres = in_limbs(means)
    left, right = np.array(pairs).T
    remainders = limb_sums - rows * centres
    centred = summed[:, 1 + limbs :] - centres[:, left] * limb_sums[:, right] - centres[:, right] * remainders[:, left]
    products = _Products(centred, pairs, numbers)

    own = np.arange(numbers)
    by_scale = [products.scaled(own, own, 2 * steps) for steps in range(3)]
    is_below = [by_scale[0].lt(limit).at(0) for limit in (1.0, 2.0 ** (-2 * _STEP_BITS))]
    has_steps = [is_below[0].neg() + 1, is_below[0] - is_below[1], is_below[1]]
    squares = _chosen(has_steps, by_scale)
    inverse_roots = squares.inv_sqrt(_LEAST_SQUARES_BITS)
    roots = squares * inverse_roots
    roots = (roots + (squares - roots * roots) * (inverse_roots * 0.5)).at(EXACT_PRECISION)  # A step of Newton's.
    roots = _chosen(has_steps, [(roots * 2.0 ** (-_STEP_BITS * steps)).at(EXACT_PRECISION) for steps in range(3)])
    if numbers == 1:
        return Moments(rows, place_sums, means, roots, roots[:, :0])

    both_have_steps = [rows * 0] * 5
    for first, second in itertools.product(range(3), repeat=2):
        has_both = has_steps[first][:, :1] * has_steps[second][:, 1:]
        both_have_steps[first + second] = both_have_steps[first + second] + has_both
    cross = _chosen(both_have_steps, [products.scaled(own[:1], own[1:], steps) for steps in range(5)])
    correlation = (cross * inverse_roots[:, :1] * inverse_roots[:, 1:]).at(_CORRELATION_PRECISION)
    return Moments(rows, place_sums, means, roots, correlation)


class _Products:
    """The centred sums of the limbs' products. The high limbs of all numbers come before their low ones."""

    def __init__(self, centred: SecretTensor, pairs: list[tuple[int, int]], numbers: int) -> None:
        self._centred = centred
        self._numbers = numbers
        self._place = np.zeros((2 * numbers, 2 * numbers), int)
        for place, (left, right) in enumerate(pairs):
            self._place[left, right] = place
            self._place[right, left] = place

    def scaled(self, left: np.ndarray, right: np.ndarray, steps: int) -> SecretTensor:
        """Give the centred sums of some numbers' products, scaled up by that many steps. They may overflow."""
        low = self._numbers
        high_by_high = self._centred[:, self._place[left, right]]
        high_by_low = (
            self._centred[:, self._place[left, right + low]] + self._centred[:, self._place[left + low, right]]
        )
        low_by_low = self._centred[:, self._place[left + low, right + low]]
        bits = steps * _STEP_BITS - 2 * HIGH_BITS
        parts = [
            (part * 2.0 ** (bits - low_limbs * LOW_BITS)).at(EXACT_PRECISION)
            for low_limbs, part in enumerate([high_by_high, high_by_low, low_by_low])
        ]
        return parts[0] + parts[1] + parts[2]


def _chosen(flags: list[SecretTensor], options: list[SecretTensor]) -> SecretTensor:
    """Take, cell by cell, the one option whose flag is set. The others may have overflowed."""
    stacked_flags, stacked = (SecretTensor.cat([own.unsqueeze(0) for own in parts]) for parts in (flags, options))
    return stacked.mul(stacked_flags, bound=1).sum(0)
