"""The limit on row weights, by which a fit to many rows could describe only a few."""

import math

from mpc_service.contract.privacy.disclosure_limits import MAX_LEVERAGE, ROWS_PER_PARAMETER
from parties.learning.disclosure.guard import Guard
from parties.learning.disclosure.leverage import count_parameters
from parties.learning.linear_algebra import PRECISION
from parties.learning.table.pooled import by_rows
from parties.learning.table.row_weights import RowWeights
from parties.tensor import SecretTensor

_ROUNDING = 2.0**-38  # A weight that is this near to an end of its range is at that end.


def check_weights(guard: Guard, weights: RowWeights, rows: SecretTensor) -> None:
    """Apply the limits on cells, rows, parameters and leverage again under the weights. `rows` counts the rows."""
    plan = guard.plan
    size = weights.standardised.size
    columns = 1 + plan.design.inputs
    factor, kept, failed = weights.whitening
    scaled_factor = (factor * (1 / math.sqrt(size))).at(PRECISION)
    column = plan.job.data.weight_column
    low, high = column.range if column else (0, 1)

    def of_rows(standardised: SecretTensor, weight: SecretTensor, given: SecretTensor) -> list[SecretTensor]:
        white = standardised[:, :columns] @ scaled_factor
        leverage = ((white * weight) * white).sum(1, keepdim=True)
        margins = [leverage - MAX_LEVERAGE, given - (max(low, 0) / high + _ROUNDING), given - (1 - _ROUNDING)]
        return [SecretTensor.cat(margins, 1).gt(0).at(0)]

    (flags,) = by_rows(of_rows, [weights.standardised.formed, weights.values, weights.given], cost=columns + 4)
    isolated, above_bottom, at_top = (flags[:, place].sum() for place in range(3))

    effective = weights.effective_part().at(PRECISION) * rows
    parameters = count_parameters(plan, kept.at(0).sum())
    is_small = guard.is_below(SecretTensor.cat([above_bottom.reshape(1), (rows - at_top).reshape(1)]))
    least_rows = SecretTensor.cat([guard.least_count.reshape(1), parameters.reshape(1) * ROWS_PER_PARAMETER])
    breaches = is_small.sum() + (effective - least_rows).lt(0).at(0).sum() + isolated + failed.at(0)
    # Weights without digits make these tests meaningless, and the job then ends in an error of its own.
    guard.withhold_if({"weights": (breaches * (weights.is_too_narrow.neg() + 1)).gt(0).at(0).reshape(1)})
