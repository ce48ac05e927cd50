"""Settles from the parties' schemas what a formula leaves open: the types of its bare columns and of its label."""

from mpc_service.contract.errors import JobError, required
from mpc_service.contract.job.data_section import Data
from mpc_service.contract.job.declarations import PARTY, SurvivalLabel
from mpc_service.contract.job.expressions.intervals import values_of
from mpc_service.contract.job.schema import Column, Schema, marks_among_numbers, pooled_type
from mpc_service.contract.kinds import kind_named
from mpc_service.contract.levels import Level, fold, is_number, level_key, level_order
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.validation.expressions import place_of
from mpc_service.contract.validation.formula_jobs import with_formula
from mpc_service.frontend.planning.column_completion import Spec

_FIXES = {
    "date": "use days() or year() of it",
    "id": "leave it out, or declare its type under data.features",
    "text": "declare it under data.features, with its values or an encoder",
    "image": "declare it under data.features, with an encoder",
}


def with_planned_formula(job: Job, schemas: dict[str, Schema]) -> tuple[Job, list[str]]:
    """Give the job with the label, features and interactions of its formula, and the notes on what was chosen."""
    choices = _PublishedChoices(job, schemas)
    planned = with_formula(job, choices)
    if isinstance(planned.data.label, SurvivalLabel) and not job.data.label:
        event = planned.data.label.event
        if set(map(level_key, choices.levels(event))) == {"1", "2"}:  # R takes the 2 for the event.
            message = f"an event is 1 or 0, and {event!r} holds 1 and 2; say which is the event, as in {event} == 2"
            raise JobError(("formula", message))
    return planned, list(dict.fromkeys(choices.notes))


def unlisted_marks(data: Data, name: str, published: dict[str, Column]) -> list[Level]:
    """List the marks for a missing value that are published among a column's numbers, and that the job lacks."""
    listed = set(map(level_key, data.missing_codes(name)))
    return [mark for mark in marks_among_numbers(published.values()) if mark not in listed]


class _PublishedChoices:
    """The choices that follow from the schemas. A column that no party has is reported later, with all other faults."""

    def __init__(self, job: Job, schemas: dict[str, Schema]) -> None:
        self._job = job
        self._schemas = schemas
        self.notes: list[str] = []

    def type_of(self, column: str) -> Spec:
        published = self._published(column)
        types = {party: own.type for party, own in published.items() if own.type != "empty"}
        spec = pooled_type(published.values()) if types else {"type": "number"}
        if spec and spec["type"] not in _FIXES:
            return spec
        if spec:
            problem = f"has the type {spec['type']}; {_FIXES[spec['type']]}"
        else:
            listed = ", ".join(f"{kind} at {party}" for party, kind in types.items())
            problem = f"is {listed}; write C({column}), or declare its type under data.features"
        key, pointer = required(place_of(self._job, column))
        raise JobError((key, f"column {column!r} {problem} {pointer}"))

    def marks(self, column: str) -> list[Level]:
        marks = unlisted_marks(self._job.data, column, self._published(column))
        if marks:
            self.notes.append(f"{' and '.join(map(repr, marks))} counts as missing in {column!r}.")
        return marks

    def levels(self, column: str) -> list[Level]:
        published = self._published(column).values()
        data = self._job.data
        key = str.lower if all(own.verbatim for own in published) else level_key
        missing = set(map(level_key, data.missing_codes(column)))
        spellings = {key(value): value for own in reversed(published) for value in own.values or []}
        return sorted((value for value in spellings.values() if level_key(value) not in missing), key=level_order)

    def label(self, column: str, data: Data) -> Spec:
        """A label of 0 and 1 is binary. Any other is a number if the kind allows, unless it holds texts."""
        types = kind_named(required(self._job.model).kind).label_types
        published = self._published(column).values()
        declared = next((own for name, own in (data.features or {}).items() if fold(name) == fold(column)), None)
        values: list[Level] | None = getattr(declared, "values", None)
        if expression := data.expression_of(column):
            values = values or values_of(expression, lambda _: None)
        elif not values:
            values = self.levels(column)
        ends = [end for own in published for end in own.range or ()]
        is_binary = (
            set(map(level_key, values)) <= {"0", "1"}
            if values
            else "number" not in types and ends == [0, 1] * (len(ends) // 2)
        )
        if is_binary and "binary" in types:
            return {"type": "binary"}
        holds_classes = getattr(declared, "type", None) == "category" or not all(map(is_number, values or []))
        if "number" in types and not (holds_classes and "category" in types):
            return {"type": "number"}
        if values and "binary" in types:
            what = (
                f"the probability of {values[1]!r}" if len(values) == 2 else f"which of {len(values)} classes a row has"
            )
            self.notes.append(
                f"The label {column!r} is not 0 or 1, so the model is of {what}. For two classes of your choice, "
                f"write a test before the ~, as in {column} == {values[-1]!r} ~ ..."
            )
        elif values and not getattr(declared, "values", None) and not all(map(is_number, values)):
            self.notes.append(
                f"The classes of {column!r} are taken in the order {' < '.join(map(repr, values))}. For another, list "
                "its values under data.features."
            )
        return {"type": "category"}

    def _published(self, column: str) -> dict[str, Column]:
        found = {party: own for party, schema in self._schemas.items() if (own := schema.find(column))}
        if not found and fold(column) == PARTY:
            return {party: Column(type="category", values=[party]) for party in self._schemas}
        return found
