"""Linear regression, from the Gram matrix alone."""

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.kinds.linear import LinearRegression
from parties.learning.glm.covariance import Covariance, covariance_along
from parties.learning.glm.inference import Directions
from parties.learning.glm.likelihood import Problem
from parties.learning.glm.regression import RegressionLearner, Solution, offset_coefficient
from parties.learning.glm.robust_covariance import Clusters, Meat, Scores
from parties.learning.learner import Fitting
from parties.learning.linear_algebra import PRECISION, identity
from parties.learning.table.white_rows import WhiteRows
from parties.tensor import SecretTensor, padded

_ROW_PRECISION = 20
_LEAST_SQUARES = 2.0**-34  # Residuals are scaled as if their mean square were at least this, or they could overflow.


class LinearLearner(RegressionLearner):
    """Solves the normal equations. Only weights and robust standard errors need a pass over the rows."""

    kinds = (LinearRegression,)

    def gram(self, fitting: Fitting) -> SecretTensor | None:
        """Give the weighted Gram matrix, if the rows have weights."""
        return fitting.weights.gram if fitting.weights else None

    def solve(self, fitting: Fitting, problem: Problem, directions: Directions) -> Solution:
        """The first step solves the equations, and the others refine away its rounding."""
        plan = fitting.plan
        factor = problem.factor
        gram = fitting.weights.gram if fitting.weights else fitting.gram.matrix
        columns = len(factor)
        fixed = SecretTensor(np.zeros((columns, 1)), precision=PRECISION)
        target = gram[:columns, columns:]
        if plan.job.data.offset:
            scaling = required(fitting.scaling)
            label_scale = scaling.inverse_scales[-1].at(PRECISION) * (1 / required(plan.design.label).unit)
            fixed = (offset_coefficient(plan, scaling) * label_scale).at(PRECISION) * np.eye(columns)[:, 1:2]
            target = target - gram[:columns, :columns] @ fixed

        coefficients = fixed * 0
        for step in range(plan.model.steps):
            gradient = target - problem.curvature @ coefficients
            coefficients = coefficients + factor @ (factor.t() @ gradient)
            fitting.progress.report("training", step + 1, plan.model.steps)
        coefficients = coefficients + fixed

        # A row of the table times these weights is its residual.
        residual_weights = SecretTensor.cat([coefficients.neg(), SecretTensor([[1]])])
        squares = (residual_weights.t() @ (gram @ residual_weights))[0, 0]
        outputs = {"fit": squares}
        if not plan.model.card.has_sandwich_errors:
            standard_errors = directions.rows.square().sum(1).sqrt().unsqueeze(0)
            return Solution(coefficients, standard_errors, outputs, lambda: _covariance(fitting, problem, squares))
        meat = _meat(fitting, problem, residual_weights, squares)
        standard_errors = meat.standard_errors(directions.rows).unsqueeze(0)
        outputs["groups"] = meat.groups
        return Solution(
            coefficients, standard_errors, outputs, lambda: covariance_along(factor, meat.matrix, meat.scale * 2)
        )


def _covariance(fitting: Fitting, problem: Problem, squares: SecretTensor) -> Covariance:
    """Give the model-based covariance. `squares` is the residual sum of squares over the size."""
    size = problem.rows.size
    degrees_of_freedom = required(fitting.scaling).tallies[0] - problem.kept.sum().at(0)
    fraction = (degrees_of_freedom * (1 / size)).at(PRECISION).clamp(1 / size, 1)
    deviation = squares.at(PRECISION).sqrt() * fraction.inv_sqrt()
    return covariance_along(problem.factor, identity(len(problem.factor)), deviation)


def _meat(fitting: Fitting, problem: Problem, residual_weights: SecretTensor, squares: SecretTensor) -> Meat:
    """Form the whitened rows beside their residuals, which are scaled to a mean square near 1 to keep their digits."""
    scale, inverse_scale = (squares + _LEAST_SQUARES).sqrt().magnitude(-20)
    factor = SecretTensor.cat([padded(problem.factor, [(0, 1), (0, 0)]), residual_weights * inverse_scale * 0.5], 1)
    rows = WhiteRows(problem.rows, factor.at(PRECISION), _ROW_PRECISION).formed.read(slice(0, len(problem.rows.is_row)))
    residuals = rows[:, -1:] if problem.weights is None else rows[:, -1:] * problem.weights
    clusters = Clusters(fitting.plan, fitting.owners, fitting.join)
    meat = clusters.meat(Scores(residuals, rows[:, :-1]), problem.rows.is_row)
    return meat._replace(scale=meat.scale * (scale * 2))
