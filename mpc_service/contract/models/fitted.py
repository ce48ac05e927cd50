"""What a result says about a fitted model."""

from pydantic import BaseModel, Field

Interval = tuple[float, float]


class Estimates(BaseModel):
    """A regression in the units of the raw columns. A redundant column has the coefficient 0, and null beside it."""

    intercept: float | None = None
    coefficients: dict[str, float] | None = None
    standard_errors: dict[str, float | None] | None = None
    intervals: dict[str, Interval | None] | None = Field(None, description="95%.")
    p_values: dict[str, float | None] | None = None
    ratios: dict[str, float | None] | None = Field(None, description="Of odds, rates or hazards.")


class FittedModel(Estimates):
    """A model of any kind. Figures that its kind lacks, or that were not released, are null."""

    id: str
    kind: str
    rows: int | None = Field(None, description="The rows that were fitted. Null under privacy.")
    events: int | None = Field(None, description="Those of them that are positive, or have an event.")
    classes: dict[str, Estimates] | None = Field(None, description="If multinomial: each class against the first.")
    log_likelihood: float | None = None
    dispersion: float | None = Field(None, description="Alpha, where a count's variance is mean + alpha * mean^2.")
    pearson_dispersion: float | None = Field(None, description="Poisson's chi-square over its degrees of freedom.")
    converged: bool | None = None
    groups: int | None = Field(None, description="How many the standard errors are clustered by.")
    redundant: list[str] = Field([], description="Columns that are constant or follow from earlier ones.")
    separated: list[str] = Field([], description="Coefficients that have no finite estimate.")
    layers: list[int] | None = Field(None, description="The inputs, and each layer's units or channels.")
    importances: dict[str, float] | None = Field(None, description="Each column's part of the trees' gain.")
