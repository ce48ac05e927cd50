"""Progress and results in the terminal. Names from jobs and files are shown as plain text."""

import io
import sys
from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table

from mpc_service.common.process import one_line, printable
from mpc_service.contract.results import summary
from mpc_service.contract.results.result import Result
from mpc_service.contract.results.study import StudyResult
from mpc_service.contract.wire.views import JobStatus

_MAXIMUM_COEFFICIENTS = 400
_MAXIMUM_IMPORTANCES = 10


def show_progress(statuses: Iterator[JobStatus]) -> JobStatus:
    """Show a job's progress, and return its last status.

    A terminal or a notebook gets a bar. Anything else gets a line for each stage.
    """
    force_terminal = True if "ipykernel" in sys.modules else None
    console = Console(
        stderr=True, force_terminal=force_terminal, force_jupyter=False, markup=False, highlight=False, emoji=False
    )
    columns = [TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()]
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=None)
        shown_stage = ""
        shown_interruptions = 0
        for status in statuses:
            for cause in status.interruptions[shown_interruptions:]:
                console.print(f"{status.id}: {printable(cause)} The job will go on from its last checkpoint.")
            shown_interruptions = len(status.interruptions)

            stage = one_line(status.stage)
            if stage != shown_stage:
                bar.remove_task(task)
                task = bar.add_task(stage, total=None)
                shown_stage = stage
                if not console.is_terminal:
                    console.print(f"{status.id}: {stage}")
            if status.progress and status.progress.total:
                bar.update(task, completed=status.progress.done, total=status.progress.total)
    return status


def result_text(outcome: Result | StudyResult, width: int = 200, made_up: bool = False) -> str:
    """Format a result or a study as plain text."""
    parts = [f"{summary.MADE_UP}\n"] if made_up else []
    if isinstance(outcome, Result):
        return "\n".join([*parts, _analysis_text(outcome, width)])
    parts.append(one_line(summary.heading(outcome)) + "\n")
    parts += [f"{name}: {_analysis_text(result, width)}" for name, result in outcome.analyses.items()]
    parts += [one_line(f"{name} failed: {reason}") + "\n" for name, reason in outcome.failures.items()]
    parts += [one_line(f"Note: {warning}") + "\n" for warning in outcome.warnings]
    return "\n".join(parts)


def _analysis_text(result: Result, width: int) -> str:
    """Format a result as plain text: a heading, its tables, and then its facts and warnings."""
    text = io.StringIO()
    console = Console(
        file=text, width=width, color_system=None, force_jupyter=False, markup=False, highlight=False, emoji=False
    )
    heading = summary.heading(result)
    if result.model:
        heading += f", as {result.model.id}"
    console.print(one_line(heading))

    tables = summary.tables_of(result)
    lines = list(summary.facts(result))
    coefficients = tables.get("coefficients")
    if coefficients and len(coefficients.rows) > _MAXIMUM_COEFFICIENTS:
        lines.insert(0, "The coefficients are too many to show. The result's JSON has them.")
    elif coefficients:
        console.print(_table(coefficients))
    elif statistics := tables.get("statistics"):
        console.print(_table(statistics))
    if importances := tables.get("importances"):
        console.print(_table(importances._replace(rows=importances.rows[:_MAXIMUM_IMPORTANCES])))
    if result.metrics_by_party and (metrics := tables.get("metrics")):
        console.print(_table(metrics))

    if result.privacy:
        lines.append(f"Privacy: {result.privacy.statement} Not covered:")
        lines.extend(f"- {line}" for line in result.privacy.outside)
    lines.extend(f"Note: {warning}" for warning in result.warnings)
    for line in lines:
        console.print(one_line(line))
    return text.getvalue()


def _table(given: summary.Table) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(overflow="fold")
    for heading in given.columns:
        table.add_column(heading, justify="right", overflow="fold")
    for name, cells in given.texts():
        table.add_row(printable(name).replace("\n", r"\n"), *cells)
    return table
