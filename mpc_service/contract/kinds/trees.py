"""`kind: trees`: gradient-boosted trees on binned features."""

from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from mpc_service.contract import limits
from mpc_service.contract.errors import Faults, JobError, required
from mpc_service.contract.job.design import Design
from mpc_service.contract.job.resolved import ResolvedJob
from mpc_service.contract.job.sections import BaseJob, ModelSettings, Training
from mpc_service.contract.kinds.base import ModelShape, TableKind, TableRows
from mpc_service.contract.models.cards import LOG_CODE_SCALE, Card, Opened, Output, count_of, scaling_layout
from mpc_service.contract.models.fitted import FittedModel
from mpc_service.contract.models.layers import Net

if TYPE_CHECKING:  # Importing onnx would double every command's start.
    from mpc_service.contract.models.onnx.export import ModelGraph


class TreeSettings(NamedTuple):
    """The keys of a planned model of trees, none of which is still open."""

    trees: int
    depth: int
    bins: int
    learning_rate: float
    leaf_rows: int

    @classmethod
    def of(cls, settings: ModelSettings) -> Self:
        """Take the settings from the `model` section of a resolved job."""
        return cls._make(required(getattr(settings, key)) for key in cls._fields)


class BoostedTrees(TableKind):
    """Trees of a fixed depth. Each step of boosting adds one for each score."""

    name = "trees"
    title = "model of boosted trees"
    menu_text = "Boosted trees"
    label_types = ("binary", "category", "number")
    keys = TreeSettings._fields
    defaults: ClassVar[dict[str, Any]] = {"trees": 50, "depth": 4, "bins": 32, "learning_rate": 0.1, "leaf_rows": 20}
    bins_features = True
    keeps_missing_values = True

    def faults(self, job: BaseJob, settings: ModelSettings) -> Faults:
        """Refuse interactions and the keys of `training`, which trees do not take."""
        if job.data.interactions:
            yield "data.interactions", "trees find these by themselves; remove them"
        if job.trains and (job.training.asks_for_descent or job.training.iterations):
            yield "training", "trees take model.trees and model.learning_rate; remove this"

    def check_limits(self, job: ResolvedJob, design: Design, rows: TableRows) -> None:
        """Bound the memory of training, which holds an indicator for each row and leaf."""
        cells = rows.largest << TreeSettings.of(required(job.model)).depth
        if cells > limits.LEAF_CELLS:
            message = f"the job has {cells:,} rows times leaves and the limit is {limits.LEAF_CELLS:,}: lower it"
            raise JobError(("model.depth", message))

    def default_training(self, job: ResolvedJob, rows: int, net: Net | None) -> tuple[Training, list[str]]:
        """Leave `training` as it is, since trees take their settings from `model`."""
        return job.training, []

    def layers(self, job: ResolvedJob, design: Design) -> None:
        """Return None, since trees are not made of layers."""

    def own_steps(self, settings: ModelSettings) -> int:
        """Count each round of boosting as a step."""
        return TreeSettings.of(settings).trees

    def indicators(self, settings: ModelSettings, design: Design) -> int:
        """Count the bins of the numeric inputs, since training keeps which of them each row has reached."""
        bins = TreeSettings.of(settings).bins
        return sum(1 if group.is_indicator else bins * group.width for group in design.features)

    def shape(self, card: Card) -> ModelShape:
        """Lay out each tree's nodes level by level, each level with its left children before its right ones."""
        design = card.design
        settings = TreeSettings.of(card.settings)
        scores = design.classes if design.classes > 2 else 1
        trees = settings.trees * scores
        leaves = 2**settings.depth
        parameters = {
            "splits": Output((trees, leaves - 1)),
            "thresholds": Output((trees, leaves - 1), 20),
            "missing_right": Output((trees, leaves - 1)),
            "leaves": Output((trees, leaves), 20),
            "base": Output((scores,), 20),
        }
        values = scaling_layout(design) | parameters
        findings = values | {"importances": Output((design.inputs,), 20)}
        return ModelShape(values, findings, scores, count_of(parameters), widest=design.inputs + 4 * leaves)

    def training_faults(self, card: Card) -> dict[str, tuple[int, ...]]:
        """Name the flag for gains that have overflowed. Models of earlier formats were trained without it."""
        return {"diverged": ()} if card.format >= 4 else {}

    def disclosure(self, card: Card) -> str:
        """Tell an owner that a release opens every tree."""
        return "Every tree's splits and leaves, and each column's gain. A threshold is one row's value, or between two."

    def summarise(self, fitted: FittedModel, card: Card, opened: Opened) -> list[str]:
        """Add each column's part of the gain of all splits."""
        gains = np.maximum(opened["importances"], 0)  # Rounding can take a tiny one below that.
        columns = np.array([group.column for group in card.design.features])[card.design.input_groups]
        total = float(gains.sum()) or 1
        fitted.importances = {
            name: float(gains[columns == name].sum()) / total for name in dict.fromkeys(columns.tolist())
        }
        if not gains.any():
            return ["No tree found a split. Lower model.leaf_rows, or use more rows."]
        return []

    def scores_in_onnx(self, graph: "ModelGraph") -> str:
        """Send the inputs down the trees. A missing number stays NaN, and a missing indicator is its mean."""
        from mpc_service.contract.models.onnx.export_layers import trees

        design = graph.card.design
        if_missing = np.array([0.0 if group.is_indicator else np.nan for group in design.features])
        inputs = graph.standardised_inputs(if_missing[design.input_groups])
        opened = graph.opened | {"thresholds": exported_thresholds(design, graph.opened)}
        return trees(graph, inputs, self.shape(graph.card).scores, opened)


def exported_thresholds(design: Design, opened: Opened) -> np.ndarray:
    """Give the thresholds for inputs under `scaling.raw_scaling`, which has no log codes."""
    thresholds = opened["thresholds"].copy()
    split_groups = design.input_groups[opened["splits"].astype(int)]
    for place, group in enumerate(design.features):
        if group.is_log_coded:
            is_on_group = split_groups == place
            thresholds[is_on_group] = group.from_log_code(thresholds[is_on_group] / LOG_CODE_SCALE)
    return thresholds
