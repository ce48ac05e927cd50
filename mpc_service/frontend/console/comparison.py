"""Lays several results out side by side, with a column for each and every estimate beside its interval."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from mpc_service.common.pages.report import settings_of
from mpc_service.contract.errors import required
from mpc_service.contract.results import summary
from mpc_service.contract.results.result import Result
from mpc_service.contract.results.summary.descriptive import values_table

_MODEL = "Model"
_SETTINGS = "Settings"
_DIGITS_BESIDE_INTERVAL = 4
_MOST_CHARACTERS = 300  # A setting such as the features can be far longer.

_Cells = Iterator[tuple[str, str, str]]  # Each is a group's heading, a row's label, and a text.


def run_name(result: Result, place: int) -> str:
    """Name a result's column by its analysis or its title, if it has one."""
    plan = summary.plan_of(result)
    if plan.study:
        return f"{place}. {plan.study.analysis}"
    return f"{place}. {plan.job.own_title}" if plan.job.own_title else f"Run {place}"


def side_by_side(results: Sequence[Result]) -> dict[str, dict[str, list[str]]]:
    """Give each group's rows by their labels, with a text for each result. The settings come last.

    Effects on different scales, such as odds ratios and hazard ratios, fall into different groups.
    """
    groups: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for cells_of in (_models, _estimates, _statistics, _metrics, _settings):
        for column, result in enumerate(results):
            for group, label, text in cells_of(result):
                groups[group].setdefault(label, [""] * len(results))[column] = text
    return groups


def _models(result: Result) -> _Cells:
    job = summary.plan_of(result).job
    if job.formula:
        yield _MODEL, "Formula", job.formula
    elif job.model and job.data.labels:
        yield _MODEL, "Outcome", ", ".join(job.data.labels)
    if result.model and result.model.rows:
        yield _MODEL, "Rows fitted", f"{result.model.rows:,}"
    if result.model and result.model.references:  # Two runs' effects of a level compare only if these agree.
        levels = [f"{term}={level}" for term, level in result.model.references.items()]
        yield _MODEL, "Reference levels", ", ".join(levels)


def _estimates(result: Result) -> _Cells:
    scale = summary.effect_name(result)
    for label, text in summary.effects_of(result).items():
        yield scale, label, text
    tables = summary.tables_of(result)
    for name in ("contrasts", "heterogeneity", "importances"):
        if name in tables:
            yield from _first_column(tables[name])


def _statistics(result: Result) -> _Cells:
    """Label each value by what it is, since two jobs may give one name to different statistics."""
    asked = summary.plan_of(result).job.statistics
    tables = summary.tables_of(result)
    for name, statistic in (result.statistics or {}).items():
        if statistic.table:
            yield from _first_column(tables[f"statistics.{name}"])
            continue
        table = values_table({"": statistic}, is_noisy=bool(result.privacy))
        if summary.INTERVAL in table.columns:
            table = table._replace(digits=_DIGITS_BESIDE_INTERVAL)
        description = asked[name].description
        for (_, figures), (label, texts) in zip(table.rows, table.texts(), strict=True):
            text = f"{texts[0]} ({texts[1]})" if any(figures[1:]) else texts[0]
            yield "Statistics, with any 95% interval", f"{description}: {label}" if label else description, text


def _first_column(table: summary.Table) -> _Cells:
    """Give a printed table's first column. An indented line is named after the one that it stands under."""
    layout = table.printed()
    above = ""
    for line in layout.lines:
        if not line.is_indented:
            above = line.label
        if line.texts[0]:
            label = f"{above}: {line.label}" if line.is_indented else line.label
            yield f"{table.title}. {layout.headings[0].partition(' (n = ')[0]}", label, line.texts[0]


def _metrics(result: Result) -> _Cells:
    if table := summary.tables_of(result).get("metrics"):
        layout = table.printed()
        yield "Metrics", "Kind", table.title
        for heading, text in zip(layout.headings, layout.lines[0].texts, strict=True):
            yield "Metrics", heading, text


def _settings(result: Result) -> _Cells:
    for name, text in settings_of(summary.plan_of(result)).items():
        yield _SETTINGS, name, text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."
    yield _SETTINGS, "time", f"{required(result.cost).seconds:.1f} s"
