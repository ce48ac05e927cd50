"""Standard errors at the end of Newton's method, and the diagnosis of coefficients that have none that are true.

A coefficient is unresolved if the curvature along it is lost in rounding, or if it still moves as far as it did a pass
before. That has two causes, which the table alone tells apart. If the typical values of its column are tiny beside the
column's standard deviation, an outlier has taken their digits. Otherwise the column separates the outcomes.

A separated coefficient may also come to rest, where the rounding of the other rows balances what is left of its
gradient. Its rows then have next to no weight, which without an outlier marks it as unresolved too.
"""

import math

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.job.design import SPAN
from mpc_service.contract.models.scaling import INVERSE_UNIT
from parties.learning.glm.likelihood import Likelihood
from parties.learning.glm.newton import CONTRACTION, Curvature, Newton, Trial
from parties.learning.learner import Fitting
from parties.learning.linear_algebra import PRECISION, identity
from parties.learning.table.pooled import Outputs
from parties.tensor import SecretTensor, each_positive, share_one_per_party

# A curvature must be this many times the least ridge, and this many times the ridge against the rows' rounding.
_OVER_LEAST_RIDGE = 64
_OVER_NOISE_RIDGE = 32
# A coefficient is faint if its curvature, over the mean row weight, is below this many rounding units of the rows.
# That fraction is capped, because a large level with few events has a low curvature too, and a finite estimate.
_FAINT_UNITS = 4
_FAINT_LIMIT = 2.0**-15
_LARGEST_FINAL_MOVE = 0.1  # Of the sum of the rows' squared moves. Under separation a row moves by about 1 a pass.
_OUTLYING_SPREAD = 2.0**-4  # A column has outliers if its typical values span less than this of its deviation.
_LARGEST_PREDICTOR = 2.0**21


