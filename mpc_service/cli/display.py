"""Progress and results in the terminal. Names from jobs and files are shown as plain text."""

import math
from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table

from mpc_service.contract.coherence import TITLES
from mpc_service.contract.process import printable
from mpc_service.contract.result import Estimates, FittedModel, Metrics, Result, StatisticResult
from mpc_service.views import JobStatus, Quote

_RATIOS = {"poisson": "rate ratio", "cox": "hazard ratio"}
_MOST_ROWS = 200


def show_progress(statuses: Iterator[JobStatus]) -> JobStatus:
    """A bar in a terminal, and elsewhere a line for each stage. Gives the last status."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task, shown, interruptions = bar.add_task("", total=None), "", 0
        for status in statuses:
            progress = status.progress
            for cause in status.interruptions[interruptions:]:
                console.print(f"{status.id}: {printable(cause)} The job will go on from its last checkpoint.")
            stage, interruptions = printable(_stage(status)), len(status.interruptions)
            if stage != shown:
                bar.remove_task(task)
                task, shown = bar.add_task(stage, total=None), stage
                if not console.is_terminal:
                    console.print(f"{status.id}: {stage}")
            if progress and progress.total:
                bar.update(task, completed=progress.done, total=progress.total)
    return status


def _stage(status: JobStatus) -> str:
    pending = [node for node, approval in status.approvals.items() if approval.verdict == "pending"]
    if status.state == "awaiting_approval" and pending:
        return f"awaiting the approval of {', '.join(pending)}"
    return status.progress.stage if status.progress else status.state


def describe_quote(quote: Quote) -> str:
    parties = ", ".join(quote.rows)
    time = f", and about {math.ceil(quote.seconds):,} s" if quote.seconds is not None else ""
    cost = (
        f"{quote.steps:,} steps, {quote.rounds:,} rounds and {quote.bytes / 1e6:,.1f} MB among {parties}. "
        f"About {quote.memory_bytes / 1e9:.1f} GB of memory at each party{time}."
    )
    if quote.privacy and quote.charges:
        charges = ", ".join(f"{epsilon:.3g} at {party}" for party, epsilon in quote.charges.items())
        cost += f"\nThe charge is epsilon {charges}. {quote.privacy.statement}"
    return printable("\nNote: ".join([cost, *quote.warnings]))


def show_result(result: Result) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    source = f"{f'{result.rows:,} ' if result.rows else ''}rows from {', '.join(result.parties)}"
    if model := result.model:
        layers = f" ({'-'.join(map(str, model.layers))})" if model.layers else ""
        title = TITLES[model.kind]
        console.print(f"\n{title[0].upper()}{title[1:]}{layers} on {source}, as {model.id}", style="bold")
        _show_model(console, model)
    if result.statistics:
        console.print(f"\nStatistics on {source}", style="bold")
        console.print(_statistics(result.statistics, is_noisy=bool(result.privacy)))
        for name, statistic in result.statistics.items():
            if test := statistic.log_rank:
                console.print(
                    f"Log-rank test of {printable(name)}: chi-square {test.chi_square:.4g}, p {test.p_value:.2g}."
                )
    if result.metrics:
        console.print(_metrics(result.metrics, is_noisy=bool(result.privacy)))
    for party, metrics in (result.metrics_by_party or {}).items():
        if metrics:
            console.print(f"  {party}: {_metrics(metrics, is_noisy=False)}")
    if result.data and result.data.matched_rows:
        console.print(f"The parties have {result.data.matched_rows:,} IDs in common.")
    if result.data and (result.data.dropped_rows or result.data.imputed_cells):
        console.print(f"Dropped {result.data.dropped_rows:,} rows, and imputed {result.data.imputed_cells:,} cells.")
    if cost := result.cost:
        console.print(
            f"Took {cost.seconds:.1f} s: {cost.steps:,} steps, {cost.rounds:,} rounds, {cost.bytes / 1e6:,.1f} MB."
        )
    if privacy := result.privacy:
        console.print(printable("\n  ".join([f"Privacy: {privacy.statement} Not covered:", *privacy.outside])))
    for warning in result.warnings:
        console.print(f"Note: {printable(warning)}", style="yellow")


def _statistics(statistics: dict[str, StatisticResult], is_noisy: bool) -> Table:
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ["value", *["95% interval"] * is_noisy]:
        table.add_column(heading, justify="right", overflow="fold")

    def add(name: str, value: Any, interval: Any) -> None:
        if not isinstance(value, dict):
            table.add_row(printable(name), _figure(value, 6 if is_noisy else 12), *[_figure(interval, 7)] * is_noisy)
        for key in value if isinstance(value, dict) else ():
            add(f"{name}  {key}", value[key], interval and interval[key])

    for name, statistic in statistics.items():
        add(name, statistic.value, statistic.interval)
    return table


def _show_model(console: Console, model: FittedModel) -> None:
    for name, estimates in (model.classes or {"": model}).items():
        if len(estimates.coefficients or {}) > _MOST_ROWS:
            console.print("The coefficients are too many to show. --json and --out give them.")
            return
        if estimates.coefficients:
            console.print(_table(estimates, name and f"{printable(name)} against the first class", model.kind))
    if model.importances:
        ranked = sorted(model.importances.items(), key=lambda item: -item[1])[:10]
        console.print(printable(f"Most gain from: {', '.join(f'{name} {share:.0%}' for name, share in ranked)}."))
    if model.groups:
        console.print(f"Standard errors are clustered by {model.groups:,} groups.")
    if model.log_likelihood is not None:
        console.print(f"Log-likelihood {model.log_likelihood:,.3f}.")


def _table(estimates: Estimates, title: str, kind: str) -> Table:
    values = ({} if estimates.intercept is None else {"intercept": estimates.intercept}) | (
        estimates.coefficients or {}
    )
    columns = {
        "coefficient": values,
        "std. error": estimates.standard_errors,
        "95% interval": estimates.intervals,
        "p": estimates.p_values,
        _RATIOS.get(kind, "odds ratio"): estimates.ratios,
    }
    table = Table("", title=title or None, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading, figures in columns.items():
        if figures:
            table.add_column(heading, justify="right", overflow="fold")
    for name in values:
        cells = (_figure(figures[name], 2 if heading == "p" else 4) for heading, figures in columns.items() if figures)
        table.add_row(printable(name), *cells)
    return table


def _figure(value: float | tuple[float, float] | None, digits: int) -> str:
    if isinstance(value, tuple):
        return " to ".join(_figure(end, digits - 1) for end in value)
    return "-" if value is None else f"{value:.{digits}g}"


def _metrics(metrics: Metrics, is_noisy: bool) -> str:
    figures = []
    if metrics.accuracy is not None:
        figures.append(f"accuracy {metrics.accuracy:.1%}")
    if metrics.auc is not None:
        figures.append(f"AUC {metrics.auc:.3f} (95% interval {_figure(metrics.auc_interval, 4)})")
    if metrics.log_loss is not None:
        figures.append(f"log loss {metrics.log_loss:.4g}")
    if metrics.concordance is not None:
        figures.append(f"concordance {metrics.concordance:.3f}")
    if metrics.rmse is not None:
        figures.append(f"RMSE {metrics.rmse:.5g}")
    if metrics.r2 is not None:
        figures.append(f"R2 {metrics.r2:.3f}")
    where = f"{'With noise, on about' if is_noisy else 'On'} {metrics.rows:,} scored rows"
    return f"{where}: {', '.join(figures) or 'no figures'}."
