"""Sums over Cox's risk sets, as running sums over the rows in their secret order of time.

Each row is an item at the time at which it leaves. Under strata or starts it is also an item of the opposite sign at
the time at which it enters, which without a start is before all others in its stratum. The sum over the items from a
time on is then the sum over those who are at risk at it. The rest, in later strata too, cancel exactly.
"""

from parties.engine.stays_behind import StaysBehind
from parties.learning.linear_algebra import PRECISION
from parties.learning.table.pooled import by_rows
from parties.learning.table.survival import SurvivalTimes, combined_key
from parties.tensor import Order, Runs, SecretTensor, gaps_reach, linear, padded, running_sums

_NOBODY = 2.0**-20  # Added to each number at risk, so that it has a logarithm.
_HEADROOM = 16  # A step of the curve's logarithm is less than twice this, and there can be one for each row.


class RiskSets(StaysBehind):
    """The risk set of each event. Under Efron's rule, the k-th of d tied events counts the tied rows (d - k + 1) / d.

    What is given or found for each event is a matrix with a line for each item, in the sorted order.

    Attributes:
        is_event: Which items are events.
        event_weights: The weight of each event's term, if the rows have weights.
        is_tied: Whether all rows leave at one time, so that they have no order.
    """

    def __init__(self, times: SurvivalTimes, is_row: SecretTensor, weights: SecretTensor | None, efron: bool) -> None:
        self._rows = len(is_row)
        self._has_entries = times.has_entries
        keys = times.keys_of_exits_and_entries() if times.has_entries else times.exit_keys
        self._order = Order(*keys)
        key, bits = combined_key(keys)
        facts = self._exits(SecretTensor.cat([times.events, is_row.at(0)], 1))
        ordered = self._order.sorted(SecretTensor.cat([key.unsqueeze(1), facts], 1))
        self._runs = Runs(gaps_reach(ordered[:, 0], bits, [1])[0])
        self.is_event = ordered[:, 1:2].masked()

        totals = self._runs.totals(ordered[:, 1:])
        self.is_tied = (totals[:, 1] - is_row.at(0).sum()).ge(0).sum().gt(0)
        self.event_weights = None if weights is None else self.at_exits(weights) * self.is_event
        self._fractions: SecretTensor | None = None
        if efron:
            self._prepare_efron(totals[:, :1])

    def sums(self, values: SecretTensor) -> SecretTensor:
        """Sum the rows' values over each event's risk set. The lines of other items mean nothing."""
        values = values.settled()
        items = self._order.sorted(SecretTensor.cat([values, values.neg()]) if self._has_entries else values)
        sums = self._runs.spread(running_sums(self._runs.totals(items), from_end=True))
        if self._fractions is None:
            return sums
        return sums - self._over_ties(items * self.is_event) * self._fractions

    def accumulated(self, terms: SecretTensor) -> SecretTensor:
        """Sum, for each row, the terms of the events in whose risk sets it is. This is the transpose of `sums`."""
        items = self._runs.spread(self._runs.last(running_sums(terms)))
        if self._fractions is not None:
            items = items - self._over_ties(terms * self._fractions) * self.is_event
        by_row = self._order.unsorted(items)
        return by_row[: self._rows] - by_row[self._rows :] if self._has_entries else by_row

    def of_own_event(self, terms: SecretTensor) -> SecretTensor:
        """Give each row the term of its event, or 0. Under Efron's rule that is the mean over the tied events."""
        if self._fractions is not None:
            terms = self._over_ties(terms) * self._inverse_ties
        return self._order.unsorted(terms)[: self._rows]

    def at_exits(self, values: SecretTensor) -> SecretTensor:
        """Give each row's values to the item at which it leaves, and zeros to any entries."""
        return self._order.sorted(self._exits(values))

    def survival_before(self, is_row: SecretTensor) -> SecretTensor:
        """Give each row Kaplan and Meier's curve just before the time at which it leaves. There must be no strata."""
        is_row = is_row.at(0)
        signs = self._order.sorted(SecretTensor.cat([is_row, is_row.neg()]) if self._has_entries else is_row)
        totals = self._runs.totals(SecretTensor.cat([signs, self.is_event], 1))
        at_risk = running_sums(totals[:, :1], from_end=True)

        def of_runs(counts: SecretTensor) -> list[SecretTensor]:
            logarithms = (counts.at(PRECISION) + _NOBODY).log().at(PRECISION)
            return [((logarithms[:, 1:] - logarithms[:, :1]) * (1 / _HEADROOM)).at(PRECISION)]

        (steps,) = by_rows(of_runs, [SecretTensor.cat([at_risk, at_risk - totals[:, 1:]], 1)], cost=32)
        before = self._runs.spread(self._runs.cleared(running_sums(steps) - steps))

        def of_rows(logarithms: SecretTensor) -> list[SecretTensor]:
            return [(logarithms.clamp(-2, 0) * _HEADROOM).exp().at(PRECISION)]

        return by_rows(of_rows, [self._order.unsorted(before)[: self._rows]], cost=8)[0]

    def _prepare_efron(self, events_by_run: SecretTensor) -> None:
        """Find which part of its tied rows has left before each event, and average the tied events' weights."""
        earlier_runs = self._runs.cleared(linear(events_by_run, lambda ring: ring.cumsum(0) - ring))
        spread = self._runs.spread(SecretTensor.cat([events_by_run, earlier_runs], 1))
        earlier_ties = running_sums(self.is_event) - spread[:, 1:] - 1

        def inverted(ties: SecretTensor, is_event: SecretTensor) -> list[SecretTensor]:
            return [ties.at(PRECISION).reciprocal(is_signed=False) * is_event]

        (self._inverse_ties,) = by_rows(inverted, [spread[:, :1], self.is_event], cost=16)
        self._fractions = (self._inverse_ties * earlier_ties).at(PRECISION)
        if self.event_weights is not None:
            self.event_weights = self._over_ties(self.event_weights) * self._inverse_ties

    def _over_ties(self, items: SecretTensor) -> SecretTensor:
        return self._runs.spread(self._runs.totals(items))

    def _exits(self, values: SecretTensor) -> SecretTensor:
        """Give the rows' values to their exits, and zeros to any entries."""
        return padded(values, [(0, self._rows * self._has_entries), (0, 0)])
