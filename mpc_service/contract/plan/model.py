"""The model that a plan trains or uses, and the work that it takes."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from mpc_service.contract.errors import required
from mpc_service.contract.job.design import Design
from mpc_service.contract.job.resolved import ResolvedJob
from mpc_service.contract.job.sections import ModelSettings
from mpc_service.contract.kinds import kind_named
from mpc_service.contract.kinds.base import ModelKind, ModelShape
from mpc_service.contract.models.cards import BASELINE, Card
from mpc_service.contract.models.layers import Net
from mpc_service.contract.plan.layout import RowLayout


class DescentSettings(NamedTuple):
    """The keys of `training` in a plan that trains by gradient descent."""

    epochs: int
    batch_size: int
    learning_rate: float


@dataclass(frozen=True)
class PlannedModel:
    """A plan's model. A job of statistics has none: its counts are then 0, and its card and kind cannot be read.

    Attributes:
        job: The job.
        design: The columns of the pooled table.
        layout: Its rows.
        stored: The model that the job uses, or starts from.
        graph: The layers of an ONNX file without weights.
        new_id: The ID of a model that the job trains.
        holders: The parties that will hold such a model.
        guardians: The other parties that must approve each use of such a model.
        card_format: The format of such a model's card.
    """

    job: ResolvedJob
    design: Design
    layout: RowLayout
    stored: Card | None
    graph: Net | None
    new_id: str
    holders: list[str]
    guardians: list[str]
    card_format: Literal[1, 2, 3, 4]

    @property
    def settings(self) -> ModelSettings:
        """The `model` section of the job."""
        return required(self.job.model)

    @property
    def kind(self) -> ModelKind:
        """The model's kind."""
        return kind_named(self.settings.kind)

    @property
    def is_baseline(self) -> bool:
        """Whether the model follows from the job alone."""
        return bool(self.job.model) and self.kind.is_baseline

    @cached_property
    def net(self) -> Net | None:
        """The model's layers, if it is made of layers."""
        given = self.stored.net if self.stored else self.graph
        if given:
            return given.for_training(bool(self.job.privacy)) if self.job.trains else given
        return self.kind.layers(self.job, self.design) if self.job.model else None

    @property
    def network(self) -> Net:
        """The layers, for code that runs only for a model that has them."""
        return required(self.net)

    @cached_property
    def card(self) -> Card:
        """The card of the model that the job makes, or else of the one that it uses."""
        if not self.job.trains and not self.stored and self.kind.is_pretrained:
            return Card.model_construct(format=self.card_format, id=BASELINE, job=self.job, net=None)
        if not self.job.trains:
            return required(self.stored)
        return Card.model_construct(
            format=self.card_format,
            id=self.new_id,
            job=self.job,
            net=self.net,
            holders=self.holders,
            guardians=self.guardians,
        )

    @cached_property
    def shape(self) -> ModelShape:
        """The sizes and layouts of the model's values."""
        return self.kind.shape(self.card)

    @property
    def parameters(self) -> int:
        """How many parameters the model has."""
        return self.shape.parameters if self.job.model else 0

    @property
    def by_newton(self) -> bool:
        """Whether the job fits by Newton's method."""
        return self.job.training.iterations is not None

    @property
    def stops_early(self) -> bool:
        """Whether each pass of Newton's method opens to every node the bit that says if it was the last."""
        return bool(self.job.training.early_stopping)

    @property
    def descent(self) -> DescentSettings:
        """How the job trains by gradient descent, for code that runs only if it does."""
        training = self.job.training
        return DescentSettings(
            required(training.epochs), required(training.batch_size), required(training.learning_rate)
        )

    @property
    def clipping_norm(self) -> float:
        """The bound on a privacy unit's gradient, for code that runs only in private training."""
        return required(self.job.training.clip)

    @property
    def is_federated(self) -> bool:
        """Whether each owner takes the gradients of its own rows in the clear."""
        return self.job.training.mode == "federated"

    @property
    def steps(self) -> int:
        """How many training steps the job takes or, if it stops early, the most that it can."""
        training = self.job.training
        if training.steps:
            return training.steps
        if training.epochs and training.batch_size:
            rows = self.layout.expected_rows if self.is_federated else self.layout.slots("training")
            return training.epochs * math.ceil(rows / training.batch_size)
        if training.iterations:
            return training.iterations
        return self.kind.own_steps(self.settings) if self.job.trains else 0

    @property
    def indicators(self) -> int:
        """How many indicators training keeps for each row, which for trees are its features' bins."""
        return self.kind.indicators(self.settings, self.design) if self.job.trains else 0
