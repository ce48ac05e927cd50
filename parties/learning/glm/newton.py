"""Newton's method on shares, for any `Likelihood`.

A pass tries the last accepted point plus a step. If the log-likelihood has not fallen the point is accepted, and the
next step is Newton's. Otherwise the old step is shortened. Which of the two happens stays secret. If the job stops
early, each pass opens one bit: whether the fit has converged. Nothing else is opened.

The Newton decrement alone does not show convergence. A far outlier holds all the curvature until its row saturates,
and until then every step looks small though the optimum is far. So a fit has converged only if, besides, the step moves
no row's linear predictor much, or is far shorter than the one before, or gains next to nothing. A step that only gains
next to nothing is not taken: once separated rows have saturated, it follows the rounding and may point either way.
"""

from typing import NamedTuple

import numpy as np

from mpc_service.contract.models.scaling import INVERSE_UNIT
from parties.learning.glm.likelihood import Expansion, Likelihood
from parties.learning.learner import Fitting
from parties.learning.linear_algebra import PRECISION, diagonal
from parties.learning.local.factors import LEVERAGE_PRECISION, highest_leverage
from parties.learning.owners import Asked
from parties.tensor import SecretTensor, alike, each_positive, publish_bit

DECREMENT = 1e-3  # The squared distance to the optimum, in standard errors, below which the fit can stop.
CONTRACTION = 64  # A step is far shorter than the last if its square is this many times smaller.
_LARGEST_MOVE = 2.0**-10  # The squared change in any row's linear predictor that moves no standard error by 2%.
_NEGLIGIBLE_DECREMENT = 1e-6  # Under separation the steps never shorten, and the decrement falls to this.
_LOOSE_DECREMENT = 0.5  # For the gradient along flat directions, which rounding alone keeps far smaller.
_STEEP_FALL = 1.0  # After such a fall the step is cut to an eighth, and not only halved.

# The first passes invert the Hessian only down to this curvature, which takes half the rounds and damps wild steps.
_SHALLOW_PASSES = 5
_SHALLOW_CURVATURE = 2.0**-12
# Rounding the rows gives every direction a little curvature, and a gradient to match. A ridge of some 400 times that
# curvature keeps steps along a flat direction from fitting the rounding, and does not move the optimum.
_NOISE_RIDGE = 64
_STEP_RIDGE = 16  # Steps have this many times the least ridge.
_MAGNIFICATION = 256  # Of the gradient and of the step, so that their product keeps its digits.


class Curvature(NamedTuple):
    """Minus a Hessian, brought into the range that can be inverted."""

    matrix: SecretTensor  # Symmetric, and times `inverse_scale`.
    inverse_scale: SecretTensor | int
    noise: SecretTensor  # The ridge against the rounding of the rows, on the same scale.
    bound: float  # On its eigenvalues.


class Verdicts(NamedTuple):
    """The secret tests of one pass, each 0 or 1."""

    is_accepted: SecretTensor  # The log-likelihood has not fallen.
    is_mild: SecretTensor  # It has not fallen steeply.
    is_small: SecretTensor  # The decrement is below DECREMENT,
    is_tolerable: SecretTensor  # or below twice that, which is 0.045 standard errors,
    is_negligible: SecretTensor  # or next to nothing.
    is_gradient_low: SecretTensor  # No flat direction has a gradient. An overflow fails this test or the next.
    is_gradient_high: SecretTensor
    is_exact: SecretTensor  # The inverse has left no eigenvalue out.
    is_short: SecretTensor  # The step moves no row's linear predictor much.
    is_contracting: SecretTensor  # It is far shorter than the one before, whose decrement was small too.

    @property
    def failures(self) -> SecretTensor:
        """Count the reasons why the point, with its step, cannot be released."""
        return (self.is_accepted + self.is_tolerable + self.is_gradient_low + self.is_gradient_high).neg() + 4

    def is_aimless(self) -> SecretTensor:
        """Test whether the step is long and gains next to nothing."""
        return self.is_negligible * (self.is_short.neg() + 1) * (self.is_contracting.neg() + 1)


