"""What a job gives back. Parts that do not apply are null."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from mpc_service.contract.attestation.evidence import Attestation
from mpc_service.contract.job.fields import added_key
from mpc_service.contract.members.entries import Entry
from mpc_service.contract.members.roster import Roster
from mpc_service.contract.models.fitted import FittedModel, Interval
from mpc_service.contract.plan.changes import ChangeKind
from mpc_service.contract.plan.trust import Trust
from mpc_service.contract.privacy.reports import Disclosure, Guarantee
from mpc_service.contract.stats.values import StatisticResult


class RocPoint(BaseModel):
    """One point of the ROC curve."""

    threshold: float = Field(description="A row counts as positive from this predicted probability up.")
    false_positive_rate: float
    true_positive_rate: float


class CalibrationBin(BaseModel):
    """The rows whose predicted probability is in the interval `chances`, and the fraction of them that is positive."""

    chances: Interval
    rows: int
    predicted: float | None = Field(
        description="The mean probability. Null for fewer rows than an owner's least_count."
    )
    observed: float | None


class Metrics(BaseModel):
    """How well a model predicts on the holdout, or on all rows of an evaluation.

    Under privacy the metrics are noisy, and a privacy unit weighs no more than `rows_per_unit` rows.
    """

    rows: int
    positives: int | None = None
    accuracy: float | None = None
    auc: float | None = None
    auc_interval: Interval | None = Field(None, description="95%, by Hanley and McNeil's formula and any noise.")
    log_loss: float | None = None
    confusion: dict[str, dict[str, int]] | None = Field(None, description="By true class, and then by predicted one.")
    roc: list[RocPoint] | None = None
    calibration: list[CalibrationBin] | None = None
    rmse: float | None = None
    r2: float | None = None
    events: int | None = None
    concordance: float | None = Field(None, description="Harrell's, over pairs within a stratum.")
    brier: float | None = Field(None, description="The mean squared error of the predicted probabilities.")
    calibration_slope: float | None = Field(None, description="Below 1, the predictions are too extreme.")
    folds: int | None = Field(None, description="If cross-validated: how many fits predicted the rows left out.")
    perplexity: float | None = Field(None, description="A language model's, over the tokens of its label.")
    perplexity_interval: Interval | None = Field(None, description="95%, for the noise alone.")


class FlowStep(BaseModel):
    """The rows that are left after one step of selecting the cohort."""

    step: str
    rows: int | None = Field(description="Null if the disclosure limits hide it.")


class DataCounts(BaseModel):
    """How many rows and cells were dropped, changed or matched, over all parties.

    Where the disclosure limits are enforced, a count is null if it is below least_count or would give away one that is.
    """

    dropped_rows: int | None = Field(description="By `where`, or for a missing label or value.")
    imputed_cells: int | None
    clamped_cells: int | None
    matched_rows: int | None = None
    contributed_rows: int | None = None
    flow: list[FlowStep] | None = None
    duplicate_rows: int | None = Field(None, description="Those that data.distinct left out. They count as dropped.")


class MatchStrength(BaseModel):
    """The linked rows whose IDs agree on at least that many columns, between every table and the smallest."""

    columns: int
    matches: int | None = Field(description="Null if showing it would give away a count below an owner's least_count.")


class Linkage(BaseModel):
    """How well approximate matching went."""

    agree: int = Field(description="The fewest ID columns on which matched rows agree.")
    by_strength: list[MatchStrength] | None = Field(None, description="Only under a column split.")
    false_matches: float | None = Field(description="An estimate. Null if it is below an owner's least_count.")


class ChangedValues(BaseModel):
    """How many values of one column were changed in one way, among the rows that were fitted, described or held out."""

    column: str
    change: ChangeKind
    held_out: bool = False
    values: int | None = Field(description="Null if the disclosure limits hide it.")
    of: int = Field(description="All the column's values in those rows. An array has several for each row.")
    percent: tuple[int, int] | None = Field(
        None, description="If the count is hidden, the band that it is in. Null too if it is below least_count."
    )

    @property
    def amount(self) -> str:
        """The count in words, such as "611 of 920, 66%"."""
        if self.change == "undefined":  # These are counted before rows are dropped, so they need not be among those.
            if self.percent:
                low, high = self.percent
                return f"as many as {low}{f' to {high}%' if high < 100 else '% or more'} of the rows used"
            return "at most a few rows" if self.values is None else f"{self.values:,} in all"
        if self.percent:
            return f"{self.percent[0]} to {self.percent[1]}% of {self.of:,}"
        if self.values is None:
            return f"at most a few of {self.of:,}"
        percentage = 100 * self.values / self.of
        return f"{self.values:,} of {self.of:,}" + (f", {percentage:.0f}%" if 1 <= percentage <= 99 else "")


class OpenedEndpoint(BaseModel):
    """A scoring endpoint, and the terms that its owners approved."""

    id: str
    method: Literal["shares", "homomorphic"]
    nodes: list[str] = Field(description="Those that must be online for a query.")
    callers: list[str]
    queries: int
    per_minute: int
    until: str | None = Field(description="The last day, in UTC. If null, it ends 30 days after it opened.")
    predict: bool
    lookup: bool
    reasons: int


class GateVerdict(BaseModel):
    """Whether a model passed the release gate, which runs a membership inference attack on it."""

    limit: float = Field(description="The highest AUC that was allowed to the loss attack.")
    passed: bool


class Cost(BaseModel):
    """The time and the communication that a job took.

    `rounds` counts sequential exchanges, and `bytes` the payload on all links, the dealer's too. If the job was
    interrupted, these are the figures of its last attempt, which began after `resumed_steps`.
    """

    seconds: float
    training_seconds: float
    steps: int
    rounds: int
    bytes: int
    training_rounds: int
    training_bytes: int
    resumed_steps: int = 0


class Receipts(BaseModel):
    """The signed evidence with which `mpc-service verify` checks a result."""

    plan: str = Field(description="The job as the parties ran it, in JSON.")
    roster: Roster
    entries: list[Entry] = Field(description="The signed record of what each owner or holder opened, or gave.")
    shares: list[str] = Field(description="Each holder's share of the outputs, in base 64.")
    attestation: Attestation | None = added_key()  # The dealer's evidence, as one signer accepted it.
    sealed_by: str
    seal: str = ""


_EXAMPLE = {
    "id": "job-5c1f0e9a7d3b4c62",
    "state": "succeeded",
    "parties": ["north", "south"],
    "rows": 857,
    "model": {
        "id": "model-5c1f0e9a7d3b4c62",
        "kind": "logistic",
        "intercept": -3.58,
        "coefficients": {"age": 0.031, "pain=2": 0.4},
        "standard_errors": {"intercept": 1.04, "age": 0.011, "pain=2": 0.2},
    },
    "metrics": {"rows": 172, "accuracy": 0.81, "auc": 0.88},
}


class Result(BaseModel):
    """All that a successful job gives back. Parts that do not apply to it are null."""

    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})  # type: ignore[list-item]

    format: Literal[1] = 1
    id: str
    state: Literal["succeeded"] = "succeeded"
    parties: list[str]
    rows: int | None = Field(None, description="The rows used, holdout included. Null under privacy.")
    model: FittedModel | None = None
    metrics: Metrics | None = None
    metrics_by_party: dict[str, Metrics | None] | None = None
    statistics: dict[str, StatisticResult] | None = None
    privacy: Guarantee | None = None
    trust: Trust | None = None
    gate: GateVerdict | None = None
    disclosure: Disclosure | None = None
    data: DataCounts | None = None
    linkage: Linkage | None = None
    endpoint: OpenedEndpoint | None = None
    changes: list[ChangedValues] | None = Field(None, description="By column. Null under privacy.")
    labels: dict[str, str] | None = Field(None, description="The true name of each coefficient of a last bin.")
    warnings: list[str] = []
    cost: Cost | None = None
    receipts: Receipts | None = None
