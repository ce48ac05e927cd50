"""Whether the sum of a product of two numbers gives one row away, as a correlation or an interaction's mean can.

If one row alone has another age than the rest, the sums of income and of age times income give that row's income. So no
row may have a high leverage in a regression on either number alone. That leverage is 1/n + d^2 / (the sum of all d^2),
where d is a row's distance from the mean, so it is enough to look at each owner's lowest and highest value.
"""

from mpc_service.contract.plan.outputs import EXACT_PRECISION
from mpc_service.contract.privacy.disclosure_limits import MAX_LEVERAGE
from mpc_service.contract.stats.tables import Tabulation
from parties.learning.disclosure.guard import Guard, is_negative
from parties.learning.local import measures
from parties.learning.local.either import Block, Terms
from parties.learning.local.measured import EXTREME_PRECISION, FAR, extremes, signed_places
from parties.learning.owners import Asked
from parties.learning.table.moments import Moments, centred_moments
from parties.learning.table.sums import Sums
from parties.tensor import SecretTensor

_ROUNDING = 2.0**-28  # A number that varies by less cannot be told from one that differs in a single row.


def check_interactions(guard: Guard, sums: Sums) -> None:
    """Apply the leverage limit to the interactions of a model that is no regression.

    The job ends if the limit is enforced and fails.
    """
    flags = [isolates_a_row(sums, table, centred_moments(sums, table))[0] for table in sums.tables.values()]
    guard.withhold_if({"leverage": SecretTensor.cat(flags)})


def isolates_a_row(sums: Sums, table: Tabulation, moments: Moments) -> SecretTensor:
    """Flag each line of a correlation's table in which a row has too high a leverage, or a number is constant."""
    bounds = _bounds(moments).masked()

    def outside(block: Block) -> Terms:
        lines = measures.line_of(table, block).at(0)
        margins = signed_places(table, block) - lines.matmul(bounds, bound=FAR)
        return Terms(lines, margins.ge(0).at(0).sum(1, keepdim=True))

    highest = sums.owners.each(Asked(extremes, (table.lines, 4), EXTREME_PRECISION, (sums.name_of(table),)))
    own_outside = (highest - bounds).ge(0).at(0).sum(0).sum(1, keepdim=True)
    return is_negative(sums.with_shared(own_outside, "training", outside, 0).neg())


def _bounds(moments: Moments) -> SecretTensor:
    """Find, for each line, the values at which the leverage reaches its limit, laid out as by `signed_places`."""
    spare_leverage = moments.rows.at(EXACT_PRECISION).reciprocal(is_signed=False).neg() + MAX_LEVERAGE
    distances = moments.roots * spare_leverage.sqrt() - _ROUNDING
    return SecretTensor.cat([moments.means + distances, distances - moments.means], 1).at(EXTREME_PRECISION)
