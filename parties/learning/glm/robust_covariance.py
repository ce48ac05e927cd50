"""Robust and cluster-robust (sandwich) covariance.

The middle of the sandwich, its meat, is the sum over groups of the outer product of each group's summed scores.
Without groups, each row is one.

Only an owner knows its groups. It has its rows' scores sorted by group, and then has their running sums at the groups'
ends moved to the front, where the differences are the groups' sums. The other nodes learn nothing of either order.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.models.scaling import padded_size
from mpc_service.contract.plan.plan import Plan
from parties.learning.linear_algebra import PRECISION, balanced
from parties.learning.local import groups as own_groups
from parties.learning.local.blocks import chunks, column_blocks
from parties.learning.owners import Asked, Owners
from parties.learning.table.pooled import by_length, by_rows
from parties.tensor import Join, RowStore, SecretBuffer, SecretTensor, linear

_RESIDUAL_PRECISION = 20
_SUM_PRECISION = 30


class Scores(NamedTuple):
    """The rows' scores: each of a row's residuals times each of its whitened inputs, or else the residuals alone."""

    residuals: SecretTensor
    inputs: RowStore | SecretTensor | None


class Meat(NamedTuple):
    """The middle of the sandwich covariance, which is `matrix` times 4 size `scale`^2, with the number of `groups`."""

    matrix: SecretTensor
    scale: SecretTensor
    groups: SecretTensor

    def standard_errors(self, directions: SecretTensor) -> SecretTensor:
        """Give the root of the quadratic form along each direction, over 2 sqrt(size).

        These are the standard errors if the directions have been multiplied by the inverse Hessian.
        """
        units, lengths, _ = balanced(directions)
        return ((units @ self.matrix) * units).sum(1).sqrt() * self.scale * lengths[:, 0]


@dataclass(frozen=True)
class Clusters:
    """The grouping of the training rows."""

    plan: Plan
    owners: Owners
    join: Join | None

    def meat(self, scores: Scores, is_row: SecretTensor) -> Meat:
        """Sum the rows' scores by group, and add up the outer products of those sums."""
        size = padded_size(self.plan.layout.size)
        residuals, scale = _normalised(scores.residuals, size)
        inputs = is_row if scores.inputs is None else scores.inputs
        width = residuals.size(1) * (inputs.width if isinstance(inputs, RowStore) else inputs.size(1))
        shrink = 2.0 ** -(1 + size.bit_length() // 2)

        def of_rows(residuals: SecretTensor, inputs: SecretTensor) -> list[SecretTensor]:
            return [residuals.unsqueeze(2).mul(inputs.unsqueeze(1), bound=size).reshape(len(residuals), -1)]

        (products,) = by_rows(of_rows, [residuals, inputs], cost=width)
        matrix = SecretTensor(0, precision=PRECISION)
        groups = SecretTensor(0, precision=0)
        if self.plan.job.data.group:
            for sums in self._sums(SecretTensor.cat([products, is_row], 1), shrink):
                for index in by_length(chunks(sums.rows, width)):
                    matrix = matrix + _outer_products(sums[index, :-1], size)
                    groups = groups + sums[index, -1].gt(shrink / 2).sum().at(0)
        else:
            for index in by_length(chunks(len(products), width)):
                matrix = matrix + _outer_products(products[index] * shrink, size)
        return Meat(matrix.at(PRECISION), (scale * (1 / (shrink * math.sqrt(size)))).at(PRECISION), groups)

    def _sums(self, scores: SecretTensor, shrink: float) -> Iterator[SecretBuffer]:
        """Yield, for each owner of groups, a row of summed scores for each group and then rows of zeros."""
        plan = self.plan
        slots = plan.layout.own_slots("training")
        # Under a vertical split, one owner has the column of groups.
        for owner in [plan.owner(required(plan.job.data.group))] if self.join else plan.sources:
            place = plan.parties.index(owner)
            count = plan.rows[owner]
            rows = slice(None) if self.join else slice(sum(slots[:place]), sum(slots[: place + 1]))
            by_group = self.owners.permutation(owner, own_groups.order_by_group)
            ends_first = self.owners.permutation(owner, own_groups.ends_first)
            is_group = self.owners.rows_of(owner, Asked(own_groups.has_group, (1,), 0))
            sums = SecretBuffer(count, scores.size(1), _SUM_PRECISION)
            for block in column_blocks(count, sums.width):
                own = self.join.scattered(place, scores[rows, block]) if self.join else scores[rows, block]
                running = ends_first(linear(by_group(own), lambda ring: ring.cumsum(0)))
                sums[:, block] = (
                    linear(running, lambda ring: np.diff(ring, axis=0, prepend=0)).mul(is_group, bound=1) * shrink
                )
            yield sums


def _outer_products(scores: SecretTensor, size: int) -> SecretTensor:
    rounded = scores.at(_SUM_PRECISION)
    return rounded.t().matmul(rounded, bound=size)


def _normalised(residuals: SecretTensor, size: int) -> tuple[SecretTensor, SecretTensor]:
    """Scale residuals by a power of two, so that their squares add up to at most the size. Give half its inverse too.

    Their magnitudes come first, since the square of a large one would overflow.
    """
    root = 2.0 ** (size.bit_length() // 2)
    (magnitudes,) = by_rows(lambda block: [(block.at(PRECISION).abs() * (1 / root)).at(PRECISION)], [residuals], cost=4)
    rough_scale, rough_inverse = magnitudes.sum().magnitude(-20)

    def squared(block: SecretTensor) -> list[SecretTensor]:
        return [(block.at(PRECISION) * rough_inverse * (0.5 / root)).at(PRECISION).square()]

    (squares,) = by_rows(squared, [residuals], cost=4)
    scale, inverse_scale = (squares.sum() * (4 * root**2 / size)).sqrt().magnitude(-20)
    factor = (rough_inverse * inverse_scale * 0.5).at(PRECISION)
    (unit,) = by_rows(lambda block: [(block.at(PRECISION) * factor).at(_RESIDUAL_PRECISION)], [residuals], cost=4)
    return unit, rough_scale * scale
