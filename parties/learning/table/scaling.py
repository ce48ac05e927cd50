"""The pooled mean and inverse scale of each group of columns, from sums that each owner takes over its own rows.

Means are over the training rows. Standard deviations are over the holdout too, which bounds every standardised value
by the square root of the number of rows. None of this is opened to the parties.
"""

from dataclasses import dataclass

import numpy as np

from mpc_service.contract.job.design import SPAN
from mpc_service.contract.models.scaling import CONSTANT_OFFSET_SCALE, padded_size
from mpc_service.contract.plan.plan import Plan
from parties.learning.linear_algebra import PRECISION, balanced
from parties.learning.local.blocks import INVERSE_SCALE_PRECISION, VALUE_PRECISION
from parties.learning.local.summaries import scaling_summary
from parties.learning.owners import Asked, Owners
from parties.learning.table.shared_rows import SharedRows
from parties.tensor import SecretTensor, each_positive, linear

# The minimum standard deviation, in encoded units, that leaves a column enough digits, and an array in range.
_MINIMUM_COLUMN_BITS = -18
_MINIMUM_ARRAY_SCALE = 1.0
# Gradient descent is thrown by the huge values of a standardised rare level, so this is added to each level's scale.
_INDICATOR_SCALE = 0.25 * SPAN


@dataclass(frozen=True)
class Scaling:
    """The secret means and inverse standard deviations that standardise each group of columns."""

    tallies: SecretTensor
    means: SecretTensor
    inverse_scales: SecretTensor  # 0 for a constant column but an offset. A log code has 0 here and as its mean.
    too_narrow: SecretTensor  # Whether a column varies, but too little for its declared range.


def pool_scaling(plan: Plan, owners: Owners, shared: SharedRows | None, tallies: SecretTensor) -> Scaling:
    """Combine the owners' summaries into the pooled scaling, on shares."""
    groups = plan.design.groups
    if all(group.is_log_coded for group in groups):
        precisions = VALUE_PRECISION, INVERSE_SCALE_PRECISION, 0
        return Scaling(tallies, *(SecretTensor(np.zeros(len(groups)), precision=bits) for bits in precisions))
    size = padded_size(plan.layout.size)
    pooled = owners.each(Asked(scaling_summary, (6, len(groups)), PRECISION))
    if shared:
        pooled = SecretTensor.cat([pooled, shared.summary().unsqueeze(0)])
    fractions, sums, root_fractions, own_means, own_spreads, varies = (pooled[:, row] for row in range(6))

    fraction = fractions.sum(0)
    summed = sums.sum(0)
    inverse = fraction.reciprocal(is_signed=False)
    means = summed * inverse
    means = means + (summed - means * fraction) * inverse  # Makes up for the reciprocal's error.

    # The squares of these add up to the variance, times the part of `size` that is rows.
    parts = [own_spreads, root_fractions * (own_means - means)]
    filled = ((tallies[0] + tallies[1]) * (1 / size)).at(PRECISION).sqrt()
    if not plan.model.by_newton:
        parts.append(filled * np.array([[_INDICATOR_SCALE * group.is_indicator for group in groups]]))
    unit, _, coarse = balanced(SecretTensor.cat(parts).t(), _MINIMUM_COLUMN_BITS)
    inverse_scales = (unit.square().sum(1).inv_sqrt() * filled * coarse[:, 0]).at(INVERSE_SCALE_PRECISION)

    is_array = np.array([group.kind == "array" for group in groups], np.float64)
    margins = [inverse_scales, varies.sum(0) - 0.5, inverse_scales - 1 / _MINIMUM_ARRAY_SCALE]
    has_scale, does_vary, is_steep = each_positive(margins)
    too_narrow = (has_scale.neg() + 1) * does_vary + is_steep * is_array
    if plan.job.data.offset:  # Unlike an exposure, it has a stored coefficient, which follows from this scale.
        if_constant = CONSTANT_OFFSET_SCALE * np.eye(1, len(groups))[0]
        inverse_scales = inverse_scales + ((has_scale.neg() + 1) * if_constant).at(INVERSE_SCALE_PRECISION)
    is_standardised = np.array([not group.is_log_coded for group in groups], np.int64)
    figures = [means.at(VALUE_PRECISION), inverse_scales, too_narrow]
    return Scaling(tallies, *(linear(own, lambda ring: ring * is_standardised) for own in figures))
