"""Optimisers on secret shares. The state of each is in every checkpoint."""

from decimal import Decimal
from typing import Protocol

import numpy as np

from mpc_service.contract.kinds.layered import ADAM_LARGEST_GRADIENT
from parties.learning.linear_algebra import PRECISION
from parties.learning.local.networks import ADAM_DECAYS
from parties.learning.progress import JobProgress
from parties.learning.table.pooled import Outputs
from parties.tensor import SecretTensor, crypten, times_known_to_parties

_ADAM_LOSS_SCALE = 64  # Gradients are taken this much larger, so that their squares keep digits.
_OVERFLOWED_BITS = 42  # With 20 fractional bits whole words are compared, so a gradient that overflowed is clipped too.
_ADAM_FLOOR_BITS = -24  # Added to those squares. It stands for an epsilon of 4e-6.


class Optimiser(Protocol):
    """Updates a network's secret parameters from their gradients."""

    def loss_scale(self, rate: float) -> float:
        """Give the factor by which the loss is to be multiplied before backpropagation."""

    def step(self, count: int, rate: float) -> None:
        """Take step number `count` at that learning rate, changing the parameters in place."""


class Sgd:
    """Stochastic gradient descent with momentum, by CrypTen's optimiser.

    The learning rate enters where the gradient is smallest, which spares every weight a second truncation.
    """

    def __init__(self, parameters: Outputs, progress: JobProgress, decay: float, momentum: float) -> None:
        self._parameters = parameters
        self._decay = decay
        weights = [parameter for name, parameter in parameters.items() if name.startswith("weight")]
        biases = [parameter for name, parameter in parameters.items() if name.startswith("bias")]
        self._sgd = crypten.optim.SGD([{"params": weights}, {"params": biases}], lr=1, momentum=momentum)
        velocities = Outputs()
        if momentum:
            velocities = {f"velocity {name}": _zeros(parameter, 20) for name, parameter in parameters.items()}
        progress.hold(**velocities)
        for parameter, velocity in zip(parameters.values(), velocities.values(), strict=False):
            self._sgd.state[id(parameter)]["momentum_buffer"] = velocity
        for parameter in parameters.values():
            parameter.masked()  # A plain step brings its own opening, so the weights then keep theirs.

    def loss_scale(self, rate: float) -> float:
        """Scale the loss by the learning rate, so that the gradients are already the steps."""
        return rate

    def step(self, count: int, rate: float) -> None:
        """Move the parameters by their gradients, with momentum and weight decay."""
        # A step that moves a weight by 1,024, where this goes wrong, has diverged.
        SecretTensor.settle([parameter.grad for parameter in self._parameters.values()], approximately=True)
        self._sgd.param_groups[0]["weight_decay"] = rate * self._decay
        self._sgd.step()


class Adam:
    """The Adam optimiser, on one flat vector of all the gradients."""

    def __init__(self, parameters: Outputs, progress: JobProgress, decay: float, momentum: float) -> None:
        self._parameters = parameters
        self._decay = decay
        self._decays = momentum, ADAM_DECAYS[1]
        flat = SecretTensor.cat([parameter.reshape(-1) for parameter in parameters.values()])
        self._mean = _zeros(flat, 20)
        self._square = _zeros(flat, PRECISION)
        progress.hold(mean=self._mean, square=self._square)

    def loss_scale(self, rate: float) -> float:
        """Scale the loss by a constant, which cancels in Adam's ratio."""
        return _ADAM_LOSS_SCALE

    def step(self, count: int, rate: float) -> None:
        """Update the two moment estimates, and move the parameters by their ratio."""
        SecretTensor.settle([parameter.grad for parameter in self._parameters.values()])
        parts = []
        for name, parameter in self._parameters.items():
            if self._decay and name.startswith("weight"):
                parts.append(parameter.grad + parameter * (self._decay * _ADAM_LOSS_SCALE))
            else:
                parts.append(parameter.grad)
        # A square that overflowed would stay in the second moment, and could stop its weight from ever moving again.
        largest = ADAM_LARGEST_GRADIENT * _ADAM_LOSS_SCALE
        unclipped = SecretTensor.cat([part.reshape(-1) for part in parts])
        gradient = unclipped.clamp(-largest, largest, limit_bits=_OVERFLOWED_BITS).masked()
        # Each mean is kept free of its bias. Decimal's powers are the same on every machine.
        first, second = (float((1 - Decimal(decay)) / (1 - Decimal(decay) ** (count + 1))) for decay in self._decays)
        self._mean.copy_((self._mean + times_known_to_parties(gradient - self._mean, first, 20)).at(20))
        rise = times_known_to_parties((gradient.square() - self._square).at(24), second, 16)
        self._square.copy_((self._square + rise).at(PRECISION))
        scale = (self._square.at(26) + 2.0**_ADAM_FLOOR_BITS).inv_sqrt(_ADAM_FLOOR_BITS - 1).at(16)
        move = ((self._mean * scale).at(20) * rate).at(20)
        start = 0
        for parameter in self._parameters.values():
            end = start + parameter.nelement()
            parameter.copy_(parameter - move[start:end].reshape(parameter.shape))
            start = end


def _zeros(like: SecretTensor, precision: int) -> SecretTensor:
    return SecretTensor(np.zeros(like.shape), precision=precision)
