"""Integer noise. No value is ever made by rounding a float, whose gaps would show what the noise was added to."""

import decimal
import functools
import itertools
from fractions import Fraction
from random import Random
from typing import NamedTuple

import numpy as np

from parties.engine.randomness import Stream
from parties.engine.ring import Array, Ring

_TAIL = 12  # Deviations. The mass beyond is 4e-33.
_SLOT_BITS = 16
_COIN_BITS = 64 - _SLOT_BITS
_DOUBT = 2.0**-40  # A float decides a coin only by more than this, which is far above its error.
_BATCH = 1 << 14


class _Staircase(NamedTuple):
    """Blocks of 2^`bits` integers. Each has a number of slots that is at least `height` times the density in it."""

    bits: int
    height: int
    starts: Ring  # By slot.
    slots: Array  # By slot, how many its block has. A spare slot has infinitely many, and is always refused.


def discrete_gaussian(stream: Stream, sigma: int, count: int) -> Ring:
    """With chances in proportion to exp(-x^2 / 2 sigma^2), by rejection from a staircase above that curve."""
    stairs, parts = _staircase(sigma), []
    while count > 0:
        words, offsets = stream.draw((2, min(_BATCH, count + count // 16 + 8)))
        slots = words & ((1 << _SLOT_BITS) - 1)
        values = stairs.starts.take(slots) + (offsets & ((1 << stairs.bits) - 1))
        coins = (words.view(np.uint64) >> np.uint64(_SLOT_BITS)).view(np.int64)
        room = np.exp(np.square(values / sigma) * -0.5) * stairs.height / stairs.slots.take(slots)
        room -= coins * 2.0**-_COIN_BITS
        is_kept = room > 0
        for place in np.flatnonzero(np.abs(room) < _DOUBT):
            coin = int(coins[place]) << 256 | int.from_bytes(stream.draw((4,)).tobytes())
            with decimal.localcontext(prec=100):
                density = (decimal.Decimal(-(int(values[place]) ** 2)) / (2 * sigma**2)).exp()
                chance = density * stairs.height / decimal.Decimal(stairs.slots[slots[place]])
                is_kept[place] = coin < chance * 2 ** (_COIN_BITS + 256)
        parts.append(values[is_kept][:count])
        count -= len(parts[-1])
    return np.concatenate(parts)


def laplace_part(random: Random, scale: int, part: Fraction, count: int) -> Ring:
    """Draws whose parts add up to 1 add up to discrete Laplace noise, with chances in proportion to exp(-|x| / scale).

    That noise is the difference of two geometric numbers, and a part of a geometric number is negative binomial.
    """
    draws = np.array([_thinned(random, _geometric(random, scale), part) for _ in range(2 * count)], np.int64)
    return draws[:count] - draws[count:]


@functools.lru_cache(maxsize=8)
def _staircase(sigma: int) -> _Staircase:
    bits = max(0, sigma.bit_length() - 6)
    reach = (_TAIL * sigma >> bits) + 1
    blocks = np.arange(-reach, reach)
    tops = np.exp(-0.5 * (np.maximum(blocks, -1 - blocks) * 2.0**bits / sigma) ** 2)
    height = int(((1 << _SLOT_BITS) - 2 * len(blocks)) / tops.sum())
    slots = (height * tops * (1 + _DOUBT)).astype(np.int64) + 1
    spare = (0, (1 << _SLOT_BITS) - int(slots.sum()))
    by_slot = np.pad(slots.repeat(slots).astype(float), spare, constant_values=np.inf)
    return _Staircase(bits, height, np.pad((blocks << bits).repeat(slots), spare), by_slot)


def _exp_coin(random: Random, over: int, under: int) -> bool:
    """True with the chance exp(-over / under), for a fraction up to 1. From Canonne, Kamath and Steinke (2020)."""
    return next(turn for turn in itertools.count(1) if random.randrange(under * turn) >= over) % 2 == 1


def _geometric(random: Random, scale: int) -> int:
    while not _exp_coin(random, value := random.randrange(scale), scale):
        pass
    while _exp_coin(random, 1, 1):
        value += scale
    return value


def _thinned(random: Random, whole: int, part: Fraction) -> int:
    """A geometric number is a Poisson sum of jumps, which given the sum are a random permutation's cycles."""
    kept = 0
    while whole:
        cycle = 1 + random.randrange(whole)
        kept += cycle * (random.randrange(part.denominator) < part.numerator)
        whole -= cycle
    return kept
