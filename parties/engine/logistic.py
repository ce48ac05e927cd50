"""The sigmoid, its derivative and its integral, all from one set of dealt waves.

Up to SATURATION, the sigmoid less 1/2 is a sum of the odd harmonics a_k sin(w_k x) of the period T = 4 SATURATION,
with a_k = (4 pi / T) / sinh(pi w_k). That follows from the Fourier transform of its derivative. As in `engine.series`,
x = X - r is opened, and the dealer deals a_k cos(w_k r) and a_k sin(w_k r). Differentiating or integrating the series
changes only the public factors.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from parties.engine import comparison
from parties.engine.arithmetic import open_masked, truncate
from parties.engine.fixed import LIMIT_BITS, Fixed
from parties.engine.functions import SATURATION
from parties.engine.ordering import as_number, below
from parties.engine.ring import Ring, blank
from parties.engine.ring32 import clamp_coarsely
from parties.engine.series import BLOCK, Floats, harmonics, turns_of
from parties.engine.shared import Shared, concatenate

ARGUMENT_PRECISION = 24
TERMS = 30  # With ten fewer the errors are 3e-6, and the derivative may be that far below 0.

_PERIOD_BITS = 6
_FUNDAMENTAL = 2 * math.pi / 2**_PERIOD_BITS
_WAVE_BITS = 30
_INTEGRAL_BITS = 28  # Of the public factors for the integral, which is up to 8 in magnitude.
_DROPPED_BITS = 32
_FUNDAMENTAL_BITS = 15  # At this precision the fundamental is right to 3e-6 of itself.
_DERIVATIVE_ERROR = 2.0**-24  # The series is this near. Adding it keeps the derivative from being negative.

# For `sigmoid_and_derivative`. Most waves are small, so the dealt side needs more bits.
_SHORT_PRECISION = 20
_SHORT_TERMS = 24
_SHORT_PUBLIC_BITS = 22
_SHORT_DEALT_BITS = 26


class Logistic(NamedTuple):
    """The derivative is within 1e-6, and the others within 3e-7. Beyond SATURATION all are at their asymptotes."""

    sigmoid: Fixed
    derivative: Fixed
    softplus: Fixed  # log(1 + e^x).


def logistic(number: Fixed, terms: int = TERMS) -> Logistic:
    """Compute the sigmoid, its derivative and the softplus. For a number with more than ARGUMENT_PRECISION bits:

    Cost: rounds=6, opened=55.75*n, dealt=(177+16*terms)*n
    """
    number = number.at(ARGUMENT_PRECISION)
    is_below = below(number, [-SATURATION, SATURATION])
    (sums,) = truncate((_series(number.ring, terms), _DROPPED_BITS))
    argument = number.ring.rearrange(lambda ring: ring[None])
    open_masked(sums, argument)
    both_bits = is_below.rearrange(lambda ring: ring[:, None])
    selected = comparison.select(both_bits, concatenate([sums, argument], 0))

    def inside(place: int, scale: int) -> Fixed:
        ring = selected.linear(lambda share: share[1, place] - share[0, place])
        return Fixed(ring, scale, scale)

    scale = 2 * _WAVE_BITS - _DROPPED_BITS
    flags = as_number(is_below, scale)
    is_inside = flags.linear(lambda share: share[1] - share[0])
    is_above = -flags.linear(lambda share: share[1]) + 1
    sigmoid = inside(0, scale) + _shifted(is_inside, 1) + is_above

    fundamental = round(math.ldexp(_FUNDAMENTAL, _FUNDAMENTAL_BITS))
    lifted = inside(1, scale) + _shifted(is_inside, round(-math.log2(_DERIVATIVE_ERROR / _FUNDAMENTAL)))
    derivative = Fixed(lifted.ring.linear(lambda share: share * fundamental), scale + _FUNDAMENTAL_BITS, scale)

    # Inside, the softplus is the series plus x / 2 + T / 8. Below it is 0, and above it is x.
    lost = number.with_ring(selected.linear(lambda share: share[0, 3] + share[1, 3]))
    integral = inside(2, _WAVE_BITS + _INTEGRAL_BITS - _DROPPED_BITS)
    softplus = integral + is_inside * (2**_PERIOD_BITS // 8) + number - _shifted(lost, 1)
    return Logistic(sigmoid, derivative, softplus)


def sigmoid_and_derivative(number: Fixed) -> tuple[Fixed, Fixed]:
    """Compute both to within 3e-6, at a scale from which `ring32.narrowed` needs no message.

    The number is clamped roughly, and must be below half of LIMIT in magnitude. For one of 20 fractional bits:

    Cost: rounds=4, opened=(8+2*1.625+4)*n, dealt=(12+2*(11.75+8)+16*24)*n
    """
    session = number.ring.session
    edge = (2 * SATURATION - 1) << (_SHORT_PRECISION - 1)
    dropped = _SHORT_PRECISION - 2
    clamped = clamp_coarsely(number.at(_SHORT_PRECISION).ring, (-edge, edge), dropped, np.int32, LIMIT_BITS + 2)
    unit = 2.0**_SHORT_PUBLIC_BITS
    sums = np.zeros((2, clamped.share.size), np.int64)
    for block, waves, dealt in _dealt_waves(clamped, _SHORT_PRECISION, _SHORT_TERMS, _SHORT_DEALT_BITS):
        sums[0, block] = _sines(_rounded(waves, unit), dealt)
        sums[1, block] = _cosines(_rounded(waves, unit * _FUNDAMENTAL * _orders(_SHORT_TERMS)), dealt)
    scale = _SHORT_PUBLIC_BITS + _SHORT_DEALT_BITS
    centred, derivative = (Shared(session, part.reshape(number.shape)) for part in sums)
    sigmoid = centred + Shared.public(session, np.array(1 << (scale - 1)))
    return Fixed(sigmoid, scale, _SHORT_PRECISION), Fixed(derivative, scale, _SHORT_PRECISION)


def _shifted(number: Fixed, bits: int) -> Fixed:
    """Divide by 2^bits exactly, by moving the binary point."""
    return Fixed(number.ring, number.scale + bits, max(number.precision, number.scale + bits))


def _series(value: Shared, terms: int) -> Shared:
    """Sum the waves of the sigmoid, of its derivative over the fundamental, and of its integral, along a first axis."""
    session = value.session
    sums = np.empty((3, value.share.size), np.int64)
    orders = _orders(terms)
    integral_unit = -(2.0**_INTEGRAL_BITS) / (_FUNDAMENTAL * orders)
    for block, waves, dealt in _dealt_waves(value, ARGUMENT_PRECISION, terms, _WAVE_BITS):
        public = _rounded(waves, 2.0**_WAVE_BITS)
        sums[0, block] = _sines(public, dealt)
        public *= orders
        sums[1, block] = _cosines(public, dealt)
        sums[2, block] = _cosines(_rounded(waves, integral_unit), dealt)
    shape = (3, *value.shape)
    return Shared(session, blank(shape) if session.is_dealer else sums.reshape(shape))


def _dealt_waves(value: Shared, scale: int, terms: int, bits: int) -> Iterator[tuple[slice, Floats, Ring]]:
    """Deal the mask's waves with that many bits. A party gets them a block at a time, with the public ones."""
    session = value.session
    turns = turns_of(value, scale + _PERIOD_BITS)
    amplitudes = 2 * _FUNDAMENTAL / np.sinh(math.pi * _FUNDAMENTAL * _orders(terms))  # Only the dealer uses these.
    for start in range(0, len(turns), BLOCK):
        block = slice(start, start + BLOCK)
        waves = harmonics(turns[block], terms, odd=True)
        dealt = session.deal(functools.partial(_rounded, waves, amplitudes * 2.0**bits), waves.shape)
        if not session.is_dealer:
            yield block, waves, dealt


def _orders(terms: int) -> Ring:
    return np.arange(1, 2 * terms, 2)[:, None]


def _sines(public: Ring, dealt: Ring) -> Ring:
    """Sum the sines of the differences between the public angles and the dealt ones."""
    return np.asarray(np.einsum("kn,kn->n", public[1], dealt[0]) - np.einsum("kn,kn->n", public[0], dealt[1]))


def _cosines(public: Ring, dealt: Ring) -> Ring:
    return np.asarray(np.einsum("wkn,wkn->n", public, dealt))


def _rounded(waves: Floats, unit: Floats | float) -> Ring:
    scaled = waves * unit
    return np.asarray(np.rint(scaled, out=scaled), np.int64)
