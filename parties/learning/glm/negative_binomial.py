"""Negative binomial regression (NB2), by maximum likelihood in the coefficients and the dispersion together.

As in Poisson regression, a count y and its expectation mu are held over the mean count m. The dispersion alpha is held
as the excess variance alpha m, and the log-likelihood is multiplied by (1 + alpha m) / m. Every sum is then near 1,
however large or dispersed the counts are. The shape r = 1 / alpha is never formed, since it could overflow.

The coefficients and the dispersion are nearly orthogonal, so each takes a step of its own from the same pass. The
standard errors come from the observed information of both. No step is halved, since the scale moves with alpha.
"""

import math
from typing import NamedTuple

from mpc_service.contract.errors import required
from mpc_service.contract.kinds.negative_binomial import MINIMUM_EXCESS, NegativeBinomialRegression
from parties.engine.functions import EXP_RANGE
from parties.learning.glm.likelihood import Expansion, Likelihood, Problem
from parties.learning.glm.newton import DECREMENT
from parties.learning.glm.poisson import LOG_ROOT_2PI, STIRLING, Poisson, PoissonLearner, mean_count, polynomial
from parties.learning.glm.robust_covariance import Scores
from parties.learning.learner import Fitting
from parties.learning.linear_algebra import PRECISION
from parties.learning.table.pooled import Outputs, by_rows
from parties.tensor import SecretTensor

_MAXIMUM_EXCESS = 2.0**20
_MAXIMUM_DISPERSION = 1024
# Poisson's fitted values are bounded by their sum, but these are not, so the exponential's clamp can bind. That changes
# only a logarithm, which is corrected, as long as the clamped expectation is still this far above the count.
_LARGEST_CLAMPED_RATIO = 1e-3
_LARGEST_RISE = 2  # A step multiplies the dispersion by at most 1 + this,
_LARGEST_FALL = 0.8  # and by at least 1 - this.

# Polynomials in 1 / z, highest power first, fitted by least squares for z >= 1. They are within 1e-5 / z of
# z (log z - digamma z) and of z^2 (trigamma z - 1 / z).
_DIGAMMA_TAIL = [0.00086935, -0.00352714, 0.00496251, -7.709e-05, -0.00834731, 2.09e-06, 0.08333329, 0.5]
_TRIGAMMA_TAIL = [0.00573934, -0.021305, 0.02625004, 0.00130629, -0.03375947, 3.724e-05, 0.16666601, 0.5]
# Within this radius of 0, the Taylor series of log(1 + u) / u is right to 1e-10.
_SERIES_RADIUS = 0.125
_LOG_RATIO_SERIES = [(-1) ** power / (power + 1) for power in range(9, -1, -1)]


class NegativeBinomialLearner(PoissonLearner):
    """Fits negative binomial regression. Its predictions are those of Poisson regression."""

    kinds = (NegativeBinomialRegression,)

    def likelihood(self, fitting: Fitting, problem: Problem) -> Likelihood:
        """Use the NB2 likelihood."""
        return NegativeBinomial(problem, mean_count(fitting.plan.model.card, required(fitting.scaling).means))


class _RowTerms(NamedTuple):
    """What the derivatives are made of, for a block of rows."""

    weight: SecretTensor
    counts: SecretTensor  # y / m.
    predictor: SecretTensor  # log(mu / m).
    score: SecretTensor  # The derivative of the scaled log-likelihood by the linear predictor.
    information: SecretTensor  # The expectation of minus its second derivative.
    ratio: SecretTensor  # (y + r) / (mu + r), which is also the observed information over the expected.
    deviation: SecretTensor  # The ratio less 1, with the digits that the subtraction would lose.
    shrinkage: SecretTensor  # r / (y + r).


class _GammaTerms(NamedTuple):
    """What is left of the gamma function and its derivatives at z, once Stirling's leading terms are taken off."""

    log_gamma: SecretTensor  # log Gamma(z) - (z - 1/2) log z + z - log sqrt(2 pi).
    digamma: SecretTensor  # z (log z - digamma z).
    trigamma: SecretTensor  # z^2 (trigamma z - 1 / z).


