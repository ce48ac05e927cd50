"""Turns a job's formula into its label, features and interactions. Planning does so, and then each node for itself."""

from collections.abc import Sequence
from typing import Any, Protocol

from mpc_service.contract.errors import JobError, required
from mpc_service.contract.job.data_section import Data
from mpc_service.contract.job.declarations import reference_first
from mpc_service.contract.job.expressions.compiler import compile_definitions
from mpc_service.contract.job.expressions.intervals import values_of
from mpc_service.contract.job.expressions.syntax import Source
from mpc_service.contract.job.formulas import CompiledFormula, Spec, compile_formula
from mpc_service.contract.job.parsing import validated
from mpc_service.contract.job.resolved import ResolvedJob
from mpc_service.contract.levels import MARKS, Level, fold, is_number, level_key
from mpc_service.contract.members.signing import canonical
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.validation.expansion import with_strata
from mpc_service.contract.validation.expressions import outline


class Choices(Protocol):
    """Settles what a formula leaves open about a column that the job does not declare."""

    def type_of(self, column: str) -> Spec:
        """Start the declaration of a raw column that stands bare in the formula."""

    def marks(self, column: str) -> list[Level]:
        """List the marks, such as `?`, that count as missing in a raw column."""

    def levels(self, column: str) -> list[Level]:
        """List the levels of a raw column that is a category."""

    def label(self, column: str, data: Data) -> Spec:
        """Start the declaration of a label that is no survival time. `data` has the formula's derived columns."""


class PlannedChoices:
    """The choices that a plan has made. `typed` and `listed` collect the columns whose types and levels were open."""

    def __init__(self, planned: Data) -> None:
        self._planned = planned
        self._features = {fold(name): feature for name, feature in (planned.features or {}).items()}
        self.typed: list[str] = []
        self.listed: list[str] = []

    def type_of(self, column: str) -> Spec:
        """Give the planned type, if that is a plain one."""
        self.typed.append(column)
        planned = getattr(self._features.get(fold(column)), "type", None)
        if planned in ("category", "array"):
            return {"type": planned}
        return {"type": "category" if not planned and self._planned.operand(column).values else "number"}

    def marks(self, column: str) -> list[Level]:
        """Give the planned codes that are in the fixed list. Any other could be one person's value."""
        declared = self._features.get(fold(column)) or self._planned.operand(column)
        return [code for code in getattr(declared, "missing", []) if code in MARKS]

    def levels(self, column: str) -> list[Level]:
        """Give the planned levels."""
        self.listed.append(column)
        return list(self._planned.operand(column).values or [])

    def label(self, column: str, data: Data) -> Spec:
        """Give the planned type."""
        return {"type": required(self._planned.label).type}


def with_formula(job: Job, choices: Choices) -> Job:
    """Fill in the keys that follow from a job's formula. Ranges and levels stay open unless the job declares them.

    A declaration under `data.features` goes to whichever role the formula gives its column, or else to the operands.
    """
    return _Expansion(job, job.formula, choices).job() if job.formula else job


def departure_from_formula(planned: ResolvedJob) -> str | None:
    """Return the first key in which a planned job differs from what its own formula stands for, or None."""
    if not planned.formula:
        return None
    given = Job.of(planned)
    wanted = with_strata(with_formula(given, PlannedChoices(planned.data)))
    if list(wanted.data.features or {}) != list(given.data.features or {}):
        return "data.features"
    wanted_data, given_data = wanted.data.model_dump(), given.data.model_dump()
    for key in ("label", "features", "interactions", "offset", "derive"):
        if canonical(wanted_data.get(key)) != canonical(given_data.get(key)):
            return f"data.{key}"
    return None


def without_idle_operands(job: Job) -> Job:
    """Leave out the operands that the job does not use, as one of a study's analyses may not."""
    data = job.data
    if not data.operands:
        return job
    nested = [name for expression in data.expressions for name, _ in expression.derived]
    used = set(map(fold, [*data.columns, *data.named_columns, *nested]))
    operands = {name: operand for name, operand in data.operands.items() if fold(name) in used}
    return job.model_copy(update={"data": data.model_copy(update={"operands": operands or None})})


