"""Counts the rows in each set of `contract.privacy.row_sets`, for rows that no party has in the clear.

A census has two lines: the counts over all rows that were offered, and over those that the job trains on.
`data.census` takes the same census of an owner's own rows.
"""

import numpy as np

from mpc_service.contract.job.design import SPAN, Design
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.row_sets import Factor, encoded_ends, terms_of
from parties.tensor import SecretTensor


class Census:
    """Counts, on shares, the rows in each of the sets that the threshold rule applies to."""

    def __init__(self, plan: Plan) -> None:
        self._design = plan.design
        terms = terms_of(plan)
        self._terms = [term for term in terms if term.factors[0].kind != "expression"]
        self._factors = [term.factors[0] for term in self._terms if len(term.factors) == 1]
        self.width = sum(len(term.ruled_out) for term in terms)

    def of_block(
        self, values: SecretTensor, present: SecretTensor, members: SecretTensor | None, used: SecretTensor
    ) -> SecretTensor:
        """Count one block's rows in each set: all of them, and those that are `used`.

        `values` is the encoded table, and `present` has a flag for each group. `members` has one for each set of the
        job's expressions, if there are any.
        """
        counts = self._of_table(values, present, used) if self._terms else SecretTensor(np.zeros((2, 0)), precision=0)
        if members is None:
            return counts
        return SecretTensor.cat([counts, SecretTensor.cat([members.sum(0, keepdim=True), used.t() @ members])], 1)

    def _of_table(self, values: SecretTensor, present: SecretTensor, used: SecretTensor) -> SecretTensor:
        members = self._members(values, present)
        main = SecretTensor.cat(members, 1).masked()
        starts = np.cumsum([0, *(own.size(1) for own in members)])
        counts = [SecretTensor.cat([main.sum(0, keepdim=True), used.t() @ main])]
        for term in self._terms[len(self._factors) :]:
            left, right = (
                main[:, starts[self._factors.index(factor)] + np.arange(factor.crossed)] for factor in term.factors
            )
            counts.append((SecretTensor.cat([left, left * used], 1).t() @ right).reshape(2, -1))
        return SecretTensor.cat(counts, 1)

    def _members(self, values: SecretTensor, present: SecretTensor) -> list[SecretTensor]:
        """Flag, for each factor, whether each row is in each of its sets."""
        numbers = [factor for factor in self._factors if factor.kind == "number"]
        off_ends = iter(_off_ends(self._design, numbers, values, present))
        places = [place for factor in self._factors if factor.kind != "number" for place in factor.places]
        indicators = (values[:, places] * (1 / SPAN)).at(0) if places else values
        members = []
        start = 0
        for factor in self._factors:
            if factor.kind == "number":
                members.append(next(off_ends))
                continue
            sets = indicators[:, start : start + len(factor.places)]
            start += len(factor.places)
            if factor.kind == "events":
                events = sets[:, :1] * sets[:, 1:]
                sets = SecretTensor.cat([events, events.neg() + 1], 1)
            elif factor.kind == "levels":
                sets = SecretTensor.cat([sets.sum(1, keepdim=True).neg() + 1, sets], 1)
            members.append(sets)
        return members


def _off_ends(design: Design, numbers: list[Factor], values: SecretTensor, present: SecretTensor) -> list[SecretTensor]:
    """Flag, for each number, whether each row is above the bottom of its range, and whether it is below the top."""
    if not numbers:
        return []
    lows, highs = np.array([encoded_ends(design.groups[factor.group], factor.ends) for factor in numbers]).T
    own = values[:, [factor.places[0] for factor in numbers]]
    is_off = SecretTensor.cat([own - lows, own.neg() + highs], 1).gt(0).at(0)
    # A missing value is encoded as 0, so it is known where it would be counted.
    is_missing = present[:, [factor.group for factor in numbers] * 2].neg() + 1
    is_off = is_off - is_missing * np.concatenate([lows < 0, highs > 0])
    return [is_off[:, place :: len(numbers)] for place in range(len(numbers))]
