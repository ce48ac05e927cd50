"""Chooses the plots that go with each table of a report."""

from mpc_service.common.pages import charts
from mpc_service.contract.errors import required
from mpc_service.contract.results.result import Metrics
from mpc_service.contract.results.summary.curves import curves_of
from mpc_service.contract.results.summary.descriptive import CURVE_KINDS, stages_of, values_table
from mpc_service.contract.results.summary.document import Chapter

Plots = dict[str, str | None]  # Each plot's SVG by its caption, or None if there is nothing to draw.

_MOST_PLOTS = 12  # For one table.


def plots_of(chapter: Chapter, name: str) -> Plots:
    """Draw the plots of the chapter's table with this name."""
    table = chapter.tables[name]
    result = chapter.result
    if name == "flow":
        return {"": charts.flow_chart(stages_of(required(required(result.data).flow)))}
    if name == "statistics":
        return _bar_charts(chapter)
    if name.startswith("statistics."):
        return _curves(chapter, name.removeprefix("statistics."))
    if name == "importances":
        plot = charts.bars(table.rows[: charts.MAX_PLOT_ROWS], table.columns[0])
        return {"The columns that the trees gain most from": plot}
    if name == "metrics":
        return _metrics(required(result.metrics))
    if name == "balance":
        return {"Balance before and after weighting": charts.balance(table.labelled_rows)}
    return {"Forest plot": charts.forest(table.layout)} if table.layout else {}


def _bar_charts(chapter: Chapter) -> Plots:
    plots: Plots = {}
    is_noisy = bool(chapter.plan.job.privacy)
    for name, statistic in required(chapter.result.statistics).items():
        asked = chapter.plan.job.statistics[name]
        if (
            isinstance(statistic.value, dict)
            and f"statistics.{name}" not in chapter.tables
            and len(plots) < _MOST_PLOTS
        ):
            caption = f"{name}: {asked.description}{', with 95% intervals' if is_noisy else ''}"
            plots[caption] = charts.bars(values_table({"": statistic}, is_noisy).labelled_rows, asked.kind)
    return plots


def _curves(chapter: Chapter, name: str) -> Plots:
    job = chapter.plan.job
    asked = job.statistics[name]
    if asked.kind not in CURVE_KINDS:
        return {}
    plots: Plots = {}
    for curves in curves_of(required(chapter.result.statistics)[name], asked.by)[:_MOST_PLOTS]:
        what = "Survival" if curves.cause is None else f"Cumulative incidence of cause {curves.cause}"
        plots[f"{what}, with 95% intervals"] = charts.step_curves(curves, required(job.data.label).column)
    return plots


def _metrics(metrics: Metrics) -> Plots:
    return {
        "ROC curve": charts.roc({"": metrics}) if metrics.roc else None,
        "Calibration": charts.calibration(metrics) if metrics.calibration else None,
    }
