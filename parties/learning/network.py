"""Models that are trained by gradient descent: `crypten.nn` modules under CrypTen's autograd and optimiser."""

import functools
import itertools
import math
from typing import Any

import numpy as np
import torch

from mpc_service.contract.design import declared
from mpc_service.contract.plan import Plan
from parties.engine.ring import Ring
from parties.learning.course import Course
from parties.learning.table import Outputs, Rows, Table, public_stream
from parties.tensor import SecretTensor, alike, crypten

_COOLING = 0.3  # The learning rate falls towards zero over this last part of the steps.
_STAIRS = 16  # It does so in this many. A step's cost can depend on the rate, and a dry run tries each.
_CHECKED_ROWS = 1024
_LARGEST_WEIGHT = 256
_LARGEST_LOSS = 64  # Of one row, in the check for divergence. This keeps their sum in range whatever has happened.


class Tanh(crypten.nn.Module):  # type: ignore[misc]
    def forward(self, inputs: SecretTensor) -> SecretTensor:
        return inputs.tanh()


def starting_weights(plan: Plan) -> list[torch.Tensor]:
    """He's start for the hidden layers. The last starts at zero if it is the only one, and else small.

    Under privacy it starts large, or little of a clipped gradient would reach the layers before it.
    """
    generator = torch.Generator().manual_seed(int(public_stream(plan, "start").draw((1,), np.uint32)[0]))
    hidden = len(plan.layers) - 2
    gains = [1 if plan.model.activation == "tanh" else 2] * hidden + [
        0 if not hidden else 4 if plan.job.privacy and plan.design.classes else 0.25
    ]
    return [
        torch.empty(outputs, inputs).normal_(0, math.sqrt(gain / inputs), generator=generator)
        for (inputs, outputs), gain in zip(itertools.pairwise(plan.layers), gains, strict=True)
    ]


class Network:
    """A model in training. The start and the order of the rows are no secret."""

    def __init__(self, plan: Plan, table: Table) -> None:
        self._plan = plan
        self._table = table
        self._size = declared(plan.job.training.batch_size)
        self._per_epoch = math.ceil(table.store.rows / self._size)
        self._order = functools.lru_cache(1)(lambda epoch: public_stream(plan, epoch).permutation(table.store.rows))
        self._layers = [crypten.nn.Linear(*widths) for widths in itertools.pairwise(plan.layers)]
        for layer, weight in zip(self._layers, starting_weights(plan), strict=True):
            layer.weight.data.copy_(weight)
            layer.bias.data.zero_()
        activation = Tanh if plan.model.activation == "tanh" else crypten.nn.ReLU
        modules = [module for layer in self._layers for module in (layer, activation())][:-1]
        self._module = crypten.nn.Sequential(*modules).encrypt()
        self._sample = table.read(self._order("sample")[:_CHECKED_ROWS])
        self._first_loss = self._sample_loss(self.predict(self._sample.inputs))

    def predict(self, inputs: SecretTensor) -> SecretTensor:
        outputs: SecretTensor = self._module(inputs)
        return outputs

    def train(self, course: Course) -> None:
        plan = self._plan
        course.hold(**self._parameters())
        groups = [{"params": [getattr(layer, name) for layer in self._layers]} for name in ("weight", "bias")]
        optimiser = crypten.optim.SGD(groups, lr=1)
        # As under Newton's method, l2 weighs against the sum of squares, or against twice the negative log-likelihood.
        decay = plan.model.l2 / self._table.store.rows * (1 if plan.design.classes else 2)
        for step in alike(range(course.first_step, plan.steps), self._size_and_rate):
            index, (_, rate) = self._batch(step), self._size_and_rate(step)
            optimiser.param_groups[0]["weight_decay"] = rate * decay
            optimiser.zero_grad()
            rows = self._table.read(index)
            with crypten.enable_grad():
                # The rate enters where the gradient is smallest, which spares every weight a second truncation.
                self._loss(self.predict(rows.inputs), rows).backward(rate)
            SecretTensor.settle([parameter.grad for parameter in self._module.parameters()])
            optimiser.step()
            course.reached(step + 1, plan.steps)

    def outputs(self) -> Outputs:
        """The weights, and how the loss on a sample of the training rows compares with the start and with no model."""
        outputs = self._parameters()
        weights = SecretTensor.cat([tensor.reshape(-1) for tensor in outputs.values()])
        huge = (weights.ge(_LARGEST_WEIGHT) + weights.lt(-_LARGEST_WEIGHT)).sum()
        loss, guessing = self._sample_loss(self.predict(self._sample.inputs)), self._sample_loss(self._best_guess())
        worse = loss.gt(self._first_loss * 1.1) * loss.gt(guessing * 1.1)
        return outputs | {"fault:diverged": (huge + worse).gt(0), "learnt": loss.lt(guessing * 0.99)}

    def _parameters(self) -> Outputs:
        return {
            f"{name}:{number}": getattr(layer, name)
            for number, layer in enumerate(self._layers)
            for name in ("weight", "bias")
        }

    def _batch(self, step: int) -> Ring:
        """Each epoch shuffles the slots of all parties together."""
        epoch, place = divmod(step, self._per_epoch)
        return self._order(epoch)[place * self._size : (place + 1) * self._size]

    def _size_and_rate(self, step: int) -> tuple[int, float]:
        size, steps = min(self._size, self._table.store.rows - step % self._per_epoch * self._size), self._plan.steps
        cooled = min(1, (math.ceil(_STAIRS * (steps - step) / (_COOLING * steps)) - 0.5) / _STAIRS)
        return size, declared(self._plan.job.training.learning_rate) * cooled * size / self._size

    def _loss(self, outputs: SecretTensor, rows: Rows) -> Any:
        match self._plan.design.classes:
            case 0:
                return outputs.mse_loss(rows.label, weight=rows.weight, skip_forward=True)
            case 2:
                positive = rows.label[:, 1:]
                return outputs.binary_cross_entropy_with_logits(positive, weight=rows.weight, skip_forward=True)
        return outputs.cross_entropy(rows.label, skip_forward=True)

    def _sample_loss(self, outputs: SecretTensor) -> SecretTensor:
        weight, _, label = self._sample
        if not self._plan.design.classes:
            root = math.sqrt(_LARGEST_LOSS)
            return ((outputs - label).clamp(-root, root).square() * weight).sum()
        if self._plan.design.classes == 2:
            outputs = SecretTensor.cat([outputs * 0, outputs], 1)
        return (outputs.log_softmax(1).neg().clamp(0, _LARGEST_LOSS) * label).sum()

    def _best_guess(self) -> SecretTensor:
        """The outputs of the best model that ignores the inputs."""
        if not self._plan.design.classes:
            return SecretTensor([[0]])
        logits = (self._sample.label.sum(0, keepdim=True) + 0.01).log()
        return logits[:, 1:] - logits[:, :1] if self._plan.design.classes == 2 else logits
