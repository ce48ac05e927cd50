"""What a result says about its protection: a privacy guarantee, or how the disclosure limits applied."""

from typing import Literal

from pydantic import BaseModel, Field

Limit = Literal[
    "least_rows",
    "identifier",
    "rows",
    "holdout",
    "remaining",
    "leaves",
    "cell",
    "width",
    "parameters",
    "leverage",
    "weights",
    "donors",
    "differencing",
    "statistic",
    "metrics",
    "counts",
]


class Guarantee(BaseModel):
    """The differential privacy guarantee of a job, in figures and in words."""

    epsilon: float
    delta: float
    unit: str
    noise: Literal["laplace", "gaussian"]
    statement: str = Field(description="What is guaranteed, and against whom.")
    outside: list[str] = Field(description="What the guarantee does not cover.")


class Breach(BaseModel):
    """A disclosure limit that a job did not meet, and the term at which it failed."""

    limit: Limit
    term: str = Field(description="The column, interaction, statistic or party. Empty for the job as a whole.")


class Disclosure(BaseModel):
    """How the disclosure limits applied to a job without privacy."""

    enforced: bool = Field(description="Whether any owner enforced them. Otherwise all only warned.")
    breaches: list[Breach] = Field(description="The limits that the result was released past.")
