"""Models that are trained by gradient descent: `crypten.nn` modules under CrypTen's autograd and optimiser."""

import functools
import math
from typing import Any

from mpc_service.contract.plan.plan import Plan
from parties.engine.ring import Ring
from parties.learning.local.blocks import public_stream
from parties.learning.local.networks import ADAM_DECAYS, starting_weights
from parties.learning.nn.modules import Modules
from parties.learning.nn.optimisers import Adam, Optimiser, Sgd
from parties.learning.progress import JobProgress
from parties.learning.table.pooled import Outputs, Rows, Table, with_reference
from parties.tensor import SecretTensor, alike, crypten, known_to_parties

_DECAY_FRACTION = 0.3  # The learning rate falls towards zero over this last part of the steps.
_DECAY_STAGES = 16  # It does so in this many. A step's cost can depend on the rate, and a dry run tries each.
_CHECKED_ROWS = 1024
_CHECKED_VALUES = 1 << 20
_LARGEST_WEIGHT = 256
_LARGEST_LOSS = 64  # Of one row, in the check for divergence. This keeps their sum in range whatever has happened.


class Network:
    """A network in training on shares. A new one's initial weights, its dropout and the rows' order are public."""

    def __init__(self, plan: Plan, table: Table, start: Outputs | None) -> None:
        self._plan = plan
        self._class_weights = table.class_weights() if plan.model.settings.class_weight else None
        # The approximate functions have a narrow range. A rare class's weight or an imported model's activations can
        # pass it. So can an outlier's scores. That is noise to a network, but would move a regression's coefficients.
        is_multinomial = plan.design.classes > 2 and len(plan.model.network.weights) == 1
        self._is_approximate = not (plan.model.settings.class_weight or start or is_multinomial)
        self._table = table
        self._size = plan.model.descent.batch_size
        self._per_epoch = math.ceil(table.store.rows / self._size)
        self._order = functools.lru_cache(1)(lambda epoch: public_stream(plan, epoch).permutation(table.store.rows))
        start = start or {name: known_to_parties(values, 20) for name, values in starting_weights(plan).items()}
        first_gain = None
        if table.array:  # The first weights are then g W, whose step is g^2 times their gradient.
            start = table.array.folded(start)
            first_gain = table.array.gain.square().masked()
        for_sgd = plan.job.training.optimizer != "adam"
        self.predict = Modules(plan.model.network, start, self._is_approximate, for_sgd, first_gain)
        sampled = min(_CHECKED_ROWS, max(128, _CHECKED_VALUES // plan.model.shape.widest))
        self._sample = self._read(self._order("sample")[:sampled])
        self._first_loss = self._sample_loss(self.predict(self._sample.inputs))

    def train(self, progress: JobProgress) -> None:
        """Run the plan's steps of minibatch gradient descent, from the start or from a checkpoint."""
        plan = self._plan
        parameters = self.predict.parameters
        training = plan.job.training
        progress.hold(**parameters)
        # As under Newton's method, l2 weighs against the sum of squares, or against twice the negative log-likelihood.
        decay = plan.model.settings.l2 / self._table.store.rows * (1 if plan.design.classes else 2)
        optimiser: Optimiser
        if training.optimizer == "adam":
            momentum = ADAM_DECAYS[0] if training.momentum is None else training.momentum
            optimiser = Adam(parameters, progress, decay, momentum)
        else:
            optimiser = Sgd(parameters, progress, decay, training.momentum or 0)
        for step in alike(range(progress.first_step, plan.model.steps), self._size_and_rate):
            rows = self._read(self._batch(step))
            _, rate = self._size_and_rate(step)
            for parameter in parameters.values():
                parameter.grad = None
            with crypten.enable_grad():
                outputs = self.predict(rows.inputs, public_stream(plan, f"dropout {step}"))
                self._loss(outputs, rows).backward(optimiser.loss_scale(rate))
            optimiser.step(step, rate)
            progress.reached(step + 1, plan.model.steps)

    def outputs(self) -> Outputs:
        """Give the weights, and flags for whether training diverged and whether it learnt anything.

        The flags compare the loss on a sample of the training rows with the first loss and with the null model's.
        """
        outputs = self.predict.parameters
        if self._table.array:
            outputs = self._table.array.unfolded(outputs)
        weights = SecretTensor.cat([tensor.reshape(-1) for tensor in outputs.values()])
        huge = (weights.ge(_LARGEST_WEIGHT) + weights.lt(-_LARGEST_WEIGHT)).sum()
        loss = self._sample_loss(self.predict(self._sample.inputs))
        null_loss = self._sample_loss(self._null_scores())
        worse = loss.gt(self._first_loss * 1.1) * loss.gt(null_loss * 1.1)
        return outputs | {"fault:diverged": (huge + worse).gt(0), "learnt": loss.lt(null_loss * 0.99)}

    def _read(self, index: Ring) -> Rows:
        """Read some rows. With class weights, a row's weight and label are both multiplied by that of its class."""
        rows = self._table.read(index)
        if self._class_weights is None:
            return rows
        label = (rows.label * self._class_weights).masked()
        return Rows(label.sum(1, keepdim=True), rows.inputs, label)

    def _batch(self, step: int) -> Ring:
        """Give the slots of a step's minibatch. Each epoch shuffles the slots of all parties together."""
        epoch, place = divmod(step, self._per_epoch)
        return self._order(epoch)[place * self._size : (place + 1) * self._size]

    def _size_and_rate(self, step: int) -> tuple[int, float]:
        """Give a step's batch size, and its learning rate, which is lower for a short batch."""
        steps = self._plan.model.steps
        size = min(self._size, self._table.store.rows - step % self._per_epoch * self._size)
        stages_left = math.ceil(_DECAY_STAGES * (steps - step) / (_DECAY_FRACTION * steps))
        decayed = min(1, (stages_left - 0.5) / _DECAY_STAGES)
        return size, self._plan.model.descent.learning_rate * decayed * size / self._size

    def _loss(self, outputs: SecretTensor, rows: Rows) -> Any:
        options = {"skip_forward": True, "approximately": self._is_approximate}
        if not self._plan.design.classes:
            return outputs.mse_loss(rows.label, weight=rows.weight, **options)
        if outputs.size(1) == 1:
            positive = rows.label[:, 1:] if self._class_weights is None else rows.label[:, 1:].gt(0.25)
            return outputs.binary_cross_entropy_with_logits(positive, weight=rows.weight, **options)
        return outputs.cross_entropy(rows.label, **options)

    def _sample_loss(self, outputs: SecretTensor) -> SecretTensor:
        weight, _, label = self._sample
        if not self._plan.design.classes:
            root = math.sqrt(_LARGEST_LOSS)
            return ((outputs - label).clamp(-root, root).square() * weight).sum()
        return (with_reference(outputs, label.size(1)).log_softmax(1).neg().clamp(0, _LARGEST_LOSS) * label).sum()

    def _null_scores(self) -> SecretTensor:
        """Give the scores of the best model that ignores the inputs."""
        if not self._plan.design.classes:
            return SecretTensor([[0]])
        return (self._sample.label.sum(0, keepdim=True) + 0.01).log()
