"""Infers what an expression can give from the ranges of its columns, by interval arithmetic."""

import itertools
import math
from collections.abc import Callable, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context

import numpy as np

from mpc_service.contract.job.expressions.expression import Expression
from mpc_service.contract.job.expressions.operations import LARGEST, TESTS, Step, applied, with_numpy
from mpc_service.contract.job.expressions.syntax import LARGEST_LITERAL
from mpc_service.contract.levels import Level

Interval = tuple[float, float]
Ranges = Callable[[str], Interval | None]  # Gives a raw or a derived column's range, if it is known.

UNBOUNDED: Interval = (-LARGEST, LARGEST)
# A published range often starts at 0. The range of its logarithm then starts at that of this part of its top.
LOG_FLOOR = 1e-9
_DIGITS = 12  # A range is rounded outward to these, since machines differ in the last digit of a logarithm.
_MOST_VALUES = 100


def step_intervals(expression: Expression, ranges: Ranges) -> list[Interval]:
    """Give for each step an interval that holds its values, but for the logarithms of those below `LOG_FLOOR`."""
    intervals: list[Interval] = []
    declared = {place: bounds for name, place in expression.derived if (bounds := ranges(name))}
    for place, step in enumerate(expression.steps):
        if place in declared:
            intervals.append(declared[place])
        elif step.operation == "number":
            intervals.append(ranges(step.column) or UNBOUNDED)
        else:
            intervals.append(_interval(step, [intervals[own] for own in step.inputs]))
    return intervals


def range_of(expression: Expression, ranges: Ranges) -> Interval | None:
    """Give a range for an expression's values, or None if they are unbounded or all the same."""
    low, high = step_intervals(expression, ranges)[-1]
    if not -LARGEST_LITERAL <= low < high <= LARGEST_LITERAL:
        return None
    return _rounded(low, ROUND_FLOOR), _rounded(high, ROUND_CEILING)


def values_of(expression: Expression, ranges: Ranges) -> list[Level] | None:
    """List the values that an expression can give, if its form shows them to be few."""
    found: list[set[float] | None] = []
    for step, (low, high) in zip(expression.steps, step_intervals(expression, ranges), strict=True):
        inputs = [found[place] for place in step.inputs]
        values = None
        if step.operation in (*TESTS, "provided"):
            values = {0.0, 1.0}
        elif step.operation in ("floor", "ceil", "round") and high - low < _MOST_VALUES:
            values = set(map(float, range(int(low), int(high) + 1)))
        elif not step.column and all(own is not None for own in inputs):
            values = _results(step, [sorted(own or ()) for own in inputs])
        found.append(values if values is None or len(values) <= _MOST_VALUES else None)
    if not found[-1]:
        return None
    if expression.type == "text":
        return [expression.levels[int(value)] for value in sorted(found[-1])]
    return [int(value) if value.is_integer() else value for value in sorted(found[-1])]


def _results(step: Step, inputs: Sequence[Sequence[float]]) -> set[float]:
    """Apply a step to every combination of these inputs, and give the results that are defined."""
    if step.operation in ("ifelse", "coalesce"):
        return {value for own in inputs[-2:] for value in own}
    results = np.ravel(applied(step, with_numpy, np.meshgrid(*inputs) if inputs else []))
    return set((results[~np.isnan(results)] + 0.0).tolist())


def _interval(step: Step, inputs: list[Interval]) -> Interval:
    """Every operation on numbers is monotone in each input on either side of 0, so its extremes are at corners."""
    if step.operation in (*TESTS, "provided"):
        return 0.0, 1.0
    if step.operation in ("date", "year", "day_number") and not (inputs and inputs[0][0] == inputs[0][1]):
        return UNBOUNDED
    has_pole = step.operation == "/" or (step.operation == "^" and step.values[0] < 0)
    if has_pole and inputs[-1][0] <= 0 <= inputs[-1][1]:
        return UNBOUNDED
    if step.operation == "log" and inputs[0][0] <= 0:
        if inputs[0][1] > LARGEST_LITERAL:
            return UNBOUNDED
        inputs = [(inputs[0][1] * LOG_FLOOR, inputs[0][1])]
    corners = [
        [end for end in itertools.chain(own, [0.0] * (own[0] < 0 < own[1])) if not math.isnan(end)] for own in inputs
    ]
    results = _results(step, corners)
    return (min(results), max(results)) if results else (math.nan, math.nan)


def _rounded(value: float, rounding: str) -> float:
    return float(Context(_DIGITS, rounding).create_decimal(repr(value)))
