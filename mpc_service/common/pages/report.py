"""Renders a result as HTML, from nothing but the result itself."""

import base64
import functools
import hashlib
from collections.abc import Iterator, Mapping
from importlib.resources import files
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from mpc_service.common.pages import charts
from mpc_service.common.pages.rendering import templates
from mpc_service.contract.errors import required
from mpc_service.contract.models.scaling import raw_scaling
from mpc_service.contract.plan import disclosure
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.results import summary
from mpc_service.contract.results.result import Result
from mpc_service.contract.results.study import StudyResult
from mpc_service.contract.tasks.opening import disclosure_of, reconstruct

_MAX_TABLE_ROWS = 300
_MAX_CONFUSION_CLASSES = 20
_MAX_STATISTIC_PLOTS = 12
_templates = functools.cache(templates)


class _Section(NamedTuple):
    title: str
    table: summary.Table
    plots: Mapping[str, str | None]


def report_html(outcome: Result | StudyResult, made_up: bool = False) -> str:
    """Return the result as a self-contained HTML document, which loads nothing."""
    style = "".join((files(__package__) / "static" / name).read_text("utf-8") for name in ("page.css", "report.css"))
    style_hash = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    values = {"id": outcome.id, "heading": summary.heading(outcome), "body": result_html(outcome, made_up)}
    return _templates().get_template("report.html").render(values, style=style, style_hash=style_hash)


def result_html(outcome: Result | StudyResult, made_up: bool = False) -> Markup:
    """Return a result or a study as an HTML fragment, which is the body of the report and of a page in the console."""
    mark = Markup('<p class="fault made-up">{}</p>').format(summary.MADE_UP) if made_up else Markup()
    if isinstance(outcome, Result):
        return mark + _analysis_html(outcome)
    bodies = {name: _analysis_html(result) for name, result in outcome.analyses.items()}
    return mark + Markup(_templates().get_template("study.html").render(study=outcome, bodies=bodies))


def plain_html(result: Result, plan: Plan) -> Markup:
    """Return the figures of a result as plain tables, for an owner. The result needs no receipts."""
    tables = summary.tables_of(result, plan)
    return Markup(_templates().get_template("plain.html").render(tables=tables, warnings=result.warnings))


def _analysis_html(result: Result) -> Markup:
    plan = summary.plan_of(result)
    opened = disclosure_of(plan)
    if result.gate and not result.gate.passed:
        opened = [*disclosure_of(plan.withheld()), "To every party and the front end too: that it failed the gate."]
    page = _templates().get_template("result.html")
    return Markup(
        page.render(
            result=result,
            plan=plan,
            receipts=result.receipts,
            facts=list(summary.facts(result)),
            sections=_sections(result, plan),
            most_rows=_MAX_TABLE_ROWS,
            settings=settings_of(plan),
            opened=opened,
            recipients=disclosure.recipients(plan),
            readers=disclosure.who_could_read(plan, required(result.receipts).roster),
            without_privacy=disclosure.WITHOUT_PRIVACY,
        )
    )


def settings_of(plan: Plan) -> dict[str, str]:
    """Return a job's task, data set, holdout and every other setting that is not a default, as text by key."""
    job = plan.job.model_dump(mode="json", exclude_defaults=True, exclude={"statistics"})
    data = job.pop("data", {})
    always = {"task": plan.job.task, "dataset": plan.job.data.dataset, "holdout": plan.job.data.holdout_fraction}
    return {name: _as_text(value) for name, value in (always | data | job).items()}


def _as_text(value: object) -> str:
    """Write a JSON value on one line, without quotes or braces."""
    if isinstance(value, list):
        return f"[{', '.join(map(_as_text, value))}]"
    if not isinstance(value, dict):
        return str(value)
    parts = []
    for key, inner in value.items():
        text = _as_text(inner)
        parts.append(f"{key} ({text})" if isinstance(inner, dict) else f"{key} {text}")
    return ", ".join(parts)


def _sections(result: Result, plan: Plan) -> Iterator[_Section]:
    tables = summary.tables_of(result)
    if table := tables.get("coefficients"):
        caption = "Each input's effect"
        if summary.INTERVAL in table.columns:
            caption += ", with its 95% interval"
        yield _Section("Coefficients", table, {caption: charts.forest(_effects(result, plan), table.columns[-1])})
    if table := tables.get("importances"):
        plot = charts.bars(table.rows[: charts.MAX_PLOT_ROWS], table.columns[0])
        yield _Section("Importances", table, {"The columns that the trees gain most from": plot})
    for place, (name, statistic) in enumerate((result.statistics or {}).items()):
        asked = plan.job.statistics[name]
        table = summary.statistics_table({"": statistic}, is_noisy=bool(result.privacy) or asked.kind == "survival")
        plot = None
        if isinstance(statistic.value, dict) and place < _MAX_STATISTIC_PLOTS:
            plot = (
                charts.survival(statistic) if asked.kind == "survival" else charts.bars(table.labelled_rows, asked.kind)
            )
        caption = "With 95% intervals" if len(table.columns) > 1 else ""
        yield _Section(f"{name}: {asked.description}", table, {caption: plot})
    if metrics := result.metrics:
        curves = {}
        if metrics.roc:
            curves = {"ROC curve": charts.roc({"": metrics}), "Calibration": charts.calibration(metrics)}
        yield _Section(f"On {'the held-out' if plan.job.trains else 'all the'} rows", tables["metrics"], curves)
    if (table := tables.get("confusion")) and len(table.rows) <= _MAX_CONFUSION_CLASSES:
        yield _Section("Confusion matrix", table, {})


def _effects(result: Result, plan: Plan) -> list[charts.Point]:
    """Return the coefficients and their intervals for a forest plot, without redundant or separated inputs.

    A number's is multiplied by its standard deviation, which is released with the model, so that all fit one axis.
    """
    model = required(result.model)
    design = plan.model.card.design
    shares = [base64.b64decode(share) for share in required(result.receipts).shares]
    _, inverse_scales = raw_scaling(plan.model.card, reconstruct(plan, shares))
    group_scales = [
        1 if group.is_indicator or inverse_scale <= 0 else 1 / inverse_scale
        for group, inverse_scale in zip(design.groups, inverse_scales, strict=True)
    ]
    scales = np.array(group_scales)[design.input_groups].tolist()
    left_out = {*model.redundant, *model.separated}
    points: list[charts.Point] = []
    for class_name, estimates in (model.classes or {"": model}).items():
        for name, scale in zip(design.input_names, scales, strict=True):
            title = f"{class_name}: {name}" if class_name else name
            value = (estimates.coefficients or {}).get(name)
            if value is None or name in left_out or title in left_out:
                continue
            interval = (estimates.intervals or {}).get(name)
            scaled_interval = (interval[0] * scale, interval[1] * scale) if interval else None
            title = title.removesuffix(name) + (result.labels or {}).get(name, name)
            points.append((title, value * scale, scaled_interval))
    return points
