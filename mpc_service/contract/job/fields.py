"""What the sections of a job are built from: their base class, and the checked types of their fields."""

import datetime
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from mpc_service.contract import limits
from mpc_service.contract.levels import Level, level_key, verbatim_key
from mpc_service.contract.members.roster import Name


def one_message(message: str) -> WrapValidator:
    """Make a validator that reports one message, in place of one error for each member of a union."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValueError:
            raise ValueError(message) from None

    return WrapValidator(validate)


def _check_range(bounds: tuple[float, float]) -> tuple[float, float]:
    low, high = bounds
    if low >= high:
        raise ValueError("write the range as [low, high], with low below high")
    if max(-low, high) > 1e100 or high - low < max(1e-100, 1e-12 * abs(high)):
        raise ValueError("this range could overflow; give the column in a unit and from an origin nearer to its size")
    return bounds


def check_distinct(values: Sequence[Level]) -> Sequence[Level]:
    """Refuse a list in which two values are the same level."""
    return _check_keys(values, level_key)


def check_spellings(values: Sequence[Level]) -> Sequence[Level]:
    """`0389` and `389` may both be listed until planning shows whether their column holds codes."""
    return _check_keys(values, verbatim_key)


def _check_keys(values: Sequence[Level], key: Callable[[Level], str]) -> Sequence[Level]:
    if len(set(map(key, values))) < len(values):
        raise ValueError("a value is listed twice (letter case, spaces and 1 or 1.0 make no difference); keep one")
    return values


ONE_OR_MORE = BeforeValidator(
    lambda given: [given] if isinstance(given, str) else given, json_schema_input_type=str | list[str] | None
)
ColumnName = Annotated[str, Field(min_length=1, max_length=200)]
Range = Annotated[tuple[FiniteFloat, FiniteFloat], AfterValidator(_check_range)]
Value = Annotated[
    Annotated[str, Field(max_length=200)] | bool | int | FiniteFloat,
    one_message("give a number, or text of at most 200 characters"),
]
Values = Annotated[list[Value], Field(min_length=1, max_length=limits.LEVELS), AfterValidator(check_spellings)]
Parties = Annotated[list[Name], Field(min_length=1, max_length=limits.PARTIES), AfterValidator(check_distinct)]


def _check_bound(bound: float | str) -> float | str:
    if isinstance(bound, str) and not (re.fullmatch(r"\d{4}-\d\d-\d\d", bound) and datetime.date.fromisoformat(bound)):
        raise ValueError
    return bound


Codes = Annotated[list[Value], Field(max_length=limits.LEVELS)]
Bound = Annotated[
    FiniteFloat | str, AfterValidator(_check_bound), one_message("give a number, or a date like 2024-01-31")
]
ArrayShape = Annotated[list[Annotated[int, Field(ge=1)]], Field(min_length=1, max_length=4)]
EmbeddingWidth = Annotated[int, Field(ge=1, le=4096)]
Formula = Annotated[str, Field(min_length=1, max_length=limits.FORMULA_CHARACTERS)]


class Section(BaseModel):
    """The base of every part of a job. A section is immutable and refuses keys that it does not know."""

    model_config = ConfigDict(extra="forbid", frozen=True, serialize_by_alias=True)


def added_key() -> Any:
    """Declare an optional key that earlier releases lack. A null is left out of the JSON, which keeps its hash."""
    return Field(None, exclude_if=lambda value: value is None)
