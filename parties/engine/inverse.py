"""The inverse of a secret symmetric matrix with 40 fractional bits, by scaled Newton-Schulz iteration.

The iteration is that of Schulz, "Iterative Berechnung der reziproken Matrix" (ZAMM 1933). The schedule of scalings and
its evaluation on shares are our own.

A step cuts the condition number by four. It multiplies both P, the product of the matrix and the inverse so far, and
that inverse by g (2 - g P). The shares hold them divided by a public factor, which absorbs the scaling g. The round
that truncates a step's products also splits them into the next step's limbs, so a step takes two rounds.
"""

import math

import numpy as np

from parties.engine.arithmetic import multiply, truncate
from parties.engine.bilinear import MATMUL
from parties.engine.fixed import LIMB, MAX_PRECISION, Fixed
from parties.engine.ring import encode
from parties.engine.shared import Shared, concatenate

_SHORTFALL = 0.01


def invert(
    matrix: Fixed, min_eigenvalue: float, max_eigenvalue: float, error: float, unit: float
) -> tuple[Fixed, Fixed]:
    """Compute the inverse, divided by `unit`, of a matrix whose eigenvalues lie between 0 and `max_eigenvalue`.

    The result's own eigenvalues must stay below half of LIMIT. The relative error is at most `error` for eigenvalues
    from `min_eigenvalue` up. For smaller ones the inverse comes out too small, which only damps a step of Newton's
    method. The second result is above 0 if the relative errors of all eigenvalues add up to a shortfall below 1%.

    For a matrix of n elements with 40 fractional bits, max_eigenvalue=1, and the number of `steps` that
    `min_eigenvalue` and `error` call for:

    Cost: rounds=1+2*steps, opened=(16+112*steps)*n, dealt=(24+176*steps)*n
    """
    session = matrix.ring.session
    size = matrix.shape[0]
    steps, factor = _schedule(min_eigenvalue, max_eigenvalue, error)

    def diagonal(word: int) -> Shared:
        return Shared.public(session, word * np.eye(size, dtype=np.int64))

    # P is stacked on the inverse so far, so that one product updates both.
    initial_inverse = diagonal(int(encode(factor / unit, MAX_PRECISION)))
    stacked = concatenate([matrix.at(MAX_PRECISION).ring, initial_inverse], 0)
    (high,) = truncate((stacked, LIMB))
    for constant, doublings in steps:
        low = stacked - (high << LIMB)
        constant_high, constant_low = divmod(int(encode(constant, MAX_PRECISION)), 1 << LIMB)
        right_high = diagonal(constant_high) - high.rearrange(lambda ring: ring[:size])
        right_low = diagonal(constant_low) - low.rearrange(lambda ring: ring[:size])

        # One matrix product gives the products of all four pairs of limbs.
        product = multiply(concatenate([high, low], 0), concatenate([right_high, right_low], 1), MATMUL)
        blocks = product.share.reshape(2, 2 * size, 2, size)
        highs = Shared(session, blocks[0, :, 0])
        cross = Shared(session, blocks[0, :, 1] + blocks[1, :, 0])
        lows = Shared(session, blocks[1, :, 1])

        one_limb = LIMB - doublings
        two_limbs = 2 * LIMB - doublings
        fine_cross, fine_lows, coarse_highs, coarse_cross = truncate(
            (cross, one_limb), (lows, two_limbs), (highs, one_limb), (cross, two_limbs)
        )
        stacked = (highs << doublings) + fine_cross + fine_lows
        high = coarse_highs + coarse_cross
    inverse = Fixed(stacked.rearrange(lambda ring: ring[size:]), MAX_PRECISION, MAX_PRECISION)
    trace = Fixed(stacked.linear(np.trace), MAX_PRECISION, MAX_PRECISION)
    return inverse, trace - (size - _SHORTFALL) / factor


def _schedule(min_eigenvalue: float, max_eigenvalue: float, error: float) -> tuple[list[tuple[float, int]], float]:
    """Plan the steps Q <- Q (constant - Q) 2^doublings, from public bounds alone.

    Return the constant and the doublings of each step, and the factor that is left on the inverse.
    """
    steps = []
    low = min_eigenvalue / max_eigenvalue
    high = 1.0
    factor = 1 / max_eigenvalue
    while (high - low) / (high + low) > error:
        # This maps the eigenvalues to between the new `low` and 1, with both ends going to `low`.
        scaling = 2 / (low + high)
        mantissa, exponent = math.frexp(scaling * factor * scaling * factor)
        doublings = max(0, exponent - 1)
        steps.append((2 / (scaling * factor), doublings))
        factor = math.ldexp(mantissa, exponent - doublings)
        low = low * scaling * (2 - low * scaling)
        high = 1.0 + 2.0**-34 / low if low < 0.25 else 1.0  # Rounding must never carry an eigenvalue past the top.
    return steps, factor * 2 / (low + high)
