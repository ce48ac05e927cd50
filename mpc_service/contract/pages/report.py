"""A result as a page. It draws on the result alone."""

import base64
import functools
import hashlib
from importlib.resources import files
from typing import NamedTuple

from markupsafe import Markup

from mpc_service.contract import disclosure, summary
from mpc_service.contract.design import declared
from mpc_service.contract.pages import charts
from mpc_service.contract.pages.rendering import templates
from mpc_service.contract.plan import Plan
from mpc_service.contract.result import Result

_MOST_ROWS = 300
_MOST_CLASSES = 20
_MOST_PLOTS = 12
_templates = functools.cache(templates)


class _Section(NamedTuple):
    title: str
    plots: dict[str, str]
    tables: list[summary.Table]


def report_html(result: Result) -> str:
    """One file that loads nothing."""
    style = (files(__package__) / "static/page.css").read_text("utf-8")
    style_hash = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    values = {"result": result, "heading": summary.heading(result), "body": result_html(result)}
    return _templates().get_template("report.html").render(values, style=style, style_hash=style_hash)


def result_html(result: Result) -> Markup:
    plan = plan_of(result)
    plan = plan.withheld() if result.gate and not result.gate.passed else plan
    page = _templates().get_template("result.html")
    return Markup(
        page.render(
            result=result,
            plan=plan,
            receipts=result.receipts,
            facts=list(summary.facts(result)),
            sections=_sections(result, plan),
            most_rows=_MOST_ROWS,
            settings=settings_of(plan),
            opened=disclosure.opened(plan),
            recipients=disclosure.recipients(plan),
        )
    )


def plan_of(result: Result) -> Plan:
    return Plan.model_validate_json(declared(result.receipts).plan)


def settings_of(plan: Plan) -> dict[str, str]:
    job, data = plan.job, plan.job.data
    given = {
        "task": job.task,
        "data set": f"{data.dataset}, split by {data.split}" * (job.task != "release"),
        "label": data.label and data.label.model_dump(exclude_none=True, exclude={"strata"}),
        "features": ", ".join(data.features or {}),
        "rules": "; ".join(_listed(rule.model_dump(exclude_none=True)) for rule in data.where),
        "holdout": data.holdout_rule.model_dump(exclude_none=True) if data.holdout_rule else data.holdout,
        "model": job.model and job.model.model_dump(exclude_defaults=True),
        "training": job.training.model_dump(exclude_none=True),
        "privacy": job.privacy and job.privacy.model_dump(exclude_none=True),
    }
    return {name: _listed(value) if isinstance(value, dict) else str(value) for name, value in given.items() if value}


def _listed(values: dict[str, object]) -> str:
    return ", ".join(f"{key} {value}" for key, value in values.items())


def _sections(result: Result, plan: Plan) -> list[_Section]:
    tables, sections, metrics = summary.tables_of(result), [], result.metrics

    def add(title: str, plots: dict[str, str | None], *own: summary.Table) -> None:
        sections.append(_Section(title, {name: plot for name, plot in plots.items() if plot}, list(own)))

    if table := tables.get("coefficients"):
        model = declared(result.model)
        caption = "Each column's effect" + ", with its 95% interval" * (summary.INTERVAL in table.columns)
        add("Coefficients", {caption: charts.forest(table, [*model.redundant, *model.separated])}, table)
    if table := tables.get("importances"):
        add(
            "Importances",
            {"The columns that the trees gain most from": charts.bars(table.rows, table.columns[0])},
            table,
        )
    for place, (name, statistic) in enumerate((result.statistics or {}).items()):
        kind, whole, rows = (
            plan.job.statistics[name].kind,
            tables["statistics"],
            list(summary.statistic_rows("", statistic)),
        )
        plot = None
        if isinstance(statistic.value, dict) and place < _MOST_PLOTS:
            is_short = len(rows) <= charts.MOST_ROWS
            plot = charts.survival(statistic) if kind == "survival" else charts.bars(rows * is_short, kind)
        width = 1 + any(cells[1] for _, cells in rows)
        own = summary.Table(
            whole.columns[:width],
            [(key or kind, cells[:width]) for key, cells in rows],
            min(whole.digits, 4 if kind == "survival" else 12),
        )
        add(name, {"Survival, with 95% intervals" if kind == "survival" else f"The {kind}": plot}, own)
    if metrics:
        curves: dict[str, str | None] = {}
        if metrics.roc:
            curves = {"ROC curve": charts.roc({"": metrics}), "Calibration": charts.calibration(metrics)}
        add(f"On {'the held-out' if plan.trains else 'all the'} rows", curves, tables["metrics"])
    if (table := tables.get("confusion")) and len(table.rows) <= _MOST_CLASSES:
        add("Confusion matrix", {}, table)
    return sections