class NegativeBinomial(Poisson):
    """The NB2 log-likelihood."""

    has_own_information = True
    understates_steps = True

    def __init__(self, problem: Problem, mean: SecretTensor) -> None:
        super().__init__(problem, mean)
        self._excess = mean.clamp(MINIMUM_EXCESS, _MAXIMUM_EXCESS).at(PRECISION)

    @property
    def state(self) -> Outputs:
        """A checkpoint holds the excess variance too."""
        return {"excess": self._excess}

    def start(self) -> Expansion:
        """Start as Poisson regression does, at a dispersion of 1."""
        self._take_up_dispersion()
        return super().start()

    def expand(self, coefficients: SecretTensor) -> Expansion:
        """Make one pass over the rows, and take the dispersion's step.

        The observed information can overshoot from above, and the expected from below, so a step uses their mean.
        """

        def of_rows(*columns: SecretTensor) -> list[SecretTensor]:
            rows = self._terms(*columns)
            information = rows.information * ((rows.ratio + 1) * 0.5)
            return [rows.score * rows.weight, information * rows.weight, *self._dispersion_derivatives(rows)]

        self._take_up_dispersion()
        scores, information, slopes, curvatures = by_rows(of_rows, self._columns(coefficients), cost=64)
        is_far = self._judge_dispersion(slopes, curvatures, DECREMENT)
        self._excess.copy_(self._next_excess())
        return self._expansion(scores, information)._replace(is_settled=is_far.neg().at(0) + 1)

    def information(self, coefficients: SecretTensor) -> Expansion:
        """Give the observed information of the coefficients, allowing for the dispersion's having been estimated."""

        def of_rows(*columns: SecretTensor) -> list[SecretTensor]:
            rows = self._terms(*columns)
            score = rows.score * rows.weight
            return [
                SecretTensor.cat([score, score * rows.information], 1),
                rows.information * rows.ratio * rows.weight,
                self._log_likelihoods(rows),
                rows.predictor.gt(EXP_RANGE[1]).at(0) * rows.ratio.gt(_LARGEST_CLAMPED_RATIO).at(0),
                *self._dispersion_derivatives(rows),
            ]

        self._take_up_dispersion()
        columns = self._columns(coefficients, finely=True)
        scores, information, terms, too_large, self._dispersion_scores, curvatures = by_rows(of_rows, columns, cost=64)
        self._residuals = scores[:, :1]
        self._fit = terms.sum()
        is_far = self._judge_dispersion(self._dispersion_scores, curvatures, 2 * DECREMENT)
        self._failures = is_far + too_large.sum() + self._dispersion.gt(_MAXIMUM_DISPERSION)

        # This is the Schur complement, unless the dispersion is held at its limit.
        expansion = self._expansion(scores, information)
        mixed = expansion.gradient[:, 1:]
        self._tilt = (mixed * (self._dispersion_curvature.reciprocal() * (self._is_at_minimum.neg() + 1))).at(PRECISION)
        correction = (self._tilt * (self._information * self._excess_share)) @ mixed.t()
        return expansion._replace(gradient=expansion.gradient[:, :1], grams=expansion.grams - correction)

    def findings(self, coefficients: SecretTensor, value: SecretTensor | None) -> Outputs:
        """Give the log-likelihood over the size, the excess variance, and whether either was out of reach."""
        return {"fit": self._fit, "excess": self._excess, "fault:newton": self._failures}

    def scores(self) -> Scores:
        """Give the efficient score of each coefficient: its own, less its projection on the dispersion's."""

        def of_rows(white: SecretTensor, score: SecretTensor, of_dispersion: SecretTensor) -> list[SecretTensor]:
            return [white * score - of_dispersion * self._tilt.t()]

        columns = self.white.formed, self._residuals, self._dispersion_scores
        return Scores(by_rows(of_rows, columns, cost=self.white.columns)[0], None)

    def _judge_dispersion(self, scores: SecretTensor, curvatures: SecretTensor, decrement: float) -> SecretTensor:
        """Sum the rows' derivatives by log alpha, and test whether the dispersion's decrement is above this one."""
        # The sums are over the share of the excess, which keeps their digits when it is small.
        inverse_share = self._excess_share.reciprocal(is_signed=False)
        self._dispersion_score = (self.mean(scores) * inverse_share).at(PRECISION)
        self._dispersion_curvature = (self.mean(curvatures) * inverse_share).at(PRECISION)

        # At its lower limit the dispersion may still have a negative score, and any curvature.
        self._is_at_minimum = self._excess.lt(1.01 * MINIMUM_EXCESS)
        score = self._dispersion_score + self._dispersion_score.neg().relu() * self._is_at_minimum
        curvature = self._dispersion_curvature + self._dispersion_curvature.neg().relu() * self._is_at_minimum * 2
        scaled_score = (score * math.sqrt(self.size)).clamp(-1000, 1000)
        return (scaled_score.square() * self._excess_share).gt(curvature * decrement + 2.0**-30)

    def _take_up_dispersion(self) -> None:
        """Work out all that follows from the excess variance alone."""
        inflation = self._excess + 1
        self._poisson_share = inflation.reciprocal(is_signed=False).at(PRECISION)  # Of the variance at the mean count.
        self._excess_share = (self._excess * self._poisson_share).at(PRECISION)
        self._dispersion = (self._excess * self._inverse_mean).at(PRECISION)
        self._information = (self._mean * self._poisson_share).at(PRECISION)
        self.inverse_information = (self._inverse_mean * inflation).at(PRECISION)

    def _next_excess(self) -> SecretTensor:
        """Take a Newton step: in log alpha if it rises, and in alpha if it falls, since those converge the fastest.

        Raising the curvature to a multiple of the score bounds the step where the likelihood is not concave.
        """
        score = self._dispersion_score
        rise = score.relu()
        fall = rise - score
        lowest_curvature = (rise * (1 / _LARGEST_RISE) + fall * (1 / _LARGEST_FALL)).at(PRECISION)
        curvature = lowest_curvature + (self._dispersion_curvature - fall - lowest_curvature).relu()
        factor = score * curvature.reciprocal(is_signed=False) + 1
        return (self._excess * factor).clamp(MINIMUM_EXCESS, _MAXIMUM_EXCESS).at(PRECISION)

    def _damped(self, weights: SecretTensor, fitted: SecretTensor) -> SecretTensor:
        return self._inverse_variance(fitted) * weights

    def _dispersion_derivatives(self, rows: _RowTerms) -> tuple[SecretTensor, SecretTensor]:
        """Each row's first derivative of the log-likelihood by log alpha, and minus its second."""
        log_ratio, at_counts, at_shape = self._special_functions(rows)
        residual = (rows.score * self._information).at(PRECISION)  # (y - mu) r / (mu + r).
        score = rows.shrinkage * at_counts.digamma - at_shape.digamma - residual * (log_ratio - 1)
        bounded_deviation = (rows.shrinkage * rows.deviation).at(PRECISION)  # First, or a huge count overflows.
        by_shape = residual * bounded_deviation + rows.shrinkage.square() * at_counts.trigamma - at_shape.trigamma
        return score * rows.weight, (score - by_shape) * rows.weight

    def _log_likelihoods(self, rows: _RowTerms) -> SecretTensor:
        """Give each row's log-likelihood, over the size.

        Stirling's formula is folded in, so that no large terms have to cancel. Unlike Poisson's, it has no term in the
        expected count itself, which nothing bounds here.
        """
        log_ratio, at_counts, at_shape = self._special_functions(rows)
        mean = self._mean
        successor = (rows.counts * mean).at(PRECISION) + 1
        logarithm = successor.log()
        per_event = rows.predictor + mean.log() - logarithm + rows.deviation * log_ratio
        factorial = logarithm * 0.5 + polynomial(STIRLING, successor.reciprocal()) + (LOG_ROOT_2PI - 1)
        gammas = rows.shrinkage.log() * 0.5 + at_counts.log_gamma - at_shape.log_gamma
        per_row = (rows.score * self._information).at(PRECISION) * log_ratio + gammas - factorial
        terms = self.over_size(rows.counts) * per_event * mean + self.over_size(per_row)
        return terms * rows.weight

    def _terms(self, predictor: SecretTensor, counts: SecretTensor, weight: SecretTensor) -> _RowTerms:
        fitted = predictor.exp().at(PRECISION)
        inverses = self._inverse_variance(SecretTensor.cat([fitted, counts], 1))
        damping = inverses[:, :1]
        score = ((counts - fitted) * damping).at(PRECISION)
        return _RowTerms(
            weight=weight,
            counts=counts,
            predictor=predictor,
            score=score,
            information=(fitted * damping).at(PRECISION),
            ratio=((counts * self._excess_share + self._poisson_share) * damping).at(PRECISION),
            deviation=(score * self._excess_share).at(PRECISION),
            shrinkage=(inverses[:, 1:] * self._poisson_share).at(PRECISION),
        )

    def _inverse_variance(self, relative_means: SecretTensor) -> SecretTensor:
        """(1 + alpha m) / (1 + alpha mu), for means that are given over m."""
        return (relative_means * self._excess_share + self._poisson_share).reciprocal(is_signed=False).at(PRECISION)

    def _special_functions(self, rows: _RowTerms) -> tuple[SecretTensor, _GammaTerms, _GammaTerms]:
        """log(ratio) / deviation, and the gamma terms at y + r and at r. All go together, to save rounds."""
        count = len(rows.weight)
        inverses = SecretTensor.cat([rows.shrinkage * self._dispersion, self._dispersion.reshape(1, 1)]).at(PRECISION)
        log_ratios = _log_ratio(
            SecretTensor.cat([rows.ratio, inverses + 1]), SecretTensor.cat([rows.deviation, inverses])
        )
        terms = _gamma_terms(inverses, log_ratios[count:])
        at_counts = _GammaTerms._make(term[:count] for term in terms)
        at_shape = _GammaTerms._make(term[count:] for term in terms)
        beyond_clamp = (rows.predictor - EXP_RANGE[1]).relu()  # The deviation of such a row is -1.
        return log_ratios[:count] + beyond_clamp, at_counts, at_shape


