"""Lays out each statistic of a plan as a table of sums, within the limits."""

import math
from collections.abc import Iterator

from mpc_service.contract import limits
from mpc_service.contract.errors import JobError, required
from mpc_service.contract.job.design import bin_edges, bin_keys, level_name
from mpc_service.contract.job.resolved import ResolvedCategory, ResolvedFeature, ResolvedNumber
from mpc_service.contract.job.statistic_settings import StatisticSettings
from mpc_service.contract.levels import fold
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.stats.kinds import STATISTICS
from mpc_service.contract.stats.tables import OTHER, Tabulation, Variable

_DEFAULT_BINS = 10


def tabulations(plan: Plan) -> dict[str, Tabulation]:
    """Describe the table of sums of each of the job's statistics, by the name of its output and in the job's order.

    A baseline table is followed by its parts.
    """
    for column, feature in required(plan.job.data.features).items():
        if feature.type == "array":
            raise JobError((f"data.features.{column}", "arrays have no statistics; leave it out"))
    tables = {}
    for place, (name, statistic) in enumerate(plan.job.statistics.items()):
        output = f"statistic:{place}"
        if not STATISTICS[statistic.kind].has_parts:
            tables[output] = _tabulation(plan, name, statistic)
            continue
        tables[output] = _tabulation(plan, name, statistic.model_copy(update={"columns": None}))
        for number, part in enumerate(_parts(plan, statistic)):
            tables[f"{output}:{number}"] = _tabulation(plan, name, part)
    cells = sum(table.lines * table.cells for table in tables.values() if not table.has_exact_times)
    if cells > limits.STATISTIC_CELLS:
        raise JobError(
            ("statistics", f"they have {cells:,} cells and the limit is {limits.STATISTIC_CELLS:,}; ask less")
        )
    return tables


def columns_with_other(plan: Plan) -> list[str]:
    """List the categories of the job's baseline tables whose last level, "(other)", may have no offered row at all.

    That is common under a row split, where a value that is too rare for one party to publish is published by another.
    """
    if plan.by_columns or plan.contributed:
        return []
    tables = [statistic for statistic in plan.job.statistics.values() if STATISTICS[statistic.kind].has_parts]
    named = {fold(column) for table in tables for column in [*table.measured, table.by] if column}
    features = plan.job.data.features or {}
    return [name for name, feature in features.items() if fold(name) in named and getattr(feature, "other", False)]


def _parts(plan: Plan, table: StatisticSettings) -> Iterator[StatisticSettings]:
    """List the statistics that a baseline table's columns are read from: over all rows, and then by group.

    A variance opens the count and the mean too. A histogram with a hidden cell does not tell how many rows have a
    value, so where values can be missing those rows are counted as well.
    """
    for column in table.measured:
        feature = _feature(plan, column)
        if isinstance(feature, ResolvedNumber) and not feature.bins:
            kinds = ["variance", "quantiles"]
        else:
            kinds = ["histogram"] if plan.job.data.incomplete == "drop" else ["histogram", "count"]
        for kind in kinds:
            for by in dict.fromkeys([None, table.by]):
                yield StatisticSettings(kind=kind, column=column, by=by)


def _tabulation(plan: Plan, name: str, statistic: StatisticSettings) -> Tabulation:
    key = f"statistics.{name}"
    kind = STATISTICS[statistic.kind]
    for column in statistic.measured:
        if kind.needs_numbers and _feature(plan, column).type != "number":
            raise JobError((key, f"{kind.name} needs numbers; declare {column!r} as one in data.features"))
    by = None
    if statistic.by:
        feature = _feature(plan, statistic.by)
        if isinstance(feature, ResolvedNumber) and not feature.bins:
            message = f"{statistic.by!r} is a number; give it bins in data.features, or declare it a category"
            raise JobError((key, message))
        by = variable_of(plan, statistic.by)
    privacy = plan.job.privacy
    bins = _quantile_bins(plan, privacy.epsilon, len(by.levels) if by else 1) if privacy and kind.has_ranks else 0
    variables = [variable_of(plan, column, bins) for column in statistic.measured]
    if not kind.is_of_label:
        guards_digits = not privacy and plan.format >= 5
        return Tabulation(statistic, kind, variables, by, not privacy, guards_digits=guards_digits, name=name)
    times = _curve_times(plan, len(by.levels) if by else 1)
    return Tabulation(statistic, kind, variables, by, not privacy, plan.design.survival, times, name=name)


def _curve_times(plan: Plan, lines: int) -> int:
    """Count the places for a curve's times. Exact ones need one for each row, and one for the start of the range."""
    survival = required(plan.design.survival)
    if survival.is_exact:
        return min(_rows_before_linking(plan) + 1, limits.CURVE_CELLS // lines)
    if survival.ticks > limits.CURVE_STEPS + 1:
        message = f"the limit is {limits.CURVE_STEPS:,} steps for a curve; use a longer step or, for exact times, none"
        raise JobError(("data.label.step", message))
    return survival.ticks


def _rows_before_linking(plan: Plan) -> int:
    """Give a bound on the rows that is the same before linking and after."""
    return min(plan.rows.values()) if plan.by_columns else plan.layout.size


def _quantile_bins(plan: Plan, epsilon: float, lines: int) -> int:
    """The bins of the histogram that private quantiles are read off. More are finer, and gather more noise."""
    worth = _rows_before_linking(plan) * epsilon / len(plan.job.statistics) / lines
    return 1 << min(8, max(4, round(math.log2(worth) * 2 / 3) - 1))


def variable_of(plan: Plan, column: str, bins: int = 0) -> Variable:
    """Find a column in the design. With `bins`, a number has that many equal ones in place of its own."""
    design = plan.design
    feature = _feature(plan, column)
    places = [place for place, group in enumerate(design.features) if fold(group.column) == fold(column)]
    columns = [1 + sum(group.width for group in design.features[:place]) for place in places]
    if isinstance(feature, ResolvedCategory):
        levels = [level_name(value) for value in feature.values]
        if feature.other:
            levels.append(OTHER)
        return Variable(places, columns, levels)
    group = design.features[places[0]]
    if isinstance(feature, ResolvedNumber) and feature.bins and not bins:
        edges = bin_edges(feature)
    else:
        low, high = group.bounds
        count = bins or _DEFAULT_BINS
        edges = [float(f"{low + (high - low) * step / count:.14g}") for step in range(count + 1)]
    return Variable(places, columns, bin_keys(edges), group, edges)


def _feature(plan: Plan, column: str) -> ResolvedFeature:
    features = {fold(name): feature for name, feature in required(plan.job.data.features).items()}
    return required(features.get(fold(column)))
