"""Smooth functions of a secret on an interval, as Fourier series.

For x = X - r, the angle-addition formulas make each harmonic of x a sum of products of a harmonic of the public X and
one of the dealer's r. Only X is opened.

This is a variant, in the ring of 64 bits, of the method in Boura, Chillotti, Gama, Jetchev, Peceny and Petric,
"High-Precision Privacy-Preserving Real-Valued Function Evaluation" (Financial Cryptography 2018).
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

_HARMONIC_BITS = 30, 30  # The fractional bits of the public harmonics, and of the dealt ones.
SERIES_SCALE = sum(_HARMONIC_BITS)
BLOCK = 2048  # Elements at a time, so that their harmonics stay in the processor's cache.
# Taylor's series in the angle's square, highest order first: of the cosine, and of the sine over the angle.
_TAYLOR = np.array([[[(-1) ** order / math.factorial(2 * order + odd)] for odd in (0, 1)] for order in range(14)])[::-1]


@dataclass(frozen=True)
class Series:
    """A least-squares fit of `function` on [low, high] by `terms` harmonics of the period 2^period_bits.

    The function's magnitude must be below 2 there. One that is `odd` about its middle, and flat at ends half a period
    apart, needs only the odd harmonics.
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
        chebyshev_nodes = np.cos(np.linspace(0, np.pi, 16 * self.terms))
        points = (self.low + self.high) / 2 + (self.high - self.low) / 2 * chebyshev_nodes
        cosines, sines = harmonics(np.mod(points / 2**self.period_bits, 1), self.terms, self.odd)
        basis = np.vstack([np.ones_like(points), cosines, sines]).T
        fitted = np.linalg.lstsq(basis, self.function(points), rcond=1e-10)[0].astype(np.float64)
        return float(fitted[0]), fitted[1 : self.terms + 1, None], fitted[self.terms + 1 :, None]


def evaluate(series: Series, value: Shared, scale: int, harmonic_bits: tuple[int, int] = _HARMONIC_BITS) -> Shared:
    """Evaluate the series at a secret with `scale` fractional bits. The result is arbitrary outside its interval.

    The public harmonics and the dealt ones are rounded to `harmonic_bits` fractional bits, and the result has their
    sum. Dealt harmonics too small for their bits vanish, which is a bias. An opening that the value has saves the
    round.

    Cost: rounds=1, opened=8*n, dealt=8*(2*terms+1)*n
    """
    session = value.session
    turns = turns_of(value, scale + series.period_bits)
    public_unit, dealt_unit = np.ldexp(1.0, harmonic_bits)
    share = np.empty(len(turns), np.int64)
    for start in range(0, len(turns), BLOCK):
        block = slice(start, start + BLOCK)
        cosines, sines = harmonics(turns[block], series.terms, series.odd)
        shape = (2 * series.terms + 1, cosines.shape[1])
        dealt = session.deal(functools.partial(_mask_terms, series, dealt_unit, cosines, sines), shape)
        if not session.is_dealer:
            share[block] = np.einsum("kn,kn->n", _encode_terms(public_unit, 1.0, cosines, sines), dealt)
    return Shared(session, blank(value.shape) if session.is_dealer else share.reshape(value.shape))


def turns_of(value: Shared, bits: int) -> Floats:
    """Give the masked value or, at the dealer, its mask, as a flat array of fractions of the period 2^bits.

    Cost: rounds=1, opened=8*n
    """
    (opening,) = open_masked(value, bits=bits)
    known = (opening.mask if value.session.is_dealer else opening.masked).reshape(-1)
    return np.ldexp((known.astype(np.int64) & ((1 << bits) - 1)).astype(np.float64), -bits)


def _mask_terms(series: Series, unit: float, cosines: Floats, sines: Floats) -> Ring:
    """Compute the dealer's factor for each public harmonic, from the harmonics of its mask."""
    constant, cosine_weights, sine_weights = series.coefficients
    of_public_cosines = cosine_weights * cosines - sine_weights * sines
    of_public_sines = cosine_weights * sines + sine_weights * cosines
    return _encode_terms(unit, constant, of_public_cosines, of_public_sines)


def _encode_terms(unit: float, constant: float, cosines: Floats, sines: Floats) -> Ring:
    terms = np.concatenate([np.full_like(cosines[:1], constant), cosines, sines])
    terms *= unit
    return np.asarray(np.rint(terms, out=terms), np.int64)


def harmonics(turns: Floats, terms: int, odd: bool) -> Floats:
    """Stack the cosines on the sines of the first multiples, or odd multiples, of angles that are fractions of a turn.

    Each party multiplies its shares by these, so they must agree to the last bit on every machine. Libraries' sines do
    not. This uses only sums and products, which IEEE 754 fixes.
    """
    # The fundamental, by Horner's rule. Taking off half a turn centres the angle, and flips both signs.
    angle = (turns - 0.5) * (2 * math.pi)
    square = angle * angle
    taylor = np.zeros((2, len(turns)))
    for coefficients in _TAYLOR:
        taylor *= square
        taylor += coefficients
    waves = np.empty((2, terms, len(turns)))
    cosines, sines = waves
    cosines[0] = -taylor[0]
    sines[0] = -taylor[1] * angle

    # Each pass doubles the harmonics that are known. (cosine, sine) rotates one to the one `known` places on.
    cosine, sine = cosines[0], sines[0]
    known = 1
    while known < terms:
        if odd or known > 1:
            cosine, sine = cosine * cosine - sine * sine, 2 * sine * cosine
        more = min(known, terms - known)
        cosines[known : known + more] = cosines[:more] * cosine - sines[:more] * sine
        sines[known : known + more] = sines[:more] * cosine + cosines[:more] * sine
        known += more
    return waves
