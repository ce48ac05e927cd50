"""The other tables that follow from an owner's rows: those of further fits, and the rows that could be isolated."""

import math
from dataclasses import dataclass, replace

import numpy as np

from mpc_service.common.reading.cells import Flags, Index
from mpc_service.contract.errors import required
from mpc_service.contract.plan.layout import Part
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.disclosure_limits import MAX_LEVERAGE, tabular_inputs
from mpc_service.contract.tasks.additions.folds import fold_count, fold_plan
from parties.learning.inputs import Floats, Inputs, OwnRows, RowsInMemory
from parties.learning.local.factors import all_columns, factor_of
from parties.learning.local.holding import Holding
from parties.learning.local.local_factor import FactoredColumns, LocalFactor


def for_propensity(own: Holding) -> tuple[Plan, Inputs]:
    """Give the rows as the propensity model encodes them, with the owner's disclosure settings."""
    inputs = own.inputs
    further = replace(inputs.further or Inputs(), least_count=inputs.least_count, enforces=inputs.enforces)
    return required(own.plan.propensity), further


def filled_with_medians(own: Holding) -> tuple[Plan, Inputs]:
    """Give the rows with each gap at the owner's median."""
    imputer = own.inputs.imputer
    return own.plan, replace(own.inputs, rows=imputer.filled_with_medians() if imputer else None)


def completed(own: Holding, number: int) -> tuple[Plan, Inputs]:
    """Give the rows of one imputation."""
    imputer = own.inputs.imputer
    return own.plan, replace(own.inputs, rows=imputer.completed(number) if imputer else None)


def without_fold(own: Holding, fold: int) -> tuple[Plan, Inputs]:
    """Give the rows of the fit that leaves one fold out, with that fold as their holdout."""
    plan = fold_plan(own.plan)
    if not own.inputs.rows:
        return plan, Inputs()
    is_left_out = _folds(own) == fold
    training = np.flatnonzero(~is_left_out)
    holdout = np.flatnonzero(is_left_out)
    rows = _SplitRows(own.inputs.rows, {"training": training, "holdout": holdout})
    return plan, Inputs(rows=rows, tallies=np.array([len(training), len(holdout), 0]), spreads=own.inputs.spreads)


def is_in_fold(own: Holding, run: slice, fold: int) -> Flags:
    """Flag, in a column, the rows of one fold."""
    return np.asarray(_folds(own)[run, None] == fold)


def _folds(own: Holding) -> Index:
    rows = 0 if own.inputs.tallies is None else int(own.inputs.tallies[0])
    return own.latest("folds", None, lambda: assign_folds(own.plan, own.place, rows, own.inputs.groups))


def assign_folds(plan: Plan, place: int, rows: int, groups: Index | None) -> Index:
    """Give the fold of each of an owner's rows.

    The rows are in a random order already, which follows from any `data.seed`. They are dealt to the folds in turn, a
    whole group at a time. Each owner starts at another fold, so that owners with few groups do not fill the same ones.
    """
    if plan.job.data.folds == "party":
        return np.full(rows, place)
    turns = np.arange(rows)
    if groups is not None:
        _, first_rows, group_of_row = np.unique(groups, return_index=True, return_inverse=True)
        turns = np.argsort(np.argsort(first_rows))[group_of_row]
    return (turns + place) % fold_count(plan)


@dataclass(frozen=True)
class _SplitRows:
    """An owner's training rows, with one fold of them as the holdout. `slots` has those of each part, rising."""

    rows: OwnRows
    slots: dict[Part, Index]

    def weights(self, part: Part, index: slice) -> Floats:
        return np.ones(len(self.slots[part][index]))

    def encoded(self, part: Part, index: slice) -> Floats:
        slots = self.slots[part][index]
        first, end = (slots[0], slots[-1] + 1) if len(slots) else (0, 0)
        return np.asarray(self.rows.encoded("training", slice(first, end))[slots - first])


def suspects(own: Holding) -> tuple[Plan, Inputs]:
    """Give the training rows that could pass the limit on leverage. `disclosure.leverage` says why they are few."""
    plan = own.plan
    rows = own.inputs.rows
    if not rows:
        return plan, Inputs()
    local = factor_of(own, "training") if plan.model.by_newton else None
    local = local or LocalFactor(rows, "training", own.slots("training"), _checked_columns(plan), plan.design.width)
    return plan, Inputs(rows=RowsInMemory(most_leveraged(rows, local, most_suspects(plan), plan.design.width)))


def most_suspects(plan: Plan) -> int:
    """Count the most rows of one owner that can pass the limit on leverage."""
    return math.floor(_checked_columns(plan).width / MAX_LEVERAGE)


def _checked_columns(plan: Plan) -> FactoredColumns:
    return all_columns(plan) if plan.model.by_newton else FactoredColumns.of(plan, list(tabular_inputs(plan)))


def most_leveraged(own: OwnRows, local: LocalFactor, count: int, width: int) -> Floats:
    """Pick the `count` encoded training rows of an owner that have the highest leverage among its own.

    The pooled mean that imputes a missing value is secret, but the owner's factor spans every mean that it could have.
    """
    highest = np.argsort(-local.leverages)[:count].tolist()
    return np.concatenate(
        [np.zeros((0, width - 1)), *(own.encoded("training", slice(row, row + 1)) for row in highest)]
    )
