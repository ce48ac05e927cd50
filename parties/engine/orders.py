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
