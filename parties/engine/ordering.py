"""Functions of fixed-point numbers that rest on comparison alone, and so add no error."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from parties.engine import comparison
from parties.engine.arithmetic import multiply, open_masked
from parties.engine.comparison import Bit
from parties.engine.fixed import LIMIT_BITS, Fixed, concatenate
from parties.engine.ring import ELEMENTWISE, encode


def below(number: Fixed, thresholds: ArrayLike) -> Bit:
    """Whether the number is below each of the thresholds, along a new first axis."""
    number = number.settled()
    return comparison.below(number.ring, encode(thresholds, number.scale), number.scale + LIMIT_BITS + 2)


def negative(number: Fixed) -> Bit:
    return below(number, [0]).rearrange(lambda bits: bits[0, ...])


def as_number(bit: Bit, precision: int) -> Fixed:
    return Fixed(bit.value(), 0, precision)


def select(bit: Bit, number: Fixed) -> Fixed:
    """The number where the bit is set, and 0 elsewhere."""
    return number.holding(comparison.select(bit, number.ring))


def clamp(number: Fixed, low: float, high: float) -> Fixed:
    """The nearest number from `low` to `high`."""
    number = number.settled()
    under, ends = below(number, [low, high]), encode([low, high], number.scale)
    moves = comparison.select(under, number.ring) - under.value().linear(lambda share: (share.T * ends).T)
    inside = number.holding(moves.linear(lambda share: np.subtract(share[1], share[0])))
    return inside + high


def maximum(number: Fixed) -> tuple[Fixed, Callable[[Fixed], Fixed]]:
    """The largest along the last axis, which is kept with length 1. And what moves a value to where that one was."""
    number, bouts = number.settled(), []
    while (count := number.shape[-1]) > 1:
        half = count // 2
        first, second = _columns(number, slice(half)), _columns(number, slice(half, 2 * half))
        bouts.append((half, negative(gap := first - second)))
        number = concatenate([first - select(bouts[-1][1], gap), _columns(number, slice(2 * half, None))], -1)

    def placed(value: Fixed) -> Fixed:
        for half, second_won in reversed(bouts):
            second = select(second_won, both := _columns(value, slice(half)))
            value = concatenate([both - second, second, _columns(value, slice(half, None))], -1)
        return value

    return number, placed


def largest_ratio(rows: Fixed) -> Fixed:
    """The item along the last axis that has the largest rows[0] / rows[1], found without dividing.

    rows[1] must be positive, and a word of it times one of rows[0] must be below 2^62.
    """
    rows = rows.settled()
    while (count := rows.shape[-1]) > 1:
        half = count // 2
        open_masked(rows.ring)
        first, second = _columns(rows, slice(half)), _columns(rows, slice(half, 2 * half))
        crossed = multiply(
            first.ring.rearrange(lambda ring: ring[:2]), second.ring.rearrange(lambda ring: ring[1::-1]), ELEMENTWISE
        )
        second_wins = comparison.below(crossed.linear(lambda share: share[0] - share[1]), np.zeros(1, np.int64), 64)
        rows = concatenate([first - select(second_wins, first - second), _columns(rows, slice(2 * half, None))], -1)
    return rows.rearrange(lambda ring: ring[..., 0])


def sort_by_first(rows: Fixed) -> Fixed:
    """Reorder along the last axis so that rows[0] ascends, by Batcher's odd-even merge network.

    For n items it takes about log2(n)^2 / 2 stages of up to n / 2 comparisons each.
    """
    rows = rows.settled()
    count = rows.shape[-1]
    places = np.arange(count)
    for level in range((count - 1).bit_length()):
        run = 1 << level
        for distance in (run >> step for step in range(level + 1)):
            partners = places + distance
            starts = places - distance % run
            same_merge = places // (2 * run) == partners // (2 * run)
            lower = places[(starts >= 0) & (starts // distance % 2 == 0) & (partners < count) & same_merge]
            if len(lower):
                rows = _exchange(rows, lower, lower + distance)
    return rows


def _exchange(rows: Fixed, lower: np.ndarray, upper: np.ndarray) -> Fixed:
    gap = _columns(rows, upper) - _columns(rows, lower)
    moved = select(negative(gap.rearrange(lambda ring: ring[0])), gap).ring.share
    share = rows.ring.share.copy()
    share[..., lower] += moved
    share[..., upper] -= moved
    return rows.linear(lambda _: share)


def _columns(number: Fixed, index: slice | np.ndarray) -> Fixed:
    return number.rearrange(lambda ring: ring[..., index])
