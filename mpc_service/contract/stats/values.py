"""What a result says about a statistic."""

from typing import Literal

from pydantic import BaseModel, Field

from mpc_service.contract.models.fitted import ChiSquareTest, Interval

Values = float | dict[str, float | dict[str, float | None] | None] | None


Intervals = Interval | dict[str, Interval | dict[str, Interval | None] | None] | None


class LogRank(BaseModel):
    """The log-rank test of whether survival curves differ. `freedom` is its degrees of freedom."""

    chi_square: float
    freedom: int
    p_value: float


class Incidence(BaseModel):
    """The probability of having had an event of one cause by each time. It is keyed as a survival curve is."""

    value: Values
    standard_error: Values
    confidence: Intervals = Field(description="95%, on the log-log scale.")
    gray: ChiSquareTest | None = Field(None, description="Gray's test of whether the groups' curves differ.")


class NumberSummary(BaseModel):
    """A number among the rows of one group, or among all rows."""

    n: int | None = Field(description="The rows that have a value.")
    missing: int | None
    mean: float | None
    sd: float | None
    median: float | None
    lower_quartile: float | None
    upper_quartile: float | None


class CategorySummary(BaseModel):
    """A category among the rows of one group, or among all rows."""

    n: int | None = Field(description="The rows that have a value.")
    missing: int | None
    counts: dict[str, int | None]
    percents: dict[str, float | None] = Field(description="Of the rows that have a value, from 0 to 100.")


class GroupTest(BaseModel):
    """A test of whether a column differs between the groups."""

    method: Literal["Welch's t-test", "one-way ANOVA", "chi-square test"]
    statistic: float
    df: float
    denominator_df: float | None = Field(None, description="Of the F statistic.")
    p: float


class ColumnSummary(BaseModel):
    """What a baseline table says of one column."""

    overall: NumberSummary | CategorySummary
    groups: dict[str, NumberSummary | CategorySummary] = Field(description="By the levels of `by`.")
    smd: float | None = Field(
        description="The absolute standardised mean difference. With more than two groups, its mean over their pairs."
    )
    test: GroupTest | None


class TableOne(BaseModel):
    """The baseline table of a paper. A figure that is hidden or undefined is null."""

    by: str | None
    n: int | None = Field(description="All the rows that the table describes.")
    groups: dict[str, int | None] = Field(description="The rows at each level of `by`.")
    columns: dict[str, ColumnSummary]


class StatisticResult(BaseModel):
    """The values of one statistic. A value that is hidden or undefined is null.

    They are keyed by the levels of `by`, and then by a histogram's levels, by quantile or by time. The `value` of a
    baseline table is its number of rows, and that of an incidence is the probability of having had no event.
    """

    value: Values
    interval: Intervals = Field(None, description="Covers the value without noise 95% of the time.")
    confidence: Intervals = Field(None, description="An exact survival curve's 95% interval.")
    at_risk: Values = None
    log_rank: LogRank | None = None
    labels: list[dict[str, str]] | None = Field(
        None, description="For each level of keys, the true name of a last bin, which includes its upper edge."
    )
    table: TableOne | None = Field(None, description="Of `kind: table_one`.", exclude_if=lambda table: table is None)
    causes: dict[str, Incidence] | None = Field(
        None, description="Of `kind: incidence`.", exclude_if=lambda causes: causes is None
    )
