"""Which counts of the cohort's flow can be shown, so that no two of them differ by a small number of rows.

Going back from the rows that are used, a count is kept if it differs enough both from the last that was kept and from
the rows offered, which `dropped_rows` gives away. A step that drops no row is treated as one that drops few, unless no
offered row could have been dropped by it. So whatever is shown, each hidden step may have dropped none.
"""

from typing import NamedTuple

import numpy as np

from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.aimed_counts import can_aim_incomplete_rows, can_aim_rules
from mpc_service.contract.privacy.disclosure_limits import HIDDEN
from mpc_service.contract.results.flow import flow_steps
from parties.learning.disclosure.guard import Guard
from parties.learning.local.counts import flow
from parties.learning.owners import Asked, Owners
from parties.learning.table.shared_rows import Deduplicated
from parties.tensor import SecretTensor, linear, padded


class ShownFlow(NamedTuple):
    """A flow as it may be opened."""

    counts: SecretTensor
    small_steps: SecretTensor  # How many steps breach the limit or, if it is enforced, may do so.


class Flow:
    """The pooled flow on shares. `rows` are the job's training, held-out and dropped rows.

    Attributes:
        tested: The rows that are dropped between each two counts, and then by each single step.
        possible: For each of those, a count that is above 0 unless the set is to be taken as empty.
    """

    def __init__(
        self, plan: Plan, owners: Owners, rows: SecretTensor, deduplicated: Deduplicated | None = None
    ) -> None:
        self._steps = len(flow_steps(plan)) - 1
        dropped = rows[2:]
        if plan.by_columns or plan.contributed:
            by_step = SecretTensor.cat([dropped, dropped]).reshape(2, 1)
        else:
            by_step = owners.summed(Asked(flow, (2, self._steps), 0))
        if deduplicated:  # The rules can decide whether any duplicate is left, so that step could always drop a row.
            by_step = by_step + (deduplicated.duplicates + np.array([[0], [1]])) * np.eye(self._steps, dtype=int)[-1]
        to_come = linear(padded(by_step, [(0, 0), (0, 1)]), lambda ring: ring[:, ::-1].cumsum(1)[:, ::-1])
        self._counts = to_come[0] + rows[:2].sum()
        self._pairs = np.triu_indices(self._steps + 1, 1)
        between = to_come[:, self._pairs[0]] - to_come[:, self._pairs[1]]
        self.tested = SecretTensor.cat([between[0], by_step[0]])
        # A rule may have been written to fit one person, so it could always drop a row. The exception is a job with a
        # model that drops none at all, since its `dropped_rows` says so unless a rule reads several columns.
        rules = len(plan.job.data.where)
        earlier, later = self._pairs
        by_rules = (dropped + int(not plan.job.model or can_aim_rules(plan))) * (earlier < rules).astype(np.int64)
        of_gaps = min(rules, self._steps - 1)  # The step for missing values.
        by_gaps = ((earlier <= of_gaps) & (of_gaps < later)) * int(can_aim_incomplete_rows(plan))
        self.possible = SecretTensor.cat([between[1] + by_rules + by_gaps, by_step[0]])

    def protected(self, guard: Guard, is_small: SecretTensor) -> ShownFlow:
        """Hide counts if the limits are enforced, given the flags for the sets in `tested`.

        It takes a round for each step, and so two for a job without rules.
        """
        steps = self._steps
        place = np.zeros((steps + 1, steps + 1), int)  # Of the flag for two counts, the earlier first.
        place[self._pairs] = np.arange(len(self._pairs[0]))
        is_total_small = is_small[place[0, -1:]]
        may_be_small = is_small[place.diagonal(1)].sum(0, keepdim=True)
        are_small = is_small[-steps:].sum(0, keepdim=True)

        # If the rows offered are hidden, a count need not differ from them. The sum is then 2 for a count that equals
        # them by force, which can precede no kept count anyway.
        earlier, later = (ends[self._pairs[0] > 0] for ends in self._pairs)
        is_clear_of_start = is_small[place[0, earlier]].neg() + 1 + is_total_small
        is_apart = is_small[place[earlier, later]].neg() + 1
        if_enforced = SecretTensor.cat([may_be_small - are_small, self._counts[:-1].neg() + HIDDEN])
        enforces = guard.enforces.reshape(1).expand((len(if_enforced),))
        products = SecretTensor.cat([is_apart, enforces]) * SecretTensor.cat([is_clear_of_start, if_enforced])
        can_precede = products[: len(earlier)]
        more_small = products[-steps - 1 : -steps]
        to_hidden = products[-steps:]

        is_kept = []
        is_next_kept = None  # For each later count, whether it is the nearest that is kept. At first the last one is.
        for point in range(steps - 1, 0, -1):
            moving = can_precede[np.flatnonzero(earlier == point)]
            if is_next_kept is not None:
                moving = moving * is_next_kept
            is_kept.append(moving.sum(0, keepdim=True))
            staying = moving.neg() + (1 if is_next_kept is None else is_next_kept)
            is_next_kept = SecretTensor.cat([is_kept[-1], staying])
        is_hidden = SecretTensor.cat([is_total_small, *(flag.neg() + 1 for flag in reversed(is_kept))])
        return ShownFlow(self._counts + padded(is_hidden * to_hidden, [(0, 1)]), are_small + more_small)
