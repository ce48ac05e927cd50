"""The sets of rows that a job's derived columns tell apart. The threshold rule applies to them as it does to levels.

A derived column can look harmless and still carry one person's value: `sex + hiv * (age == 77)` has the sum of `sex`,
plus that person's `hiv`. So the sets are those of its steps:

- the rows in which each test is true, and those in which it is false;
- the rows that take each branch of a nested `ifelse`;
- the rows in which two tests on one column differ, and those in which they agree, as `age > 50` and `age >= 50` can be
  subtracted. Knots, bins and levels count as tests;
- the rows that stand out in each step that is not linear, as one does in `max(age - 76, 0)`. Each owner judges that by
  its own rows, so those that tower over a crowd of small values, as in `1 / (age - 77.001)`, are a set of their own.

A set that rests on several columns may not be empty either. Otherwise whether the job runs would tell if the one person
aged 77 has `hiv`. These are checks against the plain tricks, and no proof that nothing can be worked out.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from mpc_service.contract import limits
from mpc_service.contract.errors import JobError
from mpc_service.contract.job.data_section import Data
from mpc_service.contract.job.expressions.expression import Expression
from mpc_service.contract.job.expressions.intervals import values_of
from mpc_service.contract.job.expressions.operations import TESTS, Step
from mpc_service.contract.levels import Level, fold, is_number, level_key
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.aimed_counts import chooses_across_columns, has_entangled_gaps

SETS = 2000  # The most that a job has.
# A row stands out if it is further from its owner's median than this part of the furthest one's distance.
STANDS_OUT = 0.01
CROWD = 10  # Such rows tower if there are this many times as many others that are off the median.

_CURVES = ("^", "exp", "log", "sqrt", "abs", "floor", "ceil", "round", "min", "max", "ifelse", "coalesce")


class RowSet(NamedTuple):
    """The rows where one test is `true` or `false`, two `differ` or `agree`, or a number `stands_out` or `towers`."""

    kind: Literal["true", "false", "differ", "agree", "stands_out", "towers"]
    parts: tuple[Expression, ...]

    @property
    def columns(self) -> set[str]:
        """The raw columns that it rests on, by their folded names."""
        return {fold(name) for part in self.parts for name in part.columns}

    @property
    def must_be_filled(self) -> bool:
        """Whether it is too small even if it is empty. Honest columns have no rows that tower."""
        return len(self.columns) > 1 and self.kind != "towers"


class _Test(NamedTuple):
    """A test that a column's value depends on."""

    expression: Expression
    column: str  # The column that a breach is reported for.
    stands_alone: bool = True  # Whether its own two sets are checked.
    # No two levels are compared with each other, and a test without a family is compared with none.
    family: Literal["test", "knot", "level"] | None = "test"


