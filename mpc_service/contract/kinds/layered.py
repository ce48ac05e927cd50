"""What the kinds that are made of layers have in common. A regression is a single dense layer."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mpc_service.contract.errors import Faults, required
from mpc_service.contract.job.design import Design
from mpc_service.contract.job.resolved import ResolvedJob
from mpc_service.contract.job.sections import BaseJob, ModelSettings, Training
from mpc_service.contract.kinds.base import ModelShape, TableKind
from mpc_service.contract.models.cards import Card, Opened, Output, network_layout
from mpc_service.contract.models.fitted import FittedModel
from mpc_service.contract.models.layers import Activation, Dense, Dropout, Layer, Net

if TYPE_CHECKING:  # Importing onnx would double every command's start.
    from mpc_service.contract.models.onnx.export import ModelGraph

ADAM_RATE = 0.003
ADAM_LARGEST_GRADIENT = 30  # On shares, of any one weight. The square of a larger one would overflow.
_TARGET_STEPS = 1000  # What the default number of epochs aims for.
_MOST_DEFAULT_EPOCHS = 40


class AffineScores(NamedTuple):
    """The scores of a prediction as a function of the standardised inputs, in the units of `decoded_predictions`."""

    weights: np.ndarray  # A row for each score.
    biases: np.ndarray
    unit: float = 1  # What one logit, or one standard deviation of the label, is in those units.


class LayeredKind(TableKind):
    """A chain of layers, which is trained by gradient descent unless a subclass has a better method."""

    def layers(self, job: ResolvedJob, design: Design) -> Net:
        """Build the hidden layers, and a dense output layer after them."""
        scores_every_class = design.classes > 2 and not job.training.iterations
        scores = design.classes if scores_every_class else self.predictors(design)
        net = Net(inputs=design.inputs, layers=[*self.hidden_layers(job), Dense(units=scores)])
        return net.for_training(bool(job.privacy))

    def predictors(self, design: Design) -> int:
        """Count the last layer's scores, where the first of any classes is the reference and has none."""
        return max(1, design.classes - 1)

    def hidden_layers(self, job: ResolvedJob) -> list[Layer]:
        """Build the layers that come before the output layer."""
        return []

    def default_training(self, job: ResolvedJob, rows: int, net: Net | None) -> tuple[Training, list[str]]:
        """Choose epochs, a batch size and a learning rate from the size of the table and of the layers."""
        given = job.training
        design = Design.of(job)
        net = net or self.layers(job, design)
        batch_size = given.batch_size or min(128, max(16, rows // 32))
        training_rows = rows * (1 - job.data.holdout_fraction)
        epochs = min(_MOST_DEFAULT_EPOCHS, math.ceil(_TARGET_STEPS * batch_size / training_rows))

        # A squared error's curvature grows with the width of the layers, and nothing saturates to damp a large step.
        rate = 0.1 if design.classes else min(0.03, 0.5 / design.inputs, 1.5 / max(net.widths[1:]))
        momentum = given.momentum
        notes = []
        if given.optimizer == "adam":
            rate = ADAM_RATE
            notes.append(
                f"Adam clips each weight's gradient at {ADAM_LARGEST_GRADIENT} on standardised columns, so a far "
                "outlier can count for less than it would in the clear."
            )
        elif momentum is None and net.convolves:
            momentum = 0.9
            rate *= 0.5
        elif momentum:
            rate *= min(1, 2 * (1 - momentum))
        defaults = {"epochs": epochs, "batch_size": batch_size, "learning_rate": rate, "momentum": momentum}
        return Training.model_validate(defaults | given.model_dump(exclude_none=True)), notes

    def shape(self, card: Card) -> ModelShape:
        """Lay out each layer's weights and biases."""
        net = required(card.net)
        values = network_layout(card)
        return ModelShape(values, values | self.further_findings(card), net.scores, net.parameters, max(net.row_values))

    def further_findings(self, card: Card) -> dict[str, Output]:
        """Lay out what a release opens besides the model's values."""
        return {}

    def is_affine(self, card: Card) -> bool:
        """Tell whether the network has no activation, as a regression and a linear head have none."""
        return all(layer.op in ("dense", "dropout", "reshape") for layer in required(card.net).layers)

    def affine_scores(self, card: Card, values: Opened) -> AffineScores:
        """Multiply the layers out. Classes are set against the first, and a number is taken to its encoded units."""
        weights = values["weight:0"]
        biases = values["bias:0"]
        for number in range(1, len(required(card.net).weights)):
            weights = values[f"weight:{number}"] @ weights
            biases = values[f"weight:{number}"] @ biases + values[f"bias:{number}"]
        if len(biases) == card.design.classes:
            return AffineScores(weights[1:] - weights[:1], biases[1:] - biases[:1])
        if not card.design.label or self.predicts_logarithm:
            return AffineScores(weights, biases)
        deviation = 1 / float(values["gains"][-1])
        return AffineScores(weights * deviation, biases * deviation + values["means"][-1], deviation)

    def training_faults(self, card: Card) -> dict[str, tuple[int, ...]]:
        """Name the flag by which gradient descent reports that it diverged."""
        return {"diverged": ()}

    def disclosure(self, card: Card) -> str:
        """Tell an owner that a release opens the weights."""
        return f"The model's {self.shape(card).parameters:,} weights."

    def scores_in_onnx(self, graph: "ModelGraph") -> str:
        """Apply the layers to inputs in which a missing value is the mean."""
        from mpc_service.contract.models.onnx.export_layers import network

        return network(graph, graph.standardised_inputs(np.zeros(1)), required(graph.card.net), graph.opened)


class NeuralNetwork(LayeredKind):
    """A network with hidden layers, whose weights have no meaning of their own."""

    label_types = ("binary", "category", "number")
    trains_privately = True

    def faults(self, job: BaseJob, settings: ModelSettings) -> Faults:
        """Refuse Newton's method, which does not apply to hidden layers."""
        if job.training.iterations:
            yield "training.iterations", "this model is trained by epochs; remove this key"

    def describe_structure(self, fitted: FittedModel, card: Card) -> None:
        """State the width of each layer."""
        fitted.layers = required(card.net).widths


def dense_layers(settings: ModelSettings) -> list[Layer]:
    """Build a dense layer for each width in `model.hidden`, each with its activation and any dropout."""
    layers: list[Layer] = []
    for units in settings.hidden or []:
        layers.append(Dense(units=units))
        layers.append(Activation(op=settings.activation or "relu"))
        if settings.dropout:
            layers.append(Dropout(rate=settings.dropout))
    return layers
