"""Finds the columns of a job's expressions in the parties' schemas, and infers what the derived columns can hold."""

from collections.abc import Callable

from mpc_service.contract.errors import required
from mpc_service.contract.job.declarations import Rule
from mpc_service.contract.job.expressions.expression import Expression
from mpc_service.contract.job.expressions.intervals import Interval
from mpc_service.contract.job.expressions.operations import Step
from mpc_service.contract.job.parsing import near
from mpc_service.contract.job.schema import Column, Schema, derived_column
from mpc_service.contract.levels import fold, is_number, level_key, verbatim_key
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.validation.expressions import place_of
from mpc_service.frontend.planning.column_completion import Remarks, Spec
from mpc_service.frontend.planning.formula_choices import unlisted_marks

_READ_AS_TEXT = ("date", "startswith")


class DerivedColumns:
    """The expressions of one job, as planning sees them.

    Args:
        job: The job, with the derived columns of its formula.
        schemas: Each party's.
        remarks: Where faults and notes go.
        find: Looks a raw column up for a key of the job, and gives it at each party that brings it.
        check_rule: Checks a rule against the schemas.
    """

    def __init__(
        self,
        job: Job,
        schemas: dict[str, Schema],
        remarks: Remarks,
        find: Callable[[str, str], dict[str, Column]],
        check_rule: Callable[[str, Rule], None],
    ) -> None:
        self._job = job
        self._data = job.data
        self._schemas = schemas
        self._remarks = remarks
        self._find = find
        self._check_rule = check_rule
        self._read: dict[str, dict[str, Column]] = {}  # Each raw column that an expression reads, at each party.
        self._looked_up: dict[Expression, list[str]] = {}

    def find(self, key: str, name: str) -> dict[str, Column]:
        """Describe a derived column as each party that works it out would publish it."""
        expression = required(self._data.expression_of(name))
        return dict.fromkeys(self.look_up(key, expression), derived_column(expression, self._range))

    def look_up(self, key: str, expression: Expression) -> list[str]:
        """Check an expression's columns, and name the parties that work it out. After a fault there are none."""
        if expression not in self._looked_up:
            self._looked_up[expression] = self._parties(key, expression)
        return self._looked_up[expression]

    def suits(self, key: str, name: str, spec: Spec) -> bool:
        """Tell whether a column's declaration can be completed, as far as being derived bears on that."""
        expression = self._data.expression_of(name)
        if not expression:
            return True
        column = derived_column(expression, self._range)
        if spec["type"] == "array" or (spec["type"] == "number" and column.type != "number"):
            self._remarks.fault(
                key, f"{name!r} is derived as a {column.type}, and cannot be a {spec['type']}; change one"
            )
        elif spec["type"] == "number" and not (spec.get("range") or column.range):
            steps = expression.steps
            unknown = [step.column for step in steps if step.operation == "number" and not self._range(step.column)]
            why = (
                f"{unknown[0]!r} has none"
                if unknown
                else "it is constant, counts from dates, is huge or may divide by 0"
            )
            self._remarks.fault(
                f"{key}.range",
                f"no range of {name!r} follows from the schemas, as {why}; declare one, like {name!r}: "
                "{type: number, range: [0, 100]} under data.features, or narrow the ranges of its columns there",
            )
        elif spec["type"] == "category" and not (spec.get("values") or column.values):
            self._remarks.fault(f"{key}.values", f"the values of {name!r} do not follow from its expression; list them")
        else:
            return True
        return False

    def operands(self) -> dict[str, Spec] | None:
        """Complete the declarations of the raw columns that were read, and check the names of all others."""
        data = self._data
        self._check_names()
        operands = {name: operand.model_dump() for name, operand in (data.operands or {}).items()}
        declared = set(map(fold, data.features or {}))
        steps = [step for expression in self._looked_up for step in expression.steps]
        for name, found in self._read.items():
            operand = operands.setdefault(next((own for own in operands if fold(own) == fold(name)), name), {})
            is_numeric = all(own.type in ("number", "empty") for own in found.values())
            is_read_as_text = any(step.operation in _READ_AS_TEXT and fold(step.column) == fold(name) for step in steps)
            operand["type"] = operand.get("type") or ("number" if is_numeric and not is_read_as_text else "text")
            if not data.declared_range(name):
                operand["range"] = self._range(name)
            if (
                fold(name) not in declared
                and not operand.get("missing")
                and (marks := unlisted_marks(data, name, found))
            ):
                operand["missing"] = marks
                self._remarks.note(f"{' and '.join(map(repr, marks))} counts as missing in {name!r}.")
        return operands or None

    def _parties(self, key: str, expression: Expression) -> list[str]:
        found = {name: self._find(key, name) for name in expression.columns}
        if not all(found.values()):
            return []
        self._read |= {name: own for name, own in found.items() if fold(name) not in map(fold, self._read)}
        by_fold = {fold(name): own for name, own in found.items()}
        faults = len(self._remarks.faults)
        for step in expression.steps:
            if step.column:
                self._check_step(key, step, by_fold[fold(step.column)])
        parties = list(dict.fromkeys(party for own in found.values() for party in own))
        if self._data.split == "columns" and len(parties) > 1:
            listed = ", ".join(f"{name!r} of {' and '.join(own)}" for name, own in found.items())
            self._remarks.fault(
                key,
                f"under split: columns one party works out an expression, and this reads {listed}; keep to one party's "
                "columns. Only an interaction beside both its main effects, a*b, may span two",
            )
        return parties if len(self._remarks.faults) == faults else []

    def _check_step(self, key: str, step: Step, found: dict[str, Column]) -> None:
        """Check that a column holds what a step reads from it."""
        key, pointer = place_of(self._job, step.column) or (key, "")
        for party, column in found.items():
            holds_words = column.type == "category" and not any(map(is_number, column.values or ["0"]))
            if column.type in ("array", "image"):
                fix = "an expression reads single values"
            elif step.operation == "number" and (column.type == "date" or holds_words):
                fix = "a number is needed here, so compare it with a value in quotes, or for dates use days()"
            elif step.operation == "date" and column.type not in ("date", "empty"):
                fix = "a date is needed here"
            elif step.operation == "among" and column.type == "date":
                fix = 'compare it by == or != with one date, written like "2024-01-31"'
            else:
                continue
            self._remarks.fault(key, f"column {step.column!r} is {column.type} at {party}; {fix} {pointer}")
            return
        values = list({verbatim_key(value): value for value in step.values}.values())
        if words := [value for value in values if value in ("true", "false")]:  # Each stands beside its 1 or 0.
            published = {level_key(value) for column in found.values() for value in column.values or []}
            values = words if published.isdisjoint(map(level_key, values)) else []
        if step.operation == "among" and values:
            self._check_rule(key, Rule.model_validate({"column": step.column, "in": values}))

    def _check_names(self) -> None:
        """A derived column may not hide a raw one, and an operand that the job does not use must still exist."""
        data = self._data
        names = [name for schema in self._schemas.values() for name in schema.columns]
        known = set(map(fold, names))
        is_stored = bool(self._job.model and self._job.model.id)
        for name in data.derive or {}:
            if fold(name) in known and not is_stored:
                self._remarks.fault(f"data.derive.{name}", "a party has a column of this name; choose another")
        for name in data.operands or {}:
            if fold(name) not in {*known, *map(fold, self._read)} and not data.expression_of(name) and not is_stored:
                key = "data.features" if self._job.formula else "data.operands"
                hint = near(name, [*names, *(data.derive or {})])
                self._remarks.fault(key, f"{name!r} is no party's column and no term; correct the name{hint}")

    def _range(self, name: str) -> Interval | None:
        """Give a column's declared range or else, if it is raw, one that covers those of all its parties."""
        if (declared := self._data.declared_range(name)) or self._data.expression_of(name):
            return declared
        columns = [own for schema in self._schemas.values() if (own := schema.find(name)) and own.type != "empty"]
        ends = [end for column in columns for end in column.range or ()]
        is_known = columns and len(ends) == 2 * len(columns) and max(map(abs, ends)) <= 1e100
        return (min(ends), max(ends)) if is_known else None
