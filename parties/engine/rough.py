"""A tanh for the steps of training, where it is most of the work: within 0.002 for magnitudes below 4,000.

Beyond that it is some value from -1 to 1. One opening of 32 bits serves a comparison of the higher bits alone, and a
short series in 32-bit words whose waves come from a table.
"""

import functools

import numpy as np

from parties.engine import comparison, series
from parties.engine.arithmetic import truncate
from parties.engine.fixed import Fixed
from parties.engine.ring import Array, blank
from parties.engine.shared import Opening, Shared

SCALE = 12
_EDGE = 4
_SERIES = series.Series(np.tanh, -_EDGE, _EDGE, 4, 6, odd=True)
_WORD_BITS, _TABLE_BITS, _COMPARED_BITS = 16, 10, 3  # The fractional bits that each keeps.
_WAVE_BITS = 14
_BLOCK = 1 << 13


def tanh(number: Fixed) -> Fixed:
    if number.scale - number.exponent > 32 + _WORD_BITS:  # Too few of its bits would be left.
        number = number.settled()
    session, shape, drop = number.ring.session, number.shape, number.scale - number.exponent - _WORD_BITS
    known = mask = session.mask((number.ring.share.size,), np.int32)
    if not session.is_dealer:
        words = number.ring.share >> drop if drop > 0 else number.ring.share << -drop
        (known,) = session.open("rough", [words.astype(np.int32, order="C").reshape(-1) + mask])
    high = (known >> (_WORD_BITS - _COMPARED_BITS)).astype(np.int64)
    compared = Shared(session, blank(high.shape), Opening(high, high, 16))  # Each node reads only its own side.
    under = comparison.below(compared, np.array([-_EDGE, _EDGE]) << _COMPARED_BITS, 16)
    table, sums = _table(session.is_dealer), np.zeros(len(known), np.int32)
    places = (known >> (_WORD_BITS - _TABLE_BITS)) & (len(table) - 1)
    for start in range(0, len(places), _BLOCK):
        terms = table.take(places[start : start + _BLOCK], 0)
        dealt = session.deal(terms.view, terms.shape, np.int32)
        if not session.is_dealer:
            np.einsum("nk,nk->n", terms, dealt, out=sums[start : start + _BLOCK])
    (smooth,) = truncate((Shared(session, sums.astype(np.int64) << 32), 32 + 2 * _WAVE_BITS - SCALE))
    # With a and b for being under each edge, the result is b (smooth - 1) - a (smooth + 1) + 1.
    ends = comparison.select(under, smooth).linear(lambda share: share[1] - share[0])
    ends = ends - under.value().linear(lambda share: (share[0] + share[1]) << SCALE)
    return Fixed(ends.rearrange(lambda ring: ring.reshape(shape)), SCALE, max(SCALE, number.precision)) + 1


@functools.cache
def _table(is_dealer: bool) -> Array:
    """For each place in the period, the terms that `series.evaluate` would work out. The constant one is 0."""
    count = 1 << (_SERIES.period_bits + _TABLE_BITS)
    cosines, sines = series.waves(np.arange(count) / count, _SERIES)
    if is_dealer:
        _, _, weights = _SERIES.coefficients
        cosines, sines = -weights * sines, weights * cosines
    return np.ascontiguousarray(np.rint(np.concatenate([cosines, sines]).T * 2**_WAVE_BITS), np.int32)
