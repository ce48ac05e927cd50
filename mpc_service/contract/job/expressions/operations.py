"""The fixed list of operations that an expression is made of, and their interpreter.

Every value is a double, a truth value is 1 or 0, and NaN is a missing value. Each operation is written once, in some of
ONNX's operators. An owner runs those with numpy, and the exporter adds them to a graph, so the two cannot drift apart.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

LARGEST = 1e300  # Arithmetic saturates here, so that no value is ever infinite.


class Step(NamedTuple):
    """One operation, on the results of the earlier steps `inputs` or else on a `column`, with any fixed `values`."""

    operation: str
    inputs: tuple[int, ...] = ()
    values: tuple[Any, ...] = ()
    column: str = ""


class Operators(Protocol):
    """Applies one of ONNX's operators, by its name."""

    def __call__(self, operator: str, /, *operands: Any) -> Any:
        """Give the operator's result."""


_NUMPY: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Div": np.divide,
    "Equal": np.equal,
    "Exp": np.exp,
    "Floor": np.floor,
    "Greater": np.greater,
    "IsNaN": np.isnan,
    "Less": np.less,
    "Log": np.log,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": np.power,
    "Round": np.rint,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
}


def with_numpy(operator: str, /, *operands: Any) -> Any:
    """Apply an operator to arrays. No value raises or warns."""
    with np.errstate(all="ignore"):
        return _NUMPY[operator](*operands)


def interpret(steps: Sequence[Step], op: Operators, read: Callable[[Step], Any]) -> Iterator[Any]:
    """Yield the result of each step in turn. `read` gives those of the steps that read a column."""
    results: list[Any] = []
    for step in steps:
        inputs = [results[place] for place in step.inputs]
        results.append(read(step) if step.column else applied(step, op, inputs))
        yield results[-1]


def applied(step: Step, op: Operators, inputs: Sequence[Any]) -> Any:
    """Give the result of a step that reads no column."""

    def on_doubles(operator: str, /, *operands: Any) -> Any:
        return op(operator, *(np.array(own, np.float64) if type(own) in (int, float) else own for own in operands))

    return OPERATIONS[step.operation](on_doubles, *inputs, *step.values)


def truth(op: Operators, holds: Any, *operands: Any) -> Any:
    """Give 1 where a test holds and 0 elsewhere, but a missing value where any of its operands is one."""
    return _unless_missing(op, op("Where", holds, 1, 0), *operands)


def _unless_missing(op: Operators, result: Any, *operands: Any) -> Any:
    for operand in operands:
        result = op("Where", op("IsNaN", operand), math.nan, result)
    return result


def _saturated(op: Operators, value: Any) -> Any:
    return op(
        "Where", op("Greater", value, LARGEST), LARGEST, op("Where", op("Less", value, -LARGEST), -LARGEST, value)
    )


def _divide(op: Operators, dividend: Any, divisor: Any) -> Any:
    return op("Where", op("Equal", divisor, 0), math.nan, _saturated(op, op("Div", dividend, divisor)))


def _power(op: Operators, base: Any, exponent: float) -> Any:
    result = _unless_missing(op, _saturated(op, op("Pow", base, exponent)), base)
    return op("Where", op("Equal", base, 0), math.nan, result) if exponent < 0 else result


def _log(op: Operators, value: Any, base: float | None = None) -> Any:
    result = op("Where", op("Greater", value, 0), op("Log", value), math.nan)
    if base is None:
        return result
    # Rounded to 13 places, so that the logarithm of a power of the base is whole.
    return op("Div", op("Round", op("Mul", result, 1e13 / math.log(base))), 1e13)


def _logical(op: Operators, left: Any, right: Any, decisive: int) -> Any:
    """Kleene's `and` and `or`: one `decisive` operand settles the result, even if the other is missing."""
    is_settled = op("Or", op("Equal", left, decisive), op("Equal", right, decisive))
    return op("Where", is_settled, decisive, _unless_missing(op, 1 - decisive, left, right))


def _among(op: Operators, value: Any, *numbers: float) -> Any:
    found = op("Equal", value, numbers[0])
    for number in numbers[1:]:
        found = op("Or", found, op("Equal", value, number))
    return truth(op, found, value)


def _year(op: Operators, date: Any) -> Any:
    return op("Floor", op("Div", date, 10_000))


