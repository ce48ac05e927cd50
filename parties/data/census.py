"""Counts an owner's own rows in each of the sets that the disclosure limits check.

`contract.privacy.row_sets` defines the sets, and `learning.table.census` gives the layout of the counts.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from mpc_service.common.reading.cells import Flags, Index
from mpc_service.contract.levels import fold
from mpc_service.contract.plan.changes import counted_changes
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.row_sets import Factor, Term, raw_ends, terms_of
from mpc_service.contract.stats.tabulation import columns_with_other, variable_of
from parties.data.checking import CheckedTable
from parties.data.snapshot import Snapshot
from parties.learning.inputs import Floats

_CHUNK_CELLS = 1 << 20


def take_census(plan: Plan, table: CheckedTable) -> Index:
    """Return this party's counts in a horizontal split, among all its rows and among its training rows."""
    counts = count_sets(plan, table, terms_of(plan), table.usable & ~table.held)
    return np.column_stack([np.zeros((2, 0)), *counts]).astype(np.int64)


def count_changes(plan: Plan, table: CheckedTable) -> Index:
    """Return this party's part of each counted change in a horizontal split, laid out as `Inputs.changes` is."""
    changes = counted_changes(plan)
    counts = np.zeros((3, len(changes)), np.int64)
    training = table.usable & ~table.held
    holdout = table.usable & table.held
    for place, change in enumerate(changes):
        by_row = table.changes[change]
        if change.kind == "undefined":  # It can be why a row is not used.
            counts[:2, place] = by_row.sum()
        else:
            counts[:, place] = by_row.sum(), by_row[training].sum(), by_row[holdout].sum()
    return counts


def count_flow(plan: Plan, table: CheckedTable, snapshot: Snapshot) -> Index:
    """Return this party's part of the flow in a horizontal split, by rule and then for missing values and duplicates.

    Line 0 has the rows that each step drops. Line 1 adds 1 to each of the last two if any offered row is of the kind
    that it drops, whatever the rules on other columns select.
    """
    left = np.ones(len(snapshot), bool)
    drops = []
    for passes in [*table.passes, table.complete | table.usable, table.usable]:
        drops.append((left & ~passes).sum())
        left &= passes
    has_duplicates = snapshot.repeats(np.zeros(len(snapshot), np.int64)).any()
    possible = [False] * len(table.passes) + [_lacks_a_needed_value(plan, table), bool(has_duplicates)]
    return np.array([drops, np.add(drops, possible)], np.int64)


def _lacks_a_needed_value(plan: Plan, table: CheckedTable) -> bool:
    """Whether a row lacks a value without which it is dropped, and yet passes the rules on that column alone."""
    data = plan.job.data
    subjects = [list(map(fold, data.columns_of_rule(rule))) for rule in data.where]
    for name, column in (table.features | table.label | table.weights).items():
        if name in data.required or plan.job.drops_incomplete_rows:
            own_rules = [passes for passes, own in zip(table.passes, subjects, strict=True) if own == [fold(name)]]
            if np.logical_and.reduce([column.missing, *own_rules]).any():
                return True
    return bool(plan.propensity and table.propensity and _lacks_a_needed_value(plan.propensity, table.propensity))


def count_unlisted(plan: Plan, table: CheckedTable) -> Index:
    """Return, for each of `columns_with_other`, how many of this party's rows have a value that it does not list."""
    counts = []
    for name in columns_with_other(plan):
        other = len(variable_of(plan, name).levels) - 2  # The first level has no column.
        chunks = _chunks(len(table.usable), plan.design.width)
        counts.append(sum(table.features[name].raw(rows)[:, other].sum() for rows in chunks))
    return np.array(counts, np.int64)


def count_sets(plan: Plan, table: CheckedTable, terms: list[Term], used: Flags) -> list[Floats]:
    """Return for each term a matrix of its sets' sizes: among all rows in line 0, and among the `used` in line 1."""
    counts = [np.zeros((2, len(term.ruled_out))) for term in terms]
    if not terms:
        return counts
    for rows in _chunks(len(used), plan.design.width):
        values = _in_pooled_layout(plan, table, rows)
        weights = np.stack([np.ones(len(rows)), used[rows]])
        for term, summed in zip(terms, counts, strict=True):
            if term.factors[0].kind == "expression":
                summed += weights @ table.expression_sets[term.name][rows]
                continue
            members = [_members(plan, factor, values[:, factor.places]) for factor in term.factors]
            if len(members) == 1:
                summed += weights @ members[0]
            else:  # An interaction has a set for each pair of its factors' sets.
                left, right = (sets[:, : factor.crossed] for sets, factor in zip(members, term.factors, strict=True))
                summed += ((weights[:, None] * left.T) @ right).reshape(2, -1)
    return counts


def _in_pooled_layout(plan: Plan, table: CheckedTable, rows: Index) -> Floats:
    """Return some rows' raw values in the layout of the pooled table's inputs and label.

    The columns of interactions and of other owners are zero.
    """
    design = plan.design
    sources = []  # For each column of that layout, the name of the owner's column that it comes from.
    for group in design.features:
        sources += ["" if group.factors else group.column] * group.width
    if design.survival:
        sources += design.survival.columns
    else:
        sources += plan.job.data.labels * design.label_width
    columns = table.features | table.label
    values = np.zeros((len(rows), len(sources)))
    start = 0
    for name, run in itertools.groupby(sources):
        stop = start + len(list(run))
        if name in columns:
            values[:, start:stop] = columns[name].raw(rows)
        start = stop
    return values


def _members(plan: Plan, factor: Factor, values: Floats) -> Floats:
    """Return a matrix with a column for each of the factor's sets, which is 1 in the rows that belong to it."""
    if factor.kind == "number":
        bottom, top = raw_ends(plan.design.groups[factor.group], factor.ends)
        is_above_bottom = values > bottom
        is_below_top = values < top
        return np.column_stack([is_above_bottom, is_below_top]).astype(np.float64)
    if factor.kind == "events":
        events = values[:, 0] * values[:, 1]
        return np.column_stack([events, 1 - events])
    if factor.kind == "levels":
        reference_level = 1 - values.sum(1)
        return np.nan_to_num(np.column_stack([reference_level, values]))  # A gap that awaits imputation is in no set.
    return values


def _chunks(rows: int, width: int) -> Iterator[Index]:
    step = max(128, _CHUNK_CELLS // width)
    return (np.arange(start, min(rows, start + step)) for start in range(0, rows, step))
