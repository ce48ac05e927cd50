"""What a party publishes about a data set. It is a public declaration, and all that shapes and costs depend on."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, TypeAdapter

from mpc_service.contract import limits
from mpc_service.contract.job.data_section import Data
from mpc_service.contract.job.expressions.expression import Expression
from mpc_service.contract.job.expressions.intervals import Ranges, range_of, values_of
from mpc_service.contract.levels import MARKS, fold, is_number
from mpc_service.contract.members.roster import Name

Substitute = Literal["limit", "half", "missing"]  # What an owner can put in place of a value beyond a detection limit.
# The ways in which a table may have been misread, and that can move an answer. docs/data.md describes each.
DoubtKind = Literal[
    "codes", "id", "missing_code", "labels", "text", "detection_limits", "mixed", "spellings", "merged_cells", "notes"
]


def _if_any(default: Any, description: str) -> Any:
    """Declare a field that earlier releases lack, and that is left out of the JSON unless it is set."""
    return Field(default, description=description, exclude_if=lambda value: not value)


class Column(BaseModel):
    """What a party publishes about one column: its type, and any range, values or shape."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    type: Literal["number", "category", "array", "date", "id", "text", "image", "empty"]
    range: tuple[FiniteFloat, FiniteFloat] | None = None
    values: list[str] | None = Field(None, description="The values that are not rare, if there are few kinds.")
    other: bool = Field(False, description="Whether there are values besides those.")
    shape: list[int] | None = None
    complete: bool = _if_any(False, "Whether every row has a number.")
    missing: Annotated[list[str], Field(max_length=20)] = _if_any([], "Its likely marks for a missing value.")
    unit: Annotated[str, Field(max_length=20)] | None = _if_any(None, "The unit that its numbers were written with.")
    detection_limits: Substitute | None = _if_any(None, "What replaced its values beyond a detection limit.")
    characters: Annotated[int, Field(ge=1, le=limits.CELL_CHARACTERS)] | None = _if_any(
        None, "The median length of its texts, rounded up to a power of two. A language model's quote depends on it."
    )
    verbatim: bool = _if_any(False, "Whether it holds codes, among which 0389 and 389 differ.")
    doubts: list[DoubtKind] = _if_any([], "What its owner has not settled about how it was read.")

    @property
    def facts(self) -> str:
        """What is published besides the type, as a phrase for people to read."""
        facts = []
        if self.shape:
            facts.append(f"shape {self.shape}")
        if self.range:
            low, high = self.range
            facts.append(f"{low:g} to {high:g} {self.unit or ''}".strip())
        if self.complete:
            facts.append("none missing")
        if self.values:
            others = ", and rarer ones" if self.other else ""
            facts.append(f"values {', '.join(self.values)}{others}")
        if self.characters:
            facts.append(f"median length at most {self.characters:,} characters")
        if self.verbatim:
            facts.append("codes, compared as they are written")
        if self.missing:
            facts.append(f"marked as missing by {' and '.join(self.missing)}")
        if self.detection_limits:
            facts.append(f"detection limits read as {self.detection_limits}")
        if self.doubts:
            facts.append(f"unsettled: {', '.join(self.doubts).replace('_', ' ')}")
        return "; ".join(facts) or "its name alone"


def pooled_type(columns: Iterable[Column]) -> dict[str, Any] | None:
    """Start a feature's declaration from the parties' types for it, or return None if they conflict.

    A category whose values are all rare at one site looks like text there, so those two types go together. So do
    numbers that one owner has typed as a category, and the few whole numbers of the other owners.
    """
    filled = [column for column in columns if column.type != "empty"]
    types = {column.type for column in filled}
    if types == {"category", "number"} and all(own.values and all(map(is_number, own.values)) for own in filled):
        return {"type": "category"}
    if types == {"category", "text"}:
        return {"type": "category", "other": True}
    return {"type": types.pop()} if len(types) == 1 else None


def marks_among_numbers(columns: Iterable[Column]) -> list[str]:
    """List the marks for a missing value that any party has among a column's numbers. In a category, one is a level."""
    published = {mark for column in columns if column.type != "category" for mark in column.missing}
    return [mark for mark in MARKS if mark in published]


def derived_column(expression: Expression, ranges: Ranges) -> Column:
    """Describe a derived column as a schema would, as far as its expression and the ranges of its columns allow."""
    values = [str(value) for value in values_of(expression, ranges) or []] or None
    if expression.type == "text":
        return Column(type="category", values=values)
    return Column(type="number", range=range_of(expression, ranges), values=values)


class Budget(BaseModel):
    """The privacy budget and privacy unit that an owner fixes for a data set. docs/privacy.md describes each term."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    epsilon: Annotated[float, Field(gt=0, le=1000)] | None = Field(None, description="For all jobs together.")
    delta: Annotated[float, Field(ge=1e-9, le=0.01)] = 1e-5
    unit: Annotated[str, Field(min_length=1, max_length=200)] | None = Field(None, description="Null for a row.")
    hides: Literal["presence", "values"] | None = Field(None, description="Null allows either.")
    sites: Annotated[int, Field(ge=1, le=limits.PARTIES)] = 1
    exceptions: bool = Field(False, description="Whether a job that does not fit goes to the owner.")
    colluders: Annotated[int, Field(ge=1, lt=limits.PARTIES)] | None = _if_any(
        None, "The fewest that a job must allow for. Without it, a limited budget asks for the most that the job can."
    )


class Schema(BaseModel):
    """The public description of one party's data set: a bound on its rows, its columns and its owner's terms."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    rows: Annotated[int, Field(ge=1, description="At least the number of rows. Jobs pad the party's table to it.")]
    columns: Annotated[dict[str, Column], Field(min_length=1)]
    budget: Budget | None = None
    gate: float | None = Field(None, description="That of the owner's policy.")
    doubts: list[DoubtKind] = _if_any([], "What its owner has not settled about how the whole table was read.")

    def find(self, name: str) -> Column | None:
        """Look a column up by name. Without an exact match, letter case and spaces are ignored."""
        if name in self.columns:
            return self.columns[name]
        return next((column for own, column in self.columns.items() if fold(own) == fold(name)), None)


def is_complete(data: Data, name: str, schema: Schema) -> bool:
    """Tell whether a schema shows that a job finds no value of a column missing. A code could hide among numbers."""
    column = schema.find(name)
    return bool(column and column.complete) and not any(map(is_number, data.missing_codes(name)))


CATALOGUE = TypeAdapter(dict[Name, Schema])
