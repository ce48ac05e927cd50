"""Poisson regression. It fits the counts over their mean, whose fitted values add up to the number of rows."""

import math
from collections.abc import Sequence
from typing import ClassVar

from mpc_service.contract.errors import required
from mpc_service.contract.kinds.base import ModelKind
from mpc_service.contract.kinds.poisson import LARGEST_RESIDUAL, PoissonRegression
from mpc_service.contract.models.cards import Card
from mpc_service.contract.plan.plan import Plan
from parties.engine.fixed import LIMIT_BITS
from parties.engine.functions import EXP_RANGE
from parties.learning.glm.likelihood import EXPONENTIAL_SLACK, Expansion, Likelihood, Problem
from parties.learning.glm.regression import NewtonLearner
from parties.learning.glm.robust_covariance import Scores
from parties.learning.learner import Fitting, Link
from parties.learning.linear_algebra import PRECISION
from parties.learning.table.pooled import Outputs, by_rows
from parties.tensor import SecretTensor

_FURTHEST = 2048  # Standard deviations of the label. A prediction is clamped there, and the metrics flag it.
# A count over the mean count can be as large as the number of rows. The logarithm that multiplies it is first divided
# by this, or the product could overflow.
_HEADROOM = 64
# log((z - 1)!) is Stirling's formula plus this polynomial in 1/z, to within 3e-6 from z = 1 on. Highest power first.
STIRLING = [0.0007418, -0.0030494, 3.64e-05, 0.0833327, 0]
LOG_ROOT_2PI = 0.9189385332046727


def polynomial(coefficients: Sequence[float], values: SecretTensor) -> SecretTensor:
    """Evaluate a public polynomial by Horner's rule. Its highest power comes first."""
    result = values * 0
    for coefficient in coefficients:
        result = result * values + coefficient
    return result


def log_likelihoods(counts: SecretTensor, predictor: SecretTensor, mean: SecretTensor, size: int) -> SecretTensor:
    """Give each row's Poisson log-likelihood, over `size`.

    `counts` and the exponential of `predictor` are the observed and the expected counts over their `mean`. Stirling's
    formula is folded in, so that no large terms have to cancel.
    """
    successor = (counts * mean).at(PRECISION) + 1
    logarithm = successor.log()
    per_event = predictor + mean.log() - logarithm + 1
    reduced_per_event = (per_event * (1 / _HEADROOM)).at(PRECISION)
    reduced_excess = counts * reduced_per_event - predictor.exp() * (1 / _HEADROOM)
    large = (reduced_excess * (_HEADROOM / size)).at(PRECISION) * mean
    rest = polynomial(STIRLING, successor.reciprocal())
    small = ((logarithm * -0.5 - rest + (1 - LOG_ROOT_2PI)) * (1 / size)).at(PRECISION)
    return large + small


def mean_count(card: Card, means: SecretTensor) -> SecretTensor:
    """Decode the mean of the label."""
    label = required(card.design.label)
    return (means[-1].at(PRECISION) * label.unit + label.origin).at(PRECISION)


class PoissonLearner(NewtonLearner):
    """Fits Poisson regression, and predicts expected counts."""

    kinds: ClassVar[tuple[type[ModelKind], ...]] = (PoissonRegression,)

    def likelihood(self, fitting: Fitting, problem: Problem) -> Likelihood:
        """Use the Poisson likelihood."""
        return Poisson(problem, mean_count(fitting.plan.model.card, required(fitting.scaling).means))

    def link(self, card: Card, values: Outputs, has_label: bool) -> Link:
        """Give the standardised expected count for metrics, and the logarithm of the count itself for predictions."""
        mean = mean_count(card, values["means"])
        inverse_scales = values["gains"].at(PRECISION)
        exposure_scale = None
        if card.job.data.exposure:
            exposure_scale = inverse_scales[0].reciprocal() * card.design.features[0].unit

        def relative_log(scores: SecretTensor, first_input: SecretTensor) -> SecretTensor:
            return scores if exposure_scale is None else scores + first_input * exposure_scale

        if not has_label:
            log_mean = mean.log()
            return lambda scores, first_input: relative_log(scores, first_input) + log_mean

        # The coefficient of variation is the standard deviation over the mean.
        inverse_variation = (mean * (inverse_scales[-1] * (1 / required(card.design.label).unit))).at(PRECISION)
        furthest = inverse_variation.reciprocal() * _FURTHEST

        def standardised(scores: SecretTensor, first_input: SecretTensor) -> SecretTensor:
            excess = relative_log(scores, first_input).exp() - 1
            return (excess - (excess - furthest).relu()) * inverse_variation

        return standardised

    def has_constant_label(self, plan: Plan, means: SecretTensor, inverse_scales: SecretTensor) -> SecretTensor:
        """Counts that are all 0 in the training rows are constant too, though the holdout may have events."""
        is_constant = super().has_constant_label(plan, means, inverse_scales)
        if required(plan.design.label).origin:
            return is_constant
        return (is_constant + means[-1].lt(2.0**-30)).gt(0)


