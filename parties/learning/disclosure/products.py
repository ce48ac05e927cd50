"""Whether the sum of a product of two numbers gives one row away, as a correlation or an interaction's mean can.

If one row alone has another age than the rest, the sums of income and of age times income give that row's income. So no
row may have a high leverage in a regression on either number alone. That leverage is 1/n + d^2 / (the sum of all d^2),
where d is a row's distance from the mean, so it is enough to look at each owner's lowest and highest value.
"""

import numpy as np

from mpc_service.contract.job.statistic_settings import StatisticSettings
from mpc_service.contract.plan.outputs import EXACT_PRECISION
from mpc_service.contract.privacy.disclosure_limits import MAX_LEVERAGE, numeric_interactions
from mpc_service.contract.stats.kinds import Correlation
from mpc_service.contract.stats.tables import Tabulation
from mpc_service.contract.stats.tabulation import variable_of
from parties.engine.ring import Array
from parties.learning.disclosure.guard import Guard, is_negative
from parties.learning.local import measures
from parties.learning.local.either import Block, Either, Terms, cat
from parties.learning.local.sums import clear_blocks
from parties.learning.table.moments import Moments, centred_moments
from parties.learning.table.sums import Sums
from parties.tensor import SecretTensor, share_one_per_party

_PRECISION = 30
_FAR = 2.0**11  # Beyond every bound on a value, whose range is from -1 to 1.
_ROUNDING = 2.0**-28  # A number that varies by less cannot be told from one that differs in a single row.


def check_interactions(guard: Guard, sums: Sums) -> None:
    """Apply the leverage limit to the interactions of a model that is no regression.

    The job ends if the limit is enforced and fails.
    """
    flags = []
    for pair in numeric_interactions(guard.plan).values():
        variables = [variable_of(guard.plan, column) for column in pair]
        statistic = StatisticSettings(kind=Correlation.name, column=pair)
        table = Tabulation(statistic, Correlation(), variables, by=None, is_exact=True)
        flags.append(isolates_a_row(sums, table, centred_moments(sums, table))[0])
    guard.withhold_if({"leverage": SecretTensor.cat(flags)})


def isolates_a_row(sums: Sums, table: Tabulation, moments: Moments) -> SecretTensor:
    """Flag each line of a correlation's table in which a row has too high a leverage, or a number is constant."""
    bounds = _bounds(moments).masked()

    def outside(block: Block) -> Terms:
        lines = measures.line_of(table, block).at(0)
        margins = _signed_places(table, block) - lines.matmul(bounds, bound=_FAR)
        return Terms(lines, margins.ge(0).at(0).sum(1, keepdim=True))

    extremes = share_one_per_party(_own_extremes(sums, table), _PRECISION)
    own_outside = (extremes - bounds).ge(0).at(0).sum(0).sum(1, keepdim=True)
    return is_negative(sums.with_shared(own_outside, "training", outside, 0).neg())


def _bounds(moments: Moments) -> SecretTensor:
    """Find, for each line, the values at which the leverage reaches its limit, laid out as by `_signed_places`."""
    spare_leverage = moments.rows.at(EXACT_PRECISION).reciprocal(is_signed=False).neg() + MAX_LEVERAGE
    distances = moments.roots * spare_leverage.sqrt() - _ROUNDING
    return SecretTensor.cat([moments.means + distances, distances - moments.means], 1).at(_PRECISION)


def _signed_places(table: Tabulation, block: Block) -> Either:
    """Give both numbers and then their negatives, so that the highest of each of the four is an extreme."""
    places = cat([measures.place(variable, block, _PRECISION, from_zero=False) for variable in table.variables])
    return cat([places, places.neg()])


def _own_extremes(sums: Sums, table: Tabulation) -> Array:
    """Find the highest of each of `_signed_places` among this owner's rows, by line and in the clear."""
    extremes = np.full((table.lines, 4), -_FAR)
    for block, _ in clear_blocks(sums.plan, sums.own, "training", table.lines):
        rows, lines = np.nonzero(measures.line_of(table, block))
        np.maximum.at(extremes, lines, _signed_places(table, block)[rows])
    return extremes
