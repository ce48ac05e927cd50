"""What each row adds to the exact sums behind a variance or a correlation. `table.moments` says why they have limbs."""

import itertools

import numpy as np

from mpc_service.contract.plan.outputs import EXACT_PRECISION
from mpc_service.contract.stats.tables import Tabulation
from parties.learning.local import measures
from parties.learning.local.either import Block, Either, Terms, cat

HIGH_BITS = 20
LOW_BITS = 19  # With these, the centred sums of products over `limits.ROWS` rows fit the ring.


def limb_pairs(table: Tabulation) -> list[tuple[int, int]]:
    """List the pairs of limbs whose products are summed."""
    return list(itertools.combinations_with_replacement(range(2 * len(table.variables)), 2))


def limb_terms(table: Tabulation, block: Block) -> Terms:
    """Give each row's 1, the limbs of its numbers, and the product of each pair of those."""
    places = [measures.place(variable, block, EXACT_PRECISION, from_zero=False) for variable in table.variables]
    limbs = in_limbs(cat(places))
    left, right = np.array(limb_pairs(table)).T
    return Terms(measures.line_of(table, block), cat([block.weight, limbs, limbs[:, left] * limbs[:, right]]))


def in_limbs(places: Either) -> Either:
    """Split columns of numbers into whole numbers: a column with the high limb of each, and then with the low one."""
    high = places.words(HIGH_BITS)
    return cat([high, places.words(HIGH_BITS + LOW_BITS) - high * 2**LOW_BITS]).masked()
