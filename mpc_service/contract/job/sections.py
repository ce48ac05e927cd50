"""The sections of a job: what to learn, how, and who gets the result. docs/jobs.md describes each key.

Each section checks its own keys. `contract.validation.draft.Job` adds the checks between sections to a job as an
analyst writes it, and `contract.job.resolved.ResolvedJob` is a job in which planning has left nothing open.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    model_validator,
)

from mpc_service.contract import limits
from mpc_service.contract.job.base_models import KNOWN_BASES, BaseName, Pin
from mpc_service.contract.job.data_section import Data
from mpc_service.contract.job.declarations import weights_tag
from mpc_service.contract.job.fields import (
    ONE_OR_MORE,
    ColumnName,
    Formula,
    Parties,
    Section,
    added_key,
    check_distinct,
    one_message,
)
from mpc_service.contract.job.serving import Serving
from mpc_service.contract.job.statistic_settings import StatisticSettings
from mpc_service.contract.members.roster import Name

Title = Annotated[str, Field(min_length=1, max_length=200)]
Purpose = Annotated[str, Field(min_length=1, max_length=2000)]


class Convolution(Section):
    """One convolutional layer of a CNN, with a square kernel."""

    channels: Annotated[int, Field(ge=1, le=512)]
    kernel: Annotated[int, Field(ge=1, le=64)]
    stride: Annotated[int, Field(ge=1, le=64)] = 1
    padding: Annotated[int, Field(ge=0, le=32)] = 0


_Example = Annotated[str, Field(min_length=1, max_length=2000)]
_ExamplesByKey = Annotated[  # The texts of each class, or the completions of each prompt.
    dict[
        Annotated[str, BeforeValidator(str)],
        Annotated[list[_Example], Field(min_length=1, max_length=limits.EXAMPLES), ONE_OR_MORE],
    ],
    Field(max_length=limits.LEVELS),
]
_ExampleRows = Annotated[list[dict[ColumnName, _Example]], Field(max_length=limits.EXAMPLES)]
Examples = Annotated[
    Annotated[_ExamplesByKey, Tag("by key")] | Annotated[_ExampleRows, Tag("rows")],
    Discriminator(lambda given: "rows" if isinstance(given, list) else "by key"),
]


class ModelSettings(Section):
    """The keys of all model kinds. Each kind in `contract.kinds` lists those that it takes."""

    kind: Name | None = None
    id: Name | None = None
    l2: Annotated[float, Field(ge=0, le=1e6)] = 0
    class_weight: Literal["balanced"] | None = None
    hidden: Annotated[list[Annotated[int, Field(ge=1, le=4096)]], Field(max_length=8)] | None = None
    activation: Literal["relu", "tanh"] | None = None
    dropout: Annotated[float, Field(ge=0, le=0.9)] | None = None
    convolutions: Annotated[list[Convolution], Field(min_length=1, max_length=8)] | None = None
    pool: Literal["average", "max", "none"] | None = None
    file: Annotated[str, Field(min_length=1, max_length=4096)] | None = None
    examples: Examples | None = None
    trees: Annotated[int, Field(ge=1, le=1000)] | None = None
    depth: Annotated[int, Field(ge=1, le=8)] | None = None
    bins: Annotated[int, Field(ge=2, le=256)] | None = None
    learning_rate: Annotated[float, Field(ge=0.001, le=1)] | None = None
    leaf_rows: Annotated[int, Field(ge=1, le=limits.ROWS)] | None = None
    strata: Annotated[list[ColumnName] | None, ONE_OR_MORE] = None
    errors: Literal["robust"] | None = added_key()
    firth: bool | None = added_key()
    ties: Literal["breslow", "efron"] | None = added_key()
    contrasts: Annotated[Mapping[ColumnName, Formula], Field(max_length=limits.CONTRASTS)] | None = added_key()
    proportional_hazards: bool | None = added_key()
    heterogeneity: ColumnName | None = added_key()
    site_estimates: bool | None = added_key()
    base: BaseName | None = added_key()
    pin: Pin | None = added_key()
    rank: Annotated[int, Field(ge=1, le=256)] | None = added_key()
    context: Annotated[int, Field(ge=8, le=limits.WINDOW_TOKENS)] | None = added_key()
    windows: Annotated[int, Field(ge=1, le=limits.WINDOWS)] | None = added_key()

    @model_validator(mode="before")
    @classmethod
    def _pin_known_base(cls, given: Any) -> Any:
        known = KNOWN_BASES.get(str(given.get("base"))) if isinstance(given, dict) else None
        return given | {"pin": known.pin} if known and not given.get("pin") else given


class Training(Section):
    """The `training` section: the settings of Newton's method or of gradient descent, and the mode of DP-SGD."""

    mode: Literal["shared", "federated"] | None = None
    iterations: Annotated[int, Field(ge=1, le=100)] | None = None
    epochs: Annotated[int, Field(ge=1, le=1000)] | None = None
    batch_size: Annotated[int, Field(ge=1, le=limits.ROWS)] | None = None
    learning_rate: Annotated[float, Field(ge=1e-8, le=1e4)] | None = None
    optimizer: Literal["sgd", "adam"] | None = None
    momentum: Annotated[float, Field(ge=0, le=0.99)] | None = None
    clip: Annotated[float, Field(ge=0.001, le=64)] | None = None
    early_stopping: bool | None = added_key()
    steps: Annotated[int, Field(ge=1, le=limits.FEDERATED_STEPS)] | None = added_key()

    @property
    def asks_for_descent(self) -> bool:
        """Whether a key is set that only gradient descent takes."""
        return any([self.epochs, self.batch_size, self.learning_rate, self.optimizer, self.momentum])

    @model_validator(mode="after")
    def _check_one_method(self) -> Self:
        if self.iterations and self.asks_for_descent:
            raise ValueError("iterations is for Newton's method and the other keys for gradient descent; keep one kind")
        if self.early_stopping is not None and not self.iterations:
            raise ValueError("early_stopping goes with iterations, which is then the most passes; give both or neither")
        return self