class Inference:
    """The estimates that follow from the last pass, and the inverse of their information.

    Attributes:
        coefficients: The whitened estimates, with a column for each linear predictor.
        value: The log-likelihood there, over the size.
    """

    def __init__(self, newton: Newton, likelihood: Likelihood, trial: Trial, fitting: Fitting) -> None:
        self._newton = newton
        self._likelihood = likelihood
        self._trial = trial
        self._fitting = fitting
        self.coefficients = newton.by_predictor(trial.point + trial.advance)
        self._curvature = trial.curvature
        self._inverse = trial.inverse
        self.value = trial.expansion.value
        self._is_far: SecretTensor | int = 0
        if likelihood.has_own_information or fitting.plan.model.card.has_sandwich_errors:
            expansion = likelihood.information(self.coefficients)
            self._curvature = newton.curvature(expansion)
            self._inverse = self._precise_inverse(self._curvature)
            self.value = expansion.value
            if likelihood.understates_steps:
                inverse = (self._inverse * self.inverse_scale).at(PRECISION)
                self._is_far = newton.is_far(self.coefficients, expansion.gradient, inverse)
            return
        if trial.is_deep:
            self._inverse = self._precise_inverse(self._curvature)
        if self.value is not None:
            slope = trial.expansion.gradient - newton.by_predictor(trial.gradient) * 0.5
            self.value = self.value + (slope * newton.by_predictor(trial.advance)).sum()

    def bread(self, directions: SecretTensor) -> SecretTensor:
        """Multiply each direction of each linear predictor by the inverse, over INVERSE_UNIT and `inverse_scale`."""
        columns = directions.size(1)
        starts = range(0, len(self._inverse), columns)
        by_column = SecretTensor.cat([self._inverse[start : start + columns] for start in starts], 1)
        products = (directions @ by_column).reshape(len(directions), len(starts), -1)
        return products.transpose(0, 1).reshape(-1, len(self._inverse))

    @property
    def inverse_scale(self) -> SecretTensor | int:
        """What the Hessian was multiplied by before it was inverted."""
        return self._curvature.inverse_scale

    def variances(self, directions: SecretTensor) -> SecretTensor:
        """Give the variance along each direction, by linear predictor, in the units of `bread`."""
        columns = directions.size(1)
        blocks = [slice(start, start + columns) for start in range(0, len(self._inverse), columns)]
        products = directions @ SecretTensor.cat([self._inverse[block, block] for block in blocks], 1)
        return (products.reshape(len(directions), len(blocks), -1) * directions.unsqueeze(1)).sum(2).t()

    def standard_errors(self, variances: SecretTensor) -> SecretTensor:
        """Give the model-based standard errors, times sqrt(size / INVERSE_UNIT)."""
        if isinstance(self.inverse_scale, int):
            return variances.sqrt()
        roots = SecretTensor.cat([variances.reshape(-1), self.inverse_scale.reshape(1)]).sqrt()
        return (roots[:-1] * roots[-1]).reshape(tuple(variances.shape))

    def diagnosis(self, directions: SecretTensor, variances: SecretTensor, failures: SecretTensor | int) -> Outputs:
        """Flag the separated coefficients, and the faults: an outlier, separation without a fit, or no convergence.

        `failures` counts the likelihood's own reasons why the fit has failed.
        """
        trial = self._trial
        design = self._fitting.plan.design
        bound = _LARGEST_PREDICTOR / math.sqrt(self._likelihood.size * len(self.coefficients))
        failures = SecretTensor.cat([self.coefficients, self.coefficients.neg()]).gt(bound).sum() + failures
        if not trial.is_deep:  # Only an exact inverse and a converging step stop so early.
            return {
                "fault:outlier": SecretTensor(np.zeros(len(design.features)), precision=0),
                "fault:separation": SecretTensor(0, precision=0),
                "fault:newton": (failures + self._is_far).gt(0),
                "separated": SecretTensor(np.zeros(variances.shape), precision=0),
            }

        outlying_owners = self._outlying_owners()
        is_unresolved = self._unresolved(directions, variances, outlying_owners)
        if self._likelihood.understates_steps:  # Along a flat direction the decrement is only rounding.
            failures = failures + (is_unresolved.sum().neg() + self._is_far).gt(0)
        has_failed = (failures + trial.verdicts.failures).gt(0).at(0)
        # A job that sets too few iterations fails whatever its columns hold.
        is_suspect = is_unresolved.sum(0)[1:] + has_failed * int(self._fitting.plan.model.stops_early)
        is_outlying, is_separating = each_positive([is_suspect * outlying_owners, is_unresolved.sum() * has_failed])
        return {
            "fault:outlier": is_outlying,
            "fault:separation": is_separating,
            "fault:newton": has_failed,
            "separated": is_unresolved,
        }

    def _unresolved(self, directions: SecretTensor, variances: SecretTensor, outlying: SecretTensor) -> SecretTensor:
        """Flag each coefficient that is flat, faint or still moving, by linear predictor and direction."""
        trial = self._trial
        norms = directions.square().sum(1)
        steps = [self._newton.by_predictor(step) for step in (trial.step, trial.previous_step)]
        squared_moves = (directions @ SecretTensor.cat(steps, 1)).t().clamp(-64, 64).square()
        now = squared_moves[: len(variances)]
        before = squared_moves[len(variances) :]
        noise = (self._curvature.noise * int(_OVER_NOISE_RIDGE * INVERSE_UNIT)).at(PRECISION)
        resolution = noise + _OVER_LEAST_RIDGE * INVERSE_UNIT * self._likelihood.least_ridge
        faint_fraction = min(_FAINT_UNITS * 2.0**-self._likelihood.white.precision, _FAINT_LIMIT)
        faint_weight = (trial.expansion.mean_weight * (faint_fraction * INVERSE_UNIT)).at(PRECISION)
        is_flat, is_faint, is_moving, is_steady = each_positive(
            [
                variances * resolution - norms,
                variances * (faint_weight * self.inverse_scale).at(PRECISION) - norms,
                now - norms * (_LARGEST_FINAL_MOVE / self._likelihood.size),
                now * CONTRACTION - before,
            ]
        )
        # The steps of a fit that is still far from its optimum say nothing of whether that is finite.
        is_drifting = (is_moving + is_steady - trial.verdicts.is_short - trial.verdicts.failures).gt(1)
        outliers = SecretTensor.cat([outlying.sum().reshape(1), outlying])  # Any column's outlier moves the intercept.
        is_balanced = (is_faint - outliers - trial.verdicts.failures).gt(0)
        return (is_flat + is_drifting + is_balanced).gt(0).at(0)

    def _outlying_owners(self) -> SecretTensor:
        """Count, for each input, the owners whose typical values are tiny beside its pooled standard deviation."""
        inputs = len(self._fitting.plan.design.features)
        spreads = self._fitting.own.spreads
        by_owner = share_one_per_party(np.full(inputs, 2 * SPAN) if spreads is None else spreads, PRECISION)
        deviations = required(self._fitting.scaling).inverse_scales[:inputs].at(PRECISION).reciprocal(is_signed=False)
        return (by_owner - deviations * _OUTLYING_SPREAD).lt(0).at(0).sum(0)

    def _precise_inverse(self, curvature: Curvature) -> SecretTensor:
        """Invert with a ridge that no resolved direction feels, and correct the rounding by one more step."""
        least = self._likelihood.least_ridge
        size = len(curvature.matrix)
        ridged = curvature.matrix + ((curvature.noise * 0.25).at(PRECISION) + least) * np.eye(size)
        inverse, _ = ridged.inverse(least, curvature.bound, 1e-3, INVERSE_UNIT)
        residual = identity(size) - ridged @ inverse * int(INVERSE_UNIT)
        return inverse + inverse @ residual
