"""Rows under a scaling that was not made for them."""

import numpy as np

from mpc_service.contract.job.design import SPAN
from mpc_service.contract.models.scaling import UNUSED_MEAN
from mpc_service.contract.plan.plan import Plan
from parties.learning.linear_algebra import PRECISION
from parties.learning.local.blocks import VALUE_PRECISION
from parties.tensor import SecretTensor, linear, padded

_FURTHEST = 2048  # Standard deviations. Twice as far, standardising would overflow.


def reach_of(inverse_scales: SecretTensor) -> SecretTensor:
    """Give the furthest that an encoded number may be from its mean, under each inverse scale."""
    return (inverse_scales.at(PRECISION) * (1 / _FURTHEST) + 2.0**-20).reciprocal().at(VALUE_PRECISION)


class RangeGuard:
    """Keeps new rows within the range that a stored model's scaling can standardise in fixed point."""

    def __init__(self, plan: Plan, means: SecretTensor, inverse_scales: SecretTensor, group_of: np.ndarray) -> None:
        """`group_of` has the group of each of the table's columns."""
        groups = plan.design.groups
        self._is_private = bool(plan.job.privacy)
        numbers = [place for place, group in enumerate(groups) if group.kind == "number"]
        self._numbers = np.flatnonzero(np.isin(group_of, numbers))
        self._selector = np.eye(len(groups))[numbers]
        self._counts = SecretTensor(np.zeros((1, len(numbers))), precision=0)
        if numbers:
            self._reach = reach_of(inverse_scales[numbers])

        missing_levels = []
        if not plan.model.card.job.privacy:
            missing_levels = [place for place, group in enumerate(groups) if group.kind == "missing"]
        self._missing_columns = np.flatnonzero(np.isin(group_of, missing_levels))
        if missing_levels:
            self._is_unused = means[missing_levels].abs().lt(UNUSED_MEAN).at(0).masked()
            # An interaction depends on the missing levels of both its factors, and any other group on its own twice.
            places = {groups[group].column: place for place, group in enumerate(missing_levels)}
            no_level = len(missing_levels)
            by_group = []
            for place, group in enumerate(groups):
                factors = group.factors or (place, place)
                by_group.append([places.get(groups[factor].column, no_level) for factor in factors])
            self._sides = np.array([*by_group, [no_level, no_level]])[group_of].T

    def checked(self, centred: SecretTensor) -> SecretTensor:
        """Count the numbers that are too far from their means, and impute unforeseen missing categories.

        Under privacy such numbers are clamped instead. A category that is missing where training never saw that gets
        its means, as in the exported model.
        """
        if len(self._numbers):
            values = centred[:, self._numbers]
            excess = SecretTensor.cat([(values - self._reach).unsqueeze(0), (values + self._reach).neg().unsqueeze(0)])
            if self._is_private:  # No flag may tell of such rows, so they are clamped.
                centred = centred - linear(excess.relu(), lambda ring: self._placed(ring[0] - ring[1], centred))
            else:
                self._counts = self._counts + excess.gt(0).sum(0).sum(0)
        if len(self._missing_columns):
            blank = centred[:, self._missing_columns].gt(SPAN / 2).at(0) * self._is_unused
            kept = (padded(blank.neg(), [(0, 0), (0, 1)]) + 1).masked()
            centred = centred * (kept[:, self._sides[0]] * kept[:, self._sides[1]])
        return centred

    def far(self) -> SecretTensor:
        """Flag the groups in which any row so far had a number that is too far from its mean."""
        counts = self._counts.gt(0).at(0) if len(self._numbers) else self._counts
        return (counts @ self._selector)[0]

    def _placed(self, columns: np.ndarray, like: SecretTensor) -> np.ndarray:
        """Put the numbers' columns in their places among all the table's, with zeros elsewhere."""
        wide = np.zeros(like.shape, np.int64)
        wide[:, self._numbers] = columns
        return wide
