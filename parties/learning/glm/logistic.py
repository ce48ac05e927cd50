"""Binary and multinomial logistic regression. The first class is the reference."""

import functools
import math
from typing import NamedTuple

import numpy as np

from mpc_service.contract.kinds.logistic import LogisticRegression
from mpc_service.contract.models.scaling import likelihood_unit
from mpc_service.contract.plan.plan import Plan
from parties.engine.logistic import ARGUMENT_PRECISION
from parties.learning.glm.likelihood import Expansion, Likelihood, Problem, sum_over_size
from parties.learning.glm.regression import NewtonLearner
from parties.learning.glm.robust_covariance import Scores
from parties.learning.learner import Fitting
from parties.learning.linear_algebra import PRECISION, diagonal, whitening
from parties.learning.local.local_fit import class_pairs
from parties.learning.table.pooled import Outputs, by_rows, with_reference
from parties.learning.table.row_blocks import RowBlock, row_blocks
from parties.tensor import ExactMoments, SecretTensor
from parties.workers import map_on_shares

_PROBABILITY_PRECISION = 30
_WEIGHT_PRECISION = 19
_PLAIN_WEIGHT_BITS = -2, _WEIGHT_PRECISION  # Whole and fractional, of a weight that is at most a quarter.
_FIRTH_RIDGE = 2.0**-24  # It keeps the determinant above 0 where the rows have saturated.


class LogisticLearner(NewtonLearner):
    """Fits logistic regression."""

    kinds = (LogisticRegression,)

    def curvature_bound(self, plan: Plan) -> float:
        """Give the bound on any row's weight in the Hessian."""
        return curvature_bound(plan.design.classes)

    def likelihood(self, fitting: Fitting, problem: Problem) -> Likelihood:
        """Use the multinomial likelihood, with any class weights among the rows' weights, or else Firth's."""
        settings = fitting.plan.model.settings
        if settings.class_weight:
            problem = problem._replace(weights=_class_weighted(problem))
        return Firth(problem) if settings.firth else Logistic(problem)


def curvature_bound(classes: int) -> float:
    """Give the largest multiple of its outer product that a row can add to the Hessian."""
    return 0.25 if classes == 2 else 0.5


def _class_weighted(problem: Problem) -> SecretTensor:
    """Give the row weights under which each class counts alike, and all rows together as they did."""
    label = problem.rows.label
    weighted = label if problem.weights is None else label * problem.weights
    totals = weighted.sum(0).at(PRECISION)
    by_class = totals.reciprocal(is_signed=False) * (totals.sum() * (1 / len(totals)))
    return (weighted @ by_class.unsqueeze(1)).at(PRECISION)


