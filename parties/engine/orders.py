"""Permutations in the clear. An order lists, for each place, the row that goes there."""

import numpy as np

from parties.engine.ring import Ring


def remainder_of(wanted: Ring, orders: list[Ring]) -> Ring:
    """Find the permutation that must follow these in turn to give the one that is wanted."""
    for order in orders:
        wanted = inverse(order)[wanted]
    return wanted


def inverse(order: Ring) -> Ring:
    """Invert a permutation."""
    places = np.zeros(len(order), np.int64)
    places[order] = np.arange(len(order))
    return places


def completed(places: Ring, size: int) -> Ring:
    """Make a permutation of that size which starts with `places`. Rows that are left over fill the gaps, marked -1."""
    order = np.pad(places, (0, size - len(places)), constant_values=-1)
    is_gap = order < 0
    left_over = np.flatnonzero(np.bincount(order[~is_gap], minlength=size) == 0)
    order[is_gap] = left_over[: np.count_nonzero(is_gap)]
    return order
