"""Puts a baseline table together from the exact statistics that are its parts.

Nothing else is opened for it. A hidden figure is NaN here, and so is every figure that follows from one.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from mpc_service.contract.models.cards import Opened
from mpc_service.contract.plan.outputs import SHOWN
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.results.exact_values import exact_values
from mpc_service.contract.stats import comparisons
from mpc_service.contract.stats.kinds import Count, Deviation, Mean
from mpc_service.contract.stats.tables import OTHER, Floats, StatisticKind, Tabulation, Variable
from mpc_service.contract.stats.values import CategorySummary, ColumnSummary, GroupTest, NumberSummary, TableOne

_LEAST_EXPECTED = 5  # The usual rule for a chi-square test.


def read_table_one(
    plan: Plan, table: Tabulation, sizes: Floats, parts: dict[str, Tabulation], opened: Opened
) -> tuple[TableOne, list[str]]:
    """Give a baseline table and its warnings. `sizes` are the values of its own `table`, and `parts` are by output."""
    reader = _Reader(plan, parts, opened, sizes if table.by else np.zeros(0), _true_names(table.by))
    found = TableOne(
        by=table.statistic.by,
        n=_whole(reader.sizes[0]),
        groups={group: _whole(reader.sizes[line]) for group, line in reader.groups.items()},
        columns={column: reader.summary(column) for column in plan.job.statistics[table.name].measured},
    )
    return found, [*reader.warnings, *_methods(plan, table.name, found)]


class _Reader:
    """Reads the parts of one baseline table. Each array has a line for all rows, and then one for each group."""

    def __init__(
        self, plan: Plan, parts: dict[str, Tabulation], opened: Opened, group_sizes: Floats, groups: list[str]
    ) -> None:
        self._plan = plan
        self._opened = opened
        self._parts: dict[tuple[str, str], dict[str, Tabulation]] = defaultdict(dict)  # By column and kind.
        for output, part in parts.items():
            self._parts[part.statistic.measured[0], part.kind.name][output] = part
        self.groups = {group: 1 + place for group, place in _filled(groups, group_sizes).items()}  # With their lines.
        self.sizes = np.array([opened["tallies"][0] or np.nan, *group_sizes])
        self.warnings: list[str] = []

    def summary(self, column: str) -> ColumnSummary:
        """Describe one column, and compare the groups if all their figures are shown."""
        return self._of_category(column) if (column, "histogram") in self._parts else self._of_number(column)

    def _of_number(self, column: str) -> ColumnSummary:
        rows = self._counted(column, "variance")
        means = self._values(column, "variance", Mean())[:, 0]
        deviations = self._values(column, "variance", Deviation())[:, 0]
        summaries = [
            NumberSummary(
                n=_whole(count),
                missing=_whole(size - count),
                mean=_figure(mean),
                sd=_figure(deviation),
                lower_quartile=_figure(lower),
                median=_figure(median),
                upper_quartile=_figure(upper),
            )
            for size, count, mean, deviation, (lower, median, upper) in zip(
                self.sizes, rows, means, deviations, self._values(column, "quantiles"), strict=True
            )
        ]
        by_group = np.stack([rows, means, deviations])[:, 1:][:, rows[1:] != 0]
        if by_group.shape[1] < 2 or np.isnan(by_group).any():
            return self._column(summaries, None, None)
        smd = comparisons.difference_of_means(*by_group[1:])
        return self._column(summaries, smd, comparisons.compare_means(*by_group))

    def _of_category(self, column: str) -> ColumnSummary:
        counts = self._values(column, "histogram")
        part = next(iter(self._parts[column, "histogram"].values()))
        levels = _filled(_true_names(part.variables[0]), counts[0])
        rows = self._counted(column, Count.name) if (column, Count.name) in self._parts else self.sizes
        percents = 100 * counts / np.where(rows > 0, rows, np.nan)[:, None]
        summaries = [
            CategorySummary(
                n=_whole(count),
                missing=_whole(size - count),
                counts={level: _whole(own_counts[place]) for level, place in levels.items()},
                percents={level: _figure(own_percents[place]) for level, place in levels.items()},
            )
            for size, count, own_counts, own_percents in zip(self.sizes, rows, counts, percents, strict=True)
        ]
        by_group = counts[1:][np.ix_(counts[1:].any(1), counts[1:].any(0))]
        if len(by_group) < 2 or np.isnan(by_group).any():
            return self._column(summaries, None, None)
        test = comparisons.compare_counts(by_group)
        if test and comparisons.expected_counts(by_group).min() < _LEAST_EXPECTED:
            self.warnings.append(
                f"In {part.name!r}, an expected count of {column!r} is below {_LEAST_EXPECTED}, so the p-value of its "
                "chi-square test may be wrong. Merge its rare levels."
            )
        return self._column(summaries, comparisons.difference_of_shares(by_group), test)

    def _column(
        self, summaries: list[NumberSummary] | list[CategorySummary], smd: float | None, test: GroupTest | None
    ) -> ColumnSummary:
        groups = {group: summaries[line] for group, line in self.groups.items()}
        return ColumnSummary(overall=summaries[0], groups=groups, smd=smd, test=test)

    def _values(self, column: str, kind: str, read_as: StatisticKind | None = None) -> Floats:
        """Give the values of a column's parts of one kind, or those of another kind that follow from the same cells."""
        lines = []
        for output, part in self._parts[column, kind].items():
            table = dataclasses.replace(part, kind=read_as or part.kind)
            values, warnings = exact_values(self._plan, table, self._opened, output)
            lines.append(values)
            self.warnings += warnings
        return np.concatenate(lines)

    def _counted(self, column: str, kind: str) -> Floats:
        """Give the rows that have a value in a column, which are the first cell of its parts of this kind."""
        outputs = self._parts[column, kind]
        cells, shown = (np.concatenate([self._opened[own + end][:, 0] for own in outputs]) for end in ("", SHOWN))
        return np.where(shown > 0, cells.round(), np.nan)


