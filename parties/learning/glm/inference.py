"""The estimates at the end of Newton's method, and their standard errors."""

import functools
import math
from typing import NamedTuple

import numpy as np

from mpc_service.contract.models.scaling import INVERSE_UNIT
from parties.learning.glm.covariance import Covariance, covariance_along, for_each_predictor
from parties.learning.glm.likelihood import Likelihood
from parties.learning.glm.newton import Curvature, Newton, Trial
from parties.learning.glm.robust_covariance import Meat
from parties.learning.learner import Fitting
from parties.learning.linear_algebra import PRECISION, balanced, identity
from parties.tensor import SecretTensor

_MAGNIFICATION = 256  # Of what the inverse multiplies, so that their product keeps its digits.


class Directions(NamedTuple):
    """Each reported coefficient as a combination of the whitened ones."""

    rows: SecretTensor  # Balanced, so that their squares can be summed.
    lengths: SecretTensor  # A column of what each row was divided by.
    intercept_scale: SecretTensor  # What the first was divided by besides.


class Inference:
    """The estimates that follow from the last pass, and the inverse of their information.

    Attributes:
        directions: Those along which standard errors are wanted.
        coefficients: The whitened estimates, with a column for each linear predictor.
        value: The log-likelihood there, over the size.
        expansion: The pass whose Hessian gives the standard errors.
        curvature: Minus that Hessian.
    """

    def __init__(
        self, newton: Newton, likelihood: Likelihood, trial: Trial, directions: Directions, fitting: Fitting
    ) -> None:
        self._likelihood = likelihood
        self.directions = directions
        self.coefficients = newton.by_predictor(trial.point + trial.advance)
        if likelihood.has_own_information or fitting.plan.model.card.has_sandwich_errors:
            self.expansion = likelihood.information(self.coefficients)
            self.curvature = newton.curvature(self.expansion)
            self._inverse = self._precise_inverse(self.curvature)
            self.value = self.expansion.value
            return
        self.expansion = trial.expansion
        self.curvature = trial.curvature
        self._inverse = self._precise_inverse(self.curvature) if trial.is_deep else trial.inverse
        self.value = trial.expansion.value
        if self.value is not None:
            slope = trial.expansion.gradient - newton.by_predictor(trial.gradient) * 0.5
            self.value = self.value + (slope * newton.by_predictor(trial.advance)).sum()

    def bread(self) -> SecretTensor:
        """Multiply each direction of each linear predictor by the inverse, over INVERSE_UNIT and `inverse_scale`."""
        directions = self.directions.rows
        columns = directions.size(1)
        starts = range(0, len(self._inverse), columns)
        by_column = SecretTensor.cat([self._inverse[start : start + columns] for start in starts], 1)
        products = (directions @ by_column).reshape(len(directions), len(starts), -1)
        return products.transpose(0, 1).reshape(-1, len(self._inverse))

    @property
    def inverse_scale(self) -> SecretTensor | int:
        """What the Hessian was multiplied by before it was inverted."""
        return self.curvature.inverse_scale

    @functools.cached_property
    def variances(self) -> SecretTensor:
        """The variance along each direction, by linear predictor, in the units of `bread`."""
        directions = self.directions.rows
        columns = directions.size(1)
        blocks = [slice(start, start + columns) for start in range(0, len(self._inverse), columns)]
        products = directions @ SecretTensor.cat([self._inverse[block, block] for block in blocks], 1)
        return (products.reshape(len(directions), len(blocks), -1) * directions.unsqueeze(1)).sum(2).t()

    @functools.cached_property
    def standard_errors(self) -> SecretTensor:
        """The model-based standard errors, times sqrt(size / INVERSE_UNIT)."""
        variances = self.variances
        if isinstance(self.inverse_scale, int):
            return variances.sqrt()
        roots = SecretTensor.cat([variances.reshape(-1), self.inverse_scale.reshape(1)]).sqrt()
        return (roots[:-1] * roots[-1]).reshape(tuple(variances.shape))

    def solved(self, matrix: SecretTensor) -> SecretTensor:
        """Multiply a matrix by the inverse of minus the Hessian."""
        magnified = (matrix * self.inverse_scale).at(PRECISION) * _MAGNIFICATION
        return (self._inverse @ magnified * int(INVERSE_UNIT / _MAGNIFICATION)).at(PRECISION)

    def covariance(self, meat: Meat | None) -> Covariance:
        """Give the covariance of the standardised coefficients: the sandwich with this meat, or else the model's."""
        factor = for_each_predictor(self._likelihood.problem.factor, self.coefficients.size(1))
        if meat:
            rows, lengths, _ = balanced(factor)
            scale = lengths[:, 0] * meat.scale * self.inverse_scale
            matrix, units = covariance_along(rows @ self._inverse, meat.matrix, scale)
            return Covariance(matrix, units * int(2 * INVERSE_UNIT))
        scale = SecretTensor(math.sqrt(INVERSE_UNIT), precision=PRECISION)
        for multiple in (self.inverse_scale, self._likelihood.inverse_information):
            if isinstance(multiple, SecretTensor):
                scale = scale * multiple.at(PRECISION).sqrt()
        return covariance_along(factor, self._inverse, scale)

    def _precise_inverse(self, curvature: Curvature) -> SecretTensor:
        """Invert with a ridge that no resolved direction feels, and correct the rounding by one more step."""
        least = self._likelihood.least_ridge
        size = len(curvature.matrix)
        ridged = curvature.matrix + ((curvature.noise * 0.25).at(PRECISION) + least) * np.eye(size)
        inverse, _ = ridged.inverse(least, curvature.bound, 1e-3, INVERSE_UNIT)
        residual = identity(size) - ridged @ inverse * int(INVERSE_UNIT)
        return inverse + inverse @ residual
