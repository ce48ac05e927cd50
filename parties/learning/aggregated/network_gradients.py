"""An owner's clipped gradients of a model that is made of layers, in the clear, for federated DP-SGD."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from mpc_service.contract.errors import required
from mpc_service.contract.job.design import SPAN
from mpc_service.contract.models.scaling import INPUT_PRECISION
from mpc_service.contract.plan.plan import Plan
from parties.engine.ring import Array, Ring
from parties.learning.inputs import Floats, Inputs
from parties.learning.local import descent
from parties.learning.local.blocks import chunks, own_block, table_groups
from parties.learning.local.either import Block, Terms, clear
from parties.learning.local.noisy_scaling import NoisyScaling
from parties.learning.local.private_metrics import metric_terms
from parties.learning.nn.clear_layers import Pass, gridded
from parties.privacy import clipping
from parties.privacy.clipping import RESIDUAL_CAP
from parties.workers import Kept, map_in_clear

_WEIGHT_PRECISION = 16
_BATCH_CELLS = 1 << 19
_UNIT_CELLS = 1 << 23  # A unit's rows past these are left out of its gradient, so that none can exhaust the memory.


class _Batch(NamedTuple):
    """The rows of some privacy units, with whether the job uses each, and the number of its unit."""

    rows: Array
    is_used: Array
    unit_of_row: Ring


class NetworkGradients:
    """Provides `federated.ClippedSums` from this party's own rows. A node may have none."""

    def __init__(self, plan: Plan, own: Inputs, scaling: NoisyScaling) -> None:
        design = plan.design
        self._plan = plan
        self.network = ScaledNetwork(plan, scaling)
        self._kept_network = Kept(self.network)
        # Every published slot is sampled and worked on, and one that the job does not use has its gradient zeroed.
        # The time of a step then does not show which rows the rules select.
        self._is_used = own.rows.weights("training", slice(None)) > 0 if own.rows else np.zeros(0, bool)
        self._rows = np.empty((len(self._is_used), design.width - 1), np.float32)
        for index in chunks(len(self._rows), design.width):
            self._rows[index] = self.network.standardised(*own_block(design, required(own.rows), "training", index))
        units = np.arange(len(self._rows)) if own.groups is None else np.unique(own.groups, return_inverse=True)[1]
        self._order = np.lexsort([~self._is_used, units])  # By unit, and within each the used rows first.
        self._sizes = np.bincount(units)
        self._starts = np.cumsum(self._sizes) - self._sizes

    @property
    def units(self) -> int:
        """How many privacy units there are to sample."""
        return len(self._sizes)

    def clipped_sum(self, parameters: Floats, units: Ring) -> Ring:
        """Sum the clipped gradients of these privacy units. The workers share the batches, whose sums are exact."""
        layers = descent.layers_of(self._plan, gridded(parameters, _WEIGHT_PRECISION)) if len(units) else []
        network = self._kept_network
        sums = map_in_clear(lambda batch: network.value.clipped_sum(layers, batch), self._batches(units))
        return sum(sums, np.zeros(len(parameters), np.int64))

    def _batches(self, units: Ring) -> Iterator[_Batch]:
        """Gather the units' rows in batches that fit in memory. No unit is split."""
        net = self._plan.model.network
        cells = sum(net.row_values) + sum(math.prod(shape) for shape in net.weights if len(shape) > 2)
        batch_rows = min(clipping.MAX_UNITS_PER_SUM, max(_BATCH_CELLS // cells, min(64, _UNIT_CELLS // cells), 1))
        counts = np.minimum(self._sizes[units], max(1, _UNIT_CELLS // cells))
        batches = (np.cumsum(counts) - counts) // batch_rows
        for batch in np.unique(batches):
            sizes = counts[batches == batch]
            starts = self._starts[units[batches == batch]]
            places = np.arange(sizes.sum()) + (starts - np.cumsum(sizes) + sizes).repeat(sizes)
            slots = self._order[places]
            yield _Batch(self._rows[slots], self._is_used[slots], np.arange(len(sizes)).repeat(sizes))


class ScaledNetwork:
    """The plan's layers on rows under the job's scaling. It holds no rows."""

    def __init__(self, plan: Plan, scaling: NoisyScaling) -> None:
        self._plan = plan
        self._scaling = scaling
        self._groups = table_groups(plan.design)

    def clipped_sum(self, layers: list[tuple[Floats, Floats]], batch: _Batch) -> Ring:
        """Sum the clipped gradients of a batch's units."""
        forward = self._forward(layers, batch.rows)
        output_gradient = self._output_gradient(forward.scores, batch.rows[:, self._plan.design.inputs :])
        gradients = forward.slopes(output_gradient * batch.is_used[:, None])
        return clipping.clear_sum(forward.inputs, gradients, batch.unit_of_row, self._plan.model.clipping_norm)

    def metric_terms(self, parameters: Floats, block: Block) -> Terms:
        """Score a block of this owner's holdout, and give what each row adds to the metrics' sums."""
        design = self._plan.design
        rows = self.standardised(np.asarray(block.values), np.asarray(block.present))
        layers = descent.layers_of(self._plan, gridded(parameters, _WEIGHT_PRECISION))
        runs = chunks(len(rows), self._plan.model.shape.widest)
        scores = np.concatenate([self._forward(layers, rows[run]).scores for run in runs])
        return metric_terms(design, block.weight, clear(scores), clear(rows[:, design.inputs :]))

    def standardised(self, values: Floats, present: Floats) -> Floats:
        """Scale and impute encoded rows, and drop their weights."""
        means = np.append(self._scaling.means, 0)
        inverse_scales = np.append(self._scaling.inverse_scales, 1 / SPAN)[self._groups]
        return gridded((values - (present * means)[:, self._groups]) * inverse_scales, INPUT_PRECISION)[:, 1:]

    def _forward(self, layers: list[tuple[Floats, Floats]], rows: Array) -> Pass:
        return Pass(self._plan.model.network, layers, rows[:, : self._plan.design.inputs].astype(np.float64))

    def _output_gradient(self, scores: Floats, label: Array) -> Floats:
        """Give the gradient of each row's loss with respect to its scores."""
        if not self._plan.design.classes:
            return np.asarray(scores - label).clip(-RESIDUAL_CAP, RESIDUAL_CAP)
        if scores.shape[1] == 1:
            return np.asarray(special.expit(scores) - label[:, 1:])
        return np.asarray(special.softmax(scores, axis=1) - label)
