"""Which cells of an exact statistic can be shown.

Cells with fewer rows than `least_count` are always hidden. Enforcing the limits also hides those from which a small set
of rows would follow, by subtracting from a total or from another statistic of the job.
"""

import numpy as np

from mpc_service.contract import limits
from mpc_service.contract.levels import fold
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.stats.kinds import STATISTICS
from mpc_service.contract.stats.tables import Tabulation
from mpc_service.contract.stats.tabulation import columns_with_other, tabulations
from parties.learning.disclosure.guard import Guard, is_any, is_negative
from parties.learning.disclosure.suppression import Voids, suppressed
from parties.learning.local.counts import unlisted
from parties.learning.local.measured import of_counts
from parties.learning.owners import Asked, Owners
from parties.learning.table import measures
from parties.learning.table.pooled import total
from parties.learning.table.sums import Sums
from parties.tensor import SecretTensor, linear, padded

VoidLevels = dict[str, SecretTensor]  # By folded column, a flag for whether no offered row is at its level "(other)".


def void_levels(plan: Plan, owners: Owners) -> VoidLevels:
    """Find the levels "(other)" of baseline tables that are empty whatever the job's rules select."""
    columns = columns_with_other(plan)
    if not columns:
        return {}
    offered = owners.summed(Asked(unlisted, (len(columns),), 0))
    is_void = is_negative(offered - 1)
    return {fold(column): is_void[place : place + 1] for place, column in enumerate(columns)}


def row_counts(sums: Sums, table: Tabulation) -> SecretTensor:
    """Count the rows behind each line, or behind each cell of a histogram or curve, and then the remainders.

    The last line has the rows that lack a value of `by`. The last columns are the remainders of `local.measures`.
    """
    if table.times:
        cells = table.cells
    elif table.is_histogram:
        cells = table.cells + 1
    else:
        cells = 2 ** len(table.variables)
        if table.kind.sums_values:
            cells += 2 * len(table.variables)
    return sums.of("training", of_counts, table, (table.lines + 1, cells), 0)


def shown_cells(
    guard: Guard, table: Tabulation, counts: SecretTensor, is_isolating: SecretTensor | None, voids: VoidLevels
) -> tuple[SecretTensor, SecretTensor]:
    """Flag the cells that are shown, and whether enforcing the limits hides more of them than not.

    A line that `is_isolating` is treated as one with a small remainder.
    """
    if table.times:
        is_large, is_exposing = _of_curves(guard, table, counts)
    else:
        is_large, is_exposing = _of_cells(guard, table, counts, is_isolating, voids)
    is_exposing = is_exposing * is_large
    shown = (is_large - is_exposing * guard.enforces).masked().expand((table.lines, table.cells))
    return shown, is_any(is_exposing).reshape(1)


def _of_cells(
    guard: Guard, table: Tabulation, counts: SecretTensor, is_isolating: SecretTensor | None, voids: VoidLevels
) -> tuple[SecretTensor, SecretTensor]:
    """Flag the large cells of a table, and those that would expose a small one.

    A cell that is empty is treated as a small one, so the pattern does not tell one row from none. That
    does not go for the cells of a void level in a baseline table.
    """
    lines = table.lines
    cells = table.cells if table.is_histogram else 1
    is_cell = np.zeros(counts.shape)
    is_cell[:lines, :cells] = 1
    possible = counts + is_cell
    if not STATISTICS[guard.plan.job.statistics[table.name].kind].has_parts:
        voids = {}
    void_lines = _void_flags(voids, table.statistic.by, lines)
    void_columns = _void_flags(voids, table.statistic.measured[0] if table.is_histogram else None, cells)
    # A void level's cells are empty, so this leaves them 0 or less.
    if isinstance(void_lines, SecretTensor):
        possible = possible - padded(void_lines, [(0, 1)]).unsqueeze(1)
    if isinstance(void_columns, SecretTensor):
        possible = possible - padded(void_columns, [(0, counts.size(1) - cells)]).unsqueeze(0)
    is_small = guard.is_small(counts, possible)
    if is_isolating is not None:
        is_small = SecretTensor.cat([is_small, padded(is_isolating, [(0, 1), (0, 0)])], 1)
    is_exposing = suppressed(is_small, lines, cells, void_lines, void_columns)
    if table.kind.has_ranks:
        # A void line has no quantile to hide.
        rows = (counts[:lines, 0] + void_lines * limits.ROWS).unsqueeze(1)
        between = rows.at(20) * np.tile(_quantile_gaps(guard.plan, table), 2)
        is_crowded = (between + 2.0**-11 - guard.least_count).lt(0).at(0)
        is_exposing = is_negative((padded(is_crowded, [(0, 0), (1, 0)]) + is_exposing).neg())
    return is_small[:lines, :cells].neg() + 1, is_exposing


def _void_flags(voids: VoidLevels, column: str | None, levels: int) -> Voids:
    """Flag the void ones among a column's levels, of which only the last can be."""
    if column is None or fold(column) not in voids:
        return 0
    return padded(voids[fold(column)], [(levels - 1, 0)])


def _of_curves(guard: Guard, table: Tabulation, counts: SecretTensor) -> tuple[SecretTensor, SecretTensor]:
    """Flag the points of survival curves with enough rows at risk, and those that would expose a small set.

    All curves end at the first time at which any has a small set: of one cause's events, of censored rows or of rows at
    risk.
    """
    by_cause, at_risk = measures.events_and_at_risk(table, counts)
    survivors = at_risk - total(iter(by_cause))
    censored_before = padded(survivors[:, :-1] - at_risk[:, 1:], [(0, 0), (1, 0)])
    small_sets = guard.is_small(SecretTensor.cat([*by_cause, at_risk, survivors, censored_before])).sum(0, keepdim=True)
    has_ended = is_negative(linear(small_sets, lambda ring: -ring.cumsum(1)))
    is_large = guard.is_below(at_risk[: table.lines]).neg() + 1
    runs_of_cells = table.causes + 1
    return SecretTensor.cat([is_large] * runs_of_cells, 1), SecretTensor.cat([has_ended] * runs_of_cells, 1)


def _quantile_gaps(plan: Plan, table: Tabulation) -> list[float]:
    """Give the fraction of the rows between each quantile and the nearest other of that column, or an end."""
    column = fold(table.statistic.measured[0])
    asked = {0, 1000}
    for statistic in (other.statistic for other in tabulations(plan).values()):
        if statistic.kind == table.kind.name and fold(statistic.measured[0]) == column:
            asked.update(statistic.thousandths)
    return [min(abs(other - own) for other in asked - {own}) / 1000 for own in table.statistic.thousandths]
