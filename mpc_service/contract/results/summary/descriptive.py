"""Tables that describe the rows: the flow of the cohort, and a job's statistics."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mpc_service.contract.errors import required
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.results.result import FlowStep
from mpc_service.contract.results.summary.baseline import baseline_table
from mpc_service.contract.results.summary.curves import curves_of, curves_table
from mpc_service.contract.results.summary.formatting import Cell, count_text, figure
from mpc_service.contract.results.summary.table import INTERVAL, Layout, Line, Row, Table
from mpc_service.contract.stats.values import StatisticResult

CURVE_KINDS = ("survival", "incidence")


class Stage(NamedTuple):
    """A box of the flow chart: the steps since the box before, how many rows they excluded, and how many are left."""

    steps: list[str]
    excluded: int | None
    rows: int | None


def stages_of(flow: list[FlowStep]) -> list[Stage]:
    """Join each step whose count is hidden to the next that has one, since only their exclusions' sum is known."""
    stages = [Stage([f"Rows {flow[0].step}"], None, flow[0].rows)]
    steps = []
    for place, step in enumerate(flow[1:], 2):
        steps.append(step.step)
        if step.rows is None and place < len(flow):
            continue
        before = stages[-1].rows
        stages.append(Stage(steps, None if before is None or step.rows is None else before - step.rows, step.rows))
        steps = []
    return stages


def flow_table(flow: list[FlowStep]) -> Table:
    """Tabulate the rows that are left after each step of selecting the cohort."""
    first, *later = stages_of(flow)
    lines = [Line(first.steps[0], ["", count_text(first.rows)])]
    lines += [Line("; ".join(own.steps), [count_text(own.excluded), count_text(own.rows)]) for own in later]
    notes = ["Each step keeps the rows that meet its condition."]
    if any(len(stage.steps) > 1 for stage in later):
        notes.append("Steps share a line where the disclosure limits hide the count between them.")
    rows: list[Row] = [(step.step, [step.rows]) for step in flow]
    layout = Layout(["Excluded", "Remaining"], lines, notes)
    excludes_none = all(stage.excluded == 0 for stage in later)
    return Table(["rows"], rows, title="Selection of the rows", layout=layout, is_detail=excludes_none)


def statistics_tables(statistics: Mapping[str, StatisticResult], plan: Plan) -> Iterator[tuple[str, Table]]:
    """Yield `statistics`, which has every value, and `statistics.NAME` for each baseline table or set of curves."""
    is_noisy = bool(plan.job.privacy)
    own_tables = {}
    lines: list[Line] = []
    for name, statistic in statistics.items():
        asked = plan.job.statistics[name]
        if statistic.table:
            own_tables[name] = baseline_table(statistic.table)
        elif asked.kind in CURVE_KINDS:
            time_name = required(plan.job.data.label).column
            own_tables[name] = curves_table(curves_of(statistic, asked.by), time_name, is_noisy)
        else:
            lines += _lines(f"{name}: {asked.description}", statistic, is_noisy)

    table = values_table(statistics, is_noisy)
    layout = Layout(["Value", INTERVAL] if is_noisy else ["Value"], lines) if lines else None
    yield "statistics", table._replace(title="Statistics", layout=layout, is_detail=not lines)
    for name, table in own_tables.items():
        yield (
            f"statistics.{name}",
            table._replace(title=f"{table.title} ({name})" if len(statistics) > 1 else table.title),
        )


def _lines(title: str, statistic: StatisticResult, is_noisy: bool) -> Iterator[Line]:
    table = values_table({"": statistic}, is_noisy)
    if isinstance(statistic.value, dict):
        yield Line(title)
    for label, cells in table.labelled_rows:
        yield Line(
            label or title, [figure(cell, _digits(cell, table.digits)) for cell in cells], is_indented=bool(label)
        )


def _digits(cell: Cell, most: int) -> int:
    """Give a value six significant digits or, if it is large, as many as reach its second decimal."""
    return min(most, max(6, len(f"{abs(cell):.0f}") + 2)) if isinstance(cell, float) else most


def values_table(statistics: Mapping[str, StatisticResult], is_noisy: bool) -> Table:
    """Tabulate statistics with one row for each value. Noisy ones get fewer digits."""
    rows: list[Row] = []
    labels = {}
    for name, statistic in statistics.items():
        for keys, cells in _value_rows((), statistic.value, statistic.interval or statistic.confidence):
            shown = [own.get(key, key) for key, own in zip(keys, statistic.labels or [{}] * len(keys), strict=True)]
            row_name = "  ".join([name, *keys]).strip()
            rows.append((row_name, cells))
            labels[row_name] = "  ".join([name, *shown]).strip()
    digits = 6 if is_noisy else 12
    if any(interval for _, (_, interval) in rows):
        return Table(["value", INTERVAL], rows, digits, labels)
    return Table(["value"], [(name, cells[:1]) for name, cells in rows], digits, labels)


def _value_rows(keys: tuple[str, ...], value: Any, interval: Any) -> Iterator[tuple[tuple[str, ...], list[Any]]]:
    """Flatten nested values and their intervals into rows, each with the keys that lead to it."""
    if not isinstance(value, dict):
        yield keys, [value, interval]
        return
    for key in value:
        yield from _value_rows((*keys, key), value[key], interval[key] if interval else None)
