"""Works out a job's expressions on an owner's table. Every row takes the same steps, and none can make one fail."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpc_service.common.reading.cells import Cells, Flags, Index
from mpc_service.contract.job.data_section import Data
from mpc_service.contract.job.expressions.expression import Expression
from mpc_service.contract.job.expressions.operations import Step, applied, interpret, is_partial, with_numpy
from mpc_service.contract.levels import fold, is_number
from mpc_service.contract.privacy.expression_sets import CROWD, STANDS_OUT, RowSet
from parties.data.faults import FaultHandler
from parties.learning.inputs import Floats

_CHUNK_ROWS = 1 << 14  # The results of all an expression's steps are held for this many rows at a time.


class Derivation:
    """Interprets expressions on one table.

    Args:
        data: The job's section, for its codes of missing values.
        cells: Gives a raw column.
        rows: The number of the table's rows.
        checked: Gives the rows in which a column's value can be at fault.
        on_fault: Is told of a text where a number or a date is needed. That is a fault of the column as a whole,
            whichever branch of an expression its row takes.
        reported: The faults that it has been told of, each of which is reported only once. It is added to.
    """

    def __init__(
        self,
        data: Data,
        cells: Callable[[str], Cells],
        rows: int,
        checked: Callable[[str], Flags],
        on_fault: FaultHandler,
        reported: set[tuple[str, str]],
    ) -> None:
        self._data = data
        self._cells = cells
        self._rows = rows
        self._checked = checked
        self._on_fault = on_fault
        self._reported = reported

    def evaluate(self, expression: Expression) -> tuple[Floats, Flags]:
        """Return each row's value or NaN, and the rows that have none because a step was undefined."""
        values = np.empty(self._rows)
        is_undefined = np.zeros(self._rows, bool)
        partial = [place for place, step in enumerate(expression.steps) if is_partial(step, expression.steps)]
        for rows, results in self._results(expression):
            values[rows] = results[-1]
            for place in partial:
                # A divisor alone decides, or a code for a missing dividend would pick the rows by a second column.
                deciding = results[expression.steps[place].inputs[-1]]
                is_undefined[rows] |= _fails(expression.steps[place], deciding)
        return values, is_undefined & np.isnan(values)

    def members(self, sets: Sequence[RowSet], passing: Callable[[str], Flags]) -> Flags:
        """Return a matrix that tells for each row whether it is in each set.

        No set has a row that fails a rule on one of the set's own columns, for which `passing` gives those that pass.
        """
        members = np.zeros((self._rows, len(sets)), bool)

        @functools.cache
        def outcome(test: Expression) -> tuple[Flags, Flags]:
            values, _ = self.evaluate(test)
            return values == 1, values == 0

        for place, found in enumerate(sets):
            among = np.all([passing(column) for column in found.columns], axis=0)
            if found.kind in ("stands_out", "towers"):
                values = np.where(among, self.evaluate(found.parts[0])[0], np.nan)
                members[:, place] = _standing_out(values, only_towering=found.kind == "towers")
                continue
            true, false = outcome(found.parts[0])
            other_true, other_false = outcome(found.parts[-1])
            by_kind = {"true": true, "false": false, "agree": (true & other_true) | (false & other_false)}
            differ = (true & other_false) | (false & other_true)
            members[:, place] = among & by_kind.get(found.kind, differ)
        return members

    def _results(self, expression: Expression) -> Iterator[tuple[slice, list[Any]]]:
        """Yield the results of all an expression's steps, for some rows at a time."""
        columns = {name: self._cells(name) for name in {step.column for step in expression.steps if step.column}}
        by_spelling = {step: self._read(step, columns[step.column]) for step in expression.steps if step.column}
        for start in range(0, self._rows, _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            read = {step: values[columns[step.column].codes[rows]] for step, values in by_spelling.items()}
            yield rows, list(interpret(expression.steps, with_numpy, read.__getitem__))

    def _read(self, step: Step, cells: Cells) -> Floats:
        """Return what a step reads from each of a column's spellings."""
        is_missing = cells.missing(self._data.missing_codes(step.column))
        if step.operation == "blank":
            return is_missing.astype(np.float64)
        if step.operation == "among":
            values: Any = cells.among(step.values)
            # Otherwise a remark among a column's numbers would pass for a number that is not listed.
            if self._data.operand(step.column).type == "number" and all(map(is_number, step.values)):
                self._report_text(step._replace(operation="number"), cells, np.isnan(cells.numbers) & ~is_missing)
        elif step.operation == "startswith":
            found = [pc.starts_with(cells.spellings, fold(prefix), ignore_case=True) for prefix in step.values]
            values = np.any(found, axis=0)
        else:
            values = cells.days if step.operation == "date" else cells.numbers
            self._report_text(step, cells, np.isnan(values) & ~is_missing)
        return np.where(is_missing, np.nan, values)

    def _report_text(self, step: Step, cells: Cells, is_text: Flags) -> None:
        is_faulty = is_text[cells.codes] & self._checked(step.column)
        if is_faulty.any() and (fold(step.column), step.operation) not in self._reported:
            self._reported.add((fold(step.column), step.operation))
            message = f"column {step.column!r} holds text where an expression expects {step.operation}s"
            fix = "correct the file, or list that text under data.missing"
            self._on_fault(is_faulty, f"{message}; {fix}", cells.evidence(is_faulty))


def _fails(step: Step, deciding: Floats) -> Flags:
    """Flag the values of a step's last input that leave it undefined, whatever any other input is."""
    others = [np.float64(1)] * (len(step.inputs) - 1)
    return np.asarray(np.isnan(applied(step, with_numpy, [*others, deciding])) & ~np.isnan(deciding))


def _standing_out(values: Floats, only_towering: bool) -> Flags:
    present = values[~np.isnan(values)]
    if not present.size:
        return np.zeros(len(values), bool)
    distances = np.abs(values - np.median(present))
    stands_out = distances > STANDS_OUT * np.nanmax(distances)
    towers = ((distances > 0) & ~stands_out).sum() >= CROWD * stands_out.sum()
    return np.asarray(stands_out & (towers or not only_towering))


def as_cells(expression: Expression, values: Floats, lines: Index) -> Cells:
    """Turn an expression's values into a column like any of the owner's. A number's text keeps all its bits."""
    column = pa.array(values, from_pandas=True)
    if expression.type == "text":
        column = pa.array(expression.levels).take(column.cast(pa.int32()))
    return Cells.of(column, lines)