def expression_sets(plan: Plan) -> dict[str, list[RowSet]]:
    """List the sets that are checked in a job, by the derived column that they are reported for."""
    job = plan.job
    data = job.data
    if job.privacy or not (job.trains or job.statistics) or not data.derive:
        return {}
    described = [*(data.features or {}), *data.required]
    uses = Counter(fold(raw) for name in described for raw in data.raw_columns([name]))
    derived = {name: expression for name in described if (expression := data.expression_of(name))}
    read = {fold(raw) for expression in derived.values() for raw in expression.columns}

    tests: list[_Test] = []
    sets: dict[RowSet, str] = {}
    for name, expression in derived.items():
        if len(sets) > SETS:
            break
        tests += _tests_in(name, expression, is_sole_use=all(uses[fold(raw)] == 1 for raw in expression.columns))
        for part in _curves_in(expression):
            sets |= {RowSet("stands_out", (part,)): name, RowSet("towers", (part,)): name}
        bounds = getattr(data.declarations[name], "range", None)
        if bounds and len(expression.columns) > 1:  # A narrow range can clamp all rows but one to the same value.
            sets[RowSet("stands_out", (expression.clamped(*bounds),))] = name
        sets |= {RowSet("true", (test,)): name for test in _branches_in(expression)}
        if data.incomplete != "drop" and name not in data.required:
            sets |= {RowSet("true", (test,)): name for test in _gaps_in(data, name, expression)}
    for name in described:
        if name in derived or fold(name) in read:
            tests += _declared_tests(data, name)

    for test in tests:
        if test.stands_alone:
            sets.setdefault(RowSet("true", (test.expression,)), test.column)
            sets.setdefault(RowSet("false", (test.expression,)), test.column)
    for found, column in _pairs(tests):
        sets.setdefault(found, column)
        if len(sets) > SETS:
            break
    most_cells = limits.LARGE_CELLS if plan.is_large else limits.CELLS
    if len(sets) > min(SETS, most_cells // max(1, plan.largest_table)):
        raise JobError(("data.derive", "these make too many tests for the disclosure limits to check; use fewer"))
    by_column: dict[str, list[RowSet]] = {}
    for found, column in sets.items():
        by_column.setdefault(column, []).append(found)
    return by_column


def _gaps_in(data: Data, name: str, expression: Expression) -> Iterator[Expression]:
    """Find the tests for a missing value, in a column whose gaps stay among the rows, that could pick one person.

    Those are the column's own if its gaps are entangled, and those of the parts on one column that a choice can pick.
    """
    if has_entangled_gaps(data, name):
        yield expression.then(Step("is_missing"))
    if chooses_across_columns(expression):
        columns = expression.columns_by_step
        mixing = [step for step, own in zip(expression.steps, columns, strict=True) if len(own) > 1]
        for place in sorted({own for step in mixing for own in step.inputs if len(columns[own]) == 1}):
            yield expression.part(place).then(Step("is_missing"))


def _branches_in(expression: Expression) -> Iterator[Expression]:
    """Give the test of whether a row takes each branch of an `ifelse` within another's, if it reads several columns."""
    steps = list(expression.steps)

    def added(operation: str, *inputs: int) -> int:
        steps.append(Step(operation, inputs))
        return len(steps) - 1

    # For each step, the place of the test for the rows in which its value counts. None stands for all rows.
    reached: dict[int, int | None] = {len(steps) - 1: None}
    for place in reversed(_unmerged(expression)):
        step, outer = steps[place], reached[place]
        conditions = [outer] * len(step.inputs)
        if step.operation == "ifelse":
            branches = [step.inputs[0], added("not", step.inputs[0])]
            if outer is not None:
                branches = [added("and", outer, own) for own in branches]
                yield from (test for own in branches if len((test := Expression.of(steps, own)).columns) > 1)
            conditions[1:] = branches
        for own, condition in zip(step.inputs, conditions, strict=True):
            known = reached.setdefault(own, condition)
            if known != condition:
                reached[own] = None if known is None or condition is None else added("or", known, condition)


def _tests_in(name: str, expression: Expression, is_sole_use: bool) -> Iterator[_Test]:
    """Find the tests in an expression.

    Where tests on one column are merged into a few classes, only those count, since merging is the remedy for a rare
    level. Nor does the corner of `min(x, 200)` count if nothing else reads `x`, as it cannot be subtracted then.
    """
    steps = expression.steps
    columns = expression.columns_by_step
    reads = Counter(own for step in steps for own in step.inputs if columns[own])
    is_lone_chain = (
        is_sole_use and sum(bool(step.column) for step in steps) == 1 and max(reads.values(), default=1) == 1
    )
    for place in _unmerged(expression):
        step = steps[place]
        part = expression.part(place)
        stands_alone = place < len(steps) - 1 or len(columns[place]) > 1  # A column's own levels have their own checks.
        if step.operation == "provided":
            known = steps[step.inputs[1]]
            for value in known.values:
                level = expression.part(step.inputs[1], known._replace(values=(value,)))
                yield _Test(level, name, family="level")
        elif step.operation in TESTS:
            if step.operation != "not" or len(columns[place]) == 1:
                yield _Test(part, name, stands_alone)
        elif _is_recoding(expression, place):
            for value in values_of(part, lambda _: None) or []:
                yield _Test(part.then(Step("in", values=(value,))), name, stands_alone)
        elif step.operation == "spline":
            for knot in step.values[1:]:
                yield _Test(expression.part(step.inputs[0]).below(knot), name, stands_alone=False, family="knot")
        elif step.operation in ("min", "max") and not is_lone_chain:
            yield _Test(expression.part(place, Step("<", step.inputs)), name)
        elif step.operation == "abs" and not is_lone_chain:
            yield _Test(expression.part(step.inputs[0]).below(0), name)
        elif step.operation == "coalesce" and not is_lone_chain and columns[step.inputs[0]]:
            yield _Test(expression.part(step.inputs[0]).then(Step("is_missing")), name)


def _curves_in(expression: Expression) -> Iterator[Expression]:
    """Find the steps that are not linear in their inputs, or that could cancel all but a corner of them."""
    steps = expression.steps
    for place in _unmerged(expression):
        step = steps[place]
        varying = [own for own in step.inputs if expression.columns_by_step[own]]
        divides = step.operation == "/" and step.inputs[1] in varying
        combines = step.operation in ("+", "-", "*") and len(varying) == 2
        if (step.operation in _CURVES or divides or combines) and not _is_recoding(expression, place):
            yield expression.part(place)
        if divides:  # Or else the dividend would decide whether a divisor near 0 is found.
            yield expression.part(step.inputs[1]).then(Step("^", values=(-1.0,)))


def _unmerged(expression: Expression) -> list[int]:
    """List the places of the steps that read a column, and that matter other than as a part of a recoding."""
    reached = {len(expression.steps) - 1}
    for place in reversed(range(len(expression.steps))):
        if place in reached and not _is_recoding(expression, place):
            reached.update(expression.steps[place].inputs)
    return sorted(place for place in reached if expression.columns_by_step[place])


def _is_recoding(expression: Expression, place: int) -> bool:
    """Tell whether a step sorts the values of one column into a few classes."""
    operation = expression.steps[place].operation
    if len(expression.columns_by_step[place]) != 1 or operation not in (*TESTS, "provided", "ifelse"):
        return False
    return operation != "ifelse" or values_of(expression.part(place), lambda _: None) is not None


def _declared_tests(data: Data, name: str) -> Iterator[_Test]:
    """Find the tests that a column's declaration makes of it: its levels and its bins."""
    declared = data.declarations.get(name)
    derived = data.expression_of(name)
    if getattr(declared, "type", None) == "array" or (derived and derived.type == "truth"):
        return
    is_mixed = bool(derived and len(derived.columns) > 1)
    number = derived or Expression((Step("number", column=name),), "number")
    classes = [[value] for value in getattr(declared, "values", None) or []]
    classes += filter(None, [getattr(declared, "positive", None)])
    for values in classes:
        test = _among(derived, values) if derived else Expression((Step("among", (), tuple(values), name),), "truth")
        yield _Test(test, name, is_mixed, None if derived else "level")
    if derived and is_mixed and getattr(declared, "other", False):
        yield _Test(_among(derived, [value for values in classes for value in values]), name, family=None)
    bounds = getattr(declared, "range", None)
    for edge in getattr(declared, "bins", None) or []:
        if bounds and bounds[0] < edge < bounds[1]:
            yield _Test(number.below(edge), name, is_mixed, "knot" if is_mixed else "level")


def _among(derived: Expression, values: Sequence[Level]) -> Expression:
    """Test whether a derived column has one of these values."""
    keys = set(map(level_key, values))
    if derived.type == "text":
        numbers = [float(place) for place, level in enumerate(derived.levels) if level_key(level) in keys]
    else:
        numbers = sorted(float(key) for key in keys if is_number(key))
    return derived.then(Step("in", values=tuple(numbers or [float("inf")])))


def _pairs(tests: list[_Test]) -> Iterator[tuple[RowSet, str]]:
    """Compare every two tests that share a column."""
    distinct: dict[tuple[Step, ...], _Test] = {}
    for test in tests:
        if test.family:
            distinct.setdefault(test.expression.steps, test)
    by_column: dict[str, list[_Test]] = {}
    for test in distinct.values():
        for name in test.expression.columns:
            by_column.setdefault(fold(name), []).append(test)
    for sharing in by_column.values():
        sharing.sort(key=lambda test: test.family == "level")
        for place, first in enumerate(sharing):
            for second in sharing[place + 1 :] if first.family != "level" else []:
                parts = (first.expression, second.expression)
                yield RowSet("differ", parts), first.column
                # The two tails of a spline are straight, and may be thin.
                if {first.family, second.family} != {"knot"}:
                    yield RowSet("agree", parts), first.column
