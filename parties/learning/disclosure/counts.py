"""The counts of dropped rows and changed values that a result reports, and which of them the limits hide.

A result has each change's count among the training rows, and the totals of imputed and clamped values over the holdout
too. A total is therefore hidden if any of its parts is, and the holdout's values are one such part.
"""

import numpy as np

from mpc_service.contract.models.cards import TALLIES
from mpc_service.contract.plan.changes import counted_changes
from mpc_service.contract.plan.outputs import CHANGES
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.disclosure_limits import HIDDEN, NEARLY_ALL
from parties.learning.disclosure.guard import Guard, is_negative
from parties.learning.inputs import Inputs
from parties.learning.table.pooled import Outputs
from parties.learning.table.shared_rows import SharedRows
from parties.tensor import SecretTensor, linear, padded, summed

_TOTALLED = ("imputed", "clamped")


class Counts:
    """The pooled counts of a job without privacy, on shares.

    Attributes:
        rows: How many rows are for training, are held out, and were dropped.
        tested: The sizes of the sets that the threshold rule applies to: the dropped rows, the two totals, the
            holdout's part of each, each change's values, the values that each leaves alone, and the training rows.
        possible: For each of those, a count that is above 0 unless no offered row could be in the set.
    """

    def __init__(self, plan: Plan, own: Inputs, shared: SharedRows | None) -> None:
        changes = counted_changes(plan)
        self._has_statistics = bool(plan.job.statistics)
        self.rows = summed(np.zeros(3, np.int64) if own.tallies is None else own.tallies, 0)
        by_part = summed(np.zeros((4, len(changes)), np.int64) if own.changes is None else own.changes, 0)
        if shared:
            self.rows = self.rows + shared.tallies
            by_part = by_part + shared.changes
        self._is_part_of = np.array([[change.kind == kind for kind in _TOTALLED] for change in changes], np.int64)
        self._is_part_of = self._is_part_of.reshape(len(changes), len(_TOTALLED))
        totals = linear(by_part, lambda ring: ring @ self._is_part_of)

        offered, offered_unchanged, training, _ = (by_part[line] for line in range(4))
        offered_totals, _, training_totals, holdout_totals = (totals[line] for line in range(4))
        values = linear(self.rows[:1], lambda ring: ring * np.array([change.width for change in changes], np.int64))
        dropped = self.rows[2:]
        self._changed = training
        self._overall = SecretTensor.cat([dropped, training_totals + holdout_totals])
        self.tested = SecretTensor.cat([self._overall, holdout_totals, training, values - training, self.rows[:1]])
        offered_holdout = offered_totals * int(bool(plan.job.data.holdout))
        one = SecretTensor([1], precision=0)
        self.possible = SecretTensor.cat([dropped, offered_totals, offered_holdout, offered, offered_unchanged, one])

    def protected(self, guard: Guard, is_small: SecretTensor) -> tuple[Outputs, SecretTensor]:
        """Give the tallies and the changes with the small counts hidden, from the flags for the sets in `tested`.

        The second result flags which of the three overall counts are small, and whether any of their parts is.
        """
        count = len(self._changed)
        is_overall_small = is_small[:3]
        is_holdout_small = is_small[3:5]
        is_few = is_small[5 : 5 + count]
        small_sides = is_few + is_small[5 + count : -1]

        small_parts = linear(small_sides, lambda ring: ring @ self._is_part_of) + is_holdout_small
        reasons_to_hide = [is_overall_small[:1], is_overall_small[1:] + small_parts, small_sides]
        flags = is_negative(SecretTensor.cat([*reasons_to_hide, is_small[3:-1].sum().reshape(1)]).neg())
        breaches = SecretTensor.cat([is_overall_small, flags[-1:]])
        codes = is_few * (HIDDEN - NEARLY_ALL) + NEARLY_ALL

        if self._has_statistics:
            # Small counts are hidden whether the limits are enforced or not, as small cells are. So is the number of
            # rows, and no total is shown.
            counts = SecretTensor.cat([self.rows[:1], self._changed])
            is_hidden = SecretTensor.cat([is_small[-1:], flags[3:-1]])
            shown = counts + is_hidden * (padded(codes, [(1, 0)]) - counts)
            return {"tallies": padded(shown[:1], [(0, len(TALLIES) - 1)]), CHANGES: shown[1:]}, breaches
        counts = SecretTensor.cat([self._overall, self._changed])
        codes = padded(codes - HIDDEN, [(3, 0)]) + HIDDEN
        shown = counts + flags[:-1] * guard.enforces * (codes - counts)
        return {"tallies": SecretTensor.cat([self.rows[:2], shown[:3]]), CHANGES: shown[3:]}, breaches
