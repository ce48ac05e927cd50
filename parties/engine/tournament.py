"""Finds the largest of many secret ratios in few rounds, by a tournament in which each group compares all its pairs.

Ratios are compared by cross-multiplying, which is exact. Of equal ones the first wins, so in each group exactly one
item wins all its comparisons. Early groups are small, since they make most of the comparisons.
"""

import functools
from collections.abc import Sequence

import numpy as np

from parties.engine import comparison
from parties.engine.arithmetic import multiply, open_masked
from parties.engine.bilinear import Bilinear
from parties.engine.bits import all_of
from parties.engine.comparison import Bit
from parties.engine.ring import Array, Ring, ceil_div
from parties.engine.shared import Shared, concatenate

_FIRST_GROUP = 4
_LATER_GROUP = 10
_LARGEST_FINAL = 40


def largest_ratio(fields: Sequence[Shared]) -> tuple[Shared, Shared]:
    """Find the largest fields[0] / fields[1] in each line of some matrices, which have at least two columns.

    Give its flag among the items of each line, and its fields along a new first axis. Both come with their opening.

    The denominators must be positive, and a numerator times a denominator must be below 2^62 in magnitude. Each stage
    takes 6 rounds, or 7 if its groups pass 10 items. For n lines of 8 items, with two fields that have no opening:

    Cost: rounds=7, opened=(128+28*13+8*2.125+64+16)*n, dealt=(28*(8+32+17.75)+8*24+128)*n
    """
    lines, count = fields[0].shape
    open_masked(*fields)
    items = concatenate(fields, 0).rearrange(lambda ring: ring.reshape(-1, lines, count))
    flags = None
    entrants = 1  # How many of the first items each remaining one stands for.
    while flags is None or entrants < count:
        size = items.shape[2]
        if size > _LARGEST_FINAL:
            size = _FIRST_GROUP if flags is None else _LATER_GROUP
        groups = items.rearrange(functools.partial(_in_groups, size=size))
        wins = _wins_group(groups)
        items = comparison.select(wins, groups).linear(lambda share: share.sum(-1))
        by_item = wins.rearrange(functools.partial(_by_item, places=np.arange(count) // entrants))
        flags = by_item.value() if flags is None else comparison.select(by_item, flags)
        open_masked(items, flags)
        entrants *= size
    return flags, items.rearrange(lambda ring: ring[..., 0])


def _in_groups(items: Ring, size: int) -> Ring:
    """Cut the last axis into groups. Copies of the last item fill the last group, and lose to it."""
    count = items.shape[-1]
    places = np.minimum(np.arange(ceil_div(count, size) * size), count - 1)
    return items[..., places.reshape(-1, size)]


def _by_item(by_group: Ring, places: Ring) -> Ring:
    return by_group.reshape(len(by_group), -1)[:, places]


def _wins_group(groups: Shared) -> Bit:
    """Flag the item of each group that has the largest ratio."""
    session = groups.session
    size = groups.shape[-1]
    first, second = np.triu_indices(size, 1)

    def crossed(numerators: Ring, denominators: Ring) -> Ring:
        return numerators[..., first] * denominators[..., second] - numerators[..., second] * denominators[..., first]

    by_pair = Bilinear(crossed, lambda shape, _: (*shape[:-1], len(first)))
    leads = multiply(groups.rearrange(lambda ring: ring[0]), groups.rearrange(lambda ring: ring[1]), by_pair)
    packed = comparison.below_as_xor_shares(leads, np.zeros(1, np.int64), 64)
    second_wins: Array = np.unpackbits(packed, count=leads.share.size).reshape(leads.shape)

    results = np.empty((*groups.shape[1:], size - 1), np.uint8)  # By item, and then by each of the others.
    results[..., second, first] = second_wins
    results[..., first, second - 1] = second_wins ^ session.is_leader
    return comparison.from_xor_shares(session, np.packbits(all_of(session, results)), groups.shape[1:], np.int64)
