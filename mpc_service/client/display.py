"""Progress and results in the terminal. Names from jobs and files are shown as plain text."""

import io
import sys
from collections.abc import Iterable, Iterator

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Table

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.pace import time_text
from mpc_service.common.process import one_line, printable
from mpc_service.contract.results import summary
from mpc_service.contract.results.result import Result
from mpc_service.contract.results.study import StudyResult
from mpc_service.contract.results.summary.document import MADE_UP, Chapter, document_of
from mpc_service.contract.wire.views import JobStatus

_MOST_LINES = 400
_MOST_IMPORTANCES = 10
_LINE_SECONDS = 60  # Without a terminal, the least time between two lines about one stage.


def show_progress(statuses: Iterator[JobStatus], clock: Clock = SYSTEM_CLOCK) -> JobStatus:
    """Show a job's progress, and return its last status.

    A terminal or a notebook gets a bar. Anything else gets a line for each stage and, while a stage goes on, at most
    one more each minute.
    """
    force_terminal = True if "ipykernel" in sys.modules else None
    console = Console(
        stderr=True, force_terminal=force_terminal, force_jupyter=False, markup=False, highlight=False, emoji=False
    )
    columns = [
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[time_left]}"),
    ]
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=None, time_left="")
        shown_stage = ""
        shown_interruptions = 0
        last_line_at = clock.monotonic()
        for status in statuses:
            for cause in status.interruptions[shown_interruptions:]:
                console.print(f"{status.id}: {printable(cause)} The job will go on from its last checkpoint.")
            shown_interruptions = len(status.interruptions)

            stage = one_line(status.stage)
            if stage != shown_stage:
                bar.remove_task(task)
                task = bar.add_task(stage, total=None, time_left="")
                shown_stage = stage
                last_line_at = clock.monotonic()
                if not console.is_terminal:
                    console.print(f"{status.id}: {stage}")
            progress = status.progress
            if not progress or not progress.total:
                continue
            bar.update(task, completed=progress.done, total=progress.total, time_left=_time_left(status))
            is_line_due = clock.monotonic() >= last_line_at + _LINE_SECONDS
            if is_line_due and progress.done < progress.total and not console.is_terminal:
                console.print(f"{status.id}: {one_line(progress_text(status))}", soft_wrap=True)
                last_line_at = clock.monotonic()
    return status


def progress_text(status: JobStatus) -> str:
    """Word a job's stage, with the steps done and the time left if they are known."""
    if not status.progress or not status.progress.total:
        return status.stage
    text = f"{status.stage}: {status.progress.done:,} of {status.progress.total:,}"
    time_left = _time_left(status)
    return f"{text}, {time_left}" if time_left else text


def _time_left(status: JobStatus) -> str:
    seconds = status.progress.seconds_left if status.progress else None
    return f"about {time_text(seconds)} left" if seconds else ""


def result_text(outcome: Result | StudyResult, width: int = 200, made_up: bool = False) -> str:
    """Format a result or a study as plain text. Each analysis has a heading, tables, and then facts and warnings."""
    text = io.StringIO()
    console = Console(
        file=text, width=width, color_system=None, force_jupyter=False, markup=False, highlight=False, emoji=False
    )
    document = document_of(outcome, made_up)
    marks = [MADE_UP] if document.made_up else []
    _print_lines(console, marks)
    if document.is_study:
        _print_lines(console, [f"{document.title}, as {document.id}", *document.preface])
    for chapter in document.chapters:
        if document.is_study:
            console.print()
            console.print(f"== {one_line(chapter.name)} ==")
        _print_chapter(console, chapter)
    if document.is_study:
        console.print()
        console.print("== The study ==")
    for table in document.tables.values():
        _print_table(console, table, _MOST_LINES)
    failures = [f"The analysis {name} FAILED: {reason}" for name, reason in document.failures.items()]
    _print_lines(console, [*failures, *(f"Note: {warning}" for warning in document.warnings), *marks])
    return "".join(f"{line.rstrip()}\n" for line in text.getvalue().splitlines())


def _print_chapter(console: Console, chapter: Chapter) -> None:
    result = chapter.result
    _print_lines(console, [f"{chapter.title}, as {result.model.id}" if result.model else chapter.title])
    _print_lines(console, chapter.introduction)
    for name, table in chapter.printed_tables.items():
        if name != "confusion":
            _print_table(console, table, _MOST_IMPORTANCES if name == "importances" else _MOST_LINES)
    console.print()
    _print_lines(console, chapter.remarks)
    if result.privacy:
        _print_lines(console, [f"Privacy: {result.privacy.statement} Not covered:"])
        _print_lines(console, [f"- {line}" for line in result.privacy.outside])
    _print_lines(console, [f"Note: {warning}" for warning in chapter.warnings])


def _print_table(console: Console, table: summary.Table, most_lines: int) -> None:
    layout = table.printed(most_lines)
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    grid.add_column(overflow="fold")
    for heading in layout.headings:
        grid.add_column(one_line(heading), justify="right", overflow="fold")
    for line in layout.lines:
        indent = "  " if line.is_indented else ""
        grid.add_row(indent + printable(line.label).replace("\n", r"\n"), *line.texts)
    console.print()
    _print_lines(console, [table.title])
    console.print(grid)
    _print_lines(console, layout.notes)


def _print_lines(console: Console, lines: Iterable[str]) -> None:
    for line in lines:
        console.print(one_line(line))
