"""Each feature's quantile bins, and which of them every training row has reached. All of it stays secret."""

import math

import numpy as np

from mpc_service.contract.job.design import Design
from mpc_service.contract.kinds.trees import TreeSettings
from mpc_service.contract.models.cards import LEAST_GAP, LOG_CODE_SCALE, MISSING_INPUT
from mpc_service.contract.plan.plan import Plan
from parties.engine.arithmetic import open_masked
from parties.engine.concurrency import together
from parties.engine.search import passed_edges
from parties.engine.shared import Opening
from parties.learning.local.blocks import chunks, public_stream
from parties.learning.table.pooled import Table, by_length
from parties.tensor import SecretTensor, from_words, linear, padded

NEVER = -MISSING_INPUT  # A threshold that no value reaches.
_SAMPLE = 2048  # The slots that the quantiles are taken from.
_SLACK = LEAST_GAP / 4  # Rounding can set equal values apart by less than this.
_PRECISION = 20
_DISTANCE_BITS = _PRECISION + 22  # No input is further from an edge than twice NEVER.
_NUMBERS_AT_ONCE = 64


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
    """The candidate splits. Each is a column, and a way to send rows to the right.

    A number has one column for its missing values, and then one for each edge. The indicators follow, with one each.

    Attributes:
        count: The columns of each number.
        numbers: The places of the inputs that are numbers.
        features: The input that each column is about.
        thresholds: The value from which each column sends rows to the right.
    """

    def __init__(self, plan: Plan, table: Table) -> None:
        design = plan.design
        self.count = TreeSettings.of(plan.model.settings).bins
        self.numbers = numbers = numbers_of(design)
        self._indicators = np.setdiff1d(np.arange(design.inputs), numbers)
        self.features = np.concatenate([numbers.repeat(self.count), self._indicators])

        weight, sample, _ = table.read(public_stream(plan, "bins").permutation(table.store.rows)[:_SAMPLE])
        edges = SecretTensor(np.full((len(numbers), self.count), NEVER), precision=_PRECISION)
        gains = np.array([design.features[group].log_gain for group in design.input_groups[numbers]])
        doublings = gains[:, None] * (LOG_CODE_SCALE * math.log(2))
        for run in by_length(chunks(len(numbers), 1, _NUMBERS_AT_ONCE)):
            below, above = self._neighbours((sample[:, numbers[run]] + (weight - 1) * NEVER).t())
            own = _between(below, above, doublings[run]) - NEVER
            edges = edges + padded(own, [(run.start, len(numbers) - run.stop), (1, 0)])
        # A standardised indicator is at most 0 unless it is set.
        self.thresholds = SecretTensor.cat([edges.reshape(-1), SecretTensor(np.full(len(self._indicators), _SLACK))])
        unused = (1 << (self.count - 1).bit_length()) - self.count
        self._edges = (padded(edges - NEVER, [(0, 0), (0, unused)]) + NEVER).at(_PRECISION).masked().number.ring

    def find_reached(self, inputs: SecretTensor, flags: Opening) -> None:
        """Flag which columns send each row to the right, and write those flags' opening in 32-bit words."""
        session = inputs.number.ring.session
        binned = len(self.numbers) * self.count
        if binned:
            values = inputs.t()[self.numbers].at(_PRECISION).masked()
            is_missing, passed = together(
                session,
                lambda: _opened_words(values.lt(MISSING_INPUT / 2)),
                lambda: passed_edges(values.number.ring, self._edges, _DISTANCE_BITS),
            )
            by_number = flags.rearrange(lambda ring: ring[:, :binned].reshape(len(ring), -1, self.count).T)
            by_number.rearrange(lambda ring: ring[0]).write(is_missing)
            by_number.rearrange(lambda ring: ring[1:]).write(passed.rearrange(lambda ring: ring[: self.count - 1]))
        if len(self._indicators):
            is_set = _opened_words(inputs[:, self._indicators].ge(_SLACK))
            flags.rearrange(lambda ring: ring[:, binned:]).write(is_set)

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
        present = places[:, -1:] - is_present[:, -1:] + 1  # With 0 in place of that 1, every edge would be reached.
        by_quantile = (_at_last_flag(places, is_new) - 1) * self.count
        progress = by_quantile + ranks[:, -1:].le(self.count) * ((ranks - 1) * present - by_quantile)
        sides = SecretTensor.cat([before.unsqueeze(2), ordered.unsqueeze(2)], 2).at(_PRECISION) - NEVER
        found = _at_first_reaching(progress, present * np.arange(1, self.count), sides) + NEVER
        return found[..., 0], found[..., 1]


def _opened_words(flags: SecretTensor) -> Opening:
    (opening,) = open_masked(flags.at(0).number.ring.linear(lambda share: share.astype(np.int32)))
    return opening


def _at_first_reaching(keys: SecretTensor, targets: SecretTensor, values: SecretTensor) -> SecretTensor:
    """Give each target in a row the values at the first of that row's ascending keys that reaches it, or else zeros.

    One search finds the block of keys, and another the place in that block.
    """
    rows, count = keys.shape
    width = math.isqrt(count - 1) + 1
    places = np.minimum(np.arange(math.ceil(count / width) * width), count - 1).reshape(-1, width)
    targets = targets.at(0).masked().unsqueeze(2)
    entries = SecretTensor.cat([keys.at(0).words(0).unsqueeze(2), values.words(_PRECISION)], 2).masked()[:, places]
    is_reached = entries[:, None, :, -1, 0].ge(targets).at(0)
    is_first = linear(is_reached, lambda ring: np.diff(ring, axis=2, prepend=0))
    block = (is_first @ entries.reshape(rows, len(places), -1)).reshape(-1, width, entries.size(3))
    is_past = block[..., 0].ge(targets.reshape(-1, 1)).at(0)
    falls = linear(block[..., 1:], lambda ring: -np.diff(ring, axis=1, append=0))
    found = (is_past.unsqueeze(2) * falls).sum(1).reshape(rows, targets.size(1), -1)
    return from_words(found.number.ring, _PRECISION)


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
