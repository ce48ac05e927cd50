"""Checks an expression's types, and compiles it to a list of steps on the owners' raw columns.

A derived column that it names is compiled into it, once however often it is named, and counts towards its limits.
"""

import datetime
import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, cast

from mpc_service.contract import limits
from mpc_service.contract.errors import JobError
from mpc_service.contract.job.expressions.expression import Expression, Type
from mpc_service.contract.job.expressions.operations import TESTS, Step, applied, with_numpy
from mpc_service.contract.job.expressions.syntax import DEPTH, LARGEST_LITERAL, Node, Source, literal
from mpc_service.contract.job.parsing import near
from mpc_service.contract.levels import ALWAYS_MISSING, Level, fold, level_key

PARTS = 500  # The names, literals, operators and calls in one expression, with those of the derived columns in it.
JOB_STEPS = 10_000  # The operations of all a job's derived columns.
JOB_CHARACTERS = 100_000  # Their texts, which take time to parse even where they come to few operations.
LARGEST_EXPONENT = 10
KNOTS = range(3, 11)

Definitions = tuple[tuple[str, str], ...]  # The name and the text of each derived column.


@functools.lru_cache(maxsize=2048)
def compile_expression(source: Source, definitions: Definitions = (), part: Node | None = None) -> Expression:
    """Compile an expression, or that `part` of a formula. Raise a `JobError` that points at whatever is wrong."""
    return _Compiler(source, definitions).compiled(part or source.expression())


def compile_rule(source: Source, definitions: Definitions) -> Expression:
    """Compile an expression that selects rows, which must be true or false."""
    expression = compile_expression(source, definitions)
    if expression.type != "truth":
        raise source.error(source.expression(), "a rule must be true or false; compare it with something, as in x == 1")
    return expression


@functools.lru_cache(maxsize=64)
def compile_definitions(definitions: Definitions) -> Mapping[str, Expression]:
    """Compile a job's derived columns, and give them by their folded names."""
    if sum(len(text) for _, text in definitions) > JOB_CHARACTERS:
        message = f"with those that a formula adds, these have over {JOB_CHARACTERS:,} characters in all"
        raise JobError(("data.derive", f"{message}; use fewer, or fewer levels in an interaction"))
    expressions = {}
    steps = 0
    for name, text in definitions:
        expressions[fold(name)] = compile_expression(Source(f"data.derive.{name}", text), definitions)
        steps += len(expressions[fold(name)].steps)
        if steps > JOB_STEPS:
            raise JobError(("data.derive", f"these have over {JOB_STEPS:,} operations in all; use fewer"))
    return expressions


def rising_numbers(source: Source, node: Node, counts: range, what: str) -> list[float]:
    """Read a list of rising numbers, such as knots."""
    numbers = [float(value) for value in map(literal, node.children) if isinstance(value, int | float)]
    is_listed = node.kind == "items" and len(numbers) == len(node.children) and len(numbers) in counts
    if not is_listed or numbers != sorted(set(numbers)):
        message = f"list {counts[0]} to {counts[-1]} rising {what}, like [40, 55, 70]; none are chosen from the data"
        raise source.error(node, message)
    return numbers


class _Value(NamedTuple):
    """What a node gives. A column or a text has no step until its use shows how it is to be read."""

    type: Type | Literal["column", "literal"]
    step: int = -1
    text: str = ""


