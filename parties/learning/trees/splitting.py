"""The best split of each node, from the sums of gradient, Hessian and rows that each candidate sends right."""

import operator
from typing import NamedTuple

import numpy as np

from mpc_service.contract.kinds.trees import TreeSettings
from mpc_service.contract.models.scaling import padded_size
from mpc_service.contract.plan.plan import Plan
from parties.engine import comparison
from parties.engine.arithmetic import multiply, open_masked
from parties.engine.bilinear import ROWWISE
from parties.engine.comparison import Bit
from parties.engine.concurrency import together
from parties.engine.ring import encode
from parties.engine.shared import Shared, concatenate
from parties.engine.tournament import largest_ratio
from parties.learning.linear_algebra import PRECISION as FULL_PRECISION
from parties.learning.trees.bins import NEVER, Bins
from parties.learning.trees.candidates import Candidates
from parties.learning.trees.gains import LEAST_BITS, UNIT_PRECISION, Scales, count_overflows, gain_ratios, node_scales
from parties.learning.trees.terms import PRECISION
from parties.tensor import SecretTensor, each_positive, from_words

_MINIMUM_GAIN = 2.0**-12  # Rounding alone can give a split less than this.


class Nodes(NamedTuple):
    """What the search for a level's splits needs of its nodes' own sums."""

    totals: Shared  # The three sums by node, with their opening. The Hessian has twice the penalty added.
    scales: Scales
    to_beat: Shared  # The numerator of a gain that is just too low, over a denominator of 1.


class Splits(NamedTuple):
    """The chosen split of each node of a level, or of a whole tree. The nodes run along the last axis.

    A node that does not split has no candidate flagged, and sends every row left.
    """

    flags: Shared  # By candidate, with their opening.
    totals: Shared  # The node's three sums.
    right: Shared  # Those of its right side.
    missing_rows: Shared  # How many of its rows lack the input that it splits.
    overflows: Shared  # How many of its candidates had a gain too large to compare.