class Trial(NamedTuple):
    """What one pass found. Coefficients are one long column, with each linear predictor's in turn."""

    point: SecretTensor
    expansion: Expansion
    rise: SecretTensor  # Of the penalised log-likelihood, since the last accepted point.
    gradient: SecretTensor  # With the penalty's.
    curvature: Curvature
    inverse: SecretTensor  # Over INVERSE_UNIT.
    step: SecretTensor  # Newton's.
    advance: SecretTensor  # The step, or zeros if it is not to be taken.
    length: SecretTensor  # The step's, squared.
    previous_step: SecretTensor
    is_deep: bool
    verdicts: Verdicts


class Newton:
    """Maximises a log-likelihood, less any L2 penalty."""

    def __init__(self, likelihood: Likelihood, fitting: Fitting) -> None:
        problem = likelihood.problem
        self._likelihood = likelihood
        self._fitting = fitting
        self._columns = len(problem.factor)
        self._predictors = likelihood.pattern.shape[1]
        self._parameters = self._columns * self._predictors

        # Dropped columns would leave the Hessian singular.
        self._idle = _blocks((problem.kept.neg() + 1) * (0.125 * np.eye(self._columns)), np.eye(self._predictors))
        self._penalty = None
        if problem.penalty is not None:
            self._penalty = _blocks(problem.factor.t() @ (problem.penalty @ problem.factor), likelihood.coupling)

        self._accepted = SecretTensor(np.zeros((self._parameters, 1)), precision=PRECISION).at(PRECISION)
        self._step = self._accepted.clone()
        self._best_value = SecretTensor(likelihood.value_floor, precision=PRECISION).at(PRECISION)
        self._contracted_length = SecretTensor(0, precision=PRECISION)
        self._short_length = self._find_short_length()

    def run(self, is_futile: SecretTensor) -> Trial:
        """Make the passes, with a checkpoint after each but the last. A fit that `is_futile` stops at once."""
        model = self._fitting.plan.model
        progress = self._fitting.progress
        if not progress.first_step:
            start = self._likelihood.start()
            curvature = self.curvature(start)
            inverse, _ = self._shallow_inverse(curvature)
            self._step.copy_(self._solved(inverse, _flat(start.gradient) * curvature.inverse_scale))
        progress.hold(coefficients=self._accepted, step=self._step, value=self._best_value, **self._likelihood.state)

        progress.steps = model.steps
        for count in alike(range(progress.first_step, model.steps - 1), lambda count: count >= _SHALLOW_PASSES):
            trial = self._pass(is_deep=count >= _SHALLOW_PASSES)
            if model.stops_early and publish_bit("stop", _stopping_bit(trial, is_futile).number):
                progress.steps = count + 1
                break
            self._move_on(trial)
            progress.reached(count + 1, model.steps)
        else:
            trial = self._pass(is_deep=True)
        progress.report("training", progress.steps, progress.steps)
        return trial

    def by_predictor(self, coefficients: SecretTensor) -> SecretTensor:
        """Give each linear predictor a column of its own."""
        return coefficients.reshape(self._predictors, self._columns).t()

    def curvature(self, expansion: Expansion) -> Curvature:
        """Put minus the Hessian together. Where no public number bounds it, it is scaled to a trace below 2."""
        likelihood = self._likelihood
        count, columns, _ = expansion.grams.shape
        blocks = expansion.grams.reshape(count, -1).t() @ likelihood.pattern.reshape(count, -1)
        hessian = _by_blocks(blocks, columns, self._predictors) + self._idle
        if self._penalty is not None:
            hessian = hessian + self._scaled(self._penalty)
        places = np.indices(hessian.shape)
        hessian = hessian[places.min(0), places.max(0)]  # Rounding left it not quite symmetric.

        noise = expansion.mean_weight * (_NOISE_RIDGE * 4.0**-likelihood.white.precision)
        if likelihood.curvature_bound:
            return Curvature(hessian, 1, noise, 1.05 * likelihood.curvature_bound)
        _, inverse_scale = (diagonal(hessian).sum() + 1).magnitude(0)
        return Curvature(hessian * inverse_scale, inverse_scale, noise * inverse_scale, 2.1)

    def is_far(self, point: SecretTensor, gradient: SecretTensor, curvature: Curvature) -> SecretTensor:
        """Test whether the decrement at a point, as a deep pass would measure it, is too large for a release."""
        gradient = _flat(gradient)
        if self._penalty is not None:
            gradient = gradient - self._scaled(self._penalty) @ _flat(point)
        inverse, _ = self._deep_inverse(curvature)
        step = self._solved(inverse, gradient * curvature.inverse_scale)
        decrement = step.t() @ _magnified_product(curvature, step)
        return decrement[0, 0].gt(self._decrement_limits(curvature.inverse_scale)[1])

    def _pass(self, is_deep: bool) -> Trial:
        """Try the next point, find Newton's step from it, and test both."""
        point = self._accepted + self._step
        expansion = self._likelihood.expand(self.by_predictor(point))
        gradient = _flat(expansion.gradient)
        value = self._best_value if expansion.value is None else expansion.value
        if self._penalty is not None:
            pull = self._scaled(self._penalty) @ point
            gradient = gradient - pull
            if expansion.value is not None:
                value = value - (pull * point).sum() * 0.5
        rise = value - self._best_value

        curvature = self.curvature(expansion)
        inverse, exactness = self._deep_inverse(curvature) if is_deep else self._shallow_inverse(curvature)
        step = self._solved(inverse, gradient * curvature.inverse_scale)

        # The decrement is g's. Where a ridge holds flat directions back it is s'Hs, in which those hardly count.
        factors = [step, gradient * _MAGNIFICATION**2]
        if is_deep:
            factors.append(_magnified_product(curvature, step))
        products = (step.t() @ SecretTensor.cat(factors, 1))[0]
        length = products[0]
        limits = self._decrement_limits(curvature.inverse_scale if is_deep else 1)
        margins = [
            rise + self._likelihood.value_slack,
            rise + _STEEP_FALL,
            limits[0] - products[-1],
            limits[1] - products[-1],
            limits[2] - products[-1],
            limits[3] - products[1],
            limits[3] + products[1],
            exactness,
            self._short_length - length,
            self._contracted_length - length,
        ]
        verdicts = Verdicts._make(test.at(0) for test in each_positive(margins))
        advance = step - step * verdicts.is_aimless() if is_deep else step
        previous = self._step.clone()
        return Trial(
            point, expansion, rise, gradient, curvature, inverse, step, advance, length, previous, is_deep, verdicts
        )

    def _decrement_limits(self, inverse_scale: SecretTensor | int) -> SecretTensor:
        """Give the four limits on the decrement, magnified as it is. None is below what rounding can reach.

        The first three are multiplied by `inverse_scale`, for a decrement that comes from the scaled Hessian.
        """
        decrements = np.array([DECREMENT, 2 * DECREMENT, _NEGLIGIBLE_DECREMENT, _LOOSE_DECREMENT])
        limits = self._scaled(SecretTensor(decrements * _MAGNIFICATION**2 / self._likelihood.size, precision=PRECISION))
        return SecretTensor.cat([limits[:3] * inverse_scale, limits[3:]]) + 2.0**-36

    def _move_on(self, trial: Trial) -> None:
        """Accept the trial's point and its step, or else shorten the old step, by secret bits."""
        verdicts = trial.verdicts
        factors = SecretTensor.cat(
            [(verdicts.is_mild * 3 + 1).expand(self._step.shape), verdicts.is_small.reshape(1, 1)]
        )
        products = SecretTensor.cat([self._step, trial.length.reshape(1, 1)]) * factors
        shortened = (products[:-1] * 0.125).at(PRECISION)
        changes = SecretTensor.cat([self._step, trial.advance - shortened, trial.rise.reshape(1, 1), products[-1:]])
        changes = changes * verdicts.is_accepted
        self._accepted.copy_(self._accepted + changes[: self._parameters])
        self._step.copy_(shortened + changes[self._parameters : -2])
        self._best_value.copy_((self._best_value + changes[-2, 0]).at(PRECISION))
        self._contracted_length = changes[-1, 0] * (1 / CONTRACTION)

    def _deep_inverse(self, curvature: Curvature) -> tuple[SecretTensor, SecretTensor]:
        """Invert with a ridge, down to that ridge. The second result is above 0, since no eigenvalue is left out."""
        least = _STEP_RIDGE * self._likelihood.least_ridge
        ridged = curvature.matrix + (curvature.noise.at(PRECISION) + least) * np.eye(self._parameters)
        inverse, _ = ridged.inverse(least, curvature.bound, 1e-2, INVERSE_UNIT)
        return inverse, SecretTensor(1)

    def _shallow_inverse(self, curvature: Curvature) -> tuple[SecretTensor, SecretTensor]:
        """Invert the larger eigenvalues. The second result is above 0 if there are no others."""
        smallest = _SHALLOW_CURVATURE / (1 if self._likelihood.curvature_bound else self._parameters)
        ridged = curvature.matrix + self._likelihood.least_ridge * np.eye(self._parameters)
        return ridged.inverse(smallest, curvature.bound, 2e-3 / self._parameters, INVERSE_UNIT)

    def _solved(self, inverse: SecretTensor, gradient: SecretTensor) -> SecretTensor:
        return (inverse @ (gradient * _MAGNIFICATION) * int(INVERSE_UNIT / _MAGNIFICATION)).at(PRECISION)

    def _scaled(self, tensor: SecretTensor) -> SecretTensor:
        """Multiply by what the log-likelihood has been multiplied by."""
        factor = self._likelihood.inverse_information
        return tensor if factor is None else tensor * factor

    def _find_short_length(self) -> SecretTensor:
        """Give the squared length below which a step moves no row's linear predictor much.

        By Cauchy-Schwarz, a row's squared move is at most its leverage times the size times that length. The sum of the
        owners' highest leverages bounds any row's.
        """
        rows = self._likelihood.problem.rows
        limit = _LARGEST_MOVE / rows.size
        if rows.table:
            return SecretTensor(limit, precision=PRECISION)
        bound = rows.owners.summed(Asked(highest_leverage, (), LEVERAGE_PRECISION))
        return (bound.reciprocal(is_signed=False).at(PRECISION) * limit).at(PRECISION)


