"""A job's `serve` section: the terms of a scoring endpoint, which its owners approve once."""

import math
from collections.abc import Mapping
from datetime import UTC, date, datetime, time, timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from mpc_service.contract import limits
from mpc_service.contract.job.fields import Section
from mpc_service.contract.members.roster import Name
from mpc_service.contract.members.signing import PublicKey

DEFAULT_DAYS = 30


def _by_name(callers: Any) -> Any:
    """Take one name, or a list of names, as callers without keys."""
    names = [callers] if isinstance(callers, str) else callers
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        return dict.fromkeys(names)
    return callers


Callers = Annotated[
    Mapping[Name, PublicKey | None],
    Field(min_length=1, max_length=limits.CALLERS),
    BeforeValidator(_by_name, json_schema_input_type=Name | list[Name] | dict[Name, str | None]),
]
Day = Annotated[
    str,
    BeforeValidator(lambda day: day.isoformat() if isinstance(day, date) else day),
    AfterValidator(lambda day: date.fromisoformat(day).isoformat()),
]


class Serving(Section):
    """Who may ask an endpoint for what, how often, and for how long. Planning fills in no limit."""

    callers: Callers | None = Field(None, description="Tokens' names, each with any public key. Else the requester.")
    queries: Annotated[int, Field(ge=1, le=limits.QUERIES)] = Field(1000, description="The most rows in all.")
    per_minute: Annotated[int, Field(ge=1, le=limits.QUERIES)] = 600
    until: Day | None = Field(None, description=f"The last day, in UTC. Else {DEFAULT_DAYS} days after it opens.")
    predict: bool = Field(True, description="Whether callers may have their own rows scored.")
    lookup: bool | None = Field(None, description="Whether callers may have a linked person scored.")
    reasons: Annotated[int, Field(ge=0, le=10)] = Field(0, description="How many terms are named with a score.")
    method: Literal["shares"] | None = Field(None, description="Do not use homomorphic encryption.")

    def end(self, opened: float) -> float:
        """Give the time at which an endpoint ends, in seconds since 1970, from that at which it opened."""
        if not self.until:
            return math.floor(opened + timedelta(days=DEFAULT_DAYS).total_seconds())
        return datetime.combine(date.fromisoformat(self.until), time(23, 59, 59), UTC).timestamp()

    @model_validator(mode="after")
    def _check_answers_something(self) -> Self:
        if not self.predict and self.lookup is False:
            raise ValueError("with neither predict nor lookup, the endpoint would answer nothing; allow one")
        return self
