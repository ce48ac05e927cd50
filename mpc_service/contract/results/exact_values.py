"""Reads the values of an exact statistic off its opened table."""

import math

import numpy as np

from mpc_service.contract.levels import fold
from mpc_service.contract.models.cards import Opened
from mpc_service.contract.plan.changes import counted_changes
from mpc_service.contract.plan.outputs import CHANGES, SHOWN
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.disclosure_limits import HIDDEN
from mpc_service.contract.stats.tables import Amount, Floats, Tabulation


def exact_values(plan: Plan, table: Tabulation, opened: Opened, output: str) -> tuple[Floats, list[str]]:
    """Give each line's values, rounded to the digits that they have, and say why any is NaN."""
    name = table.name
    kind = table.kind
    sums = opened[output]
    values = kind.values(table, sums)
    is_shown = kind.shown_values(opened[output + SHOWN] > 0, values)
    exists = is_shown & kind.is_defined(sums)
    lacks_digits = exists & kind.lacks_digits(table, sums, plan.layout.size, _faint_values(plan, table, opened))
    warnings = []
    if not is_shown.all():
        warnings.append(f"Cells of {name!r} with fewer rows than an owner's least_count are hidden.")
    if lacks_digits.any():
        cause = "is constant there, or varies too little" if table.is_centred else "is too small there"
        warnings.append(
            f"Values of {name!r} are null because a column {cause} beside its range to keep three digits. "
            "List an absurd value under data.missing, and narrow data.features.COLUMN.range."
        )
    rounded = np.vectorize(_rounded)(values, kind.resolution(table, sums, plan.layout.size), table.guards_digits)
    rounded = np.where(exists & ~lacks_digits, rounded, np.nan)
    if (rounded == 0).any():
        warnings += kind.meaning_of_zero(name, table)
    return rounded, warnings


def _rounded(value: float, resolution: float, keeps_three_digits: bool) -> float:
    """Round to the power of ten at or above the resolution, or below it if a value well above it would lose digits."""
    decimals = -math.ceil(math.log10(resolution))
    if keeps_three_digits and 100 * resolution <= abs(value) < 100 * 10.0**-decimals:
        decimals += 1
    return float(np.round(value, decimals))


def _faint_values(plan: Plan, table: Tabulation, opened: Opened) -> Amount:
    """Say how many of the first column's values were rounded to under three digits."""
    columns = [fold(column) for column in table.statistic.measured[:1]]
    for place, change in enumerate(counted_changes(plan)):
        if change.kind == "rounded" and fold(change.column) in columns and opened[CHANGES][0, place]:
            return "few" if opened[CHANGES][0, place] == HIDDEN else "many"
    return "none"
