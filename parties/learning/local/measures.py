"""What each row adds to a table of `contract.stats.tabulation`, in the clear or on shares."""

import functools
import operator
from collections.abc import Iterator

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.job.design import SPAN, Design, Survival
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.row_sets import encoded_ends, number_ends
from mpc_service.contract.stats.tables import Tabulation, Variable
from parties.learning.local import survival
from parties.learning.local.either import Block, Either, Terms, at, binned, cat, reaches

_EDGE_SLACK = 2.0**-26  # A value that is on an edge may be encoded a little below it.


def terms(design: Design, table: Tabulation, precision: int, block: Block) -> Terms:
    """Work out what each row of a block adds to the cells of a statistic, and to which line."""
    lines = line_of(table, block)
    ones = block.weight
    if table.times:
        return Terms(lines, endings(design, table, block))
    if table.is_histogram:
        return Terms(lines, levels(table.variables[0], block))
    if not table.kind.sums_values:
        return Terms(lines, ones)
    places = [place(variable, block, precision, table.kind.scales_from_zero) for variable in table.variables]
    monomials = []
    for powers in table.kind.powers_in(table):
        factors = [value for value, power in zip(places, powers, strict=False) for _ in range(power)]
        monomials.append(functools.reduce(operator.mul, factors) if factors else ones)
    return Terms(lines, cat(monomials))


def line_of(table: Tabulation, block: Block) -> Either:
    """One-hot encode each row's line. A row that lacks a value which the statistic uses is in none."""
    lines = levels(table.by, block) if table.by else block.weight
    for variable in table.variables:
        lines = lines * is_given(variable, block)
    return lines


def endings(design: Design, table: Tabulation, block: Block) -> Either:
    """Flag whether each row has an event of each cause at each time, and then whether it is censored at each."""
    label = at(block.values[:, 1 + design.inputs :] * (1 / SPAN), 20)
    at_risk = survival.at_risk(required(design.survival), label, block.weight)
    first = Survival.CAUSE if table.kind.is_by_cause else Survival.EVENT
    events = [survival.events(label, at_risk, first + cause) for cause in range(table.causes)]
    leaving = at_risk[:, :-1] - cat([at_risk[:, 1:-1], block.weight * 0])
    return cat([*events, functools.reduce(operator.sub, events, leaving)])


def is_given(variable: Variable, block: Block) -> Either:
    """Flag the rows that have a value of the variable."""
    return block.present[:, variable.places] if variable.number else levels(variable, block).sum(1, keepdim=True)


def levels(variable: Variable, block: Block) -> Either:
    """One-hot encode each row's level or bin."""
    values = block.values[:, variable.columns]
    group = variable.number
    if group:
        edges = [group.encoded(edge) - _EDGE_SLACK for edge in required(variable.edges)[1:-1]]
        return binned(values, np.clip(edges, -2 * SPAN, 2 * SPAN).tolist(), is_given(variable, block))
    if not variable.places:
        return block.weight
    later = at(values * (1 / SPAN), 0)  # All levels but the first, and perhaps one for missing values.
    return cat([block.weight - later.sum(1, keepdim=True), later[:, : len(variable.levels) - 1]])


def place(variable: Variable, block: Block, precision: int, from_zero: bool) -> Either:
    """Rescale a number to its place in its range, from -1 to 1.

    With `from_zero`, it is instead divided by the end of the range that is furthest from zero.
    """
    group = required(variable.number)
    values = at(block.values[:, variable.columns[:1]], precision)
    if from_zero:
        furthest = max(map(abs, group.bounds))
        return at(values * (group.unit / furthest), precision) + group.origin / furthest
    return at(values * (1 / group.half), precision) - group.middle / group.half


def counted(plan: Plan, table: Tabulation, block: Block) -> Terms:
    """Work out what each row adds to the counts of `disclosure.tables.row_counts`."""
    lines = levels(table.by, block) if table.by else block.weight
    lines = cat([lines, block.weight - lines.sum(1, keepdim=True)])
    if table.times:
        return Terms(lines, endings(plan.design, table, block))
    if table.is_histogram:
        cells = levels(table.variables[0], block)
        return Terms(lines, cat([cells, block.weight - cells.sum(1, keepdim=True)]))
    return Terms(lines, cat(list(_remainders(plan, table, block))))


def _remainders(plan: Plan, table: Tabulation, block: Block) -> Iterator[Either]:
    """Flag the rows that the statistic uses, and then those with each other pattern of missing values.

    Last come the rows that are off either end of a number's range. If they are few, a sum gives their values away.
    """
    patterns = [block.weight]
    for variable in table.variables:
        complete = [pattern * is_given(variable, block) for pattern in patterns]
        patterns = complete + [pattern - own for pattern, own in zip(patterns, complete, strict=True)]
    yield from patterns
    if table.kind.sums_values:
        for variable in table.variables:
            yield _off_ends(plan, variable, block) * patterns[0]


def _off_ends(plan: Plan, variable: Variable, block: Block) -> Either:
    group = required(variable.number)
    feature = plan.job.encoded_features[group.column]
    assert feature.type == "number"
    reached = reaches(block.values[:, variable.columns[:1]], encoded_ends(group, number_ends(feature)))
    return cat([reached[:, :1], reached[:, 1:].neg() + 1])
