"""Smooth functions on an interval, as Fourier series.

For x = X - r, each wave of x is a sum of products of a wave of the public X and a wave of the dealer's r.
Only X is opened.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from parties.engine.arithmetic import open_masked
from parties.engine.ring import Ring, blank
from parties.engine.shared import Shared

Floats = NDArray[np.float64]

_WAVE_BITS = 30, 30
SERIES_SCALE = sum(_WAVE_BITS)
_BLOCK = 2048  # Elements at a time, so that their waves stay in the processor's cache.
# Taylor's series in the angle's square, highest order first: of the cosine, and of the sine over the angle.
_TAYLOR = np.array([[[(-1) ** order / math.factorial(2 * order + odd)] for odd in (0, 1)] for order in range(14)])[::-1]


@dataclass(frozen=True)
class Series:
    """A function whose magnitude is below 2 on [low, high], fitted there by `terms` waves of period 2^period_bits.

    One that is `odd` about its middle, and flat at ends half a period apart, needs only every other wave.
    """

    function: Callable[[Floats], Floats]
    low: float
    high: float
    period_bits: int
    terms: int
    odd: bool = False

    @functools.cached_property
    def coefficients(self) -> tuple[float, Floats, Floats]:
        """The constant, and the weights of the cosines and of the sines. Only the dealer needs them."""
        nodes = np.cos(np.linspace(0, np.pi, 16 * self.terms))
        points = (self.low + self.high) / 2 + (self.high - self.low) / 2 * nodes
        cosines, sines = waves(np.mod(points / 2**self.period_bits, 1), self)
        basis = np.vstack([np.ones_like(points), cosines, sines]).T
        fitted = np.linalg.lstsq(basis, self.function(points), rcond=1e-10)[0]
        return float(fitted[0]), fitted[1 : self.terms + 1, None], fitted[self.terms + 1 :, None]


def evaluate(series: Series, value: Shared, scale: int, wave_bits: tuple[int, int] = _WAVE_BITS) -> Shared:
    """The series at a value with `scale` fractional bits. It is arbitrary outside its interval.

    The public waves and the dealt ones are rounded to `wave_bits` fractional bits, and the result has their sum. Dealt
    waves too small for their bits vanish, which is a bias. An opening that the value has saves the round.

    Cost: rounds=1, opened=8*n, dealt=8*(2*terms+1)*n
    """
    session = value.session
    bits = scale + series.period_bits
    (opening,) = open_masked(value, bits=bits)
    known = (opening.mask if session.is_dealer else opening.masked).reshape(-1)
    turns = np.ldexp((known.astype(np.int64) & ((1 << bits) - 1)).astype(np.float64), -bits)
    share, (unit, dealt_unit) = np.empty(len(turns), np.int64), np.ldexp(1.0, wave_bits)
    for start in range(0, len(turns), _BLOCK):
        cosines, sines = waves(turns[start : start + _BLOCK], series)
        shape = (2 * series.terms + 1, cosines.shape[1])
        dealt = session.deal(functools.partial(_mask_terms, series, dealt_unit, cosines, sines), shape)
        if not session.is_dealer:
            share[start : start + _BLOCK] = np.einsum("kn,kn->n", _stack(unit, 1.0, cosines, sines), dealt)
    return Shared(session, blank(value.shape) if session.is_dealer else share.reshape(value.shape))


def _mask_terms(series: Series, unit: float, cosines: Floats, sines: Floats) -> Ring:
    constant, of_cosines, of_sines = series.coefficients
    return _stack(unit, constant, of_cosines * cosines - of_sines * sines, of_cosines * sines + of_sines * cosines)


def _stack(unit: float, constant: float, cosines: Floats, sines: Floats) -> Ring:
    terms = np.concatenate([np.full_like(cosines[:1], constant), cosines, sines])
    terms *= unit
    return np.asarray(np.rint(terms, out=terms), np.int64)


def waves(turns: Floats, series: Series) -> tuple[Floats, Floats]:
    """The cosines and sines of the series' multiples of each angle, which is given as a part of a turn.

    Each party multiplies its shares by these, so they must agree to the last bit on every machine. Libraries' sines do
    not. This uses only sums and products, which IEEE 754 fixes.
    """
    count = series.terms
    angle = (turns - 0.5) * (2 * math.pi)
    square, first = angle * angle, np.zeros((2, len(turns)))
    for coefficients in _TAYLOR:
        first *= square
        first += coefficients
    cosines, sines = np.empty((2, count, len(turns)))
    cosines[0], sines[0] = -first[0], -first[1] * angle
    cosine, sine, known = cosines[0], sines[0], 1  # The turn from each wave to the one `known` places on.
    while known < count:
        if series.odd or known > 1:
            cosine, sine = cosine * cosine - sine * sine, 2 * sine * cosine
        more = min(known, count - known)
        cosines[known : known + more] = cosines[:more] * cosine - sines[:more] * sine
        sines[known : known + more] = sines[:more] * cosine + cosines[:more] * sine
        known += more
    return cosines, sines
