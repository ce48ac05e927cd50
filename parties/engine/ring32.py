"""Shares in the ring of 32 bits, which halve what a training step sends. These conversions are our own.

Each party rounds its own share, so nothing is sent to narrow a number. The error is at most half a unit for each party
and, but for exact ties, unbiased. A mask is as wide as the word that it hides, so hiding is perfect for any value.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from parties.engine import comparison, fixed
from parties.engine.arithmetic import open_masked, product_term
from parties.engine.bilinear import MATMUL
from parties.engine.comparison import Bit
from parties.engine.fixed import Fixed
from parties.engine.ring import Array, blank, encode
from parties.engine.shared import Opening, Shared
from parties.engine.widening import widened


def round_share(share: Array, dropped: int, dtype: type[np.signedinteger]) -> Array:
    """Round off a share's lowest `dropped` bits, and keep what fits `dtype`. A negative number of bits shifts left."""
    if dropped <= 0:
        return np.asarray(share << -dropped).astype(dtype, order="C", copy=False)
    rounded = np.asarray(share + (1 << (dropped - 1)))
    rounded >>= dropped
    return rounded.astype(dtype, order="C")


def narrowed(numbers: Sequence[Fixed], scale: int) -> list[Shared]:
    """Convert numbers to 32-bit words with `scale` fractional bits.

    That is local, unless a number's word has fewer than 32 bits above those that are dropped. It is then truncated
    first.

    Cost: rounds=truncated, opened=8*n*truncated, dealt=16*n*truncated
    """
    too_fine = [number for number in numbers if number.scale - number.exponent > 32 + scale]
    settled = dict(zip(too_fine, fixed.settle(too_fine), strict=True))
    return [_narrow_locally(settled.get(number, number), scale) for number in numbers]


def _narrow_locally(number: Fixed, scale: int) -> Shared:
    if number.ring.session.is_dealer:
        return Shared(number.ring.session, blank(number.shape, np.int32))
    dropped = number.scale - number.exponent - scale
    return number.ring.linear(lambda share: round_share(share, dropped, np.int32))


def narrow_matmul(left: Fixed, right: Fixed, precision: int) -> Fixed:
    """Multiply matrices, and give the result in 32-bit words with that precision. It serves only for `narrowed`.

    The dealer rounds its term as a party does, and so deals half as much. If the product would have more than 32 bits
    below that precision, the left factor is truncated by the excess. With n elements in the result:

    Cost: rounds=1, opened=8*(n_left+n_right), dealt=4*n
    """
    scale = sum(min(number.scale, number.precision) - number.exponent for number in (left, right))
    if (excess := scale - 32 - precision) > 0:
        left = replace(left, precision=min(left.scale, left.precision) - excess)
        scale -= excess
    session = left.ring.session
    term = product_term(left.truncate_pending().ring, right.truncate_pending().ring, MATMUL)
    words = round_share(term, scale - precision, np.int32)
    dealt = session.deal(words.view, words.shape, np.int32)
    share = blank(words.shape, np.int32) if session.is_dealer else words + dealt
    return Fixed(Shared(session, share), precision, precision)


def leading_bits(words: Shared, dropped: int, dtype: type[np.signedinteger] = np.int16) -> Shared:
    """Open words under a mask, and keep them from bit `dropped` up, rounded either way.

    The result is no additive sharing, and serves only to be compared. For 32-bit words:

    Cost: rounds=1, opened=4*n
    """
    (opening,) = open_masked(words)
    known = opening.mask if words.session.is_dealer else opening.masked
    high = (known >> dropped).astype(dtype)
    return Shared(words.session, high, Opening(high, high))  # Each node reads only its own side.


def clamp_coarsely(words: Shared, ends: tuple[int, int], dropped: int, dtype: type, width: int = 16) -> Shared:
    """Clamp words to within 2^dropped of the range between two multiples of that, and convert them to `dtype`.

    Only leading bits are compared, so a word must be less than 2^(width - 1 + dropped) from either end.
    For 32-bit words and results, and width=16:

    Cost: rounds=3, opened=6.25*n, dealt=29.5*n
    """
    is_below = comparison.below(leading_bits(words, dropped, np.int32), np.array(ends) >> dropped, width, dtype)
    return _clamp_by_bits(words.rearrange(lambda ring: ring.astype(dtype)), ends, is_below)


def confined(number: Fixed, low: float, high: float, precision: int, gate: Bit | None = None) -> tuple[Fixed, Bit]:
    """Clamp a number so that the result lies from `low` to `high` whatever the ring holds, even after an overflow.

    It equals `ordering.clamp` for magnitudes below 2^(31 - precision). The number counts as 0 where the `gate` is not
    set. The bit that is also returned says whether it was at least `low`.

    A word that wraps between the two comparisons comes out 2^31 away from the range, so the top bit is dropped. The
    result's last bit is therefore 0.

    Cost: rounds=6, opened=(17.25+two/8)*n, dealt=(56-4*two)*n
    Cost with a gate: rounds=7, opened=(21.25+two/8)*n, dealt=(60-4*two)*n
    """
    (words,) = narrowed([number], precision - 1)
    if gate:
        words = comparison.select(gate, words)
    ends = encode([low, high], precision - 1)
    is_below = comparison.below(words, ends, 32, np.int32)
    (ring,) = widened(_clamp_by_bits(words, ends, is_below) << 1)
    return Fixed(ring, precision, precision), ~is_below.rearrange(lambda bits: bits[0])


def _clamp_by_bits(words: Shared, ends: ArrayLike, is_below: Bit) -> Shared:
    """With a and b for being below each end, compute b (x - high) - a (x - low) + high."""
    edges = np.array(ends, words.share.dtype).reshape(2, *[1] * len(words.shape))
    distances = comparison.select(is_below, words).share
    if words.session.is_dealer:
        return Shared(words.session, distances[0])
    distances -= is_below.value().share * edges
    share = distances[1] - distances[0]
    if words.session.is_leader:
        share += edges[1]
    return Shared(words.session, share)


def settle(numbers: Sequence[Fixed]) -> list[Fixed]:
    """Rescale numbers as `fixed.settle` does, by local rounding, and give them their openings.

    They must have one precision, and magnitudes below 2^(30 - precision). With n elements in total:

    Cost: rounds=2, opened=(8+two/8)*n, dealt=(8-4*two)*n
    """
    precision = numbers[0].precision
    return [Fixed(ring, precision, precision) for ring in widened(*narrowed(numbers, precision))]


def rounded_sum(terms: Sequence[Fixed], precision: int) -> Fixed:
    """Round each term to `precision` as `settle` does, and add them up. The range of `settle` applies to the sum.

    The shares are first re-randomised with keys that the dealer lacks. How they round then follows from nothing that it
    knows, so a sum that has had its noise tells no more than the noisy value does. With n elements in the sum:

    Cost: rounds=2, opened=(8+two/8)*n, dealt=(8-4*two)*n
    """
    session = terms[0].ring.session
    if not session.is_dealer:
        terms = [term.linear(lambda share: share + session.zero(share.shape)) for term in terms]
    first, *rest = narrowed(terms, precision)
    (ring,) = widened(sum(rest, first))
    return Fixed(ring, precision, precision)