class Logistic(Likelihood):
    """The binomial or multinomial log-likelihood.

    Minus its Hessian is the sum over pairs of classes of (e_a - e_b)(e_a - e_b)' times the Gram matrix under the
    weights p_a p_b. Written so, rounding in the probabilities cannot give it a negative eigenvalue.
    """

    is_fitted_by_owners = True

    def __init__(self, problem: Problem) -> None:
        classes = problem.rows.plan.design.classes
        _, pattern = class_pairs(classes)
        super().__init__(problem, pattern)
        if problem.offset is None:  # With one, all zeros can fit far worse than chance.
            self.value_floor = -1.5 * math.log(classes)
        self._weight_bits, _ = _PLAIN_WEIGHT_BITS
        if classes > 2:
            # As in scikit-learn, all classes are penalised alike: each by its distance from their mean.
            self.coupling = np.eye(classes - 1) - 1 / classes
        if problem.weights is None:
            self.curvature_bound = curvature_bound(classes)
        else:
            self._weight_bits += self.size.bit_length()

    def expand(self, coefficients: SecretTensor) -> Expansion:
        """Make one pass over the rows: a block at a time, unless it needs or keeps more than the owners' labels."""
        problem = self.problem
        has_more_columns = problem.weights is not None or problem.offset is not None
        if not (problem.rows.table or has_more_columns or problem.rows.plan.model.card.has_sandwich_errors):
            return self._expand_by_blocks(coefficients)
        self._residuals, weights, value = self._row_terms(coefficients)
        gradient, grams = self.white.moments(self._residuals, weights, (self._weight_bits, _WEIGHT_PRECISION))
        return Expansion(gradient, grams, self.mean(weights), value)

    def findings(self, coefficients: SecretTensor, value: SecretTensor | None) -> Outputs:
        """Give the log-likelihood as the fit."""
        assert value is not None
        return {"fit": value * (self.size // likelihood_unit(self.size))}

    def scores(self) -> Scores:
        """Give the residuals of each class but the first, which multiply the rows."""
        return Scores(self._residuals, self.white.formed)

    def _row_terms(self, coefficients: SecretTensor) -> tuple[SecretTensor, SecretTensor, SecretTensor]:
        """Give all rows' residuals and their weights in the Hessian, and the log-likelihood."""
        problem = self.problem
        logits = self.predictors(coefficients)
        residuals, weights, terms = _terms(logits, problem.rows.label, problem.row_weights, problem.weights is not None)
        return residuals, weights, self.mean(terms)

    def _expand_by_blocks(self, coefficients: SecretTensor) -> Expansion:
        bases = self.white.bases
        opened = bases.opened(self.white.to_bases(coefficients))
        by_block = map_on_shares(
            functools.partial(block_sums, coefficients=opened), row_blocks(self.problem.rows, bases)
        )
        sums = functools.reduce(BlockSums.plus, by_block)
        gradient, grams = self.white.from_bases(*bases.scaled(sums.moments, _PLAIN_WEIGHT_BITS))
        return Expansion(gradient, grams, sums.mean_weight, sums.value)


class BlockSums(NamedTuple):
    """What some rows add to a pass. The moments are in their owners' bases, and the others are over the size."""

    moments: ExactMoments
    mean_weight: SecretTensor
    value: SecretTensor

    def plus(self, other: "BlockSums") -> "BlockSums":
        """Add the sums of other rows."""
        return BlockSums(
            self.moments.plus(other.moments), self.mean_weight + other.mean_weight, self.value + other.value
        )


def block_sums(block: RowBlock, coefficients: SecretTensor) -> BlockSums:
    """Pass over one block of unweighted rows. `coefficients` are in each owner's basis, and have their opening."""
    residuals, weights, terms = _terms(block.bases.times(coefficients), block.label, block.is_row, is_weighted=False)
    value = sum_over_size(terms, block.size)
    moments = block.bases.exact_moments(residuals, weights, _PLAIN_WEIGHT_BITS)
    return BlockSums(moments, sum_over_size(weights, block.size), value)


def _terms(
    logits: SecretTensor, label: SecretTensor, row_weights: SecretTensor, is_weighted: bool
) -> list[SecretTensor]:
    """Give each row's residuals, its weights in the Hessian, and its term of the log-likelihood."""
    classes = label.size(1)
    of_rows = functools.partial(_binary if classes == 2 else _multinomial, is_weighted=is_weighted)
    return by_rows(of_rows, [logits, label, row_weights], cost=max(math.comb(classes, 2), 2 * classes - 2))


def _binary(
    logits: SecretTensor, label: SecretTensor, row_weights: SecretTensor, is_weighted: bool
) -> list[SecretTensor]:
    logits = logits.at(ARGUMENT_PRECISION)
    probabilities, derivatives, softplus = logits.logistic()
    positive = label[:, 1:]
    if not is_weighted:  # Padding is a row of zeros, so only its term of the value needs removing.
        return [positive - probabilities, derivatives, logits * positive - softplus * row_weights]
    terms = SecretTensor.cat([positive - probabilities, derivatives.at(PRECISION), logits * positive - softplus], 1)
    terms = terms * row_weights
    return [terms[:, :1], terms[:, 1:2], terms[:, 2:]]


def _multinomial(
    logits: SecretTensor, label: SecretTensor, row_weights: SecretTensor, is_weighted: bool
) -> list[SecretTensor]:
    classes = label.size(1)
    pairs, _ = class_pairs(classes)
    probabilities, logs = with_reference(logits.at(_PROBABILITY_PRECISION), classes).softmax_with_logs()
    probabilities = probabilities.masked()
    weights = probabilities[:, pairs[:, 0]].mul(probabilities[:, pairs[:, 1]], bound=2)
    terms = [(label - probabilities)[:, 1:], weights, (logs * label).sum(1, keepdim=True)]
    return [term * row_weights for term in terms] if is_weighted else terms


class Firth(Logistic):
    """The binomial log-likelihood plus half the logarithm of the information's determinant, which is always finite.

    See Firth, "Bias Reduction of Maximum Likelihood Estimates" (Biometrika 1993). Its gradient is that of a table in
    which each row's leverage h adds h / 2 to both classes, and steps take that table's Hessian. The standard errors
    come from the information itself.
    """

    has_own_information = True

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.curvature_bound = 0.5
        self.value_floor += self.white.columns * math.log(_FIRTH_RIDGE) / 2 / self.size

    def expand(self, coefficients: SecretTensor) -> Expansion:
        """Make one pass for the information, and another with the leverages that follow from it."""
        residuals, weights, value = self._row_terms(coefficients)
        weights = weights.settled()
        _, grams = self.white.moments(residuals, weights, _PLAIN_WEIGHT_BITS)
        ridge = (self.problem.kept.neg() + 1 + _FIRTH_RIDGE) * np.eye(self.white.columns)
        factor = whitening(grams[0] + ridge)
        penalty = diagonal(factor).log().sum().neg()
        scaled_factor = (factor * (1 / math.sqrt(self.size))).at(PRECISION)

        def adjusted(
            white: SecretTensor, positive: SecretTensor, residuals: SecretTensor, weights: SecretTensor
        ) -> list[SecretTensor]:
            leverages = (white @ scaled_factor).square().sum(1, keepdim=True) * weights
            return [residuals + leverages * (residuals - positive + 0.5), weights + weights * leverages]

        columns = self.white.formed, self.problem.rows.label[:, 1:], residuals, weights
        residuals, weights = by_rows(adjusted, columns, cost=self.white.columns)
        gradient, grams = self.white.moments(residuals, weights, (0, _WEIGHT_PRECISION))
        return Expansion(gradient, grams, self.mean(weights), value + self.over_size(penalty))

    def information(self, coefficients: SecretTensor) -> Expansion:
        """Make a pass without the penalty."""
        return super().expand(coefficients)