class Poisson(Likelihood):
    """The Poisson log-likelihood, over the mean count."""

    needs_fine_rows = True
    value_slack = EXPONENTIAL_SLACK

    def __init__(self, problem: Problem, mean: SecretTensor) -> None:
        super().__init__(problem)
        rows = problem.rows
        label = required(rows.plan.design.label)
        self._mean = mean
        self._inverse_mean = mean.reciprocal(is_signed=False).at(PRECISION)
        self.inverse_information = self._inverse_mean

        def relative(encoded: SecretTensor, is_row: SecretTensor) -> list[SecretTensor]:
            counts = (encoded.at(PRECISION) * label.unit + is_row.at(PRECISION) * label.origin).at(PRECISION)
            rough = counts * self._inverse_mean
            return [rough + (counts - rough * mean) * self._inverse_mean]  # Makes up for the reciprocal's error.

        (self._counts,) = by_rows(relative, [rows.label, rows.is_row], cost=1)

    def start(self) -> Expansion:
        """Take one step of reweighted least squares, from fitted values halfway between each count and the mean."""

        def of_rows(counts: SecretTensor, offset: SecretTensor, weights: SecretTensor) -> list[SecretTensor]:
            fitted = ((counts + 1) * 0.5).at(PRECISION)
            damped = self._damped(weights, fitted)
            information = (fitted * damped).at(PRECISION)
            working = (information * (1 / _HEADROOM)).at(PRECISION) * (fitted.log() - offset)
            return [working + (counts - fitted) * damped * (1 / _HEADROOM), information]

        offset = self._counts * 0 if self.problem.offset is None else self.problem.offset
        working, information = by_rows(of_rows, [self._counts, offset, self.problem.row_weights], cost=16)
        expansion = self._expansion(working, information)
        return expansion._replace(gradient=expansion.gradient * _HEADROOM)

    def expand(self, coefficients: SecretTensor) -> Expansion:
        """Make one pass over the rows."""

        def of_rows(predictor: SecretTensor, counts: SecretTensor, weights: SecretTensor) -> list[SecretTensor]:
            fitted = (predictor.exp() * weights).at(PRECISION)
            counts = counts if self.problem.weights is None else counts * weights
            # The exponential is clamped, so the term that rises with the predictor must be too.
            capped = predictor - (predictor - EXP_RANGE[1]).relu()
            return [counts - fitted, fitted, self.over_size(counts) * capped - self.over_size(fitted)]

        self._residuals, fitted, terms = by_rows(of_rows, self._columns(coefficients), cost=8)
        return self._expansion(self._residuals, fitted)._replace(value=terms.sum())

    def findings(self, coefficients: SecretTensor, value: SecretTensor | None) -> Outputs:
        """Give the log-likelihood over the size, and Pearson's statistic over the size and the mean count."""

        def of_rows(predictor: SecretTensor, counts: SecretTensor, weights: SecretTensor) -> list[SecretTensor]:
            root = (predictor * 0.5).at(PRECISION)
            shrink = 1 / math.sqrt(self.size)
            residuals = (counts * shrink).at(PRECISION) * root.neg().exp() - root.exp() * shrink
            squares = residuals.clamp(-LARGEST_RESIDUAL, LARGEST_RESIDUAL).square()
            return [log_likelihoods(counts, predictor, self._mean, self.size) * weights, squares * weights]

        terms, squares = by_rows(of_rows, self._columns(coefficients, finely=True), cost=16)
        return {"fit": terms.sum(), "pearson": squares.sum()}

    def scores(self) -> Scores:
        """Give the residuals, which multiply the rows."""
        return Scores(self._residuals, self.white.formed)

    def mean_squared_residual(self, expansion: Expansion) -> SecretTensor:
        """Measure it, since counts can vary far more than the model says."""

        def of_rows(residuals: SecretTensor) -> list[SecretTensor]:
            shrunk = (residuals * (1 / math.sqrt(self.size))).at(PRECISION)
            return [shrunk.clamp(-LARGEST_RESIDUAL, LARGEST_RESIDUAL).square()]

        (squares,) = by_rows(of_rows, [self._residuals], cost=4)
        return squares.sum()

    def _columns(self, coefficients: SecretTensor, finely: bool = False) -> list[SecretTensor]:
        """Give each row's log(mu / m), its y / m and its weight.

        The rows' rounding moves a log-likelihood by each residual times its predictor's error. Nothing bounds the
        residual of a count, so the reported log-likelihood is computed `finely`.
        """
        product = self.white.finely_times(coefficients) if finely else self.white.times(coefficients)
        return [self.with_offset(product), self._counts, self.problem.row_weights]

    def _damped(self, weights: SecretTensor, fitted: SecretTensor) -> SecretTensor:
        """Divide the rows' weights by how much more than Poisson's the counts vary at those fitted values."""
        return weights

    def _expansion(self, scores: SecretTensor, information: SecretTensor) -> Expansion:
        gradient, grams = self.white.moments(scores, information, (LIMIT_BITS, 28))
        return Expansion(gradient, grams, self.mean(information))
