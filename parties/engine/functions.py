"""Smooth functions of secret fixed-point numbers: range reduction by comparison, then a series of `engine.series`.

Each is right over its whole domain, to within a few units of its argument's precision or, where that is more than 28
bits, to about 2^-28 of the larger of 1 and the result.
"""

import functools
from decimal import Decimal

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from parties.engine import series
from parties.engine.arithmetic import multiply
from parties.engine.bilinear import ELEMENTWISE
from parties.engine.comparison import Bit
from parties.engine.fixed import LIMIT_BITS, Fixed
from parties.engine.ordering import as_number, below, clamp, maximum, negative, select
from parties.engine.ring import encode
from parties.engine.series import Series

SATURATION = 16  # Beyond this, sigmoid is exactly 0 or 1 and exp exactly 0. The step is 1.1e-7.
EXP_RANGE = -21, 15
_EXP_STEP = 3
_COARSE_BITS = 20
_FINE_BITS = 32
LOG_2 = 0.6931471805599453  # Written out, since every node must use the very same number.

# For each function: the series for up to _COARSE_BITS of precision, and the one for more.
SERIES = {
    "sigmoid": [
        Series(special.expit, -SATURATION, SATURATION, period_bits=6, terms=25, odd=True),
        Series(special.expit, -SATURATION, SATURATION, period_bits=6, terms=62),
    ],
    "tanh": [
        Series(np.tanh, -8, 8, period_bits=5, terms=25, odd=True),
        Series(np.tanh, -8, 8, period_bits=5, terms=62),
    ],
    "exp": [Series(np.exp, -SATURATION, 0, period_bits=5, terms=terms) for terms in (11, 22)],
    "reciprocal": [Series(np.reciprocal, 1, 2, period_bits=2, terms=terms) for terms in (5, 8)],
    "inv_sqrt": [Series(lambda x: 1 / np.sqrt(x), 1, 2, period_bits=2, terms=terms) for terms in (5, 8)],
    "sqrt": [Series(np.sqrt, 1, 2, period_bits=2, terms=terms) for terms in (5, 8)],
    "log": [Series(np.log, 1, 2, period_bits=2, terms=terms) for terms in (5, 8)],
}


def sigmoid(number: Fixed) -> Fixed:
    """Compute the logistic function, which saturates to exactly 0 or 1.

    Cost: rounds=6, opened=31.75*n, dealt=503*n
    """
    return _saturating("sigmoid", number, 0)


def tanh(number: Fixed) -> Fixed:
    """Compute the hyperbolic tangent, which saturates to exactly -1 or 1.

    Cost: rounds=6, opened=31.75*n, dealt=503*n
    """
    return _saturating("tanh", number, -1)


def exp(number: Fixed) -> Fixed:
    """Compute the exponential of the number clamped to EXP_RANGE. Its error is e^_EXP_STEP times that of the others.

    The range is cut into intervals. With t the top of the number's interval, e^x = e^(x - t) e^t.

    Cost: rounds=11, opened=102.25*n, dealt=555*n
    """
    number = clamp(number, *EXP_RANGE)
    precision = number.precision
    bottoms = np.arange(*EXP_RANGE, _EXP_STEP)
    tops = bottoms + _EXP_STEP
    reached = ~below(number, bottoms)
    powers = [float(Decimal(int(top)).exp()) for top in tops]  # Decimal rounds alike on every machine.
    remainder = number - _step_function(reached, tops, 0, precision)
    return _truncated_series("exp", remainder) * _step_function(reached, powers, precision, precision)


def softmax(number: Fixed) -> Fixed:
    """Compute the softmax along the last axis. For n rows of 4 classes:

    Cost: rounds=24, opened=250.75*n, dealt=1413*n
    """
    _, powers, total = _shifted_exponentials(number)
    return powers * RangeReduction(total, 0, number.shape[-1].bit_length()).reciprocal()


def log_softmax(number: Fixed) -> Fixed:
    """Compute the logarithm of the softmax along the last axis.

    A very unlikely class keeps its true value, since no small probability is formed. For n rows of 4 classes:

    Cost: rounds=21, opened=190.75*n, dealt=1361*n
    """
    shifted, _, total = _shifted_exponentials(number)
    return shifted - RangeReduction(total, 0, number.shape[-1].bit_length()).log()


def softmax_with_logs(number: Fixed) -> tuple[Fixed, Fixed]:
    """Compute the softmax and its logarithm from the same exponentials. For n rows of 4 classes:

    Cost: rounds=25, opened=258.75*n, dealt=1517*n
    """
    shifted, powers, total = _shifted_exponentials(number)
    reduction = RangeReduction(total, 0, number.shape[-1].bit_length())
    return powers * reduction.reciprocal(), shifted - reduction.log()


def reciprocal(number: Fixed) -> Fixed:
    """Compute 1 / x for either sign. It is 0 where the magnitude is too small for its reciprocal to be held.

    Cost: rounds=13, opened=230.625*n, dealt=1073.5*n
    """
    number = number.settled()
    is_negative = negative(number)
    magnitude = number - select(is_negative, number) * 2
    result = positive_reciprocal(magnitude)
    return result - select(is_negative, result) * 2