class Splitter:
    """Chooses each node's split among the candidates, on shares."""

    def __init__(self, plan: Plan, bins: Bins) -> None:
        self._l2 = plan.model.settings.l2
        self._minimum_rows = TreeSettings.of(plan.model.settings).leaf_rows
        self._size = padded_size(plan.layout.size)
        # A numerator times a denominator is at most twice a gain, so this has room for gains of 4 times the size.
        self._precision = (60 - self._size.bit_length()) // 2
        self._numbers = bins.numbers
        self._thresholds = (bins.thresholds - NEVER).at(PRECISION).masked()
        self._candidates = Candidates(plan.design, bins)

    def prepared(self, totals: Shared) -> Nodes:
        """Work out what follows from a level's own sums of gradient, Hessian and rows, which are by node."""
        penalised = totals + Shared.public_opened(totals.session, self._penalty(2)[:, None])
        open_masked(penalised)
        scales = node_scales(penalised.rearrange(lambda ring: ring[:2]))
        to_beat = SecretTensor(np.full(totals.shape[1], _MINIMUM_GAIN))
        if self._l2:  # Not splitting is then worth more than the gain's own starting point.
            sums = from_words(penalised, PRECISION).at(FULL_PRECISION)
            gradient = sums[0]
            hessian = sums[1]
            inverses = SecretTensor.cat([hessian[None], hessian[None] - self._l2]).reciprocal(is_signed=False)
            cost = gradient * inverses[0] * (gradient * (inverses[1] * self._l2))
            to_beat = cost * from_words(scales.unit, UNIT_PRECISION) + _MINIMUM_GAIN
        return Nodes(penalised, scales, to_beat.at(self._precision).number.ring)

    def best(self, nodes: Nodes, sums: Shared) -> Splits:
        """Find the split with the highest gain at each node. `sums` has the three sums by node and column."""
        session = sums.session
        count = sums.shape[1]
        totals = nodes.totals.rearrange(lambda ring: ring[..., None])
        penalty = Shared.public_opened(session, np.repeat(self._penalty(1)[:, None, None], count, 1))
        columns = concatenate([sums, penalty, totals], 2)
        (numerators, denominators), has_enough_rows = together(
            session,
            lambda: gain_ratios(self._candidates, columns, nodes.scales, self._precision),
            lambda: self._has_enough_rows(sums, totals),
        )
        # If a side has too few rows, the numerator becomes 0 or less. The margin is more than rounding can add.
        margin = Shared.public(session, np.array(1 << (self._precision - LEAST_BITS)))
        counted = comparison.select(has_enough_rows, numerators).linear(lambda share: share.sum(0)) - margin
        entered = concatenate([nodes.to_beat.linear(lambda share: share[:, None]), counted - numerators], 1)
        one = Shared.public_opened(session, np.full((count, 1), 1 << self._precision))
        right = sums.rearrange(lambda ring: np.pad(self._candidates.right_sums(ring), [(0, 0), (0, 0), (1, 0)]))
        fields = [entered, concatenate([one, denominators], 1)]
        fields += [right.rearrange(operator.itemgetter(kind)) for kind in range(3)]
        (flags, winners), overflows = together(
            session, lambda: largest_ratio(fields), lambda: count_overflows(numerators, self._precision)
        )
        flags = flags.rearrange(lambda ring: ring[:, 1:])  # The first item of each node stood for not splitting.

        missing = sums.rearrange(lambda ring: ring[2][:, self._candidates.missing_columns])
        by_number = flags.rearrange(lambda ring: self._candidates.inputs(ring)[:, self._numbers])
        return Splits(
            flags=flags.rearrange(np.transpose),
            totals=nodes.totals - Shared.public_opened(session, self._penalty(2)[:, None]),
            right=winners.rearrange(lambda ring: ring[2:]),
            missing_rows=multiply(missing, by_number, ROWWISE),
            overflows=overflows,
        )

    def selectors(self, splits: Splits) -> Shared:
        """Flag for each node the columns of the bins that send its rows right."""
        return splits.flags.rearrange(lambda ring: self._candidates.selectors(ring.T))

    def described(self, splits: Splits) -> SecretTensor:
        """Give the nodes' inputs, then their thresholds, and then whether each sends missing values right."""
        candidates = self._candidates
        flags = splits.flags.rearrange(np.transpose)
        by_input = self.inputs(splits)
        features = by_input @ np.arange(by_input.size(1))[:, None]
        thresholds = from_words(flags.rearrange(candidates.own_columns), 0) @ self._thresholds.unsqueeze(1) + NEVER
        sends_missing_right = from_words(flags.linear(lambda share: share @ candidates.sends_missing_right), 0)

        rows, right_rows = (from_words(sums, 0)[2] for sums in (splits.totals, splits.right))
        tests = each_positive([from_words(splits.missing_rows, 0), right_rows * 2 - rows + by_input.sum(1)])
        has_missing, is_mostly_right = (test.at(0) for test in tests)
        # Where a node has no missing value, one that comes later goes with most of the rows.
        missing_right = is_mostly_right + has_missing * (sends_missing_right - is_mostly_right)
        return SecretTensor.cat([part.reshape(-1).at(PRECISION) for part in (features, thresholds, missing_right)])

    def failures(self, splits: Splits) -> SecretTensor:
        """Count the reasons why these splits cannot be trusted.

        Gains overflow only once a fit is confidently wrong about many rows. Any candidate may then win, so the rows of
        each chosen side are checked again: their minimum is a disclosure limit.
        """
        rows, right_rows = (from_words(sums, 0)[2] for sums in (splits.totals, splits.right))
        needed = from_words(splits.flags, 0).sum(0) * self._minimum_rows
        too_few = SecretTensor.cat([right_rows - needed, rows - right_rows - needed]).lt(0).at(0)
        return too_few.sum() + from_words(splits.overflows, 0).sum()

    def inputs(self, splits: Splits) -> SecretTensor:
        """Flag for each node the input that it splits."""
        return from_words(splits.flags.rearrange(lambda ring: self._candidates.inputs(ring.T)), 0)

    def _has_enough_rows(self, sums: Shared, totals: Shared) -> Bit:
        """Test for both sides of each candidate whether it has the rows that a leaf needs."""
        right = sums.rearrange(lambda ring: self._candidates.right_sums(ring[2:]))
        sides = concatenate([right, totals.rearrange(lambda ring: ring[2:]) - right], 0)
        width = max(self._size, self._minimum_rows).bit_length() + 1
        return ~comparison.below(sides, np.array([self._minimum_rows]), width).rearrange(operator.itemgetter(0))

    def _penalty(self, times: int) -> np.ndarray:
        """Give the three sums of no rows, with the L2 penalty that many times in the Hessian."""
        return encode([0, self._l2, 0], PRECISION) * times
