"""What all training of a network starts from, on shares or in the clear."""

import math

import numpy as np

from mpc_service.contract.plan.plan import Plan
from parties.learning.inputs import Floats
from parties.learning.local.blocks import public_stream

ADAM_DECAYS = 0.9, 0.999


def starting_weights(plan: Plan) -> dict[str, Floats]:
    """Draw a new network's public initial weights, by He's initialisation for the hidden layers.

    The last layer starts at zero if it is the only one, and else small. Under privacy it starts large, or little of a
    clipped gradient would reach the layers before it.
    """
    # Every node must draw the same, and numpy never changes this generator's stream.
    random = np.random.RandomState(public_stream(plan, "start").draw((1,), np.uint32))
    net = plan.model.network
    hidden = len(net.weights) - 1
    # A weight's variance is one of these over the layer's number of inputs.
    hidden_variance = 2.0 if any(layer.op == "relu" for layer in net.layers) else 1.0
    if not hidden:
        last_variance = 0.0
    elif plan.job.privacy and plan.design.classes:
        last_variance = 4.0
    else:
        last_variance = 0.25
    variances = [hidden_variance] * hidden + [last_variance]
    start: dict[str, Floats] = {}
    for number, (shape, variance) in enumerate(zip(net.weights, variances, strict=True)):
        weight = random.standard_normal(shape) * math.sqrt(variance / math.prod(shape[1:]))
        start |= {f"weight:{number}": _rounded(weight), f"bias:{number}": np.zeros(shape[0])}
    return start


def _rounded(weights: Floats) -> Floats:
    """Round to single precision, which drops the last bits in which two machines' logarithms may differ."""
    return weights.astype(np.float32).astype(np.float64)
