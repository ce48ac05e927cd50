"""DP-SGD on shares. Neither a gradient nor the model is opened.

The bound on a row's gradient holds whatever the weights are: each product with them is confined to a range.
"""

import functools
import math
from fractions import Fraction

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.models.layers import ACTIVATION_CAP
from mpc_service.contract.models.scaling import INPUT_PRECISION
from mpc_service.contract.plan.plan import Plan
from parties.engine.approximate import MAX_SOFTMAX_CLASSES
from parties.engine.comparison import Bit
from parties.learning.inputs import Floats
from parties.learning.local import descent
from parties.learning.local.blocks import chunks, public_stream
from parties.learning.progress import JobProgress
from parties.learning.table.pooled import Rows, Table, by_length, total
from parties.privacy.clipping import OUTPUT_GRADIENT_CAP, OUTPUT_GRADIENT_PRECISION, RESIDUAL_CAP
from parties.privacy.mechanism import Mechanism
from parties.privacy.shared_clipping import shared_sum
from parties.tensor import SecretTensor, alike, known_to_parties, times_known_to_parties

_PRECISION = 20
_MEAN_PRECISION = 24
_FACTOR_BITS = 8  # They round the learning rate by up to 0.4%.
_MINIMUM_EXPONENT = -12  # With a smaller one, the sum times its factor would leave too few bits to be narrowed.
_MINIMUM_FILLING = 1 / 64  # Of the slots, as far as the size of a step goes.


class PrivateNetwork:
    """A dense network that is trained by DP-SGD on shares. `parameters` is its flat, secret vector."""

    def __init__(self, plan: Plan, start: Floats) -> None:
        self._plan = plan
        self.parameters = known_to_parties(start, _PRECISION)
        self._activations = [layer.op for layer in plan.model.network.layers if layer.op in ("relu", "tanh")]

    def train(self, table: Table, rows: float, progress: JobProgress, mechanism: Mechanism) -> None:
        """Run the plan's steps, and leave the average of the last ones in `parameters`.

        `rows` is the noisy number of slots that hold a row. The dealer lacks it.
        """
        plan = self._plan
        slots = table.store.rows
        size = min(slots, required(plan.job.training.batch_size))
        rate = required(plan.job.training.learning_rate) * (1 - descent.momentum(plan))
        order = functools.lru_cache(1)(lambda epoch: public_stream(plan, epoch).permutation(slots))
        per_epoch = math.ceil(slots / size)
        decay = descent.weight_decay(plan) * rate
        mantissa, exponent = math.frexp(rate / size)
        velocity = known_to_parties(np.zeros(plan.model.parameters), _PRECISION)
        summed = known_to_parties(np.zeros(plan.model.parameters), _PRECISION)
        progress.hold(parameters=self.parameters, velocity=velocity, summed=summed)
        self.parameters.masked()  # Each step brings its own opening, so they keep theirs.
        for step in alike(range(progress.first_step, plan.model.steps), lambda step: step % per_epoch == per_epoch - 1):
            epoch, place = divmod(step, per_epoch)
            batch = order(epoch)[place * size : (place + 1) * size]
            runs = by_length(chunks(len(batch), max(8, plan.model.shape.widest) // 2))
            blocks = (table.read(run if per_epoch == 1 else batch[run]) for run in runs)
            noisy = mechanism.noised(total(map(self.clipped_sum, blocks)), Fraction(len(batch), slots))
            mean = noisy * 2.0**exponent
            if exponent < _MINIMUM_EXPONENT:
                mean = mean.at(_MEAN_PRECISION)
            terms = [times_known_to_parties(mean, mantissa / max(rows / slots, _MINIMUM_FILLING), _FACTOR_BITS)]
            terms.append(velocity * descent.momentum(plan))
            if plan.model.settings.l2:
                terms.append(self.parameters * decay)
            velocity.copy_(SecretTensor.approximate_sum(terms, _PRECISION))
            self.parameters.copy_(self.parameters - velocity)
            if step in descent.averaged_steps(plan):
                summed.copy_(summed + self.parameters)
            progress.reached(step + 1, plan.model.steps)
        self.parameters = (summed * (1 / len(descent.averaged_steps(plan)))).at(_PRECISION)

    def clipped_sum(self, rows: Rows) -> SecretTensor:
        """Backpropagate through a block of rows, and sum their clipped gradients."""
        plan = self._plan
        layers = descent.layers_of(plan, self.parameters.masked())
        inputs, gates, scores = self._forward(rows.inputs)
        if plan.design.classes:
            if scores.size(1) > MAX_SOFTMAX_CLASSES:
                scores = scores.wrapped_into_range(OUTPUT_GRADIENT_PRECISION)
            gradient = scores.approximate_probabilities(rows.weight) - rows.label[:, -scores.size(1) :]
        else:
            gradient = scores - rows.label
        if not plan.design.classes:
            gradient = _capped(gradient, RESIDUAL_CAP)
        elif scores.size(1) == 1:  # The approximate sigmoid of any word is below 2, so it needs no cap.
            gradient = gradient.at(OUTPUT_GRADIENT_PRECISION)
        else:
            gradient = _capped(gradient, OUTPUT_GRADIENT_CAP)

        gradients = [gradient]  # With respect to each layer's output, from the first layer to the last.
        for (weight, _), activations, gate in zip(layers[:0:-1], inputs[:0:-1], gates[::-1], strict=True):
            gradient = _capped(gradient @ weight, OUTPUT_GRADIENT_CAP, gate)
            if not gate:  # The layer is a tanh.
                gradient = (gradient * (activations.square().neg() + 1)).at(OUTPUT_GRADIENT_PRECISION)
            gradients.insert(0, gradient)
        return shared_sum(inputs, gradients, rows.weight[:, 0], plan.model.clipping_norm)

    def predict(self, inputs: SecretTensor) -> SecretTensor:
        """Give the scores for a block of inputs, wrapped into the range of the metrics' comparisons."""
        return self._forward(inputs)[2].wrapped_into_range(OUTPUT_GRADIENT_PRECISION)

    def _forward(self, first: SecretTensor) -> tuple[list[SecretTensor], list[Bit | None], SecretTensor]:
        """Give each layer's input, which of each hidden ReLU's units are on, and the output."""
        inputs = [first]
        gates: list[Bit | None] = []
        *hidden, (last_weight, last_bias) = descent.layers_of(self._plan, self.parameters.masked())
        for (weight, bias), activation in zip(hidden, self._activations, strict=True):
            sums = inputs[-1] @ weight.t() + bias
            if activation == "tanh":
                active = sums.wrapped_into_range(INPUT_PRECISION).tanh().at(INPUT_PRECISION)
                gate = None
            else:
                active, gate = sums.confined(0, ACTIVATION_CAP, INPUT_PRECISION)
            inputs.append(active)
            gates.append(gate)
        return inputs, gates, inputs[-1] @ last_weight.t() + last_bias


def _capped(values: SecretTensor, cap: float, gate: Bit | None = None) -> SecretTensor:
    """Confine gradients to at most `cap` in magnitude, and zero those whose `gate` is off."""
    return values.confined(-cap, cap, OUTPUT_GRADIENT_PRECISION, gate)[0]
