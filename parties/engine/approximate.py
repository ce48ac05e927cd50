"""Approximate ReLU, sigmoid and softmax for training steps, in the 32-bit ring of `engine.ring32`.

These constructions are our own. Past its range, each gives the result for some other argument. `learning.nn.network`
says where that is acceptable.
"""

import math
from collections.abc import Callable

import numpy as np

from parties.engine import comparison, ring32, series
from parties.engine.arithmetic import multiply, open_masked
from parties.engine.bilinear import ELEMENTWISE
from parties.engine.comparison import Bit
from parties.engine.fixed import LIMIT, MAX_PRECISION, Fixed
from parties.engine.functions import SATURATION, SERIES
from parties.engine.ring import Array, blank
from parties.engine.shared import Shared

PRECISION = 16
MAX_SOFTMAX_CLASSES = 16  # The softmax compares every pair of classes.
_LOGIT_BITS = 18
_MAX_LOGIT = (2 * SATURATION - 1) << (_LOGIT_BITS - 1)  # SATURATION less a half, with _LOGIT_BITS fractional bits.
_POWER_BITS = 28
# Most of the sigmoid's harmonics are small, so the dealt side needs more bits.
_HARMONIC_BITS = PRECISION - 2, PRECISION + 2
_RECIPROCAL = series.Series(np.reciprocal, 0.45, 13, period_bits=4, terms=36)


def relu(number: Fixed) -> tuple[Fixed, Callable[[Fixed], Fixed]]:
    """Compute the ReLU, and return its backward function, which keeps a gradient where the input was positive.

    Both are for magnitudes below 2^14.

    Cost: rounds=6, opened=14.625*n, dealt=40*n
    Cost of the backward function: rounds=3, opened=12*n, dealt=12*n
    """
    (argument,) = ring32.narrowed([number], PRECISION)
    is_positive = ~_below(argument, 1)

    def where_positive(words: Shared) -> Shared:
        (wide,) = ring32.widened(comparison.select(is_positive, words))
        return wide

    def backward(gradient: Fixed) -> Fixed:
        return Fixed(where_positive(_mantissas(gradient)), PRECISION, gradient.precision, gradient.exponent)

    return Fixed(where_positive(argument), PRECISION, number.precision), backward


def scaled(number: Fixed, factor: float) -> Fixed:
    """Multiply by a public factor, rounded to 17 significant bits. The result comes truncated and with its opening.

    The number must be below 2^13 in magnitude, and of at most 32 bits' precision.

    Cost: rounds=2, opened=8*n, dealt=8*n
    """
    mantissa, exponent = math.frexp(factor)
    integer_factor = round(math.ldexp(mantissa, PRECISION + 1))
    if number.scale > 2 * PRECISION:
        number.truncate_pending()
    product = Fixed(
        number.ring.linear(lambda share: share * integer_factor), number.scale + PRECISION, number.precision
    )
    (ring,) = ring32.widened(_mantissas(product))
    power = number.exponent + exponent - 1
    return Fixed(ring << max(0, power), PRECISION, number.precision, min(0, power))


def sigmoid(number: Fixed, weight: Fixed) -> Fixed:
    """Compute the sigmoid times a secret weight of 0 or 1, for magnitudes below half of LIMIT.

    Its bias is below 3e-6, and it is within 2e-4.

    Cost: rounds=5, opened=21.25*n, dealt=470*n
    """
    # A weight of 0 moves the logit far below the range, where the sigmoid vanishes.
    logits = (number + (weight - 1) * int(LIMIT)).at(MAX_PRECISION).ring
    edge = _MAX_LOGIT << (MAX_PRECISION - _LOGIT_BITS)
    dropped = MAX_PRECISION - 2
    clamped = ring32.clamp_coarsely(logits, (-edge, edge), dropped, np.int64, 64 - dropped)
    ring = series.evaluate(SERIES["sigmoid"][0], clamped, MAX_PRECISION, _HARMONIC_BITS)
    return Fixed(ring, sum(_HARMONIC_BITS), PRECISION)


