"""The statistics that need the pooled rows in order: quantiles, and survival curves over exact times."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.job.design import SPAN, TICK_BITS
from mpc_service.contract.plan.outputs import EXACT_PRECISION
from mpc_service.contract.stats.tables import Tabulation
from parties.learning.local import measures
from parties.learning.local.blocks import column_blocks
from parties.learning.local.either import Block
from parties.learning.table.pooling import pooled_blocks
from parties.learning.table.sums import Sums
from parties.learning.table.survival import SurvivalTimes, combined_key
from parties.tensor import Order, Runs, SecretBuffer, SecretTensor, gaps_reach, linear, padded, running_sums

_PLACE_BITS = EXACT_PRECISION + 2


class SortedColumn(NamedTuple):
    """A number's places in its range, in rising order within each line of a table. Rows in no line come last."""

    table: Tabulation
    order: Order
    places: SecretTensor


def sorted_column(sums: Sums, table: Tabulation, earlier: SortedColumn | None) -> SortedColumn:
    """Sort the column of a table of quantiles.

    If the `earlier` table had the same column and no groups, its order is reused and only the lines are sorted.
    """

    def of_block(block: Block) -> list[SecretTensor]:
        later_lines = measures.line_of(table, block).at(0) @ (table.lines - np.arange(table.lines))[:, None]
        places = measures.place(table.variables[0], block, EXACT_PRECISION, from_zero=False)
        return [later_lines.neg() + table.lines, places.at(EXACT_PRECISION)]  # A row that is in no line comes last.

    lines, places = _of_all_rows(sums, of_block)
    if table.by and earlier and not earlier.table.by and earlier.table.variables == table.variables:
        order = Order((earlier.order.sorted(lines)[:, 0], table.lines.bit_length()))
        return SortedColumn(table, order, order.sorted(earlier.places))
    words = (places[:, 0] + 2).words(EXACT_PRECISION)
    order = Order((lines[:, 0], table.lines.bit_length()), (words, _PLACE_BITS))
    return SortedColumn(table, order, order.sorted(places))


def order_statistics(column: SortedColumn, counts: SecretTensor) -> SecretTensor:
    """Find the order statistics around each quantile. `counts` is a column with each line's rows.

    The result has the count, the values at or just below each quantile's rank, and those one rank higher.
    """
    ordered = column.places
    # The wanted ranks, in thousandths, are sorted in among the rows' own. Each then takes the value before it.
    thousandths = column.table.statistic.thousandths
    is_upper = np.repeat([0, 1], len(thousandths))
    counts = counts.at(0)
    earlier_rows = linear(counts, lambda ring: ring.cumsum(0) - ring)
    wanted = (earlier_rows + is_upper + 1) * 1000 + (counts - 1) * np.tile(thousandths, 2)
    ranks = SecretTensor.cat([SecretTensor(1000 * np.arange(1, len(ordered) + 1), precision=0), wanted.reshape(-1)])
    by_rank = Order((ranks, (1000 * (len(ordered) + 2)).bit_length()))
    rises = padded(linear(ordered[:, 0], lambda ring: np.diff(ring, prepend=0)), [(0, wanted.nelement())])
    found = by_rank.unsorted(running_sums(by_rank.sorted(rises)))[len(ordered) :].reshape(tuple(wanted.shape))
    # A rank that a line lacks would hold a value of the next line.
    return SecretTensor.cat([counts, found * (counts - is_upper).gt(0).at(0)], 1)


class ExactEndings(NamedTuple):
    """The rows of survival curves, counted from each event's time up to the next one's."""

    counts: SecretTensor  # As `disclosure.tables.row_counts` has them for steps.
    ticks: SecretTensor  # Of each time. The first is the start of the range, and unused places have 0.
    has_more: SecretTensor  # Whether there are more times than the table has places for.


def exact_endings(sums: Sums, table: Tabulation) -> ExactEndings:
    """Count each line's events at each time at which any line has one, and the rows that are censored from then on."""
    design = sums.plan.design

    def of_block(block: Block) -> list[SecretTensor]:
        lines = measures.line_of(table, block).at(0)
        label = (block.values[:, 1 + design.inputs :] * (1 / SPAN)).at(TICK_BITS)
        return [SecretTensor.cat([lines, block.weight - lines.sum(1, keepdim=True)], 1), label]

    # An empty first row gives the start of the range a run of its own.
    lines, label = (padded(matrix, [(1, 0), (0, 0)]) for matrix in _of_all_rows(sums, of_block))
    times = SurvivalTimes(required(design.survival), label)
    is_curves_event = (times.events * lines[:, :-1].sum(1, keepdim=True))[:, 0]
    keys = [*times.exit_keys, (is_curves_event.neg() + 1, 1)]
    order = Order(*keys)
    key, bits = combined_key(keys)
    columns = [key, combined_key(times.exit_keys)[0], is_curves_event]
    ordered = order.sorted(SecretTensor.cat([column.unsqueeze(1) for column in columns], 1))
    opens_a_run = gaps_reach(ordered[:, 0], bits, [1])[0, :-1] * ordered[1:, 2]
    runs = Runs(SecretTensor.cat([opens_a_run, SecretTensor([1], precision=0)]))

    def by_time(values: SecretTensor) -> SecretTensor:
        totals = runs.totals(values)[: table.times]
        return padded(totals, [(0, table.times - len(totals)), (0, 0)]).t()

    by_cause = times.events * times.causes if table.kind.is_by_cause else times.events
    counts = SecretBuffer(table.lines + 1, table.cells, 0)
    for block in column_blocks(len(lines), table.lines + 1):
        censored = lines[:, block]
        for cause in range(table.causes):
            events = lines[:, block] * by_cause[:, [cause]]
            counts[block, cause * table.times : (cause + 1) * table.times] = by_time(order.sorted(events))
            censored = censored - events
        counts[block, table.causes * table.times :] = by_time(order.sorted(censored))
    first_ticks = SecretTensor.cat([SecretTensor([1], precision=0), opens_a_run * ordered[1:, 1]])
    return ExactEndings(
        counts[:], by_time(first_ticks.unsqueeze(1))[0], runs.is_run[table.times : table.times + 1].sum()
    )


def _of_all_rows(sums: Sums, of_block: Callable[[Block], list[SecretTensor]]) -> list[SecretTensor]:
    """Gather the matrices that a function makes of each block of the pooled rows."""
    rows = sums.plan.layout.slots("training")
    buffers: list[SecretBuffer] = []
    filled = 0
    for block in map(Block._make, pooled_blocks(sums.plan, sums.owners, sums.shared, "training")):
        matrices = of_block(block)
        buffers = buffers or [SecretBuffer(rows, matrix.size(1), matrix.number.scale) for matrix in matrices]
        for buffer, matrix in zip(buffers, matrices, strict=True):
            buffer[filled : filled + len(matrix)] = matrix
        filled += len(block.values)
    return [buffer[:] for buffer in buffers]
