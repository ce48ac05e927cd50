"""The test of proportional hazards, as R's survival::cox.zph makes it by default.

It is the score test for adding each input times a function of time to the fitted model. That function is Kaplan and
Meier's curve just before the time, over all strata and without weights. Only each test's statistic is opened.
"""

import dataclasses
from typing import NamedTuple

from mpc_service.contract.errors import required
from mpc_service.contract.models.proportional_hazards import TRENDS, TRENDS_RESOLVED
from parties.learning.glm.covariance import covariance_along
from parties.learning.glm.inference import Inference
from parties.learning.glm.likelihood import Problem
from parties.learning.glm.risk_sets import RiskSets
from parties.learning.glm.wald import chi_square_roots
from parties.learning.linear_algebra import PRECISION
from parties.learning.table.pooled import Outputs, by_rows
from parties.learning.table.survival import SurvivalTimes
from parties.tensor import SecretTensor

_LEAST_VARIANCE_BITS = -32  # Of the curve at the events. A smaller variance may be rounding, and counts as none.
_LEAST_INFORMATION = 2.0**-8  # The root of an input's information on a trend, for each event. Less may be rounding.


class Trend(NamedTuple):
    """The score and the information of the whitened inputs times a function g of time, over the size."""

    score: SecretTensor
    cross_information: SecretTensor  # Between the inputs and the inputs times g.
    information: SecretTensor
    has_overflowed: SecretTensor


def time_scale(problem: Problem, times: SurvivalTimes, risk_sets: RiskSets) -> SecretTensor:
    """Give each event the curve before its time, standardised over the events. Other rows get 0.

    The test depends on neither the centre nor the scale, which only keep its digits.
    """
    rows = problem.rows
    survival = required(rows.plan.design.survival)
    if survival.strata:
        pooled = dataclasses.replace(survival, strata=[], columns=survival.columns[: survival.first_level])
        risk_sets = RiskSets(SurvivalTimes(pooled, rows.label[:, : survival.first_level]), rows.is_row, None, False)
    curve = risk_sets.survival_before(rows.is_row)
    events = times.events.masked()
    inverse_share = (events.sum().at(PRECISION) * (1 / rows.size)).at(PRECISION).reciprocal(is_signed=False)

    def mean(values: SecretTensor) -> SecretTensor:
        return ((values.sum() * (1 / rows.size)).at(PRECISION) * inverse_share).at(PRECISION)

    centred = ((curve - mean(curve * events)) * events).at(PRECISION)
    (squares,) = by_rows(lambda block: [block.square()], [centred], cost=4)
    inverse_deviation = mean(squares).inv_sqrt(_LEAST_VARIANCE_BITS).at(PRECISION)
    return by_rows(lambda block: [(block * inverse_deviation).at(PRECISION)], [centred], cost=4)[0]


def trend_tests(problem: Problem, inference: Inference, trend: Trend, blocks: list[list[int]]) -> Outputs:
    """Test the trends of each block of columns, allowing for the coefficients' having been estimated."""
    expansion = inference.expansion
    projection = inference.solved(trend.cross_information)
    # The efficient score corrects for the distance from the last pass to the optimum.
    score = trend.score - projection.t() @ expansion.gradient
    # This form of the Schur complement has the projection's error only squared.
    excess = expansion.grams[0] @ projection - trend.cross_information
    information = trend.information - trend.cross_information @ projection + projection.t() @ excess

    # A standardised column is this combination of the whitened ones.
    directions = ((problem.curvature @ problem.factor) * problem.kept.unsqueeze(1)).at(PRECISION)
    covariance = covariance_along(directions, information.at(PRECISION), SecretTensor(1))
    least_unit = (expansion.mean_weight.at(PRECISION).sqrt() * _LEAST_INFORMATION).at(PRECISION)
    roots, is_resolved = chi_square_roots((directions @ score)[:, 0], covariance, problem.kept, blocks, least_unit)
    is_sound = trend.has_overflowed.neg() + 1
    return {TRENDS: roots * is_sound, TRENDS_RESOLVED: is_resolved * is_sound}
