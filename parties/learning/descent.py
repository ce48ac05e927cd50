"""What private training has in common, federated or on shares: one flat vector of parameters, and how it moves.

The steps have momentum, and the model is the mean of those in the last quarter, which evens out much of the noise.
"""

import itertools
from typing import Any

import numpy as np

from mpc_service.contract.plan import Plan
from parties.learning.inputs import Floats
from parties.learning.network import starting_weights

MOMENTUM = 0.75
LARGEST_WEIGHT = 64  # Training that takes a weight this far has diverged.


def start(plan: Plan) -> Floats:
    parts = [part for weight in starting_weights(plan) for part in (weight.reshape(-1), np.zeros(len(weight)))]
    return np.concatenate(parts, dtype=np.float64)


def layers_of(plan: Plan, flat: Any) -> list[tuple[Any, Any]]:
    """The weights and the biases of each layer."""
    layers, first = [], 0
    for inputs, outputs in itertools.pairwise(plan.layers):
        last = first + inputs * outputs
        layers.append((flat[first:last].reshape(outputs, inputs), flat[last : (first := last + outputs)]))
    return layers


def decay(plan: Plan) -> Floats:
    """The gradient of the penalty, over the parameters."""
    factors = np.zeros(plan.parameters)
    for weight, _ in layers_of(plan, factors):
        weight += plan.model.l2 / plan.expected_rows
    return factors


def averaged(plan: Plan) -> range:
    return range(plan.steps * 3 // 4, plan.steps)
