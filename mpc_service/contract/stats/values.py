"""What a result says about a statistic."""

from pydantic import BaseModel, Field

from mpc_service.contract.models.fitted import Interval

Values = float | dict[str, float | dict[str, float | None] | None] | None


Intervals = Interval | dict[str, Interval | dict[str, Interval | None] | None] | None


class LogRank(BaseModel):
    """The log-rank test of whether survival curves differ. `freedom` is its degrees of freedom."""

    chi_square: float
    freedom: int
    p_value: float


class StatisticResult(BaseModel):
    """The values of one statistic. A value that is hidden or undefined is null.

    They are keyed by the levels of `by`, and then by a histogram's levels, by quantile or by time.
    """

    value: Values
    interval: Intervals = Field(None, description="Covers the value without noise 95% of the time.")
    confidence: Intervals = Field(None, description="An exact survival curve's 95% interval.")
    at_risk: Values = None
    log_rank: LogRank | None = None
    labels: list[dict[str, str]] | None = Field(
        None, description="For each level of keys, the true name of a last bin, which includes its upper edge."
    )
