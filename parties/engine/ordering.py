"""Comparison, selection, maximum and sorting of secret fixed-point numbers. None of them adds a rounding error."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from parties.engine import comparison
from parties.engine.arithmetic import open_masked
from parties.engine.comparison import Bit
from parties.engine.fixed import LIMIT_BITS, Fixed, concatenate
from parties.engine.ring import encode
from parties.engine.shared import Shared


def below(number: Fixed, thresholds: ArrayLike, limit_bits: int = LIMIT_BITS) -> Bit:
    """Test whether the number is below each public threshold. The thresholds run along a new first axis.

    That is right for magnitudes below 2^limit_bits.

    Cost: rounds=4, opened=(8+3.875*thresholds)*n, dealt=(22+20.5*thresholds)*n
    """
    number = number.settled()
    width = number.scale + limit_bits + 2
    return comparison.below(number.ring, encode(thresholds, number.scale), width)


def negative(number: Fixed) -> Bit:
    """Test whether each number is below zero.

    Cost: rounds=4, opened=11.875*n, dealt=42.5*n
    """
    return below(number, [0]).rearrange(lambda bits: bits[0, ...])


def as_number(bit: Bit, precision: int) -> Fixed:
    """Convert secret bits to the numbers 0 and 1, without a message."""
    return Fixed(bit.value(), 0, precision)


def select(bit: Bit, number: Fixed) -> Fixed:
    """Keep the number where the bit is set, and give 0 elsewhere.

    Cost: rounds=1, opened=8*n, dealt=8*n
    """
    return number.with_ring(comparison.select(bit, number.ring))


def clamp(number: Fixed, low: float, high: float, limit_bits: int = LIMIT_BITS) -> Fixed:
    """Replace each number, whose magnitude is below 2^limit_bits, by the nearest one from `low` to `high`.

    With a and b for being below each end, that is b (x - high) - a (x - low) + high.

    Cost: rounds=4, opened=15.75*n, dealt=79*n
    """
    number = number.settled()
    is_below = below(number, [low, high], limit_bits)
    ends = encode([low, high], number.scale)
    selected = comparison.select(is_below, number.ring)
    selected_ends = is_below.value().linear(lambda share: (share.T * ends).T)
    distances = selected - selected_ends
    from_high = number.with_ring(distances.linear(lambda share: np.subtract(share[1], share[0])))
    return from_high + high


def maximum(number: Fixed) -> tuple[Fixed, Callable[[Fixed], Fixed]]:
    """Find the maximum along the last axis, by a tournament. The axis is kept, with length 1.

    Also return the backward function, which moves a value to where the maximum was and puts zeros elsewhere.
    For n rows of m numbers, with levels = ceil(log2(m)):

    Cost: rounds=4*levels, opened=11.875*(m-1)*n, dealt=50.5*(m-1)*n
    Cost of the backward function: rounds=levels, opened=8*(m-1)*n, dealt=8*(m-1)*n
    """
    number = number.settled()
    levels = []
    while number.shape[-1] > 1:
        half = number.shape[-1] // 2
        first = _columns(number, slice(half))
        second = _columns(number, slice(half, 2 * half))
        unpaired = _columns(number, slice(2 * half, None))
        gap = first - second
        second_wins = negative(gap)
        levels.append((half, second_wins))
        number = concatenate([first - select(second_wins, gap), unpaired], -1)

    def move_to_maximum(value: Fixed) -> Fixed:
        for half, second_wins in reversed(levels):
            winners = _columns(value, slice(half))
            unpaired = _columns(value, slice(half, None))
            to_second = select(second_wins, winners)
            value = concatenate([winners - to_second, to_second, unpaired], -1)
        return value

    return number, move_to_maximum


def sort_by_first(rows: Fixed) -> Fixed:
    """Sort obliviously along the last axis, so that rows[0] ascends.

    This is the odd-even merge sort of Batcher, "Sorting Networks and Their Applications" (AFIPS Spring Joint Computer
    Conference 1968). For m = 2^k items it has k (k + 1) / 2 `stages`, with (k^2 - k + 4) m / 4 - 1 `comparators` in
    all. For n lists whose items have that many `fields`:

    Cost: rounds=4*stages, opened=(3.875+8*fields)*comparators*n, dealt=(42.5+8*fields)*comparators*n
    """
    rows = rows.settled()
    count = rows.shape[-1]
    places = np.arange(count)
    for level in range((count - 1).bit_length()):
        run = 1 << level  # Sorted runs of this length are merged in pairs.
        for step in range(level + 1):
            distance = run >> step
            partners = places + distance
            offsets = places - distance % run
            is_lower = (offsets >= 0) & (offsets // distance % 2 == 0)
            is_same_merge = places // (2 * run) == partners // (2 * run)
            lower = places[is_lower & (partners < count) & is_same_merge]
            if len(lower):
                rows = _compare_and_swap(rows, lower, lower + distance)
    return rows


def _compare_and_swap(rows: Fixed, lower: np.ndarray, upper: np.ndarray) -> Fixed:
    gap = _columns(rows, upper) - _columns(rows, lower)
    open_masked(gap.ring)
    is_out_of_order = negative(gap.rearrange(lambda ring: ring[0]))
    moved = select(is_out_of_order, gap).ring.share
    share = rows.ring.share.copy()
    share[..., lower] += moved
    share[..., upper] -= moved
    return rows.with_ring(Shared(rows.ring.session, share))


def _columns(number: Fixed, index: slice | np.ndarray) -> Fixed:
    return number.rearrange(lambda ring: ring[..., index])