class _Compiler:
    """Compiles one expression."""

    def __init__(self, source: Source, definitions: Definitions) -> None:
        self._source = source
        self._definitions = {fold(name): (name, text) for name, text in definitions}
        self._derived: dict[str, _Value | None] = {}  # None while it is being compiled.
        self._steps: list[Step] = []
        self._places: dict[Step, int] = {}
        self._levels: dict[str, str] = {}
        self._parts = 0
        self._depth = 0

    def compiled(self, tree: Node) -> Expression:
        value = self._settled(self._value(tree))
        derived = tuple((name, own.step) for name, own in self._derived.items() if own)
        expression = Expression.of(self._steps, value.step, cast(Type, value.type), (*self._levels.values(),), derived)
        if not expression.columns:
            raise self._source.error(tree, "this reads no column; write a column's name bare, or in `backticks`")
        return expression

    def _value(self, node: Node) -> _Value:
        self._parts += max(1, len(node.children) - 1)
        self._depth += 1
        if self._parts > PARTS or self._depth > DEPTH:
            message = f"with the derived columns in it, an expression has at most {PARTS} parts, nested {DEPTH} deep"
            raise self._source.error(node, f"{message}; simplify it")
        value = self._unlimited(node)
        self._depth -= 1
        return value

    def _unlimited(self, node: Node) -> _Value:
        match node.kind:
            case "number":
                return self._step(node, "constant", values=[float(node.value)])
            case "text":
                return _Value("literal", text=node.value)
            case "word" if node.value == "null":
                return self._step(node, "constant", values=[math.nan])._replace(type="null")
            case "word":
                return self._step(node, "constant", values=[float(node.value == "true")])._replace(type="truth")
            case "name":
                return self._named(node)
            case "brackets":
                return self._value(node.children[0])
            case "prefix" if node.value == "not":
                return self._step(node, "not", self._truth(node.children[0]))
            case "prefix":
                operand = self._number(node.children[0])
                return self._step(node, "negative", operand) if node.value == "-" else operand
            case "chain":
                return self._chain(node)
            case "call":
                return self._call(node)
        raise self._source.error(node, "a list stands only after `in`, and these arguments have no names; correct it")

    def _named(self, node: Node) -> _Value:
        if fold(node.value) not in self._definitions:
            return _Value("column", text=node.value.strip())
        name, text = self._definitions[fold(node.value)]
        if name not in self._derived:
            outer = self._source
            self._derived[name] = None
            self._source = Source(f"data.derive.{name}", text)
            self._derived[name] = self._value(self._source.expression())
            self._source = outer
        value = self._derived[name]
        if value is None:
            raise self._source.error(node, f"{name!r} is derived from itself; give the new column another name")
        return value

    def _step(self, node: Node, operation: str, *inputs: _Value, values: Sequence[Any] = ()) -> _Value:
        """Add a step. One on constants alone is worked out now."""
        step = Step(operation, tuple(value.step for value in inputs), tuple(values))
        kind: Type = "truth" if operation in TESTS else "number"
        constants = [self._constant(value) for value in inputs]
        if operation == "/" and constants[1] == 0:
            raise self._source.error(node, "this divides by zero; correct it")
        if inputs and None not in constants:
            result = float(applied(step, with_numpy, constants))
            if not abs(result) <= LARGEST_LITERAL:
                raise self._source.error(node, f"this is undefined, or above {LARGEST_LITERAL:g}; correct it")
            step = Step("constant", values=(result,))
        return _Value(kind, self._place(step))

    def _read(self, column: _Value, operation: str, values: Sequence[Level] = ()) -> _Value:
        step = Step(operation, (), tuple(values), column.text)
        return _Value("truth" if operation in TESTS else "number", self._place(step))

    def _place(self, step: Step) -> int:
        if step not in self._places:
            self._places[step] = len(self._steps)
            self._steps.append(step)
        return self._places[step]

    def _constant(self, value: _Value) -> float | None:
        step = self._steps[value.step]
        return step.values[0] if step.operation == "constant" else None

    def _settled(self, value: _Value) -> _Value:
        """Take a column as a number, and a literal text as a level of the result."""
        if value.type == "column":
            return self._read(value, "number")
        if value.type != "literal":
            return value
        if level_key(value.text) in ALWAYS_MISSING:
            return _Value("null", self._place(Step("constant", values=(math.nan,))))
        self._levels.setdefault(level_key(value.text), value.text)
        place = list(self._levels).index(level_key(value.text))
        return _Value("text", self._place(Step("constant", values=(float(place),))))

    def _number(self, node: Node, value: _Value | None = None) -> _Value:
        value = value or self._value(node)
        if value.type in ("literal", "text"):
            raise self._source.error(node, "this is a text, where a number is needed; a column's name has no quotes")
        if value.type == "null":
            raise self._source.error(node, "null is only a result of ifelse(); test for it with is_missing()")
        return self._settled(value)._replace(type="number")

    def _truth(self, node: Node) -> _Value:
        value = self._value(node)
        if value.type != "truth":
            raise self._source.error(node, "this must be true or false; compare it with something, as in x == 1")
        return value

    def _date(self, node: Node, value: _Value | None = None) -> _Value:
        value = value or self._value(node)
        if value.type == "column":
            return self._read(value, "date")
        if value.type != "literal" or not _is_date(value.text):
            raise self._source.error(node, 'this must be a column of dates, or a date in quotes like "2024-01-31"')
        return self._step(node, "constant", values=[float(value.text.replace("-", ""))])

    def _chain(self, node: Node) -> _Value:
        first, *rest = node.children
        operator = node.value[0]
        if operator == ":":
            raise self._source.error(node, "a colon joins the terms of a formula; in an expression, multiply with *")
        if operator in ("^", "**"):
            base = self._number(first)
            exponent = self._constant(self._number(rest[0]))
            if exponent is None or abs(exponent) > LARGEST_EXPONENT:
                message = f"an exponent is a fixed number from -{LARGEST_EXPONENT} to {LARGEST_EXPONENT}; or use exp()"
                raise self._source.error(rest[0], message)
            return self._step(node, "^", base, values=[exponent])
        if operator in ("in", "not in"):
            found = self._among(first, self._value(first), self._listed(rest[0]))
            return found if operator == "in" else self._step(node, "not", found)
        if operator in ("and", "or", "+", "-", "*", "/"):
            operand: Callable[[Node], _Value] = self._truth if operator in ("and", "or") else self._number
            result = operand(first)
            for symbol, child in zip(node.value, rest, strict=True):
                result = self._step(node, symbol, result, operand(child))
            return result
        pairs = zip(node.value, itertools.pairwise(node.children), strict=True)
        tests = [self._comparison(node, symbol, left, right) for symbol, (left, right) in pairs]
        return functools.reduce(lambda left, right: self._step(node, "and", left, right), tests)

    def _comparison(self, node: Node, symbol: str, left: Node, right: Node) -> _Value:
        """Every comparison is `==`, `<`, or the opposite of one."""
        if symbol in (">", "<=") or (symbol in ("==", "!=") and _levels_of(left)):
            left, right = right, left
        first, second = self._value(left), self._value(right)
        is_on_dates = any(value.type == "literal" and _is_date(value.text) for value in (first, second))
        operation = "==" if symbol in ("==", "!=") else "<"
        if is_on_dates:
            test = self._step(node, operation, self._date(left, first), self._date(right, second))
        elif operation == "==" and (levels := _levels_of(right)):
            test = self._among(left, first, levels)
        else:
            test = self._step(node, operation, self._number(left, first), self._number(right, second))
        return self._step(node, "not", test) if symbol in ("!=", "<=", ">=") else test

    def _listed(self, node: Node) -> list[Level]:
        listed = [_levels_of(child) for child in node.children]
        if node.kind != "items" or not 0 < len(listed) <= limits.LEVELS or not all(listed):
            raise self._source.error(
                node, f'list 1 to {limits.LEVELS} numbers or texts here, like [1, 2] or ["a", "b"]'
            )
        return [level for levels in listed for level in levels]

    def _among(self, node: Node, value: _Value, levels: Sequence[Level]) -> _Value:
        """A column is compared as the levels of a category are, so letter case and 1 or 1.0 make no difference."""
        if value.type == "column":
            return self._read(value, "among", levels)
        if value.type == "text":
            known = list(self._levels)
            if unknown := [level for level in levels if level_key(level) not in known]:
                raise self._source.error(
                    node, f"this is never {unknown[0]!r}{near(str(unknown[0]), known)}; correct it"
                )
            return self._step(node, "in", value, values=[float(known.index(level_key(level))) for level in levels])
        number = self._number(node, value)
        if any(isinstance(level, str) and level not in ("true", "false") for level in levels):
            raise self._source.error(node, "this is a number, and cannot be compared with a text; remove the quotes")
        numbers = [float(level) for level in levels if not isinstance(level, str)]
        if not numbers:
            raise self._source.error(node, "this is a number; compare it with true or false, without quotes")
        return self._step(node, "in", number, values=numbers)

    def _call(self, node: Node) -> _Value:
        name = node.value
        if name not in FUNCTIONS:
            if name in ("C", "cut", "offset", "strata", "Surv"):
                raise self._source.error(
                    node, f"{name}() is a term of a formula, and no part of an expression; move it"
                )
            hint = near(name, [*FUNCTIONS, "C", "cut", "offset", "strata", "Surv"]) or near(name.lower(), FUNCTIONS)
            raise self._source.error(node, f"there is no function {name!r}{hint}; use one of {', '.join(FUNCTIONS)}")
        usage = FUNCTIONS[name]
        count = usage.count(",") + 1
        if len(node.children) != count and not (usage.endswith("...") and len(node.children) >= count - 1):
            raise self._source.error(node, f"write this as {name}({usage})")
        return self._function(node, name, *node.children)

    def _function(self, node: Node, name: str, first: Node, *rest: Node) -> _Value:
        match name:
            case "I":
                return self._value(first)
            case "log2" | "log10":
                return self._step(node, "log", self._number(first), values=[float(name[3:])])
            case "min" | "max":
                numbers = [self._number(child) for child in node.children]
                return functools.reduce(lambda left, right: self._step(node, name, left, right), numbers)
            case "ifelse":
                test = self._truth(first)
                kind, results = self._alternatives(node, rest)
                return self._step(node, name, test, *results)._replace(type=kind)
            case "coalesce":
                kind, results = self._alternatives(node, node.children)
                return functools.reduce(lambda left, right: self._step(node, name, left, right), results)._replace(
                    type=kind
                )
            case "is_missing":
                value = self._value(first)
                return (
                    self._read(value, "blank")
                    if value.type == "column"
                    else self._step(node, name, self._settled(value))
                )
            case "startswith":
                return self._startswith(node, first, rest[0])
            case "year":
                return self._step(node, name, self._date(first))
            case "days":
                start, stop = (self._step(node, "day_number", self._date(child)) for child in node.children)
                return self._step(node, "-", stop, start)
            case "rcs":
                knots = rising_numbers(self._source, rest[0], KNOTS, "knots")
                term = literal(rest[1])
                if not isinstance(term, int) or not 1 <= term <= len(knots) - 2:
                    raise self._source.error(rest[1], f"number the non-linear term from 1 to {len(knots) - 2}")
                return self._step(node, "spline", self._number(first), values=[term, *knots])
            case "indicator":
                value = self._value(first)
                wanted, known = (self._among(first, value, self._listed(child)) for child in rest)
                return self._step(node, "provided", wanted, known)
        return self._step(node, name, self._number(first))

    def _alternatives(self, node: Node, children: Sequence[Node]) -> tuple[Type, list[_Value]]:
        """Give the possible results of a choice, and the type that they share."""
        results = [self._settled(self._value(child)) for child in children]
        types = {result.type for result in results} - {"null"}
        if not types or ("text" in types and len(types) > 1):
            raise self._source.error(node, "the results must all be numbers, or all be texts in quotes; correct them")
        if "text" in types:
            return "text", results
        return "truth" if types == {"truth"} else "number", results

    def _startswith(self, node: Node, column: Node, given: Node) -> _Value:
        value = self._value(column)
        prefixes = [literal(child) for child in (given.children if given.kind == "items" else [given])]
        texts = [prefix for prefix in prefixes if isinstance(prefix, str) and prefix.strip()]
        if value.type != "column" or not texts or len(texts) < len(prefixes) or len(texts) > limits.LEVELS:
            raise self._source.error(node, 'write this as startswith(column, "text"), or with a list of texts')
        return self._read(value, "startswith", texts)


# Each function with its arguments, as an error shows them.
FUNCTIONS = {
    **dict.fromkeys(["abs", "sqrt", "exp", "log", "log2", "log10", "floor", "ceil", "round", "is_missing", "I"], "x"),
    **dict.fromkeys(["min", "max", "coalesce"], "a, b, ..."),
    "ifelse": "test, yes, no",
    "startswith": 'column, "text"',
    "days": "from, to",
    "year": "date",
    "rcs": "x, [knots], term",
    "indicator": "x, [values], [all values]",
}


def _levels_of(node: Node) -> list[Level]:
    """List the values that a literal stands for in a column. A truth value can be written as a word or a number."""
    if node.kind == "word" and node.value != "null":
        return [node.value, int(node.value == "true")]
    value = literal(node)
    return [] if value is None else [value]


def _is_date(text: str) -> bool:
    try:
        return bool(re.fullmatch("[0-9]{4}-[0-9]{2}-[0-9]{2}", text) and datetime.date.fromisoformat(text))
    except ValueError:
        return False
