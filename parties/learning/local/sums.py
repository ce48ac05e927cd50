"""An owner's exact sums of a measure over its own rows. `table.sums` adds those of the rows on shares."""

from collections.abc import Callable, Iterator

import numpy as np

from mpc_service.contract.plan.layout import Part
from mpc_service.contract.plan.plan import Plan
from parties.engine.ring import Ring
from parties.learning.inputs import Floats, OwnRows
from parties.learning.local.blocks import chunks, own_block
from parties.learning.local.either import Block, Terms, clear
from parties.workers import map_in_clear

Measure = Callable[[Block], Terms]


def own_sums(
    plan: Plan, own: OwnRows | None, part: Part, measure: Measure, shape: tuple[int, int], precision: int
) -> Ring:
    """Sum a measure over an owner's rows of a part, into a table of words of that shape.

    Terms are rounded row by row and added exactly, so that no row affects what another adds.
    """

    def of_block(item: tuple[Block, Floats]) -> Ring:
        block, weights = item
        lines, terms = map(np.asarray, measure(block))
        rounded = (np.rint(terms * 2.0**precision) * weights[:, None]).astype(np.int64)
        return np.asarray(np.einsum("rl,rc->lc", lines.astype(np.int64), rounded))

    return sum(map_in_clear(of_block, clear_blocks(plan, own, part, sum(shape))), np.zeros(shape, np.int64))


def clear_blocks(plan: Plan, own: OwnRows | None, part: Part, more_columns: int) -> Iterator[tuple[Block, Floats]]:
    """Yield an owner's rows with their weights, in blocks that leave room for `more_columns`."""
    if not own:
        return
    for index in chunks(max(plan.rows.values()), plan.design.width + more_columns):
        weights = own.weights(part, index)
        if len(weights):
            values, present = own_block(plan.design, own, part, index)
            yield Block(clear(values), clear(present)), weights
