"""An approximate tanh and its derivative for training steps, where they are most of the work.

For magnitudes below 4,000 they are within 0.003 and 0.007. Beyond that they are those of some other argument.

This is our own variant of `engine.series`. The argument is clamped in 16-bit words, whose wrapping is the period of a
short Fourier series. The harmonics come from tables, and the same dealt terms serve both functions. Only the results
are widened to the ring of 64 bits.
"""

import functools
import operator
from collections.abc import Callable

import numpy as np

from parties.engine import ring32, series
from parties.engine.arithmetic import open_masked
from parties.engine.fixed import Fixed
from parties.engine.ring import Array, Ring
from parties.engine.session import Session
from parties.engine.shared import Shared
from parties.engine.widening import lifted, times_narrow

_MAX_ARGUMENT = 4
_SERIES = series.Series(np.tanh, -_MAX_ARGUMENT, _MAX_ARGUMENT, period_bits=4, terms=6, odd=True)

# Numbers of fractional bits. A product of a public harmonic and a dealt one has 16 more than a result.
_ARGUMENT_BITS = 12
_TABLE_INDEX_BITS = 10
_COMPARED_BITS = 3
_RESULT_BITS = 13
_PUBLIC_HARMONIC_BITS = 14
_DEALT_HARMONIC_BITS = 15

_BLOCK = 1 << 13


def tanh(number: Fixed) -> tuple[Fixed, Callable[[Fixed], Fixed]]:
    """Compute the tanh, and return its backward function, which multiplies a gradient by the derivative.

    That gradient may have at most 27 fractional bits.

    Cost: rounds=5, opened=12.25*n, dealt=85.5*n
    Cost of the backward function: rounds=1, opened=8*n, dealt=32*n
    """
    session = number.ring.session
    # A convolution leaves its channels last in memory, so flattening in that order needs no copy.
    channel = min(1, len(number.shape) - 1)
    shape = np.moveaxis(number.ring.share, channel, -1).shape

    def flatten(ring: Ring) -> Ring:
        return np.moveaxis(ring, channel, -1).reshape(-1)

    def unflatten(ring: Ring) -> Ring:
        return np.moveaxis(ring.reshape(shape), -1, channel)

    (argument,) = ring32.narrowed([number.rearrange(flatten)], _ARGUMENT_BITS)
    edge = _MAX_ARGUMENT << _ARGUMENT_BITS
    clamped = ring32.clamp_coarsely(argument, (-edge, edge), _ARGUMENT_BITS - _COMPARED_BITS, np.int16)
    (opening,) = open_masked(clamped)
    sums = _evaluate_series(session, opening.mask if session.is_dealer else opening.masked)
    results = Shared(session, ring32.round_share(sums, 16, np.int16))
    open_masked(results)
    values, derivatives = (results.rearrange(operator.itemgetter(place)) for place in range(2))

    def backward(gradient: Fixed) -> Fixed:
        open_masked(gradient.truncate_pending().ring)
        product = times_narrow(derivatives, gradient.ring.rearrange(flatten)).rearrange(unflatten)
        return Fixed(product, gradient.scale + _RESULT_BITS, gradient.precision, gradient.exponent)

    return Fixed(lifted(values).rearrange(unflatten), _RESULT_BITS, max(_RESULT_BITS, number.precision)), backward


def _evaluate_series(session: Session, known: Array) -> Array:
    """Compute 32-bit shares of the series and of its derivative, from this node's side of the opened argument."""
    table = _harmonics_table(session.is_dealer)
    sums = np.zeros((2, len(known)), np.int32)
    places = known.view(np.uint16) >> (_ARGUMENT_BITS - _TABLE_INDEX_BITS)
    for start in range(0, len(places), _BLOCK):
        block = slice(start, start + _BLOCK)
        terms = table.take(places[block], 0)
        dealt = session.deal(terms[:, 0].view, terms[:, 0].shape, np.int32)
        if not session.is_dealer:
            sums[:, block] = np.einsum("nfk,nk->fn", terms, dealt)
    return sums


@functools.cache
def _harmonics_table(is_dealer: bool) -> Array:
    """Tabulate the terms of `series.evaluate` by place in the period and by function. The constant term is 0."""
    count = 1 << (_SERIES.period_bits + _TABLE_INDEX_BITS)
    cosines, sines = series.harmonics(np.arange(count) / count, _SERIES.terms, _SERIES.odd)
    if is_dealer:
        _, _, sine_weights = _SERIES.coefficients
        weights = sine_weights * 2**_DEALT_HARMONIC_BITS
        functions = [(-weights * sines, weights * cosines)]
    else:
        cosines = cosines * 2**_PUBLIC_HARMONIC_BITS
        sines = sines * 2**_PUBLIC_HARMONIC_BITS
        frequencies = np.arange(1, 2 * _SERIES.terms, 2)[:, None] * (2 * np.pi / 2**_SERIES.period_bits)
        functions = [(cosines, sines), (-frequencies * sines, frequencies * cosines)]
    table = np.stack([np.concatenate(terms).T for terms in functions], 1)
    return np.ascontiguousarray(np.rint(table), np.int32)