class _Expansion:
    """Expands one job's formula."""

    def __init__(self, job: Job, formula: str, choices: Choices) -> None:
        self._job = job
        self._choices = choices
        self._source = Source("formula", formula)
        self._declared = {fold(name): own.model_dump() for name, own in (job.data.features or {}).items()}
        self._expressions = compile_definitions(tuple(self._derive(outline(job, formula)).items()))

    def job(self) -> Job:
        job = self._job
        compiled = compile_formula(self._source, job.data.definitions, self._levels)
        derive = self._derive(compiled)
        features = {name: self._feature(compiled, name, spec) for name, spec in compiled.features.items()}
        given = job.model_dump()
        model = given["model"]
        if compiled.strata:
            model["strata"] = compiled.strata
        if both := [name for name in model["strata"] or [] if fold(name) in map(fold, features)]:
            raise JobError(("formula", f"{both[0]!r} is a stratum, and cannot be a term too; remove one"))
        for name in model["strata"] or []:
            if fold(name) in self._declared:
                features[name] = self._feature(compiled, name, {"type": "category"})

        data = given["data"] | {
            "derive": derive or None,
            "features": features or None,
            "interactions": compiled.interactions,
            "label": given["data"]["label"] or self._label(compiled, job.data.model_copy(update={"derive": derive})),
            "operands": self._operands(compiled, set(map(fold, features))) or None,
        }
        if compiled.offset and not job.data.offset:
            data["offset"] = {"column": compiled.offset, "range": self._declared_key(compiled.offset, "range")}
        return validated(Job, given | {"data": data})

    def _derive(self, compiled: CompiledFormula) -> dict[str, str]:
        """Add the formula's derived columns to the job's. A name that both have must mean the same."""
        derive = dict(self._job.data.derive or {})
        taken = {fold(name): text for name, text in derive.items()}
        for name, text in compiled.derived.items():
            if fold(name) not in taken:
                derive[name] = text
            elif taken[fold(name)] != text:
                raise JobError((f"data.derive.{name}", "the formula has a term of this name; choose another"))
        return derive

    def _declared_key(self, column: str, key: str) -> Any:
        """Give what the job declares of a column, as a feature or as an operand."""
        return self._declared.get(fold(column), {}).get(key) or getattr(self._job.data.operand(column), key)

    def _type_of(self, column: str) -> Spec:
        if declared := self._declared.get(fold(column)):
            return {"type": declared["type"]}
        if self._job.data.operand(column).values:
            return {"type": "category"}
        if expression := self._expressions.get(fold(column)):
            return {"type": "category" if expression.type == "text" else "number"}
        return self._choices.type_of(column)

    def _feature(self, compiled: CompiledFormula, name: str, spec: Spec) -> Spec:
        """Declare a feature by what the formula says, and as far as that allows by what the job declares."""
        feature = spec or self._type_of(name)
        declared = self._declared.get(fold(name))
        if not declared:
            is_plain = (
                name not in compiled.derived and fold(name) not in self._expressions and feature["type"] != "array"
            )
            declared = {"missing": self._choices.marks(name)} if is_plain else {}
            key = "values" if feature["type"] == "category" else "range"
            declared[key] = self._declared_key(name, key)
        elif declared["type"] != feature["type"]:
            declared = {"missing": declared.get("missing", [])}
        elif spec and (declared.get("transform") or (declared.get("bins") and "bins" not in spec)):
            raise JobError((f"data.features.{name}", "the formula gives this its form; remove its bins or transform"))
        return declared | feature | ({"term": compiled.terms.get(name)} if feature["type"] == "number" else {})

    def _levels(self, name: str, spec: Spec) -> Sequence[Level] | None:
        """List the levels of a factor whose interaction is multiplied out."""
        kind = (spec or self._type_of(name))["type"]
        declared = self._declared.get(fold(name), {})
        if kind not in ("number", "category") or any(declared.get(key) for key in ("bins", "transform")):
            message = "as it is declared, this interacts only with one other term, beside both main effects"
            raise JobError((f"data.features.{name}", f"{message}; write a*b"))
        if kind == "number":
            return None
        expression = self._expressions.get(fold(name))
        levels = self._declared_key(name, "values")
        levels = levels or (values_of(expression, lambda _: None) if expression else self._choices.levels(name))
        if not levels:
            raise JobError((f"data.features.{name}.values", "the formula's interaction needs these; list them"))
        if expression and expression.type != "text":  # A plan spells levels as texts, which no number can equal.
            levels = list(map(_as_number, levels))
        reference = spec.get("reference", declared.get("reference"))
        try:
            return levels if reference is None else reference_first(levels, reference)
        except ValueError as error:
            raise JobError(("formula", str(error))) from None

    def _label(self, compiled: CompiledFormula, data: Data) -> Spec:
        name = compiled.label
        if compiled.event:
            label = {"type": "survival", "event": compiled.event, "start": compiled.start}
            return label | {"column": name, "range": self._declared_key(name, "range")}
        chosen = {"column": name} | self._choices.label(name, data)
        if key := {"number": "range", "category": "values"}.get(chosen["type"]):
            chosen[key] = self._declared_key(name, key)
        return chosen

    def _operands(self, compiled: CompiledFormula, features: set[str]) -> dict[str, Spec]:
        """Keep the declarations of the columns that are no features, and the levels of those that are multiplied."""
        data = self._job.data
        operands = {name: operand.model_dump() for name, operand in (data.operands or {}).items()}

        def entry(column: str) -> Spec:
            return operands.setdefault(next((name for name in operands if fold(name) == fold(column)), column), {})

        for name, feature in (data.features or {}).items():
            if fold(name) not in features:
                entry(name).update({key: own for key, own in feature if key in ("range", "values", "missing") and own})
        for name, levels in compiled.levels.items():
            entry(name)["values"] = levels
        for name in filter(None, [compiled.label, compiled.event, compiled.start, compiled.offset]):
            is_undeclared = fold(name) not in {*self._declared, *self._expressions, *map(fold, data.operands or {})}
            if is_undeclared and not data.label and (marks := self._choices.marks(name)):
                entry(name)["missing"] = marks
        return operands


def _as_number(level: Level) -> Level:
    """Give a level as a number if it spells one."""
    if not is_number(level):
        return level
    number = float(level_key(level))
    return int(number) if number.is_integer() else number
