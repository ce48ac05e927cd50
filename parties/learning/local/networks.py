"""What all training of a network starts from, on shares or in the clear."""

import math

import numpy as np

from mpc_service.contract.plan.plan import Plan
from parties.learning.inputs import Floats
from parties.learning.local.blocks import public_stream

ADAM_DECAYS = 0.9, 0.999
_BLOCK = 16


def starting_weights(plan: Plan) -> dict[str, Floats]:
    """Draw a new network's public initial weights, by He's initialisation for the hidden layers.

    The last layer starts at zero if it is the only one, and else small. Under privacy it starts large, or little of a
    clipped gradient would reach the layers before it.
    """
    normals = Normals(int(public_stream(plan, "start").draw((1,), np.uint32)[0]))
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
        weight = normals.draw(math.prod(shape)) * math.sqrt(variance / math.prod(shape[1:]))
        start |= {f"weight:{number}": _rounded(weight).reshape(shape), f"bias:{number}": np.zeros(shape[0])}
    return start


class Normals:
    """Standard normal draws by the Box-Muller transform. A seed gives those of torch, to within single precision."""

    def __init__(self, seed: int) -> None:
        self._twister = np.random.RandomState(seed)
        self._spare: list[float] = []

    def draw(self, count: int) -> Floats:
        """Draw the next values. They come in blocks, of which the last overlaps the one before if it must."""
        if count < _BLOCK:
            return np.array([self._single() for _ in range(count)])
        whole = count - count % _BLOCK
        values = self._uniform(count)
        values[:whole] = _transformed(values[:whole])
        if whole < count:
            values[-_BLOCK:] = _transformed(self._uniform(_BLOCK))
        return values

    def _uniform(self, count: int) -> Floats:
        return self._twister.randint(0, 2**32, count, np.uint32) % 2**24 / 2**24

    def _single(self) -> float:
        if not self._spare:
            high, low = self._twister.randint(0, 2**32, (2, 2), np.uint32).T
            turn, tail = (high % 2**21 * 2.0**32 + low) / 2**53
            radius = math.sqrt(-2 * math.log1p(-tail))
            self._spare = [radius * math.sin(math.tau * turn), radius * math.cos(math.tau * turn)]
        return self._spare.pop()


def _transformed(uniform: Floats) -> Floats:
    """Turn blocks of uniform values into normal ones. Half of each block gives the radii, and half the angles."""
    tails, turns = uniform.reshape(-1, 2, _BLOCK // 2).swapaxes(0, 1)
    radii = np.sqrt(-2 * np.log1p(-tails))
    return np.concatenate([radii * np.cos(math.tau * turns), radii * np.sin(math.tau * turns)], 1).reshape(-1)


def _rounded(weights: Floats) -> Floats:
    """Round to single precision, which drops the last bits in which two machines' logarithms and sines may differ."""
    return weights.astype(np.float32).astype(np.float64)
