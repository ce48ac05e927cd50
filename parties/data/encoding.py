"""Encodes an owner's checked table as its part of the design matrix that `contract.job.design` lays out."""

import dataclasses
import logging
from collections.abc import Callable

import numpy as np

from mpc_service.common.reading.cells import Index
from mpc_service.common.spool import Spool
from mpc_service.contract.errors import DataError, required
from mpc_service.contract.job.design import SPAN, Group
from mpc_service.contract.plan.changes import counted_changes
from mpc_service.contract.plan.layout import Part
from mpc_service.contract.plan.plan import Plan
from parties.data import selection
from parties.data.census import count_changes, count_flow, count_unlisted, take_census
from parties.data.checking import CheckedTable
from parties.data.embedding import EmbeddingOptions
from parties.data.snapshot import Snapshot
from parties.learning.inputs import Floats, Inputs, OwnColumns

_DEFAULT_EMBEDDING_OPTIONS = EmbeddingOptions()
_SAMPLE_ROWS = 1024

_log = logging.getLogger(__name__)


def checked_table(
    plan: Plan, party: str, snapshot: Snapshot, secret: str, effort: EmbeddingOptions, enforced_count: int = 0
) -> CheckedTable:
    """Check a party's table against a job that is about to run, and log what its owner should know."""
    if len(snapshot) > plan.rows[party]:
        raise DataError("the file has more rows than its published schema says; add it again")
    table = CheckedTable(plan, party, snapshot, secret, effort, enforced_count)
    for note in table.notes:
        _log.warning(note, extra={"job": plan.id})
    return table


def encode_table(
    plan: Plan,
    party: str,
    snapshot: Snapshot,
    secret: str,
    effort: EmbeddingOptions = _DEFAULT_EMBEDDING_OPTIONS,
    enforced_count: int = 0,
) -> Inputs:
    """Check a party's table against a job, and return its inputs to the computation, encoded and shuffled.

    The order of the rows follows from `secret`, and so does the holdout unless the job has a seed. `CheckedTable`
    describes the other arguments.
    """
    table = checked_table(plan, party, snapshot, secret, effort, enforced_count)
    if plan.by_columns:
        return _own_columns(plan, table, selection.shuffled(plan.rows[party], secret))
    if plan.job.data.distinct:
        own = _own_columns(plan, table, selection.shuffled(plan.rows[party], secret))
        padding = plan.rows[party] - len(snapshot)  # On shares it is counted among the dropped rows.
        flow = count_flow(plan, table, snapshot)
        return dataclasses.replace(
            own, tallies=np.array([0, 0, -padding]), flow=flow, unlisted=count_unlisted(plan, table)
        )
    slots = plan.rows[party] if plan.job.privacy else len(snapshot)
    order = selection.shuffled(slots, table.holdout_secret + " order")
    own = _own_rows(plan, table, snapshot, order)
    if plan.propensity and table.propensity:
        return dataclasses.replace(own, further=_own_rows(plan.propensity, table.propensity, snapshot, order))
    return own


def _own_rows(plan: Plan, table: CheckedTable, snapshot: Snapshot, order: Index) -> Inputs:
    """Return a party's inputs in a horizontal split, with its rows in this order."""
    rows = _EncodedRows(plan, table, order)
    places = rows.slots["training"]
    groups = None
    if table.groups is not None:  # Each slot of padding is a group of its own.
        groups = np.concatenate([table.groups, np.arange(len(snapshot), len(order))])[places]
    parts = [table.usable & ~table.held, table.usable & table.held, ~table.usable]
    return Inputs(
        rows=rows,
        groups=groups,
        places=places,
        tallies=np.array([part.sum() for part in parts], np.int64),
        changes=count_changes(plan, table) + _blurring(plan, table),
        flow=None if plan.job.privacy else count_flow(plan, table, snapshot),
        unlisted=count_unlisted(plan, table),
        census=None if plan.job.privacy else take_census(plan, table),
        fault=table.fault,
        notes=table.notes,
        weights=_weights(table, places),
        spreads=_spreads(plan, rows.encoded("training", slice(_SAMPLE_ROWS))) if plan.model.by_newton else None,
    )