def softmax(number: Fixed, weight: Fixed) -> Fixed:
    """Compute the softmax along the second of two axes, times each row's secret weight, for magnitudes below 4,000.

    The result is within 2e-4 of that weight. The shift need only be near the maximum. Here it is within a quarter of
    it, and a half more is taken off. Each exponential is then below 0.78, and their sum is above 0.47.
    For n rows of 4 classes:

    Cost: rounds=13, opened=171.75*n, dealt=1924.5*n
    """
    (logits,) = ring32.narrowed([number], _LOGIT_BITS)
    coarse_maximum = _row_maximum(ring32.leading_bits(logits, 16))
    maximum = coarse_maximum.linear(lambda share: share.astype(np.int32) << 16)
    half = Shared.public(logits.session, np.full((1, 1), 1 << (_LOGIT_BITS - 1), np.int32))
    shifted = ring32.clamp_coarsely(logits - maximum - half, (-_MAX_LOGIT, 0), 16, np.int32)

    exponentials = Fixed(series.evaluate(SERIES["exp"][0], shifted, _LOGIT_BITS), series.SERIES_SCALE, PRECISION)
    (powers,) = ring32.widened(*ring32.narrowed([exponentials], _POWER_BITS))
    total = powers.rearrange(lambda ring: ring.sum(1, keepdims=True))
    weight = weight.settled()
    weighted = Fixed(multiply(powers, weight.ring, ELEMENTWISE), _POWER_BITS + weight.scale, PRECISION)
    inverse_total = Fixed(series.evaluate(_RECIPROCAL, total, _POWER_BITS), series.SERIES_SCALE, PRECISION)
    return weighted * inverse_total


def _mantissas(number: Fixed) -> Shared:
    """Narrow the number to 32-bit words, leaving out its exponent."""
    (words,) = ring32.narrowed([Fixed(number.ring, number.scale, number.precision)], PRECISION)
    return words


def _below(words: Shared, threshold: int, dtype: type[np.signedinteger] = np.int32) -> Bit:
    bits = comparison.below(words, np.array([threshold]), 8 * words.share.itemsize, dtype)
    return bits.rearrange(lambda array: array[0])


def _row_maximum(keys: Shared) -> Shared:
    """Find the maximum in each row of what `ring32.leading_bits` gives, by comparing all pairs at once.

    Of equal keys the first wins, so exactly one key loses no comparison. Each key's number of losses is opened under a
    mask. For each value that it can then have, the dealer deals whether that stands for none, and that bit times the
    key's mask.
    """
    session = keys.session
    count = keys.shape[1]
    first, second = np.triu_indices(count, 1)
    gaps = keys.rearrange(lambda ring: ring[:, first]) - keys.rearrange(lambda ring: ring[:, second])

    # A key is the second of `place` pairs. It loses those in which the first is not below it.
    places = np.arange(count)
    signs = (first[:, None] == places).astype(np.int8) - (second[:, None] == places)
    net_losses = _below(gaps, 0, np.int8).value().linear(lambda share: share @ signs)
    (losses,) = open_masked(net_losses + Shared.public(session, places.astype(np.int8)))

    def winner_tables() -> Array:
        wins = (losses.mask % MAX_SOFTMAX_CLASSES)[..., None] == np.arange(MAX_SOFTMAX_CLASSES, dtype=np.int8)
        return np.stack([wins, wins * keys.share[..., None]])

    table = session.deal(winner_tables, (2, *keys.shape, MAX_SOFTMAX_CLASSES), np.int16)
    if session.is_dealer:
        return Shared(session, blank((len(keys.share), 1), np.int16))
    entries = (losses.masked % MAX_SOFTMAX_CLASSES)[None, ..., None]
    wins, winner_masks = np.take_along_axis(table, entries, -1)[..., 0]
    return Shared(session, (wins * keys.share - winner_masks).sum(1, np.int16, keepdims=True))
