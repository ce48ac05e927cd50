"""What a result says about a fitted model."""

from pydantic import BaseModel, Field

Interval = tuple[float, float]


class ChiSquareTest(BaseModel):
    """A test whose statistic has a chi-square distribution. It is null where it cannot be worked out."""

    chi2: float | None
    df: int
    p: float | None


class Contrast(BaseModel):
    """A linear combination of coefficients, on their scale."""

    estimate: float | None
    standard_error: float | None
    interval: Interval | None = Field(description="95%.")
    p: float | None


class SiteEstimate(BaseModel):
    """A term's coefficient in the model that one party fitted to its own rows."""

    estimate: float
    standard_error: float


class Heterogeneity(BaseModel):
    """A term's coefficient at each site, pooled by a random-effects meta-analysis."""

    term: str
    method: str
    estimate: float
    standard_error: float
    interval: Interval = Field(description="95%.")
    tau2: float = Field(description="The variance of the true coefficient between sites.")
    i2: float = Field(description="The part of the sites' variation that is not chance, from 0 to 1.")
    test: ChiSquareTest = Field(description="Cochran's Q.")
    sites: dict[str, SiteEstimate | None] | None = Field(None, description="Only if their owners allow it.")


class Balance(BaseModel):
    """A covariate's standardised mean difference between the treated and the others, without and with the weights."""

    before: float | None
    after: float | None


class Imputation(BaseModel):
    """How the estimates were pooled over a multiple imputation, by Rubin's rules."""

    imputations: int
    method: str
    missing_information: dict[str, float | None] = Field(description="For each coefficient, from 0 to 1.")
    degrees_of_freedom: dict[str, float | None]


class Estimates(BaseModel):
    """A regression in the units of the raw columns. A redundant column has the coefficient 0, and null beside it."""

    intercept: float | None = None
    coefficients: dict[str, float] | None = None
    standard_errors: dict[str, float | None] | None = None
    intervals: dict[str, Interval | None] | None = Field(None, description="95%.")
    p_values: dict[str, float | None] | None = None
    ratios: dict[str, float | None] | None = Field(None, description="Of odds, rates or hazards.")
    ratio_intervals: dict[str, Interval | None] | None = Field(None, description="95%.")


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
    references: dict[str, str] | None = Field(None, description="The reference level of each categorical term.")
    terms: dict[str, ChiSquareTest] | None = Field(None, description="The joint Wald test of each term's coefficients.")
    contrasts: dict[str, Contrast] | None = None
    thresholds: dict[str, Contrast] | None = Field(None, description="An ordinal model's cut points, such as `0|1`.")
    proportional_hazards: dict[str, ChiSquareTest] | None = Field(None, description="By term, and `GLOBAL` for all.")
    time_transform: str | None = Field(None, description="That of those tests. `km` is 1 less Kaplan-Meier's curve.")
    heterogeneity: Heterogeneity | None = None
    balance: dict[str, Balance] | None = Field(None, description="For each input of the propensity model.")
    effective_rows: int | None = Field(None, description="Under propensity weights, by Kish's formula.")
    imputation: Imputation | None = None
