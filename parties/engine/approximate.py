"""Approximate ReLU, sigmoid and softmax for training steps, in the 32-bit ring of `engine.ring32`.

These constructions are our own. Past its range, each gives the result for some other argument. `learning.nn.network`
says where that is acceptable.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from parties.engine import comparison, ring32, series
from parties.engine.arithmetic import open_masked
from parties.engine.bits import all_of
from parties.engine.comparison import Bit
from parties.engine.fixed import LIMIT, MAX_PRECISION, Fixed
from parties.engine.functions import SATURATION, SERIES
from parties.engine.shared import Shared, concatenate
from parties.engine.widening import times_narrow, widened

PRECISION = 16
MAX_SOFTMAX_CLASSES = 16  # The softmax compares every pair of classes.
_LOGIT_BITS = 18
_MAX_LOGIT = (2 * SATURATION - 1) << (_LOGIT_BITS - 1)  # SATURATION less a half, with _LOGIT_BITS fractional bits.
_KEY_BITS = 2  # The fractional bits of a logit that is only compared.
_NEAR = 29 << (_KEY_BITS - 1)  # A logit that is 14.5 below another has a probability of under 1e-6.
_EXP_HARMONIC_BITS = 24, 24  # These leave the result's word 32 bits above those that are dropped.
# Most of the sigmoid's harmonics are small, so the dealt side needs more bits.
_HARMONIC_BITS = PRECISION - 2, PRECISION + 2
_RECIPROCAL = series.Series(np.reciprocal, 0.45, 13, period_bits=4, terms=36)


def relu(number: Fixed) -> tuple[Fixed, Callable[[Fixed], Fixed]]:
    """Compute the ReLU, and return its backward function, which keeps a gradient where the input was positive.

    Both are for magnitudes below 2^14.

    Cost: rounds=6, opened=(14.625+two/8)*n, dealt=(40-4*two)*n
    Cost of the backward function: rounds=3, opened=(12+two/8)*n, dealt=(12-4*two)*n
    """
    (argument,) = ring32.narrowed([number], PRECISION)
    is_positive = ~comparison.below(argument, np.ones(1, np.int64), 32, np.int32).rearrange(lambda bits: bits[0])

    def where_positive(words: Shared) -> Shared:
        (wide,) = widened(comparison.select(is_positive, words))
        return wide

    def backward(gradient: Fixed) -> Fixed:
        return Fixed(where_positive(_mantissas(gradient)), PRECISION, gradient.precision, gradient.exponent)

    return Fixed(where_positive(argument), PRECISION, number.precision), backward


def relu_gradient(gradient: Fixed, weight: Fixed) -> Fixed:
    """Take a gradient back through a dense layer, in words that serve only for the backward function of `relu`.

    Cost: rounds=1, opened=8*(n_gradient+n_weight), dealt=4*n
    """
    mantissas = replace(gradient.truncate_pending(), exponent=0)
    words = ring32.narrow_matmul(mantissas, weight, PRECISION)
    return replace(words, precision=max(gradient.precision, weight.precision), exponent=gradient.exponent)


def scaled(number: Fixed, factor: float) -> Fixed:
    """Multiply by a public factor, rounded to 17 significant bits. The result comes truncated and with its opening.

    The number must be below 2^13 in magnitude, and of at most 32 bits' precision.

    Cost: rounds=2, opened=(8+two/8)*n, dealt=(8-4*two)*n
    """
    mantissa, exponent = math.frexp(factor)
    integer_factor = round(math.ldexp(mantissa, PRECISION + 1))
    if number.scale > 2 * PRECISION:
        number.truncate_pending()
    product = Fixed(
        number.ring.linear(lambda share: share * integer_factor), number.scale + PRECISION, number.precision
    )
    (ring,) = widened(_mantissas(product))
    power = number.exponent + exponent - 1
    return Fixed(ring << max(0, power), PRECISION, number.precision, min(0, power))


def sigmoid(number: Fixed, weight: Fixed) -> Fixed:
    """Compute the sigmoid times a secret weight of 0 or 1, for magnitudes below half of LIMIT.

    Its bias is below 3e-6, and it is within 2e-4.

    Cost: rounds=4, opened=19.25*n, dealt=475.5*n
    """
    # A weight of 0 moves the logit far below the range, where the sigmoid vanishes.
    logits = (number + (weight - 1) * int(LIMIT)).at(MAX_PRECISION).ring
    # Only the whole parts are compared, so the result can be up to 1 past an edge.
    edge = (SATURATION - 1) << MAX_PRECISION
    clamped = ring32.clamp_coarsely(logits, (-edge, edge), MAX_PRECISION, np.int64, 64 - MAX_PRECISION)
    ring = series.evaluate(SERIES["sigmoid"][0], clamped, MAX_PRECISION, _HARMONIC_BITS)
    return Fixed(ring, sum(_HARMONIC_BITS), PRECISION)


def softmax(number: Fixed, weight: Fixed) -> Fixed:
    """Compute the softmax along the second of two axes, for magnitudes below 4,000, times a secret weight of 0 or 1.

    The result is within 2e-4. The shift need only be near the maximum. Here it is within a quarter of it, and a half
    more is taken off. Each exponential is then below 0.78, and their sum is above 0.47. For n rows of 4 classes:

    Cost: rounds=8, opened=154.125*n, dealt=1753.75*n
    """
    session = number.ring.session
    logits, centred_weight = ring32.narrowed([number, weight - 0.5], _LOGIT_BITS)
    is_maximum, is_near, is_row = _rank_roughly(logits, centred_weight)
    maximum = comparison.select(is_maximum, logits).linear(lambda share: share.sum(1, np.int32, keepdims=True))
    floor = Shared.public(session, np.full((1, 1), -_MAX_LOGIT, np.int32))
    half = Shared.public(session, np.full((1, 1), 1 << (_LOGIT_BITS - 1), np.int32))
    shifted = comparison.select(is_near, logits - maximum - half - floor) + floor

    exponentials = series.evaluate(SERIES["exp"][0], shifted, _LOGIT_BITS, _EXP_HARMONIC_BITS)
    exact_powers = Fixed(exponentials, sum(_EXP_HARMONIC_BITS), PRECISION)
    exact_total = exact_powers.linear(lambda share: share.sum(1, keepdims=True))  # So that it is rounded only once.
    powers, total = ring32.narrowed([exact_powers, exact_total], PRECISION)
    row_flags = is_row.value()
    open_masked(powers, total, row_flags)
    inverse_total = series.evaluate(_RECIPROCAL, total, PRECISION, _EXP_HARMONIC_BITS)
    (inverse,) = ring32.narrowed([Fixed(inverse_total, sum(_EXP_HARMONIC_BITS), PRECISION)], PRECISION)
    weighted = times_narrow(powers, row_flags)
    open_masked(inverse, weighted)
    return Fixed(times_narrow(inverse, weighted), 2 * PRECISION, PRECISION)


def _mantissas(number: Fixed) -> Shared:
    """Narrow the number to 32-bit words, leaving out its exponent."""
    (words,) = ring32.narrowed([Fixed(number.ring, number.scale, number.precision)], PRECISION)
    return words


def _rank_roughly(logits: Shared, centred_weight: Shared) -> tuple[Bit, Bit, Bit]:
    """Flag each row's maximum, its logits that are near enough to that to count, and whether its weight is 1.

    All pairs of logits are compared at once, to a quarter. Of equal ones the first wins, so exactly one wins them all.
    """
    session = logits.session
    rows, count = logits.shape
    first, second = np.triu_indices(count, 1)
    open_masked(logits, centred_weight)
    keys = ring32.leading_bits(concatenate([logits, centred_weight], 1), _LOGIT_BITS - _KEY_BITS)
    gaps = keys.rearrange(lambda ring: np.column_stack([ring[:, first] - ring[:, second], ring[:, count]]))
    packed = comparison.below_as_xor_shares(gaps, np.array([0, 1 - _NEAR, _NEAR]), 16)
    is_below = np.unpackbits(packed, count=3 * gaps.share.size).reshape(3, rows, -1)
    is_negative, is_far_negative, is_not_far_positive = is_below[..., :-1]

    tests = np.empty((2, rows, count, count - 1), np.uint8)  # For each logit, against each other one.
    tests[0][:, first, second - 1] = is_negative ^ session.is_leader
    tests[0][:, second, first] = is_negative
    tests[1][:, first, second - 1] = is_far_negative ^ session.is_leader
    tests[1][:, second, first] = is_not_far_positive
    flags = np.column_stack([*all_of(session, tests), is_below[0, :, -1] ^ session.is_leader])
    bits = comparison.from_xor_shares(session, np.packbits(flags), flags.shape, np.int64)
    words = bits.rearrange(lambda ring: ring.astype(np.int32))
    return (
        words.rearrange(lambda ring: ring[:, :count]),
        words.rearrange(lambda ring: ring[:, count:-1]),
        bits.rearrange(lambda ring: ring[:, -1:]),
    )
