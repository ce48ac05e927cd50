"""The counts of dropped rows and changed values that a result reports, and what the limits hide of them."""

import numpy as np

from mpc_service.contract import limits
from mpc_service.contract.models.cards import TALLIES
from mpc_service.contract.plan.changes import counted_changes
from mpc_service.contract.plan.outputs import CHANGES
from mpc_service.contract.privacy.aimed_counts import can_aim_incomplete_rows, can_aim_rules
from mpc_service.contract.privacy.disclosure_limits import CHANGE_BANDS, HIDDEN
from mpc_service.contract.results.flow import FLOW
from parties.learning.disclosure.flow import Flow
from parties.learning.disclosure.guard import Guard
from parties.learning.local import counts as own_counts
from parties.learning.owners import Asked, Owners
from parties.learning.table.pooled import Outputs
from parties.learning.table.shared_rows import SharedRows
from parties.tensor import SecretTensor, linear, padded

_FIELDS = ("dropped_rows", "imputed_cells", "clamped_cells", "changes", "flow")  # The terms of the limit `counts`.
_TOTALLED = ("imputed", "clamped")
_PERCENT_BITS = 15  # A hundred times a count of cells is compared in units of 2 to this, which the engine can hold.


class Counts:
    """The pooled counts of a job without privacy, on shares.

    Attributes:
        rows: How many rows are for training, are held out, and were dropped.
        tested: The sizes of the sets that the threshold rule applies to: the training rows, the dropped rows, all
            imputed and all clamped values, and each change's values in the training rows and then in the holdout.
            Those of the flow come last.
        possible: For each of those, a count that is above 0 unless no offered row could be in the set.
    """

    def __init__(self, guard: Guard, owners: Owners, shared: SharedRows | None) -> None:
        plan = guard.plan
        changes = counted_changes(plan)
        self._has_statistics = bool(plan.job.statistics)
        self.rows = owners.summed(Asked(own_counts.tallies, (3,), 0))
        by_part = owners.summed(Asked(own_counts.changes, (3, len(changes)), 0))
        if shared:
            self.rows = self.rows + shared.tallies
            by_part = by_part + shared.changes
        is_part_of = np.array([[change.kind == kind for kind in _TOTALLED] for change in changes], np.int64)
        totals = linear(by_part, lambda ring: ring @ is_part_of.reshape(len(changes), len(_TOTALLED)))
        widths = np.array([change.width for change in changes], np.int64)

        dropped = self.rows[2:]
        self._overall = SecretTensor.cat([dropped, totals[1] + totals[2]])
        self._changed = by_part[1:].reshape(-1)
        self._values = linear(self.rows[:2], lambda ring: np.outer(ring, widths).ravel())
        self._flow = Flow(plan, owners, self.rows, shared.deduplicated if shared else None)
        self.tested = SecretTensor.cat([self.rows[:1], self._overall, self._changed, self._flow.tested])
        offered = by_part[0]
        one = SecretTensor([1], precision=0)
        held_out = offered * int(bool(plan.job.data.holdout))
        is_aimed = can_aim_rules(plan) or can_aim_incomplete_rows(plan)
        droppable = dropped + guard.enforces.reshape(1) if is_aimed else dropped
        self.possible = SecretTensor.cat([one, droppable, totals[0], offered, held_out, self._flow.possible])

    def protected(self, guard: Guard, is_small: SecretTensor) -> tuple[Outputs, SecretTensor]:
        """Give the tallies, the changes and the flow as far as they may be shown, from the flags for `tested`.

        The second result has the flags of the limit `counts`.
        """
        is_overall_small = is_small[1:4]
        is_few = is_small[4 : 4 + len(self._changed)]
        flow, small_steps = self._flow.protected(guard, is_small[4 + len(self._changed) :])
        margins = [self._changed * 100 - self._values * percent for percent in CHANGE_BANDS]
        neither_none_nor_few = self._changed - 1 - is_few * limits.LARGE_ROWS
        tests = SecretTensor.cat([*margins, neither_none_nor_few, is_few.sum().reshape(1) - 1, small_steps - 1])
        passed = (tests * 2.0**-_PERCENT_BITS).at(_PERCENT_BITS).ge(0).at(0)
        by_test = passed[:-2].reshape(len(CHANGE_BANDS) + 1, len(is_few))
        band_codes = by_test[:-1].sum(0).neg() + (HIDDEN - 1)
        is_large = by_test[-1]
        by_field = SecretTensor.cat([is_overall_small, passed[-2:]])
        breaches = by_field[np.array([_FIELDS.index(field) for field in guard.checks.get("counts", [])], int)]

        # What enforcing the limits adds to each count, to make it HIDDEN or its band's code.
        counts = SecretTensor.cat([self._overall, self._changed, self._changed])
        codes = padded(band_codes - HIDDEN, [(3 + len(is_few), 0)]) + HIDDEN
        moves = SecretTensor.cat([is_overall_small, is_few, is_large]) * (codes - counts)
        to_hidden = moves[3 : 3 + len(is_few)]
        to_band = moves[3 + len(is_few) :]
        if self._has_statistics:
            # Small counts are hidden whether the limits are enforced or not, as small cells are. So is a small number
            # of rows, and no total is shown.
            flow = flow * (is_small[:1].neg() + 1)
            tallies = padded(flow[-1:], [(0, len(TALLIES) - 1)])
            changed = self._changed + to_hidden + to_band * guard.enforces
        else:
            enforced = SecretTensor.cat([moves[:3], to_hidden + to_band]) * guard.enforces
            tallies = SecretTensor.cat([self.rows[:2], self._overall + enforced[:3]])
            changed = self._changed + enforced[3:]
        return {"tallies": tallies, FLOW: flow, CHANGES: changed.reshape(2, len(is_few) // 2)}, breaches
