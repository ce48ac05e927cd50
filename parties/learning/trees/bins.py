"""Each feature's quantile bins, and which of them every training row has reached. All of it stays secret."""

import math

import numpy as np

from mpc_service.contract.job.design import Design
from mpc_service.contract.kinds.trees import TreeSettings
from mpc_service.contract.models.cards import LEAST_GAP, LOG_CODE_SCALE, MISSING_INPUT
from mpc_service.contract.plan.plan import Plan
from parties.learning.local.blocks import chunks, public_stream
from parties.learning.local.progress import Report
from parties.learning.table.pooled import Table, by_length
from parties.tensor import RowStore, SecretTensor, alike, linear, padded

NEVER = -MISSING_INPUT  # A threshold that no value reaches.
_SAMPLE = 2048  # The slots that the quantiles are taken from.
_SLACK = LEAST_GAP / 4  # Rounding can set equal values apart by less than this.
_PRECISION = 20


def numbers_of(design: Design) -> np.ndarray:
    """Give the places of the inputs that are numbers, and not indicators."""
    return np.flatnonzero(np.isin(design.input_groups, design.numbers))


def with_missing_flags(design: Design, inputs: SecretTensor) -> SecretTensor:
    """Append to the inputs a flag for each number, which says whether it is missing."""
    numbers = numbers_of(design)
    if not len(numbers):
        return inputs
    return SecretTensor.cat([inputs, inputs[:, numbers].lt(MISSING_INPUT / 2)], 1)


class Bins:
    """The candidate splits, and which side of each every training row is on.

    A column of `reached` is a way to send rows to the right, on the input in `features` and at the value in
    `thresholds`. A number has one column for its missing values, and then one for each edge. The indicators follow,
    with one each.
    """

    def __init__(self, plan: Plan, table: Table, report: Report) -> None:
        design = plan.design
        rows = table.store.rows
        self.count = TreeSettings.of(plan.model.settings).bins
        self.numbers = numbers = numbers_of(design)
        levels = np.setdiff1d(np.arange(design.inputs), numbers)
        self.features = np.concatenate([numbers.repeat(self.count), levels])
        weight, sample, _ = table.read(public_stream(plan, "bins").permutation(rows)[:_SAMPLE])
        edges = SecretTensor(np.full((len(numbers), self.count), NEVER), precision=_PRECISION)
        gains = np.array([design.features[group].log_gain for group in design.input_groups[numbers]])
        doublings = gains[:, None] * (LOG_CODE_SCALE * math.log(2))
        step = max(1, 256 // self.count)
        for run in alike(chunks(len(numbers), 1, step), lambda run: run.stop - run.start):
            below, above = self._neighbours((sample[:, numbers[run]] + (weight - 1) * NEVER).t())
            own = _between(below, above, doublings[run]) - NEVER
            edges = edges + padded(own, [(run.start, len(numbers) - run.stop), (1, 0)])
        # A standardised indicator is at most 0 unless it is set.
        self.thresholds = SecretTensor.cat([edges.reshape(-1), SecretTensor(np.full(len(levels), _SLACK))])
        self.inputs = RowStore(rows, design.inputs + len(numbers), _PRECISION)
        self.reached = RowStore(rows, len(self.features), 0)
        for index in by_length(chunks(rows, self.reached.width // 8 + 1)):
            inputs = with_missing_flags(design, table.read(index).inputs)
            self.inputs.append(inputs)
            parts = []
            if len(numbers):
                parts.append(self._passed(inputs[:, numbers], inputs[:, design.inputs :], edges))
            if len(levels):
                parts.append(inputs[:, levels].ge(_SLACK).at(0))
            self.reached.append(SecretTensor.cat(parts, 1))
            report("binning", index.stop, rows)

    def _neighbours(self, values: SecretTensor) -> tuple[SecretTensor, SecretTensor]:
        """Find the values on either side of each bin edge, for each row of values. An unused edge has NEVER for both.

        The edges lie between all distinct values if those are few, and otherwise at the quantiles, past any ties.
        """
        ordered = values.unsqueeze(0).sort_by_first()[0]
        before = SecretTensor.cat([ordered[:, :1] * 0 + MISSING_INPUT, ordered[:, :-1]], 1)
        tests = SecretTensor.cat([(ordered - MISSING_INPUT / 2).unsqueeze(0), (ordered - before).unsqueeze(0)])
        flags = tests.gt(LEAST_GAP).at(0).masked()
        is_present = flags[0]
        is_new = is_present * flags[1]
        # Running counts along the sorted values: of those that are present, and of the distinct ones.
        places, ranks = (linear(flags, lambda ring: ring.cumsum(1)) for flags in (is_present, is_new))
        present = places[:, -1:]
        by_quantile = (_at_last_flag(places, is_new) - 1) * self.count
        progress = by_quantile + ranks[:, -1:].le(self.count) * ((ranks - 1) * present - by_quantile)
        is_past = progress.unsqueeze(1).ge(present.unsqueeze(1) * np.arange(1, self.count)[:, None]).at(0)
        sides = SecretTensor.cat([before.unsqueeze(2), ordered.unsqueeze(2)], 2).at(_PRECISION) - NEVER
        found = is_past @ linear(sides, lambda ring: -np.diff(ring, axis=1, append=0)) + NEVER
        return found[..., 0], found[..., 1]

    def _passed(self, values: SecretTensor, is_missing: SecretTensor, edges: SecretTensor) -> SecretTensor:
        """Flag which edges each value has reached, beside whether it is missing.

        A few comparisons find each value's block of edges, and a few more its place in that block.
        """
        width = 1 << (self.count.bit_length() // 2)
        blocks = math.ceil(self.count / width)
        grid = padded(edges - NEVER, [(0, 0), (0, blocks * width - self.count)]) + NEVER
        grid = grid.reshape(len(edges), blocks, width).masked()
        values = values.unsqueeze(2)
        nothing = SecretTensor(np.zeros(values.shape), precision=0)
        later = [values.ge(grid[:, 1:, 0]).at(0)] if blocks > 1 else []
        started = SecretTensor.cat([nothing + 1, *later, nothing], 2)
        inside = (started[..., :-1] - started[..., 1:]).masked().unsqueeze(3)
        within = inside * values.ge((inside * grid[..., 1:]).sum(2)).at(0).unsqueeze(2)
        passed = SecretTensor.cat([started[..., :-1, None], started[..., 1:, None] + within], 3)
        passed = passed.reshape(len(values), len(edges), -1)[..., 1 : self.count]
        return SecretTensor.cat([is_missing.at(0).unsqueeze(2), passed], 2).reshape(len(values), -1)


def _at_last_flag(values: SecretTensor, flags: SecretTensor) -> SecretTensor:
    """Give each place in a row the value at the last flagged place up to it, or 0 if there is none."""
    carried = SecretTensor.cat([(values * flags).unsqueeze(0), flags.unsqueeze(0)])
    for bit in range((values.size(1) - 1).bit_length()):
        earlier = padded(carried[..., : -(2**bit)], [(0, 0), (0, 0), (2**bit, 0)])
        carried = carried + earlier * (carried[1:].neg() + 1)
    return carried[0]


def _between(below: SecretTensor, above: SecretTensor, doublings: np.ndarray) -> SecretTensor:
    """Put a threshold midway between two log codes, but at no less than half the larger of their magnitudes.

    Beside a value at the origin, the midpoint alone would be so near it that any rounding of that value would cross.
    """
    middles = ((below + above) * 0.5).at(_PRECISION)
    excess = (middles - below - doublings).relu()
    return middles + excess * (middles.ge(0).at(0) * 2 - 1)
