"""What private training has in common, federated or on shares: one flat vector of parameters, and how it moves.

For a table the steps have momentum, and the model is the mean of those in the last quarter, which evens out much of
the noise.
"""

import math
from typing import Any

import numpy as np

from mpc_service.contract.kinds import model_shape
from mpc_service.contract.models.cards import Opened, count_of, decoded
from mpc_service.contract.plan.plan import Plan
from parties.engine.ring import Ring
from parties.learning.inputs import Floats
from parties.learning.local.networks import starting_weights

_MOMENTUM = 0.75
LARGEST_WEIGHT = 64  # Training that takes a weight this far has diverged.


def momentum(plan: Plan) -> float:
    """Give the job's momentum, or the default of private training."""
    return _MOMENTUM if plan.job.training.momentum is None else plan.job.training.momentum


def stored_values(plan: Plan, words: Ring | None) -> Opened | None:
    """Give the values of the released model that training goes on from, if it does. A node without them has zeros."""
    if not plan.stored:
        return None
    layout = model_shape(plan.stored).values
    return decoded(layout, np.zeros(count_of(layout), np.int64) if words is None else words)


def start(plan: Plan, stored: Opened | None) -> Floats:
    """Give the first parameters as one vector: a stored model's, or else the random initialisation."""
    values = stored or starting_weights(plan)
    parts = [part for name, part in values.items() if name.startswith(("weight", "bias"))]
    return np.concatenate([part.reshape(-1) for part in parts]).clip(-LARGEST_WEIGHT, LARGEST_WEIGHT)


def layers_of(plan: Plan, flat: Any) -> list[tuple[Any, Any]]:
    """Cut a flat vector of parameters into views of each layer's weights and biases."""
    layers = []
    first = 0
    for shape in plan.model.network.weights:
        bias_start = first + math.prod(shape)
        end = bias_start + shape[0]
        layers.append((flat[first:bias_start].reshape(*shape), flat[bias_start:end]))
        first = end
    return layers


def weight_decay(plan: Plan) -> Floats:
    """Give the factor by which each parameter enters the gradient of the L2 penalty. A bias has 0."""
    factors = np.zeros(plan.model.parameters)
    for weight, _ in layers_of(plan, factors):
        weight += plan.model.settings.l2 / plan.layout.expected_rows
    return factors


def averaged_steps(plan: Plan) -> range:
    """Give the steps whose parameters are averaged into the final model."""
    return range(plan.model.steps * 3 // 4, plan.model.steps)
