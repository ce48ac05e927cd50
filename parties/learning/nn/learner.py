"""Fitting and scoring any model that is made of layers."""

from typing import Any, ClassVar

from mpc_service.contract.errors import required
from mpc_service.contract.kinds.base import ModelKind
from mpc_service.contract.kinds.cnn import ConvolutionalNetwork
from mpc_service.contract.kinds.mlp import MultilayerPerceptron
from mpc_service.contract.kinds.nearest import NearestExamples
from mpc_service.contract.kinds.onnx import ImportedNetwork
from mpc_service.contract.models.cards import Card
from mpc_service.contract.plan.plan import Plan
from parties.learning.learner import Fitting, Learner, Scorer
from parties.learning.nn.modules import Modules
from parties.learning.nn.network import Network
from parties.learning.table.pooled import Outputs

_MAXIMUM_REFERENCE_EPOCHS = 100


class NetworkLearner(Learner):
    """Trains by gradient descent under CrypTen's autograd."""

    kinds: ClassVar[tuple[type[ModelKind], ...]] = (
        MultilayerPerceptron,
        ConvolutionalNetwork,
        ImportedNetwork,
        NearestExamples,
    )

    def fit(self, fitting: Fitting) -> Outputs:
        """Run the epochs, from a random start or from a stored model."""
        network = Network(fitting.plan, fitting.table, fitting.start)
        with fitting.timed:
            network.train(fitting.progress)
        return network.outputs()

    def scorer(self, card: Card, values: Outputs) -> Scorer:
        """Apply the layers. The weights are masked here, or each block of rows would mask them again."""
        masked = {name: value.masked() for name, value in values.items() if name.startswith("weight")}
        return Modules(required(card.net), values | masked)

    def reference_model(self, plan: Plan, seed: int) -> Any:
        """A single layer is a regression, and a dense network stands in for a convolutional one."""
        from sklearn import linear_model, neural_network  # Only the audit needs it, and it is slow to import.

        net = plan.model.network
        if len(net.weights) == 1:
            return linear_model.LogisticRegression(max_iter=200) if plan.design.classes else linear_model.Ridge()
        estimator = neural_network.MLPClassifier if plan.design.classes else neural_network.MLPRegressor
        return estimator(
            net.widths[1:-1] if net.is_dense else [128],
            learning_rate_init=0.01,
            max_iter=min(_MAXIMUM_REFERENCE_EPOCHS, required(plan.job.training.epochs)),
            random_state=seed,
        )
