"""A table of a result: its figures for programs, and its layout for people."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from mpc_service.contract.levels import spreadsheet_text
from mpc_service.contract.models.fitted import Interval
from mpc_service.contract.results.summary.formatting import HIDDEN, NOT_AVAILABLE, Cell, figure, p_value_text

INTERVAL = "95% interval"
MOST_LINES = 300

Row = tuple[str, list[Cell]]

_MARKS = {
    HIDDEN: "A hidden count is kept back by the disclosure limits. It need not be 0.",
    NOT_AVAILABLE: f"{NOT_AVAILABLE}: kept back by the disclosure limits, or not defined for these rows.",
}


class Line(NamedTuple):
    """A printed line of a table. `value` and `interval` are the effect that its first text gives, if it gives one."""

    label: str
    texts: Sequence[str] = ()
    is_indented: bool = False
    value: float | None = None
    interval: Interval | None = None


class Layout(NamedTuple):
    """A table as the terminal, the report and Word print it.

    `no_effect` is 1 if the lines' values are ratios, 0 if they are differences, and None if they are not effects.
    """

    headings: list[str]
    lines: list[Line]
    notes: Sequence[str] = ()
    no_effect: float | None = None


class Table(NamedTuple):
    """A table of figures with named rows.

    Attributes:
        columns: The names by which programs find the columns.
        rows: The figures, unrounded, under the names by which programs find them.
        digits: The significant digits of `texts`.
        labels: What people are shown in place of a row's name.
        title: The caption.
        layout: How it is printed, if not as its rows are.
        is_detail: Whether a report offers it only as a file.
    """

    columns: list[str]
    rows: list[Row]
    digits: int = 4
    labels: Mapping[str, str] = MappingProxyType({})
    title: str = ""
    layout: Layout | None = None
    is_detail: bool = False

    @property
    def labelled_rows(self) -> list[Row]:
        """The rows, each under the name that people are shown."""
        return [(self.labels.get(name, name), cells) for name, cells in self.rows]

    def texts(self) -> Iterator[tuple[str, list[str]]]:
        """Yield each row's label and its cells as text."""
        for label, cells in self.labelled_rows:
            yield label, [self._text(column, cell) for column, cell in zip(self.columns, cells, strict=True)]

    def _text(self, column: str, cell: Cell) -> str:
        return p_value_text(cell) if column == "p" and isinstance(cell, float) else figure(cell, self.digits)

    def printed(self, most_lines: int = MOST_LINES) -> Layout:
        """Give the layout with a text in every cell, at most so many lines, and a note on each mark in it."""
        layout = self.layout or Layout(self.columns, [Line(label, texts) for label, texts in self.texts()])
        blanks = [""] * len(layout.headings)
        lines = [line._replace(texts=[*line.texts, *blanks[len(line.texts) :]]) for line in layout.lines[:most_lines]]
        notes = list(layout.notes)
        notes += [note for mark, note in _MARKS.items() if any(mark in text for line in lines for text in line.texts)]
        if len(layout.lines) > most_lines:
            notes.append(f"These are the first {most_lines:,} of {len(layout.lines):,} lines. The CSV file has all.")
        return layout._replace(lines=lines, notes=notes)

    def flat(self) -> "Table":
        """Return the figures with their interval as two columns, `low` and `high`."""
        if INTERVAL not in self.columns:
            return self
        at = self.columns.index(INTERVAL)
        rows: list[Row] = []
        for name, cells in self.rows:
            interval = cells[at]
            low, high = interval if isinstance(interval, tuple) else (None, None)
            rows.append((name, [*cells[:at], low, high, *cells[at + 1 :]]))
        return Table([*self.columns[:at], "low", "high", *self.columns[at + 1 :]], rows)

    def csv(self, made_up: bool = False) -> str:
        """Write the figures as CSV, with names escaped so that a spreadsheet cannot take them for formulas.

        Figures that are `made_up` get a last column that says so.
        """
        flat = self.flat()
        mark = {"data": "made up"} if made_up else {}
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(["name", *map(spreadsheet_text, flat.columns), *mark])
        writer.writerows([spreadsheet_text(name), *cells, *mark.values()] for name, cells in flat.rows)
        return text.getvalue()