def positive_reciprocal(number: Fixed) -> Fixed:
    """Compute 1 / x for positive x. It is 0 where x is negative, or too small for its reciprocal to be held.

    Cost: rounds=8, opened=210.75*n, dealt=1015*n
    """
    return RangeReduction(number, 1 - LIMIT_BITS).reciprocal()


class RangeReduction:
    """A positive number below 2^high, written as 2^j times a mantissa in [1, 2), with j secret.

    Below 2^low, or one unit of the number's precision, every power is exactly 0, and the logarithm is arbitrary.
    The costs of the methods include the mantissa, which the first call computes and later ones reuse.
    """

    def __init__(self, number: Fixed, low: int = -64, high: int = LIMIT_BITS) -> None:
        """Compare the number with 2^j for each of the `orders` that j can be.

        Cost: rounds=4, opened=(8+3.875*orders)*n, dealt=(22+20.5*orders)*n
        """
        self._number = number.settled()
        self._precision = number.precision
        self._orders = np.arange(max(low, -number.precision), high)
        edges = np.ldexp(1.0, self._orders)
        edges[0] *= 1 - 2.0**-10  # A number that should be just 2^low, like a softmax's sum, may be rounded lower.
        self._reached: Bit = ~below(self._number, edges)

    def power(self, sign: int) -> Fixed:
        """Return 2^j for a `sign` of 1, or 2^-j for -1, exactly.

        Cost: rounds=0
        """
        return self._by_order(np.ldexp(1.0, sign * self._orders), self._precision)

    def reciprocal(self) -> Fixed:
        """Compute 1 / x as the mantissa's reciprocal times 2^-j.

        Cost: rounds=4, opened=40*n, dealt=132*n
        """
        return _untruncated_series("reciprocal", self._mantissa) * self.power(-1)

    def inv_sqrt(self) -> Fixed:
        """Compute 1 / sqrt(x) as that of the mantissa times 2^(-j/2).

        Cost: rounds=4, opened=40*n, dealt=132*n
        """
        roots = np.sqrt(np.ldexp(1.0, -self._orders))
        return _untruncated_series("inv_sqrt", self._mantissa) * self._by_order(roots, self._precision)

    def sqrt(self) -> Fixed:
        """Compute the square root as that of the mantissa times 2^(j/2).

        Cost: rounds=4, opened=40*n, dealt=132*n
        """
        roots = np.sqrt(np.ldexp(1.0, self._orders))
        return _untruncated_series("sqrt", self._mantissa) * self._by_order(roots, self._precision)

    def log(self) -> Fixed:
        """Compute the natural logarithm as that of the mantissa plus j log 2.

        Cost: rounds=3, opened=24*n, dealt=124*n
        """
        return _untruncated_series("log", self._mantissa) + self._by_order(self._orders * LOG_2, self._precision)

    @functools.cached_property
    def _mantissa(self) -> Fixed:
        top = int(self._orders[-1])
        normaliser = self._by_order(np.ldexp(1.0, top - self._orders), 0)
        ring = multiply(self._number.ring, normaliser.ring, ELEMENTWISE)
        return Fixed(ring, self._precision + top, self._precision)

    def _by_order(self, values: ArrayLike, scale: int) -> Fixed:
        """Look up the public value for the secret j. It is 0 below the lowest order."""
        return _step_function(self._reached, values, scale, self._precision)


def _step_function(reached: Bit, values: ArrayLike, scale: int, precision: int) -> Fixed:
    """Give the value of the last of some rising thresholds that was reached, or else 0."""
    rises = np.diff(encode(values, scale), prepend=0)
    return Fixed(reached.value().linear(lambda share: np.tensordot(rises, share, 1)), scale, precision)


def _saturating(name: str, number: Fixed, minimum: int) -> Fixed:
    """Evaluate a series inside its interval, and give `minimum` below it and 1 above it."""
    number = number.settled()
    interval = SERIES[name][0]
    is_below = below(number, [interval.low, interval.high])
    selected = select(is_below, _truncated_series(name, number))
    inside = selected.linear(lambda share: np.subtract(share[1], share[0]))
    outside_less_one = as_number(is_below, number.precision).linear(lambda share: minimum * share[0] - share[1])
    return inside + outside_less_one + 1


def _truncated_series(name: str, number: Fixed) -> Fixed:
    result = _untruncated_series(name, number).at(min(number.precision, _FINE_BITS))
    return Fixed(result.ring, result.scale, number.precision)


def _untruncated_series(name: str, number: Fixed) -> Fixed:
    """Evaluate a series. The result fills its word, so it must be truncated, as a product is, before it is summed."""
    number = number.settled()
    coarse, fine = SERIES[name]
    ring = series.evaluate(fine if number.precision > _COARSE_BITS else coarse, number.ring, number.scale)
    return Fixed(ring, series.SERIES_SCALE, number.precision)


def _shifted_exponentials(number: Fixed) -> tuple[Fixed, Fixed, Fixed]:
    """Return the numbers less their maximum, the exponentials of those, and their sum, which is at least 1."""
    settled = number.settled()
    largest, _ = maximum(number)
    shifted = settled - largest
    is_in_range = ~below(shifted, [-SATURATION]).rearrange(lambda bits: bits[0])
    powers = select(is_in_range, _truncated_series("exp", shifted))
    total = powers.linear(lambda share: share.sum(-1, keepdims=True))
    return shifted, powers, total
