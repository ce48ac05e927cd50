"""Finds the coefficients that have no true standard error, and tells the causes of a failed fit apart.

A coefficient is unresolved if the curvature along it is lost in rounding, or if it still moves as far as it did a pass
before. That has two causes, which the table alone tells apart. If the typical values of its column are tiny beside the
column's standard deviation, an outlier has taken their digits. Otherwise the column separates the outcomes.

A coefficient is unresolved too if the rounding of the other rows could move it far. That rounding adds to its gradient,
and can hold a separated coefficient at rest. For a level of m rows whose curvature per row is w, the move is about
e / (w sqrt(m)), where e is the rounding of a cell times a typical residual. The standard error s is 1 / sqrt(m w), so
the move is also e s / sqrt(w), which serves for any column. Since m is at least 1, it is never above e / w.
A coefficient is faint if that bound is far, and it is held by rounding if both measures of its move are.
"""

import math

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.job.design import SPAN
from mpc_service.contract.models.scaling import INVERSE_UNIT, intercept_divisor
from parties.learning.glm.inference import Inference
from parties.learning.glm.likelihood import Likelihood
from parties.learning.glm.newton import CONTRACTION, Newton, Trial
from parties.learning.learner import Fitting
from parties.learning.linear_algebra import PRECISION
from parties.learning.local.summaries import typical_spreads
from parties.learning.owners import Asked
from parties.learning.table.pooled import Outputs
from parties.tensor import SecretTensor, each_positive, padded

# A curvature must be this many times the least ridge, and this many times the ridge against the rows' rounding.
_OVER_LEAST_RIDGE = 64
_OVER_NOISE_RIDGE = 32
# A move is far if it is above 1 when e is taken as this many rounding units. Its standard deviation is then about
# 0.014. A model-based standard error changes by half that. A sandwich error changes by all of it, and has twice the
# margin.
_ROUNDING_MARGIN = 32
_LARGEST_FINAL_MOVE = 0.1  # Of the sum of the rows' squared moves. Under separation a row moves by about 1 a pass.
_OUTLYING_SPREAD = 2.0**-4  # A column has outliers if its typical values span less than this of its deviation.
_LARGEST_PREDICTOR = 2.0**21