def _day_number(op: Operators, date: Any) -> Any:
    """Count the days from a fixed one to a date of the form YYYYMMDD. Years start in March, so a leap day is last."""

    def quotient(value: Any, divisor: int) -> Any:
        return op("Floor", op("Div", value, divisor))

    year = _year(op, date)
    month = op("Sub", quotient(date, 100), op("Mul", year, 100))
    day = op("Sub", date, op("Mul", quotient(date, 100), 100))
    is_early = op("Less", month, 3)
    year = op("Sub", year, op("Where", is_early, 1, 0))
    month = op("Add", month, op("Where", is_early, 9, -3))
    leap_days = op("Add", op("Sub", quotient(year, 4), quotient(year, 100)), quotient(year, 400))
    in_year = op("Add", quotient(op("Add", op("Mul", month, 153), 2), 5), day)
    return op("Add", op("Add", op("Mul", year, 365), leap_days), in_year)


def _spline(op: Operators, value: Any, term: int, *knots: float) -> Any:
    """One non-linear term of a restricted cubic spline, divided by the square of the knots' span as Harrell has it.

    Past the last knot it is continued by its slope, since the cubes would cancel there and take the digits with them.
    """
    own, before_last, last = knots[term - 1], knots[-2], knots[-1]
    span = last - knots[0]

    def past(knot: float, point: Any) -> Any:
        return op("Where", op("Less", point, knot), 0, op("Div", op("Sub", point, knot), span))

    inside = op("Where", op("Greater", value, last), last, value)
    second = op("Mul", op("Pow", past(before_last, inside), 3), (last - own) / (last - before_last))
    cubic = op("Sub", op("Pow", past(own, inside), 3), second)
    tail = op("Mul", past(last, value), 3 * (last - own) / span * (before_last - own) / span)
    return _saturated(op, op("Mul", op("Add", cubic, tail), span))


# Each takes the operators, then its inputs, and then its step's values.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "constant": lambda op, value: np.array(value, np.float64),
    "+": lambda op, left, right: _saturated(op, op("Add", left, right)),
    "-": lambda op, left, right: _saturated(op, op("Sub", left, right)),
    "*": lambda op, left, right: _saturated(op, op("Mul", left, right)),
    "/": _divide,
    "^": _power,
    "negative": lambda op, value: op("Neg", value),
    "abs": lambda op, value: op("Abs", value),
    "sqrt": lambda op, value: op("Sqrt", value),
    "exp": lambda op, value: _saturated(op, op("Exp", value)),
    "log": _log,
    "floor": lambda op, value: op("Floor", value),
    "ceil": lambda op, value: op("Neg", op("Floor", op("Neg", value))),
    "round": lambda op, value: op("Round", value),
    "min": lambda op, left, right: _unless_missing(op, op("Where", op("Less", left, right), left, right), left),
    "max": lambda op, left, right: _unless_missing(op, op("Where", op("Less", right, left), left, right), left),
    "spline": _spline,
    "year": _year,
    "day_number": _day_number,
    "==": lambda op, left, right: truth(op, op("Equal", left, right), left, right),
    "<": lambda op, left, right: truth(op, op("Less", left, right), left, right),
    "in": _among,
    "not": lambda op, value: op("Sub", 1, value),
    "and": lambda op, left, right: _logical(op, left, right, 0),
    "or": lambda op, left, right: _logical(op, left, right, 1),
    "is_missing": lambda op, value: truth(op, op("IsNaN", value)),
    "ifelse": lambda op, test, yes, no: _unless_missing(op, op("Where", op("Equal", test, 1), yes, no), test),
    "coalesce": lambda op, first, second: op("Where", op("IsNaN", first), second, first),
    "provided": lambda op, value, test: op("Where", op("Equal", test, 1), value, math.nan),
}
# The operations that give a truth value.
TESTS = ("among", "startswith", "blank", "==", "<", "in", "not", "and", "or", "is_missing")


def is_partial(step: Step, steps: Sequence[Step]) -> bool:
    """Tell whether a step can be undefined although its inputs have values, as a division by zero is."""
    if step.operation == "/":
        return steps[step.inputs[1]].operation != "constant"
    if step.operation == "^":
        return bool(step.values[0] < 0 or step.values[0] % 1)
    return step.operation in ("log", "sqrt", "provided")
