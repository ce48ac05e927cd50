"""DP-SGD for a split by rows. Each owner samples and clips its own units, and only the noisy sum is opened.

Every factor of a product lies on a grid, on which doubles multiply and add exactly. A row's gradient therefore does
not depend, even in its last bit, on which other rows are in its batch.
"""

import itertools
import math

import numpy as np
import torch
from scipy import special

from mpc_service.contract.design import SPAN, declared
from mpc_service.contract.mechanisms import ACTIVATION_CAP
from mpc_service.contract.outputs import INPUT_PRECISION
from mpc_service.contract.plan import Plan
from parties.engine.ring import Array, Ring
from parties.learning import descent
from parties.learning.course import Course
from parties.learning.inputs import Floats, Inputs
from parties.learning.pooling import own_block, table_groups
from parties.learning.private_metrics import metric_terms
from parties.learning.private_scaling import NoisyScaling
from parties.learning.sums import Block, Terms
from parties.learning.table import chunks
from parties.privacy import clipping
from parties.privacy.clipping import RESIDUAL_CAP, SLOPE_CAP, SLOPE_PRECISION
from parties.privacy.mechanism import Mechanism
from parties.tensor import alike, summed

_WEIGHT_PRECISION = 16
_BLOCKS = 50  # Steps are recorded as spent a block ahead, so an interruption skips a fiftieth or two of them.
_BATCH_CELLS = 1 << 18


class Federated:
    def __init__(self, plan: Plan, own: Inputs, scaling: NoisyScaling) -> None:
        self._plan, self._scaling, design = plan, scaling, plan.design
        self._groups = table_groups(design)
        self._rows = np.empty((int(own.rows.tallies[0]) if own.rows else 0, design.width - 1), np.float32)
        filled = 0
        for index in chunks(max(plan.rows.values()), design.width) if own.rows else ():
            block = self._standardised(*own_block(design, declared(own.rows), "training", index))
            self._rows[filled : (filled := filled + len(block))] = block
        units = np.arange(len(self._rows)) if own.groups is None else np.unique(own.groups, return_inverse=True)[1]
        self._order, self._sizes = np.argsort(units, kind="stable"), np.bincount(units)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self.parameters = descent.start(plan)

    def train(self, course: Course, mechanism: Mechanism) -> None:
        plan, rate = self._plan, declared(self._plan.job.training.learning_rate)
        now = course.saved.get("now", self.parameters)
        velocity, kept, count = (course.saved.get(name, np.zeros(())) for name in ("velocity", "kept", "count"))
        batch, decay = self._scaling.rows * mechanism.release.rate, descent.decay(plan)
        block, first = math.ceil(plan.steps / _BLOCKS), max(0, course.spent - 1)
        for step in alike(range(first, plan.steps), lambda _: 0):
            if (step - first) % block == 0:
                course.save(step, course.opened | {"now": now, "velocity": velocity, "kept": kept, "count": count})
                course.spend(1 + min(plan.steps, step + block))
            total = self.clipped_sum(now, np.flatnonzero(mechanism.sample(len(self._sizes))))
            gradient = mechanism.opened(summed(total, clipping.GRADIENT_SCALE)) / batch + decay * now
            velocity = velocity + (1 - descent.MOMENTUM) * (gradient - velocity)
            now = (now - rate * velocity).clip(-descent.LARGEST_WEIGHT, descent.LARGEST_WEIGHT)
            if step in descent.averaged(plan):
                kept, count = kept + now, count + 1
            course.report("training", step + 1, plan.steps)
        self.parameters = kept / count if count else now

    def clipped_sum(self, parameters: Floats, units: Ring) -> Ring:
        plan, total = self._plan, np.zeros(len(parameters), np.int64)
        layers = descent.layers_of(plan, _gridded(parameters, _WEIGHT_PRECISION)) if len(units) else []
        most = min(clipping.MOST_UNITS, max(256, _BATCH_CELLS // sum(plan.layers)))
        for first in range(0, len(units), most):
            sizes, starts = (figures[units[first : first + most]] for figures in (self._sizes, self._starts))
            places = np.arange(sizes.sum()) + (starts - np.cumsum(sizes) + sizes).repeat(sizes)
            rows = self._rows[self._order[places]]
            *inputs, scores = self._forward(layers, rows)
            slopes = [self._output_slope(scores, rows[:, plan.design.inputs :])]
            for (weight, _), into in zip(layers[:0:-1], inputs[:0:-1], strict=True):
                gate = 1 - into * into if plan.model.activation == "tanh" else into > 0
                slopes.insert(0, _gridded((slopes[0] @ weight).clip(-SLOPE_CAP, SLOPE_CAP) * gate, SLOPE_PRECISION))
            owners = np.arange(len(sizes)).repeat(sizes)
            total += clipping.clear_sum(inputs, slopes, owners, declared(plan.job.training.clip))
        return total

    def metric_terms(self, block: Block) -> Terms:
        design, rows = self._plan.design, self._standardised(block.values.numpy(), block.present.numpy())
        scores = self._forward(descent.layers_of(self._plan, _gridded(self.parameters, _WEIGHT_PRECISION)), rows)[-1]
        return metric_terms(design, block.weight, torch.from_numpy(scores), torch.from_numpy(rows[:, design.inputs :]))

    def _standardised(self, values: Floats, present: Floats) -> Floats:
        means, gains = np.append(self._scaling.means, 0), np.append(self._scaling.gains, 1 / SPAN)
        return _gridded((values - (present * means)[:, self._groups]) * gains[self._groups], INPUT_PRECISION)[:, 1:]

    def _forward(self, layers: list[tuple[Floats, Floats]], rows: Array) -> list[Floats]:
        """Each layer's input, and the last one's output."""
        values = [rows[:, : self._plan.design.inputs].astype(np.float64)]
        for (weight, bias), following in itertools.zip_longest(layers, layers[1:]):
            sums = values[-1] @ weight.T + bias
            if following:
                active = np.tanh(sums) if self._plan.model.activation == "tanh" else sums.clip(0, ACTIVATION_CAP)
                sums = _gridded(active, INPUT_PRECISION)
            values.append(sums)
        return values

    def _output_slope(self, scores: Floats, label: Array) -> Floats:
        match self._plan.design.classes:
            case 0:
                slope = (scores - label).clip(-RESIDUAL_CAP, RESIDUAL_CAP)
            case 2:
                slope = special.expit(scores) - label[:, 1:]
            case _:
                slope = special.softmax(scores, axis=1) - label
        return _gridded(slope, SLOPE_PRECISION)


def _gridded(values: Floats, precision: int) -> Floats:
    whole = values * 2.0**precision
    np.rint(whole, out=whole)
    whole *= 2.0**-precision
    return whole
