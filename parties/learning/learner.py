"""What a model kind does on secret shares. `contract.kinds.base` has its other half."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.kinds.base import ModelKind
from mpc_service.contract.models.cards import Card
from mpc_service.contract.plan.plan import Plan
from parties.learning.owners import Owners
from parties.learning.progress import JobProgress
from parties.learning.table.factored_rows import FactoredRows
from parties.learning.table.gram import Gram
from parties.learning.table.pooled import Outputs, Table
from parties.learning.table.row_weights import RowWeights
from parties.learning.table.scaling import Scaling
from parties.tensor import Join, SecretTensor

Scorer = Callable[[SecretTensor], SecretTensor]  # From a block of standardised inputs to its scores.
Link = Callable[[SecretTensor, SecretTensor], SecretTensor]  # From scores and the first input to what is judged.


@dataclass(frozen=True)
class Fitting:
    """All that fitting a model without privacy can draw on.

    Attributes:
        plan: The plan, at the size that any linking gave.
        owners: The owners of the rows.
        gram: The Gram matrix of the training rows, with those of them that are on shares.
        rows: The training rows of a regression by Newton's method.
        weights: Their weights, if the job has any.
        table_faults: How many faults the table has, each of which makes a fit futile.
        scaling: The pooled means and inverse scales, unless they are those of a stored model.
        start: The values of the stored model to go on from, if there is one.
        join: How the owners' rows were linked, under a vertical split.
        progress: Where to report progress and hold checkpoints.
        timed: What to enter around the training steps, so that their cost is measured.
    """

    plan: Plan
    owners: Owners
    gram: Gram
    rows: FactoredRows | None
    weights: RowWeights | None
    table_faults: SecretTensor
    scaling: Scaling | None
    start: Outputs | None
    join: Join | None
    progress: JobProgress
    timed: AbstractContextManager[object]

    @property
    def table(self) -> Table:
        """The standardised training table, for every method but Newton's."""
        return required(self.gram.table)


class Learner(ABC):
    """Fits and scores the models of some kinds. Every node runs it in step, so nothing may branch on a secret.

    Attributes:
        kinds: The kinds that it serves.
    """

    kinds: ClassVar[tuple[type[ModelKind], ...]]

    @abstractmethod
    def fit(self, fitting: Fitting) -> Outputs:
        """Train a model, and give the findings and the faults that its kind lays out."""

    @abstractmethod
    def scorer(self, card: Card, values: Outputs) -> Scorer:
        """Make the function that gives logits, a linear predictor, or the standardised label."""

    def link(self, card: Card, values: Outputs, has_label: bool) -> Link:
        """Make the function that takes those scores to what metrics need, which by default is the scores themselves.

        Without a label they are for predictions, and a kind that opens those as logarithms gives them so.
        """
        return lambda scores, _: scores

    def typical_inputs(self, card: Card, values: Outputs) -> SecretTensor:
        """Give the standardised inputs that the reasons for a score compare with, which by default are the means."""
        return SecretTensor(np.zeros(card.design.inputs))

    @abstractmethod
    def reference_model(self, plan: Plan, seed: int) -> Any:
        """Make scikit-learn's nearest estimator, which the leak audit fits to an owner's own rows in the clear."""

    def has_constant_label(self, plan: Plan, means: SecretTensor, inverse_scales: SecretTensor) -> SecretTensor:
        """Tell whether a numeric label leaves nothing to learn."""
        return inverse_scales[-1].le(0)