class Privacy(Section):
    """The `privacy` section: a target of (epsilon, delta)-differential privacy, and the unit that it protects."""

    epsilon: Annotated[float, Field(ge=0.01, le=50)]
    delta: Annotated[float, Field(ge=1e-10, le=0.01)] | None = None
    unit: ColumnName | None = None
    sites: Annotated[int, Field(ge=1, le=limits.PARTIES)] | None = None
    rows_per_unit: Annotated[int, Field(ge=1, le=1000)] | None = None
    colluders: Annotated[int, Field(ge=1, lt=limits.PARTIES)] | None = added_key()
    tokens_per_unit: Annotated[int, Field(ge=1, le=1_000_000)] | None = added_key()


class Compute(Section):
    """The `compute` section: who deals and who holds the shares. `contract.plan.roles` fills in what is left out."""

    dealer: Name | None = Field(None, description="A member's name, or none.")
    holders: (
        Annotated[list[Name], Field(min_length=2, max_length=limits.HOLDERS), AfterValidator(check_distinct)] | None
    ) = Field(None, description="Two parties of the roster, or all those of the job.")

    @model_validator(mode="after")
    def _check_dealer_holds_nothing(self) -> Self:
        if self.dealer in (self.holders or []):
            raise ValueError(f"{self.dealer} could read every share if it dealt too; name another dealer or holder")
        return self


Gate = Annotated[float, Field(gt=0.5, lt=1)]  # The highest AUC of the loss attack at which a model is released.
TaskName = Literal["train", "evaluate", "predict", "release", "statistics", "serve"]


class BaseJob(Section):
    """What a draft job and a resolved one have in common."""

    task: TaskName = "train"
    data: Data = Data()
    model: ModelSettings | None = None
    training: Training = Training()
    statistics: Annotated[Mapping[ColumnName, StatisticSettings], Field(max_length=limits.STATISTICS)] = {}
    by_party: bool = False
    privacy: Privacy | None = None
    gate: Gate | None = None
    release: Annotated[
        Literal["analyst", "none"] | Parties, one_message("write analyst, none, or a list of parties")
    ] = "analyst"
    own_title: Title | None = Field(None, alias="title", exclude_if=lambda title: title is None)
    purpose: Purpose | None = added_key()
    reference: Title | None = added_key()
    formula: Formula | None = added_key()
    compute: Compute | None = added_key()
    serve: Serving | None = added_key()

    @property
    def summary(self) -> str:
        """The task and its model in a few words, such as "train logistic"."""
        return f"{self.task} {self.model.id or self.model.kind}" if self.model else "statistics"

    @property
    def title(self) -> str:
        """The job's own title or else its summary, with the data set if it reads one."""
        if self.own_title:
            return self.own_title
        return f"{self.summary} on {self.data.dataset}" if self.reads_rows else self.summary

    @property
    def to_parties(self) -> list[str]:
        """The parties that get the result in the analyst's place, if any do."""
        return [] if isinstance(self.release, str) else self.release

    @property
    def trains(self) -> bool:
        """Whether the job fits a model."""
        return self.task == "train"

    @property
    def predicts(self) -> bool:
        """Whether the job gives a prediction for each row: at once, or when an endpoint is asked for it."""
        return self.task in ("predict", "serve")

    @property
    def serves(self) -> bool:
        """Whether the job opens a scoring endpoint."""
        return self.task == "serve"

    @property
    def reads_rows(self) -> bool:
        """Whether the job reads any owner's rows. A model's release does not, nor an endpoint without lookups."""
        return self.task != "release" and not (self.serves and self.serve and self.serve.lookup is False)

    @property
    def describes_rows(self) -> bool:
        """Whether the result has figures about sets of rows, such as estimates, metrics or statistics."""
        return self.reads_rows and not self.predicts

    @property
    def only_counts(self) -> bool:
        """Whether the job's statistics read no column, as a bare count of rows does."""
        statistics = self.statistics.values()
        return bool(statistics) and not self.data.label and not any(own.measured or own.by for own in statistics)

    @property
    def can_be_gated(self) -> bool:
        """Whether the release gate can apply, which takes a model that is trained and released without privacy."""
        return self.trains and not self.privacy and self.release != "none"

    @property
    def is_scored(self) -> bool:
        """Whether the job measures a model's metrics, on a holdout, by cross-validation or in an evaluation."""
        return self.task == "evaluate" or bool(self.data.holdout or self.data.folds)

    @property
    def imputes_multiply(self) -> bool:
        """Whether the job completes its table several times. One that only uses such a model drops incomplete rows."""
        return self.trains and self.data.incomplete == "multiple"

    @property
    def drops_incomplete_rows(self) -> bool:
        """Whether a row that lacks any feature is left out."""
        return self.data.incomplete != "impute" and not self.imputes_multiply

    @model_validator(mode="before")
    @classmethod
    def _default_to_no_holdout(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        data = given.get("data", {})
        if isinstance(data, Data):
            data = data.model_dump(exclude_unset=True)
        if not isinstance(data, dict):
            return given
        uses_all_rows = data.get("folds") is not None or data.get("incomplete") == "multiple"
        uses_all_rows = uses_all_rows or weights_tag(data.get("weights")) == "modelled"
        if given.get("task", "train") == "train" and not uses_all_rows:
            return given
        return given | {"data": {"holdout": 0} | data}