def _methods(plan: Plan, name: str, table: TableOne) -> Iterator[str]:
    """Say which rows the table describes, which tests it has, and which columns have none."""
    if plan.job.data.incomplete == "drop":
        yield (
            f"Under data.incomplete: drop, {name!r} describes only the rows that have every column of the job, so its "
            "missing counts are 0. Set data.incomplete: impute to keep and count such rows; a statistic fills in none."
        )
    if not table.by:
        return
    sizes = list(table.groups.values())
    if table.n and None not in sizes and sum(filter(None, sizes)) < table.n:
        yield f"In {name!r}, the rows that lack {table.by!r} count in the overall figures, and in no group."
    tests = [column.test for column in table.columns.values() if column.test]
    if methods := list(dict.fromkeys(map(_method, tests))):
        yield f"{name!r} compares the groups by {' and '.join(methods)}. No p-value is adjusted for the others."
    if untested := [repr(column) for column, summary in table.columns.items() if not summary.test]:
        yield (
            f"In {name!r}, the groups are not compared on {', '.join(untested)}: a figure that this needs is hidden, "
            "or nothing varies. Merge rare levels, and list no level that has no rows."
        )


def _method(test: GroupTest) -> str:
    if test.method == "chi-square test":
        return "Pearson's chi-square test (with Yates's correction in a 2 by 2 table)"
    return "one-way ANOVA (with equal variances)" if test.method == "one-way ANOVA" else test.method


def _true_names(variable: Variable | None) -> list[str]:
    return [variable.labels.get(level, level) for level in variable.levels] if variable else []


def _filled(levels: list[str], counts: Floats) -> dict[str, int]:
    """Give each level's place, but leave out "(other)" if it is shown to be empty."""
    return {level: place for place, level in enumerate(levels) if level != OTHER or counts[place] != 0}


def _whole(count: float) -> int | None:
    return None if np.isnan(count) else round(count)


def _figure(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