def _log_ratio(ratio: SecretTensor, deviation: SecretTensor) -> SecretTensor:
    """log(ratio) / deviation, where the ratio is 1 + deviation. Near 0 a series keeps the digits."""
    is_near = deviation.abs().lt(_SERIES_RADIUS).at(0)
    by_series = polynomial(_LOG_RATIO_SERIES, deviation * is_near)
    directly = (ratio + is_near).log() * (deviation + is_near).reciprocal()
    return (directly + (by_series - directly) * is_near).at(PRECISION)


def _gamma_terms(inverse: SecretTensor, log_ratio: SecretTensor) -> _GammaTerms:
    """The terms at z, from 1 / z and z log(1 + 1 / z). The recurrence leads to z + 1, where the polynomials hold."""
    complement = (inverse + 1).reciprocal(is_signed=False).at(PRECISION)  # z / (z + 1).
    next_inverse = (inverse * complement).at(PRECISION)
    return _GammaTerms(
        log_gamma=polynomial(STIRLING, next_inverse) + log_ratio * (inverse * 0.5 + 1) - 1,
        digamma=complement * polynomial(_DIGAMMA_TAIL, next_inverse) - log_ratio + 1,
        trigamma=complement.square() * polynomial(_TRIGAMMA_TAIL, next_inverse) + next_inverse,
    )
