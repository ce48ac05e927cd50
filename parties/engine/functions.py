"""Smooth functions of fixed-point numbers.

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
from parties.engine.comparison import Bit
from parties.engine.fixed import LIMIT_BITS, Fixed
from parties.engine.ordering import as_number, below, clamp, maximum, negative, select
from parties.engine.ring import ELEMENTWISE, encode
from parties.engine.series import Series

SATURATION = 16  # Beyond this, sigmoid is exactly 0 or 1 and exp exactly 0. The step is 1.1e-7.
EXP_RANGE = -21, 15
_EXP_STEP = 3
_COARSE_BITS = 20
_FINE_BITS = 32
LOG_2 = 0.6931471805599453  # Written out, since every node must use the very same number.

# For each function: the series for up to _COARSE_BITS of precision, and the one for more.
SERIES = {
    "sigmoid": [Series(special.expit, -SATURATION, SATURATION, 6, *size) for size in ((25, True), (62, False))],
    "tanh": [Series(np.tanh, -8, 8, 5, *size) for size in ((25, True), (62, False))],
    "exp": [Series(np.exp, -SATURATION, 0, 5, terms) for terms in (11, 22)],
    "reciprocal": [Series(np.reciprocal, 1, 2, 2, terms) for terms in (5, 8)],
    "inv_sqrt": [Series(lambda x: 1 / np.sqrt(x), 1, 2, 2, terms) for terms in (5, 8)],
    "sqrt": [Series(np.sqrt, 1, 2, 2, terms) for terms in (5, 8)],
    "log": [Series(np.log, 1, 2, 2, terms) for terms in (5, 8)],
}


def sigmoid(number: Fixed) -> Fixed:
    return _saturating("sigmoid", number, 0)


def tanh(number: Fixed) -> Fixed:
    return _saturating("tanh", number, -1)


def exp(number: Fixed) -> Fixed:
    """Of the number clamped to EXP_RANGE. Its error is e^_EXP_STEP times that of the others."""
    number = clamp(number, *EXP_RANGE)
    tops = np.arange(*EXP_RANGE, _EXP_STEP) + _EXP_STEP
    reached, precision = ~below(number, tops - _EXP_STEP), number.precision
    powers = [float(Decimal(int(top)).exp()) for top in tops]  # Decimal rounds alike on every machine.
    rest = number - _stepped(reached, tops, 0, precision)
    return _smooth("exp", rest) * _stepped(reached, powers, precision, precision)


def softmax(number: Fixed) -> Fixed:
    """Along the last axis."""
    _, powers, total = _exponentials(number)
    return powers * Octave(total, 0, number.shape[-1].bit_length()).reciprocal()


def log_softmax(number: Fixed) -> Fixed:
    """Along the last axis. A very unlikely class keeps its true value, since no small probability is formed."""
    shifted, _, total = _exponentials(number)
    return shifted - Octave(total, 0, number.shape[-1].bit_length()).log()


def reciprocal(number: Fixed) -> Fixed:
    """0 where the magnitude is too small for its reciprocal to be held."""
    number = number.settled()
    is_negative = negative(number)
    result = positive_reciprocal(number - select(is_negative, number) * 2)
    return result - select(is_negative, result) * 2


def positive_reciprocal(number: Fixed) -> Fixed:
    """0 where the number is negative, or too small for its reciprocal to be held."""
    return Octave(number, 1 - LIMIT_BITS).reciprocal()


class Octave:
    """A positive number below 2^high, as 2^j times a mantissa in [1, 2), with j secret.

    Below 2^low, or one unit of the number's precision, every power is exactly 0, and the logarithm is arbitrary.
    """

    def __init__(self, number: Fixed, low: int = -64, high: int = LIMIT_BITS) -> None:
        self._number = number.settled()
        self._precision = number.precision
        self._orders = np.arange(max(low, -number.precision), high)
        edges = np.ldexp(1.0, self._orders)
        edges[0] *= 1 - 2.0**-10  # A number that should be just 2^low, like a softmax's sum, may be rounded lower.
        self._reached: Bit = ~below(self._number, edges)

    def power(self, sign: int) -> Fixed:
        """2^j or 2^-j, exactly."""
        return self._by_order(np.ldexp(1.0, sign * self._orders), self._precision)

    def reciprocal(self) -> Fixed:
        return _unreduced("reciprocal", self._mantissa) * self.power(-1)

    def inv_sqrt(self) -> Fixed:
        roots = np.sqrt(np.ldexp(1.0, -self._orders))
        return _unreduced("inv_sqrt", self._mantissa) * self._by_order(roots, self._precision)

    def sqrt(self) -> Fixed:
        roots = np.sqrt(np.ldexp(1.0, self._orders))
        return _unreduced("sqrt", self._mantissa) * self._by_order(roots, self._precision)

    def log(self) -> Fixed:
        return _unreduced("log", self._mantissa) + self._by_order(self._orders * LOG_2, self._precision)

    @functools.cached_property
    def _mantissa(self) -> Fixed:
        top = int(self._orders[-1])
        gain = self._by_order(np.ldexp(1.0, top - self._orders), 0)
        return Fixed(multiply(self._number.ring, gain.ring, ELEMENTWISE), self._precision + top, self._precision)

    def _by_order(self, values: ArrayLike, scale: int) -> Fixed:
        """values[j], and 0 below the lowest order."""
        return _stepped(self._reached, values, scale, self._precision)


def _stepped(reached: Bit, values: ArrayLike, scale: int, precision: int) -> Fixed:
    """The value of the last of some rising thresholds that was reached, or else 0."""
    rises = np.diff(encode(values, scale), prepend=0)
    return Fixed(reached.value().linear(lambda share: np.tensordot(rises, share, 1)), scale, precision)


def _saturating(name: str, number: Fixed, least: int) -> Fixed:
    """`least` below the series' interval, and 1 above it."""
    number = number.settled()
    under = below(number, [SERIES[name][0].low, SERIES[name][0].high])
    inside = select(under, _smooth(name, number)).linear(lambda share: np.subtract(share[1], share[0]))
    return inside + as_number(under, number.precision).linear(lambda share: least * share[0] - share[1]) + 1


def _smooth(name: str, number: Fixed) -> Fixed:
    result = _unreduced(name, number).at(min(number.precision, _FINE_BITS))
    return Fixed(result.ring, result.scale, number.precision)


def _unreduced(name: str, number: Fixed) -> Fixed:
    """The result fills its word, so it must be truncated, as a product does, before it is summed."""
    number = number.settled()
    ring = series.evaluate(SERIES[name][number.precision > _COARSE_BITS], number.ring, number.scale)
    return Fixed(ring, series.SERIES_SCALE, number.precision)


def _exponentials(number: Fixed) -> tuple[Fixed, Fixed, Fixed]:
    """The numbers less their largest, the exponentials of those, and their sum, which is at least 1."""
    shifted = number.settled() - maximum(number)[0]
    matters = ~below(shifted, [-SATURATION]).rearrange(lambda bits: bits[0])
    powers = select(matters, _smooth("exp", shifted))
    return shifted, powers, powers.linear(lambda share: share.sum(-1, keepdims=True))