def _stopping_bit(trial: Trial, is_futile: SecretTensor) -> SecretTensor:
    """Test whether the fit has converged, or is futile."""
    verdicts = trial.verdicts
    unmet = verdicts.failures + 3 - verdicts.is_small - verdicts.is_exact - trial.expansion.is_settled
    signs = verdicts.is_short + verdicts.is_contracting + verdicts.is_negligible * int(trial.is_deep)
    return (signs - unmet * 4 + is_futile.at(0) * 64).gt(0)


def _magnified_product(curvature: Curvature, step: SecretTensor) -> SecretTensor:
    """Multiply a step by the curvature, and magnify it as the decrement is."""
    return curvature.matrix @ (step * _MAGNIFICATION) * _MAGNIFICATION


def _flat(by_predictor: SecretTensor) -> SecretTensor:
    return by_predictor.t().reshape(-1, 1)


def _blocks(matrix: SecretTensor, multiples: np.ndarray) -> SecretTensor:
    """Compute the Kronecker product of public multiples and a secret matrix."""
    blocks = (matrix.reshape(-1, 1) * multiples.reshape(1, -1)).at(PRECISION)
    return _by_blocks(blocks, len(matrix), len(multiples))


def _by_blocks(blocks: SecretTensor, columns: int, predictors: int) -> SecretTensor:
    """Arrange entries that are by pair of columns and then by pair of linear predictors as one square matrix."""
    entries = blocks.reshape(columns, columns, predictors, predictors)
    return entries.transpose(0, 2).transpose(1, 2).transpose(2, 3).reshape(predictors * columns, -1)