class _EncodedRows:
    """A party's usable rows in a horizontal split, in a random order and encoded a few at a time to save memory.

    Under differential privacy each row keeps its place among all the published slots, so that no row moves another.
    Every slot is then encoded, padding and unused rows too, so that the time taken does not show which rows the job
    selects.
    """

    def __init__(self, plan: Plan, table: CheckedTable, order: Index) -> None:
        self._design = plan.design
        self._encoding = _Encoding(plan.design.groups, plan.design.unscaled_label_width)
        self._factors = plan.design.factor_columns
        privacy = plan.job.privacy
        usable = table.usable
        training = usable & ~table.held
        holdout = usable & table.held
        self.slots: dict[str, Index] = {}  # The row in each slot of a part. A number past the table's rows is padding.
        self._weights: dict[str, Floats] = {}
        self._columns: dict[str, list[Callable[[slice], Floats]]] = {}  # Each gives its raw inputs for some slots.
        spool = Spool()
        for part, is_in in (("training", training), ("holdout", holdout)):
            weights = is_in.astype(np.float64)
            if privacy and table.groups is not None:
                # Bounds each privacy unit's contribution: its weights sum to at most rows_per_unit.
                unit_sizes = np.bincount(table.groups, is_in)[table.groups]
                weights *= np.minimum(1, privacy.rows_per_unit / np.maximum(unit_sizes, 1))
            weights = np.pad(weights, (0, len(order) - len(weights)))
            self.slots[part] = order if privacy else order[weights[order] > 0]
            self._weights[part] = weights[self.slots[part]]
            # Padding borrows a row's values, with a weight of 0.
            rows = self.slots[part] % len(usable) if privacy else self.slots[part]
            self._columns[part] = [column.in_order(rows, spool) for column in (table.features | table.label).values()]

    def weights(self, part: Part, index: slice) -> Floats:
        """Return the weights of some slots of a part: 0 if unused, and below 1 if a unit has too many rows."""
        return self._weights[part][index]

    def encoded(self, part: Part, index: slice) -> Floats:
        """Return the encoded inputs, interactions and label of the same slots."""
        no_columns = np.zeros((len(self.slots[part][index]), 0))
        values = np.concatenate([no_columns, *(column(index) for column in self._columns[part])], axis=1)
        if self._factors.size:
            products = values[:, self._factors[0]] * values[:, self._factors[1]]
            main_effects = values.shape[1] - self._design.label_width
            values = np.concatenate([values[:, :main_effects], products, values[:, main_effects:]], axis=1)
        self._encoding.apply(values)
        return values


class _Encoding:
    """The step from raw to encoded values, for some groups' columns and then `plain` ones that run from 0 to 1."""

    def __init__(self, groups: list[Group], plain: int) -> None:
        scales = [(group.origin, group.unit) for group in groups for _ in range(group.width)]
        scales += [(0, 1 / SPAN)] * plain
        self._origins, self._units = np.array(scales, np.float64).reshape(-1, 2).T
        starts = np.cumsum([0, *(group.width for group in groups)])
        self._log_coded = [(group, start) for group, start in zip(groups, starts, strict=False) if group.is_log_coded]

    def apply(self, values: Floats) -> None:
        """Encode some rows in place."""
        values -= self._origins
        values /= self._units
        for group, start in self._log_coded:
            columns = slice(start, start + group.width)
            values[:, columns] = group.log_code(values[:, columns])


def _own_columns(plan: Plan, table: CheckedTable, order: Index) -> Inputs:
    """Return a party's inputs to a job that matches IDs.

    Slot i holds row order[i], or padding if there is no such row. Padding has no ID and is not usable, so it may hold
    any values, and takes those of row 0.
    """
    design = plan.design
    is_row = order < len(table.usable)
    rows = np.where(is_row, order, 0)
    groups = [group for group in design.main_effects if group.column in table.features]
    if table.label and design.label:
        groups.append(design.label)
    values = table.raw(rows)
    _Encoding(groups, values.shape[1] - sum(group.width for group in groups)).apply(values)
    nullable = [design.main_effects[place].column for place in design.nullable]
    present = [~table.features[name].missing for name in nullable if name in table.features]
    changed = [table.changes[change] for change in counted_changes(plan) if change in table.changes]
    members = [member for sets in table.expression_sets.values() for member in sets.T]
    flags = np.stack([*present, table.usable, table.held, *changed, *members], axis=1, dtype=np.float32)[rows]
    flags[~is_row, len(present) : flags.shape[1] - len(members)] = 0
    id_columns = required(table.ids)
    may_match = is_row & id_columns.first_rows(table.usable)[rows] if plan.job.data.distinct else is_row
    ids = id_columns.by_slot(rows, may_match)
    own = OwnColumns(ids, np.nan_to_num(values, copy=False, posinf=0, neginf=0), flags)
    by_slot = None if table.groups is None else np.where(is_row, table.groups[rows], -1)
    return Inputs(
        columns=own,
        changes=_blurring(plan, table),
        groups=by_slot,
        places=np.where(is_row, order, -1),
        fault=table.fault,
        notes=table.notes,
        weights=_weights(table, rows),
        spreads=_spreads(plan, values[table.usable[rows]][:_SAMPLE_ROWS], groups) if plan.model.by_newton else None,
    )


def _blurring(plan: Plan, table: CheckedTable) -> Index:
    """Return what to add to `Inputs.changes`, so that a blurred change seems to touch one of the offered rows."""
    changes = counted_changes(plan)
    counts = np.zeros((3, len(changes)), np.int64)
    counts[0] = [table.is_blurred(change) for change in changes]
    return counts


def _weights(table: CheckedTable, rows: Index) -> Floats | None:
    """Return the weights of these rows, if this party has that column."""
    for column in table.weights.values():
        return np.nan_to_num(column.raw(rows))
    return None


def _spreads(plan: Plan, sample: Floats, groups: list[Group] | None = None) -> Floats:
    """Return for each of a regression's inputs the interquartile range of the distinct values in an encoded sample.

    `groups` are those of the sample's columns, if it lacks some. An input with under three values has the widest range.
    """
    features = plan.design.features
    spreads = dict.fromkeys(features, 2 * SPAN)
    for group, values in zip(features if groups is None else groups, sample.T, strict=False):
        distinct = np.unique(values[~np.isnan(values)])
        if group in spreads and len(distinct) > 2:
            # Among very few values, one way of rounding the quartiles would take in an outlier.
            quartiles = [np.quantile(distinct, [0.25, 0.75], method=method) for method in ("lower", "higher")]
            spreads[group] = float(np.ptp(quartiles, axis=1).min())
    return np.array(list(spreads.values()))
