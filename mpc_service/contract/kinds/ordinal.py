"""`kind: ordinal`: the proportional odds model, for classes that have an order.

As in R's MASS::polr, logit P(class <= k) = threshold k - the linear predictor, so a positive coefficient means higher
classes. The nodes hold minus the first threshold as the intercept, and each later one as its distance from the first.
"""

import itertools
import math
from typing import TYPE_CHECKING

import numpy as np

from mpc_service.contract import limits
from mpc_service.contract.errors import Faults, JobError
from mpc_service.contract.job.design import Design
from mpc_service.contract.job.resolved import ResolvedJob
from mpc_service.contract.job.sections import BaseJob, ModelSettings
from mpc_service.contract.kinds.base import ModelShape, TableRows
from mpc_service.contract.kinds.regression import FitStatistics, Regression
from mpc_service.contract.models.cards import Card, Opened, Output
from mpc_service.contract.models.fitted import FittedModel
from mpc_service.contract.models.scaling import INVERSE_UNIT

if TYPE_CHECKING:  # Importing onnx would double every command's start.
    from mpc_service.contract.models.onnx.export import ModelGraph


class OrdinalRegression(Regression):
    """Ordinal logistic regression. The label's values are its classes, from the lowest to the highest."""

    name = "ordinal"
    title = "proportional odds regression"
    menu_text = "Ordinal regression, for classes in order"
    label_types = ("category",)
    orders_classes = True
    ratio_name = "odds ratio"
    has_intercept = False
    separation = "the classes are separable"

    def predictors(self, design: Design) -> int:
        """All classes share one linear predictor."""
        return 1

    def thresholds(self, design: Design) -> list[str]:
        """Name each threshold by the two classes that it parts."""
        return [f"{lower}|{higher}" for lower, higher in itertools.pairwise(design.class_names)]

    def faults(self, job: BaseJob, settings: ModelSettings) -> Faults:
        """Also refuse class weights, under which the odds would no longer be proportional."""
        yield from super().faults(job, settings)
        if settings.class_weight:
            yield "model.class_weight", "weighted classes do not have proportional odds; remove this"

    def check_limits(self, job: ResolvedJob, design: Design, rows: TableRows) -> None:
        """Also require at least three classes, and no more than Newton's method takes."""
        if design.classes < 3:
            raise JobError(("model.kind", "an ordinal model needs at least 3 classes; for 2, use logistic"))
        if design.classes > limits.NEWTON_CLASSES:
            message = f"an ordinal model takes at most {limits.NEWTON_CLASSES} classes; merge some, or use linear"
            raise JobError(("data.label", message))
        super().check_limits(job, design, rows)

    def suits_newton(self, design: Design, rows: int) -> bool:
        """A pass has one weight for each row however many classes there are, so only the parameters are limited."""
        return design.inputs + design.classes - 1 <= limits.NEWTON_PARAMETERS

    def shape(self, card: Card) -> ModelShape:
        """Add the later thresholds to the values. A row's scores are the logarithms of its classes' probabilities."""
        shape = super().shape(card)
        classes = card.design.classes
        values = shape.values | {"thresholds": Output((classes - 2,), 40)}
        widest = max(shape.widest, 4 * classes)
        return ModelShape(values, values | shape.findings, classes, shape.parameters + classes - 2, widest)

    def is_affine(self, card: Card) -> bool:
        """Return False, since the classes' scores also pass through the thresholds."""
        return False

    def fit_statistics(self, card: Card, opened: Opened) -> FitStatistics:
        """Read the log-likelihood, which the opened `fit` holds divided by the padded size."""
        size = float(opened["size"])
        return FitStatistics(math.sqrt(INVERSE_UNIT / size), float(opened["fit"]) * size)

    def disclosure(self, card: Card) -> str:
        """Say that the thresholds are among the coefficients."""
        return f"{super().disclosure(card)} Its coefficients include the thresholds between the classes."

    def summarise(self, fitted: FittedModel, card: Card, opened: Opened) -> list[str]:
        """Also announce the order of the classes, on which every figure depends."""
        order = (
            f"The classes are taken in the order {' < '.join(card.design.class_names)}, and a positive coefficient "
            "means higher ones. For another order, list them under data.label.values."
        )
        return [order, *super().summarise(fitted, card, opened)]

    def scores_in_onnx(self, graph: "ModelGraph") -> str:
        """Give the logarithm of each class's probability, as `parties.learning.glm.ordinal` factors it."""
        thresholds = np.append(0, graph.opened["thresholds"])
        logits = graph("Sub", super().scores_in_onnx(graph), thresholds)
        tails = graph("Log", graph("Add", graph("Exp", graph("Neg", graph("Abs", logits))), np.ones(1)))
        softplus = graph("Add", graph("Max", logits, np.zeros(1)), tails)
        shape = len(thresholds), len(thresholds) + 1
        reaches_class = graph("MatMul", graph("Sub", logits, softplus), np.eye(*shape, 1))
        stays_in_class = graph("MatMul", softplus, -np.eye(*shape))
        widths = np.pad(np.log(-np.expm1(-np.diff(thresholds))), 1)
        return graph("Add", graph("Add", reaches_class, stays_in_class), widths)
