"""Rows that no party has in the clear: linked ones, contributed ones, and those that count each person once.

What an owner would do with its own rows is done here on shares: rules, interactions, counts, means and variances.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from mpc_service.contract.job.design import SPAN
from mpc_service.contract.models.scaling import padded_size
from mpc_service.contract.plan.changes import counted_changes
from mpc_service.contract.plan.layout import PARTS, Part
from mpc_service.contract.plan.plan import Plan
from parties.learning.linear_algebra import PRECISION
from parties.learning.local.blocks import VALUE_PRECISION, chunks
from parties.learning.local.progress import Report
from parties.learning.table.census import Census
from parties.learning.table.pooled import by_length
from parties.tensor import SecretBuffer, SecretTensor, linear, padded

FLAGS = ("usable", "held")  # What each owner says of each of its slots, in a job that matches IDs.
_SQUARED_PRECISION = 20
_VARIES = 2.0**-24  # Rounding alone leaves a constant column a smaller standard deviation than this.


class RawRows(NamedTuple):
    """Linked or contributed rows as they arrive on shares. All but `values` are whole numbers."""

    values: SecretTensor  # The main inputs and the label, encoded. A missing value is 0.
    present: SecretTensor  # For each of `Design.nullable`.
    usable: SecretTensor
    held: SecretTensor  # Counts only if the plan `flags_holdout`.
    changes: SecretTensor  # For each of `counted_changes`, how many of the row's values it touched.
    members: SecretTensor | None = None  # For each of any `expression_sets`, whether the row is in it.


class Deduplicated(NamedTuple):
    """What leaving out the rows of people at several parties came to, which no owner knows."""

    before: SecretTensor  # For each party with rows, those that it has for training and for the holdout.
    after: SecretTensor  # Those of them that are left.

    @property
    def duplicates(self) -> SecretTensor:
        """The number of rows that were left out."""
        return (self.before - self.after).sum().reshape(1)


class SharedRows:
    """Holds the linked or contributed rows on shares, split into training and holdout.

    `census`, `tallies` and `changes` count them, as the fields of `Inputs` with those names do an owner's own rows.
    """

    def __init__(
        self, plan: Plan, raw: Callable[[slice], RawRows], report: Report, deduplicated: Deduplicated | None = None
    ) -> None:
        self.deduplicated = deduplicated
        self._design = design = plan.design
        self._size = padded_size(plan.layout.size)
        nullable = [*design.nullable, *range(len(design.main_effects), len(design.features))]
        # A row's flags are those of the nullable groups and the interactions, and then its weight for all the rest.
        self._flag_of = np.full(len(design.groups) + 1, len(nullable))
        self._flag_of[nullable] = np.arange(len(nullable))
        self._values = {
            part: SecretBuffer(len(plan.layout.shared_slots(part)), design.width - 1, VALUE_PRECISION) for part in PARTS
        }
        self._flags = {part: SecretBuffer(self._values[part].rows, len(nullable) + 1, 0) for part in PARTS}
        census = Census(plan)
        self.census = SecretTensor(np.zeros((2, census.width)), precision=0)
        changes = len(counted_changes(plan))
        changed = dict.fromkeys(["offered", *PARTS], SecretTensor(np.zeros((1, changes)), precision=0))
        for part in PARTS:
            slots = plan.layout.shared_slots(part)
            for index in self._chunks(part):
                rows = raw(slice(slots.start + index.start, slots.start + index.stop))
                weight = rows.usable
                if plan.layout.flags_holdout:
                    weight = weight * (rows.held if part == "holdout" else rows.held.neg() + 1)
                values, present = self._with_interactions(rows)
                weight = weight.unsqueeze(1).masked()
                if part == "training":
                    by_group = (padded(present - 1, [(0, 0), (0, 1)]) + 1)[:, self._flag_of]
                    self.census = self.census + census.of_block(values, by_group, rows.members, weight)
                if changes:
                    changed[part] = changed[part] + weight.t() @ rows.changes
                    if part == "training" or not plan.layout.flags_holdout:  # Otherwise both parts have all the rows.
                        changed["offered"] = changed["offered"] + rows.changes.sum(0, keepdim=True)
                self._values[part][index] = values * weight
                self._flags[part][index] = SecretTensor.cat([present * weight, weight], 1)
                report(f"preparing {part} rows", index.stop, len(slots))
        training, holdout = (self._flags[part][:, -1:].sum(0) for part in PARTS)
        dropped = (training + holdout).neg() + plan.layout.shared_rows
        self.tallies = SecretTensor.cat([training, holdout, dropped])
        is_undefined = np.array([change.kind == "undefined" for change in counted_changes(plan)], np.int64)
        if is_undefined.any():  # Those count in all rows, since they can be why a row is not used.
            changed["training"] = changed["training"] + (changed["offered"] - changed["training"]) * is_undefined
            changed["holdout"] = changed["holdout"] * (1 - is_undefined)
        self.changes = SecretTensor.cat([changed["offered"], changed["training"], changed["holdout"]])

    def read(self, part: Part, index: slice) -> tuple[SecretTensor, SecretTensor]:
        """Read the table's columns, and whether each group has a value. The weight's and classes' group is last."""
        flags = self._flags[part][index]
        return SecretTensor.cat([flags[:, -1:] * SPAN, self._values[part][index]], 1), flags[:, self._flag_of]

    def columns(self, part: Part, columns: list[int]) -> SecretTensor:
        """Read some of the table's columns, for all the rows. The weight, if it is wanted, comes first."""
        values = self._values[part][:, [column - 1 for column in columns if column]]
        return SecretTensor.cat([self._flags[part][:, -1:] * SPAN, values], 1) if 0 in columns else values

    def summary(self) -> SecretTensor:
        """Summarise these rows for the pooled scaling, as `scaling` has each owner do for its own."""
        counts = {part: self._flags[part][:].sum(0)[self._flag_of[:-1]] for part in PARTS}
        fractions = {part: (counts[part] * (1 / self._size)).at(PRECISION) for part in PARTS}
        sums = {part: self._sums(part, lambda values, _: values) for part in PARTS}
        fraction = fractions["training"] + fractions["holdout"]
        summed = sums["training"] + sums["holdout"]
        inverse = fraction.reciprocal()
        means = summed * inverse
        means = (means + (summed - means * fraction) * inverse).at(PRECISION)  # Makes up for the reciprocal's error.
        # A standard deviation can be anywhere from 2^-18 to 2^10. A first, approximate pass brings it near 1, where its
        # square keeps its digits.
        approximate = self._squares(means, None) + 2.0 ** (2 - 2 * _SQUARED_PRECISION)
        inverse_scale, scale = approximate.inv_sqrt().magnitude(0)
        spread = self._squares(means, inverse_scale.at(0)).sqrt() * (scale * (2 * SPAN))
        varies = spread.gt(_VARIES) * counts["training"].gt(0)
        rows = [fractions["training"], sums["training"], fraction.sqrt(), means, spread, varies]
        return SecretTensor.cat([row.at(PRECISION).unsqueeze(0) for row in rows])

    def _squares(self, means: SecretTensor, inverse_scale: SecretTensor | None) -> SecretTensor:
        """Sum the squared distances from the means, each distance over 2 SPAN and times `inverse_scale`.

        They add up to less than twice the size.
        """
        groups = self._design.column_groups
        centres = means.at(VALUE_PRECISION).masked()
        by_column = None if inverse_scale is None else inverse_scale.masked()[groups]

        def squares(values: SecretTensor, present: SecretTensor) -> SecretTensor:
            distances = values - (present.masked()[:, self._flag_of[:-1]] * centres)[:, groups]
            if by_column is not None:
                distances = distances.mul(by_column, bound=2.0**24)
            small = (distances * (0.5 / SPAN)).at(_SQUARED_PRECISION)
            return small.mul(small, bound=2 * self._size)

        return self._sums("training", squares) + self._sums("holdout", squares)

    def _sums(self, part: Part, terms: Callable[[SecretTensor, SecretTensor], SecretTensor]) -> SecretTensor:
        """Sum the terms by group and divide by the size. An array's row counts as one."""
        widths = np.array([group.width for group in self._design.groups])
        summed = SecretTensor(np.zeros(widths.sum()), precision=PRECISION)
        for index in self._chunks(part):
            block = terms(self._values[part][index, : widths.sum()], self._flags[part][index])
            summed = summed + (block.sum(0) * (1 / self._size)).at(PRECISION)
        if widths.max() == 1:
            return summed
        return linear(
            (summed * (1 / widths.repeat(widths))).at(PRECISION),
            lambda ring: np.add.reduceat(ring, np.cumsum(widths) - widths),
        )

    def _chunks(self, part: Part) -> Iterator[slice]:
        return by_length(chunks(self._values[part].rows, self._design.width))

    def _with_interactions(self, rows: RawRows) -> tuple[SecretTensor, SecretTensor]:
        """Add the interactions to the values and to the flags of presence.

        With x = origin + unit * value for each factor, an encoded product is a sum of four terms.
        """
        design = self._design
        main_effects = sum(group.width for group in design.main_effects)
        products = design.features[len(design.main_effects) :]
        if not products:
            return rows.values, rows.present
        factors = np.array([group.factors for group in products]).T
        left, right = (rows.values[:, side] for side in design.factor_columns)
        scales = np.array([(group.origin, group.unit) for group in design.features])
        (left_origin, left_unit), (right_origin, right_unit) = (scales[side].T for side in factors)
        origin, unit = scales[len(design.main_effects) :].T
        encoded = (
            (left * right * (left_unit * right_unit / unit)).at(VALUE_PRECISION)
            + (left * (left_unit * right_origin / unit)).at(VALUE_PRECISION)
            + (right * (left_origin * right_unit / unit)).at(VALUE_PRECISION)
            + (left_origin * right_origin - origin) / unit
        )
        flags = SecretTensor.cat([rows.present, SecretTensor(np.ones((len(left), 1)), precision=0)], 1).masked()
        sides = np.minimum(self._flag_of[factors], len(design.nullable))
        present = flags[:, sides[0]] * flags[:, sides[1]]
        values = SecretTensor.cat([rows.values[:, :main_effects], encoded * present, rows.values[:, main_effects:]], 1)
        return values, SecretTensor.cat([rows.present, present], 1)
