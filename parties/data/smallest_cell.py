"""Finds the smallest set of an owner's own rows that a job's figures describe, to show with the request."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mpc_service.common.reading.cells import Index
from mpc_service.contract.levels import fold
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.row_sets import Term, label_factors, terms_of
from mpc_service.contract.stats.tables import Variable
from mpc_service.contract.stats.tabulation import tabulations
from parties.data.census import count_sets
from parties.data.checking import CheckedTable


class Cell(NamedTuple):
    """A set of rows, by its size and the name of the term or the statistic that defines it."""

    rows: int
    term: str


def smallest_cell(plan: Plan, table: CheckedTable) -> Cell | None:
    """Return the smallest set that has a row, among those that this owner's columns alone define."""
    cells = [
        Cell(int(counts[counts > 0].min()), term)
        for term, counts in (*_of_terms(plan, table), *_of_statistics(plan, table))
        if counts.any()
    ]
    return min(cells, default=None)


def _of_terms(plan: Plan, table: CheckedTable) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each term's name, and the number of training rows in each of its sets."""
    terms = terms_of(plan) or [Term(factor.column, (factor,)) for factor in label_factors(plan)]
    own = set(map(fold, [*table.features, *table.label]))
    terms = [term for term in terms if all(fold(factor.column) in own for factor in term.factors)]
    for term, counts in zip(terms, count_sets(plan, table, terms, table.usable & ~table.held), strict=True):
        yield term.name, counts[1]


def _of_statistics(plan: Plan, table: CheckedTable) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each statistic's name, and the number of rows in each cell of its table."""
    if not plan.job.statistics:
        return
    rows = np.arange(len(table.usable))
    for tabulation in tabulations(plan).values():
        statistic = tabulation.statistic
        dividers = []  # The columns whose levels divide the rows into cells.
        if statistic.by and tabulation.by:
            dividers.append((statistic.by, tabulation.by))
        if tabulation.kind.counts_levels:
            dividers.append((statistic.measured[0], tabulation.variables[0]))
        needed = {fold(column) for column in [*statistic.measured, statistic.by or ""]}
        is_used = table.usable.copy()
        cell = np.zeros(len(rows), np.int64)
        for column, values in table.features.items():
            if fold(column) in needed:
                is_used &= ~values.missing
            for divider, variable in dividers:
                if fold(divider) == fold(column):
                    cell = cell * len(variable.levels) + _level(variable, values.raw(rows))
        yield tabulation.name, np.bincount(cell[is_used])


def _level(variable: Variable, raw: np.ndarray) -> Index:
    """Return each row's level, from a number's bin or from a category's dummy columns."""
    if variable.edges:
        return np.searchsorted(variable.edges[1:-1], raw[:, 0], "right")
    return np.asarray(raw @ np.arange(1, 1 + raw.shape[1]), np.int64)
