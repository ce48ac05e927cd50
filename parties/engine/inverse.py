"""The inverse of a symmetric matrix with 40 fractional bits, by scaled Newton-Schulz steps of two rounds each.

A step cuts the condition number by four. It multiplies both P, the product of the matrix and the inverse so far, and
that inverse by g (2 - g P). The shares hold them over a public factor, which takes up g. The round that truncates a
step's products also splits them into the next step's limbs.
"""

import math

import numpy as np

from parties.engine.arithmetic import multiply, truncate
from parties.engine.fixed import LIMB, MAX_PRECISION, Fixed
from parties.engine.ring import MATMUL, encode
from parties.engine.shared import Shared, concatenate


def invert(matrix: Fixed, least: float, most: float, error: float, unit: float) -> Fixed:
    """The inverse over `unit`, for eigenvalues between 0 and `most`. Its own must stay below half of LIMIT.

    The relative error is at most `error` for eigenvalues from `least` up. For smaller ones the inverse comes out too
    small, which only damps a step of Newton's method.
    """
    session, size = matrix.ring.session, matrix.shape[0]
    steps, factor = _schedule(least, most, error)

    def diagonal(word: int) -> Shared:
        return Shared.public(session, word * np.eye(size, dtype=np.int64))

    pair = concatenate([matrix.at(MAX_PRECISION).ring, diagonal(int(encode(factor / unit, MAX_PRECISION)))], 0)
    (high,) = truncate((pair, LIMB))
    for constant, doublings in steps:
        limbs = [high, pair - (high << LIMB)]
        parts = divmod(int(encode(constant, MAX_PRECISION)), 1 << LIMB)
        right = [
            diagonal(part) - limb.rearrange(lambda own: own[:size]) for part, limb in zip(parts, limbs, strict=True)
        ]
        blocks = multiply(concatenate(limbs, 0), concatenate(right, 1), MATMUL).share.reshape(2, 2 * size, 2, size)
        highs, cross, lows = (
            Shared(session, share) for share in (blocks[0, :, 0], blocks[0, :, 1] + blocks[1, :, 0], blocks[1, :, 1])
        )
        near, far = LIMB - doublings, 2 * LIMB - doublings
        cuts = truncate((cross, near), (lows, far), (highs, near), (cross, far))
        pair, high = (highs << doublings) + cuts[0] + cuts[1], cuts[2] + cuts[3]
    return Fixed(pair.rearrange(lambda own: own[size:]), MAX_PRECISION, MAX_PRECISION)


def _schedule(least: float, most: float, error: float) -> tuple[list[tuple[float, int]], float]:
    """For each step Q (constant - Q) 2^doublings, those two. And the factor that is left on the inverse."""
    steps, low, high, factor = [], least / most, 1.0, 1 / most
    while (high - low) / (high + low) > error:
        gain = 2 / (low + high)  # Maps the eigenvalues to between the new `low` and 1, with both ends going to `low`.
        mantissa, exponent = math.frexp(gain * factor * gain * factor)
        doublings = max(0, exponent - 1)
        steps.append((2 / (gain * factor), doublings))
        factor, low = math.ldexp(mantissa, exponent - doublings), low * gain * (2 - low * gain)
        high = 1.0 + 2.0**-34 / low if low < 0.25 else 1.0  # Rounding must never carry an eigenvalue past the top.
    return steps, factor * 2 / (low + high)
