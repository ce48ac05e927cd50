"""What the front end and the nodes must know of a model kind. `parties.learning.learner` has its other half."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from mpc_service.contract.errors import Faults
from mpc_service.contract.job.design import Design
from mpc_service.contract.job.resolved import ResolvedJob
from mpc_service.contract.job.sections import BaseJob, ModelSettings, Training
from mpc_service.contract.models.cards import Card, Opened, Output
from mpc_service.contract.models.fitted import FittedModel
from mpc_service.contract.models.layers import Net

if TYPE_CHECKING:  # Importing onnx would double every command's start.
    from mpc_service.contract.models.onnx.export import ModelGraph


class ModelShape(NamedTuple):
    """The sizes of one model, which follow from its card."""

    values: dict[str, Output]  # What scoring needs, in the units of the standardised table.
    findings: dict[str, Output]  # The values, and then what else the release of the model opens.
    scores: int  # For one row. If they are one fewer than the classes, the first class scores 0.
    parameters: int
    widest: int  # About the most values that scoring holds for one row.


class TableRows(NamedTuple):
    """The sizes that a kind's limits apply to. They differ only under a column split."""

    pooled: int
    largest: int  # Of the pooled table and the parties' own.


class ModelKind(ABC):
    """A kind of model: its keys, labels, defaults, limits, outputs, summary and export.

    Attributes:
        name: What a job writes as `model.kind`.
        title: Its name in a sentence.
        menu_text: How the console's editor offers it, if it does.
        label_types: The types of label that it can learn.
        keys: The keys of `model` that only some kinds take, and that this one does.
        defaults: What planning fills in for those keys.
        takes_exposure: Whether it takes `data.exposure`.
        trains_privately: Whether DP-SGD can train it.
        is_imported: Whether its layers come from a file.
        is_baseline: Whether its values follow from the job alone, so that it is never trained or stored.
        is_pretrained: Whether it starts from a public model, which can be evaluated as it is.
        is_least_squares: Whether its exact fit is by least squares, so that its joint tests are F tests.
        orders_classes: Whether it takes the label's classes to be in order.
        bins_features: Whether it cuts each numeric feature into bins.
        keeps_missing_values: Whether it is told of a missing number, which is otherwise replaced by the mean.
        predicts_logarithm: Whether a prediction of a number is opened as its logarithm.
        ratio_name: What the exponential of a coefficient is called, if it has a meaning.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    menu_text: ClassVar[str | None] = None
    label_types: ClassVar[tuple[str, ...]]
    keys: ClassVar[tuple[str, ...]] = ()
    defaults: ClassVar[dict[str, Any]] = {}
    takes_exposure: ClassVar[bool] = False
    trains_privately: ClassVar[bool] = False
    is_imported: ClassVar[bool] = False
    is_baseline: ClassVar[bool] = False
    is_pretrained: ClassVar[bool] = False
    is_least_squares: ClassVar[bool] = False
    orders_classes: ClassVar[bool] = False
    bins_features: ClassVar[bool] = False
    keeps_missing_values: ClassVar[bool] = False
    predicts_logarithm: ClassVar[bool] = False
    ratio_name: ClassVar[str | None] = None

    def full_title(self, design: Design) -> str:
        """Name the model in a methods paragraph, with any variant that follows from the design."""
        return self.title

    def faults(self, job: BaseJob, settings: ModelSettings) -> Faults:
        """Find what is wrong with a draft job, beyond what the attributes rule out."""
        yield from ()

    def check_limits(self, job: ResolvedJob, design: Design, rows: TableRows) -> None:
        """Raise a `JobError` if this kind cannot be trained on a table of that design and size."""
        return

    def takes_large_tables(self, design: Design) -> bool:
        """Whether a plain fit of this kind is among those that `validation.large_jobs` shows not to overflow."""
        return False

    @abstractmethod
    def default_training(self, job: ResolvedJob, rows: int, net: Net | None) -> tuple[Training, list[str]]:
        """Complete `training` for a job without privacy, and give the notes that announce any choice made.

        `net` is that of the stored model or the file that the job starts from.
        """

    @abstractmethod
    def layers(self, job: ResolvedJob, design: Design) -> Net | None:
        """Build the layers of a new model, if this kind is made of layers."""

    def own_steps(self, settings: ModelSettings) -> int:
        """Count the training steps, for a kind that is fitted neither by Newton's method nor by epochs."""
        return 0

    def indicators(self, settings: ModelSettings, design: Design) -> int:
        """Count the indicators, such as bins, that training keeps for each row beside the table."""
        return 0

    @abstractmethod
    def shape(self, card: Card) -> ModelShape:
        """Lay out a model's values, and all that its release opens."""

    def is_affine(self, card: Card) -> bool:
        """Tell whether the scores that a prediction is opened as are an affine function of the model's inputs.

        Only a `LayeredKind` can say so, and its `affine_scores` gives that function.
        """
        return False

    def training_faults(self, card: Card) -> dict[str, tuple[int, ...]]:
        """Name the flags by which training reports that it failed, each with its shape."""
        return {}

    @abstractmethod
    def disclosure(self, card: Card) -> str:
        """Tell an owner, in one sentence, what the release of the model opens."""

    def describe_structure(self, fitted: FittedModel, card: Card) -> None:
        """Add to a result what may be said of the model even if it is not released."""
        return

    def summarise(self, fitted: FittedModel, card: Card, opened: Opened) -> list[str]:
        """Add the figures of a released model to a result, and give the warnings that go with them."""
        return []

    @abstractmethod
    def export(self, card: Card, opened: Opened, describes_columns: bool = True) -> bytes:
        """Write a released model as one file."""

    @abstractmethod
    def files(self, exported: bytes) -> dict[str, bytes]:
        """Give the files that a released model is saved as, by their paths beside its result."""


class TableKind(ModelKind):
    """A kind of model that scores the rows of a table, on shares or as an ONNX file."""

    def files(self, exported: bytes) -> dict[str, bytes]:
        """Give the one ONNX file."""
        return {"model.onnx": exported}

    def export(self, card: Card, opened: Opened, describes_columns: bool = True) -> bytes:
        """Write a released model as an ONNX file that takes the raw columns."""
        from mpc_service.contract.models.onnx.export import ModelGraph

        graph = ModelGraph(card, opened)
        scores = self.scores_in_onnx(graph)
        if card.design.classes:
            graph.output_classes(scores, self.shape(card).scores)
        else:
            graph.output_value(self.value_in_onnx(graph, graph.with_offset(scores)))
        return graph.serialised(describes_columns)

    @abstractmethod
    def scores_in_onnx(self, graph: "ModelGraph") -> str:
        """Add the nodes that score the standardised inputs, and give the name of their output."""

    def value_in_onnx(self, graph: "ModelGraph", scores: str) -> str:
        """Add the nodes that take a score to a predicted number. By default the score is the standardised label."""
        return graph("Add", graph("Div", scores, graph.inverse_scales[-1:]), graph.centres[-1:])