class Diagnosis:
    """Judges the last pass of Newton's method."""

    def __init__(
        self, newton: Newton, likelihood: Likelihood, trial: Trial, inference: Inference, fitting: Fitting
    ) -> None:
        self._newton = newton
        self._likelihood = likelihood
        self._trial = trial
        self._inference = inference
        self._fitting = fitting
        self._inputs = len(fitting.plan.design.features)

    def flags(self, own_failures: SecretTensor | int) -> Outputs:
        """Flag the separated coefficients, and the faults: an outlier, separation without a fit, or no convergence.

        `own_failures` counts the likelihood's own reasons why the fit has failed.
        """
        coefficients = self._inference.coefficients
        bound = _LARGEST_PREDICTOR / math.sqrt(self._likelihood.size * len(coefficients))
        failures = SecretTensor.cat([coefficients, coefficients.neg()]).gt(bound).sum() + own_failures
        if self._likelihood.understates_steps:
            gradient = self._inference.expansion.gradient
            failures = failures + self._newton.is_far(coefficients, gradient, self._inference.curvature)
        if not self._trial.is_deep:  # Only an exact inverse and a converging step stop so early.
            return {
                "fault:outlier": SecretTensor(np.zeros(self._inputs), precision=0),
                "fault:separation": SecretTensor(0, precision=0),
                "fault:newton": failures.gt(0),
                "separated": SecretTensor(np.zeros(self._inference.variances.shape), precision=0),
            }

        spreads, deviations = self._spreads_and_deviations()
        outlying_owners = (spreads - deviations * _OUTLYING_SPREAD).lt(0).at(0).sum(0)
        is_unresolved = self._unresolved(spreads, deviations)
        has_failed = (failures + self._trial.verdicts.failures).gt(0).at(0)
        # A job that sets too few iterations fails whatever its columns hold.
        is_suspect = is_unresolved.sum(0)[1 : 1 + self._inputs] + has_failed * int(self._fitting.plan.model.stops_early)
        is_outlying, is_separating = each_positive([is_suspect * outlying_owners, is_unresolved.sum() * has_failed])
        return {
            "fault:outlier": is_outlying,
            "fault:separation": is_separating,
            "fault:newton": has_failed,
            "separated": is_unresolved,
        }

    def _unresolved(self, spreads: SecretTensor, deviations: SecretTensor) -> SecretTensor:
        """Flag each coefficient that is flat, still moving or held by rounding, by linear predictor and direction."""
        trial = self._trial
        likelihood = self._likelihood
        variances = self._inference.variances
        directions = self._inference.directions.rows
        norms = directions.square().sum(1)
        steps = [self._newton.by_predictor(step) for step in (trial.step, trial.previous_step)]
        squared_moves = (directions @ SecretTensor.cat(steps, 1)).t().clamp(-64, 64).square()
        now = squared_moves[: len(variances)]
        before = squared_moves[len(variances) :]
        noise = (self._inference.curvature.noise * int(_OVER_NOISE_RIDGE * INVERSE_UNIT)).at(PRECISION)
        resolution = noise + _OVER_LEAST_RIDGE * INVERSE_UNIT * likelihood.least_ridge
        residual = likelihood.mean_squared_residual(trial.expansion).at(PRECISION).sqrt()
        margin = _ROUNDING_MARGIN * (2 if self._fitting.plan.model.card.has_sandwich_errors else 1)
        rounding = (residual * (margin * 2.0**-likelihood.white.precision * INVERSE_UNIT)).at(PRECISION)
        is_flat, is_faint, is_moving, is_steady = each_positive(
            [
                variances * resolution - norms,
                variances * (rounding * self._inference.inverse_scale).at(PRECISION) - norms,
                now - norms * (_LARGEST_FINAL_MOVE / likelihood.size),
                now * CONTRACTION - before,
            ]
        )
        # The steps of a fit that is still far from its optimum say nothing of whether that is finite.
        is_drifting = (is_moving + is_steady - trial.verdicts.is_short - trial.verdicts.failures).gt(1)
        is_moved_far = self._moved_far(rounding * norms.inv_sqrt(), spreads, deviations)
        is_held_by_rounding = (is_faint + is_moved_far - trial.verdicts.failures).gt(1)
        return (is_flat + is_drifting + is_held_by_rounding).gt(0).at(0)

    def _moved_far(self, rounding: SecretTensor, spreads: SecretTensor, deviations: SecretTensor) -> SecretTensor:
        """Test e s / sqrt(w) for each coefficient. `rounding` is e times INVERSE_UNIT, over each direction's length.

        A slope's move is taken over half the spread of its column, which for a level is the step from 0 to 1, and must
        be far at every owner. The intercept's can also be far because zero is far from the data, so it counts only
        along with a slope's. The gap between two thresholds multiplies no rounded cell.
        """
        directions = self._inference.directions
        errors = self._inference.standard_errors.at(PRECISION)
        moves_per_error = (errors * (rounding * (1 / math.sqrt(self._likelihood.size))).at(PRECISION)).at(PRECISION)
        moves = ((errors * directions.lengths.t()).at(PRECISION) * moves_per_error).at(PRECISION)
        half_spreads = (spreads * (0.5 / SPAN)).at(PRECISION)
        divisor = intercept_divisor(self._fitting.plan.model.card)
        is_far_at_owner, is_intercept_far = each_positive(
            [
                moves[:, 1 : 1 + self._inputs].unsqueeze(1) * half_spreads - deviations * (1 / SPAN),
                moves[:, :1] - directions.intercept_scale.reciprocal(is_signed=False) * (1 / divisor),
            ]
        )
        is_slope_far = is_far_at_owner.sum(1).gt(len(spreads) - 1)
        is_far = SecretTensor.cat([(is_slope_far.sum(1, keepdim=True) * is_intercept_far).gt(0), is_slope_far], 1)
        return padded(is_far, [(0, 0), (0, moves.size(1) - is_far.size(1))])

    def _spreads_and_deviations(self) -> tuple[SecretTensor, SecretTensor]:
        """Give how far apart each input's typical values are at each owner, and its pooled standard deviation."""
        spreads = self._fitting.owners.each(Asked(typical_spreads, (self._inputs,), PRECISION))
        inverse_scales = required(self._fitting.scaling).inverse_scales[: self._inputs]
        return spreads, inverse_scales.at(PRECISION).reciprocal(is_signed=False)
