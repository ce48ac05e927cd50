"""DP-SGD on shares. Neither a gradient nor the model is opened.

The bound on a row's gradient holds whatever the weights are: each product with them is tamed and then capped.
"""

import functools
import math
from fractions import Fraction

import numpy as np

from mpc_service.contract.design import declared
from mpc_service.contract.layers import ACTIVATION_CAP
from mpc_service.contract.outputs import INPUT_PRECISION
from mpc_service.contract.plan import Plan
from parties.engine.comparison import Bit
from parties.learning import descent
from parties.learning.course import Course
from parties.learning.inputs import Floats
from parties.learning.table import Rows, Table, by_length, chunks, public_stream, total
from parties.privacy import clipping
from parties.privacy.clipping import RESIDUAL_CAP, SLOPE_CAP, SLOPE_PRECISION
from parties.privacy.mechanism import Mechanism
from parties.tensor import SecretTensor, alike, known, times_known

_PRECISION = 20
_MEAN_PRECISION = 24
_LEAST_FILLING = 1 / 64  # Of the slots, as far as the size of a step goes.


class PrivateNetwork:
    def __init__(self, plan: Plan, start: Floats) -> None:
        self._plan = plan
        self.parameters = known(start, _PRECISION)
        self._activations = [layer.op for layer in declared(plan.net).layers if layer.op in ("relu", "tanh")]

    def train(self, table: Table, rows: float, course: Course, mechanism: Mechanism) -> None:
        """`rows` is the noisy number of slots that hold one. The dealer lacks it."""
        plan, slots, training = self._plan, table.store.rows, self._plan.job.training
        size, rate = (
            min(slots, declared(training.batch_size)),
            declared(training.learning_rate) * (1 - descent.momentum(plan)),
        )
        order = functools.lru_cache(1)(lambda epoch: public_stream(plan, epoch).permutation(slots))
        per_epoch, decay = math.ceil(slots / size), descent.decay(plan) * rate
        mantissa, exponent = math.frexp(rate / size)
        velocity, summed = (known(np.zeros(plan.parameters), _PRECISION) for _ in range(2))
        course.hold(parameters=self.parameters, velocity=velocity, summed=summed)
        for step in alike(range(course.first_step, plan.steps), lambda step: step % per_epoch == per_epoch - 1):
            epoch, place = divmod(step, per_epoch)
            batch = order(epoch)[place * size : (place + 1) * size]
            runs = by_length(chunks(len(batch), max(8, plan.card.widest) // 2))
            blocks = (table.read(run if per_epoch == 1 else batch[run]) for run in runs)
            noisy = mechanism.noised(total(map(self.clipped_sum, blocks)), Fraction(len(batch), slots))
            mean = (noisy * 2.0**exponent).at(_MEAN_PRECISION)
            move = times_known(mean, mantissa / max(rows / slots, _LEAST_FILLING), 40 - _MEAN_PRECISION)
            move = move + velocity * descent.momentum(plan)
            velocity.copy_((move + self.parameters * decay if plan.model.l2 else move).at(_PRECISION))
            self.parameters.copy_(self.parameters - velocity)
            if step in descent.averaged(plan):
                summed.copy_(summed + self.parameters)
            course.reached(step + 1, plan.steps)
        self.parameters = (summed * (1 / len(descent.averaged(plan)))).at(_PRECISION)

    def clipped_sum(self, rows: Rows) -> SecretTensor:
        plan, layers = self._plan, descent.layers_of(self._plan, self.parameters.masked())
        inputs, gates, scores = self._forward(rows.inputs)
        if not plan.design.classes:
            slope = (scores - rows.label).clamp(-RESIDUAL_CAP, RESIDUAL_CAP)
        elif scores.size(1) == 1:
            slope = scores.sigmoid() - rows.label[:, 1:]
        else:
            slope = scores.softmax(1) - rows.label
        slopes = [slope.at(SLOPE_PRECISION)]
        for (weight, _), into, gate in zip(layers[:0:-1], inputs[:0:-1], gates[::-1], strict=True):
            slope = (slopes[0] @ weight).tamed(SLOPE_PRECISION).clamp(-SLOPE_CAP, SLOPE_CAP)
            slopes.insert(0, slope.gated(gate) if gate else (slope * (into.square().neg() + 1)).at(SLOPE_PRECISION))
        return clipping.shared_sum(inputs, slopes, rows.weight[:, 0], declared(plan.job.training.clip))

    def predict(self, inputs: SecretTensor) -> SecretTensor:
        return self._forward(inputs)[2]

    def _forward(self, first: SecretTensor) -> tuple[list[SecretTensor], list[Bit | None], SecretTensor]:
        """Each layer's input, which of each hidden ReLU's units are on, and the output."""
        inputs, gates = [first], list[Bit | None]()
        *hidden, (last_weight, last_bias) = descent.layers_of(self._plan, self.parameters.masked())
        for (weight, bias), activation in zip(hidden, self._activations, strict=True):
            sums = (inputs[-1] @ weight.t() + bias).tamed(INPUT_PRECISION)
            active, gate = (sums.tanh(), None) if activation == "tanh" else sums.capped(0, ACTIVATION_CAP)
            inputs.append(active.at(INPUT_PRECISION))
            gates.append(gate)
        return inputs, gates, (inputs[-1] @ last_weight.t() + last_bias).tamed(SLOPE_PRECISION)
