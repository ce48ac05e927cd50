"""Ordinal regression with proportional odds.

Let u and l be the logits of reaching a row's class and of passing it. They differ by the gap g between the class's two
thresholds, and its probability is sigmoid(u) sigmoid(-l) (1 - exp(-g)). A row is therefore two binary observations,
and the last factor depends on the class alone, so that nothing is divided for each row. The lowest class has no u, and
the highest no l.

Newton's method works on the whitened coefficients and then the gaps. Each gap is scaled to a curvature near 1, since
that of a rare class is large. All zeros stand for the model without inputs, from which the fit starts.
"""

import math

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.kinds.ordinal import OrdinalRegression
from mpc_service.contract.models.cards import Card
from mpc_service.contract.plan.plan import Plan
from parties.engine.logistic import ARGUMENT_PRECISION
from parties.learning.glm.likelihood import Expansion, Likelihood, Problem
from parties.learning.glm.regression import NewtonLearner
from parties.learning.glm.robust_covariance import Scores
from parties.learning.learner import Fitting, Link
from parties.learning.linear_algebra import PRECISION, diagonal
from parties.learning.table.pooled import Outputs, by_rows
from parties.tensor import SecretTensor, linear, padded

_WEIGHT_PRECISION = 24
_NARROWEST = 2.0**-6  # Of a gap, beside its width without inputs. Inputs widen the gaps, so no optimum is near this.
_LEAST_GAP = 2.0**-21  # The reciprocal of a smaller one could overflow.
_OUT_OF_RANGE = 256  # This is taken off the value at a point with a narrower gap, so that it is refused.


class OrdinalLearner(NewtonLearner):
    """Fits the proportional odds model, and predicts each class's probability."""

    kinds = (OrdinalRegression,)

    def curvature_bound(self, plan: Plan) -> float:
        """Give the bound on any row's weight in the Hessian."""
        return 0.5

    def with_thresholds(self, problem: Problem) -> Problem:
        """Add a parameter for each gap, and make the model without inputs the origin."""
        shares = _class_shares(problem)
        below = linear(shares, lambda ring: ring.cumsum()[:-1])
        logarithms = SecretTensor.cat([below.neg() + shares.sum(), below]).log()
        logits = (logarithms[: len(below)] - logarithms[len(below) :]).at(PRECISION)
        gaps = logits[:-1] - logits[1:]
        scales = (gaps * (shares[1:-1] + gaps.square() * 0.125).inv_sqrt()).at(PRECISION)

        columns = len(problem.factor)
        count = len(gaps)
        to_thresholds = linear(scales, lambda ring: np.tril(np.broadcast_to(ring, (count, count))))
        factor = [padded(problem.factor, [(0, 0), (0, count)]), padded(to_thresholds, [(0, 0), (columns, 0)])]
        origin = [padded(logits[:1], [(0, columns - 1)]), logits[:1] - logits[1:]]
        return problem._replace(
            factor=SecretTensor.cat(factor),
            kept=SecretTensor.cat([problem.kept, SecretTensor(np.ones(count), precision=0)]),
            penalty=None if problem.penalty is None else padded(problem.penalty, [(0, count), (0, count)]),
            origin=SecretTensor.cat(origin).unsqueeze(1),
        )

    def likelihood(self, fitting: Fitting, problem: Problem) -> Likelihood:
        """Use the cumulative logit likelihood."""
        return Ordinal(problem)

    def link(self, card: Card, values: Outputs, has_label: bool) -> Link:
        """Give the logarithm of each class's probability."""
        thresholds = padded(values["thresholds"].at(PRECISION), [(1, 0)])
        widths = padded(_width_factors(thresholds[1:] - thresholds[:-1]).log().at(PRECISION), [(1, 1)])

        def log_probabilities(predictor: SecretTensor, _: SecretTensor) -> SecretTensor:
            logits = (predictor - thresholds).at(ARGUMENT_PRECISION)
            _, _, softplus = logits.logistic()
            return padded(logits - softplus, [(0, 0), (1, 0)]) - padded(softplus, [(0, 0), (0, 1)]) + widths

        return log_probabilities


class Ordinal(Likelihood):
    """The log-likelihood of the proportional odds model, for a problem that has its thresholds."""

    def __init__(self, problem: Problem) -> None:
        design = problem.rows.plan.design
        self._columns = columns = 1 + design.inputs
        super().__init__(problem._replace(factor=problem.factor[:columns, :columns]))
        self.problem = problem
        if problem.offset is None:
            self.value_floor = -1.5 * math.log(design.classes)
        else:
            self.value_floor = -_OUT_OF_RANGE / 2
        self._weight_bits = 0 if problem.weights is None else self.size.bit_length()

        origin = required(problem.origin)[:, 0]
        self._first_intercept = origin[0]
        self._first_gaps = linear(origin[columns:], lambda ring: np.diff(ring, prepend=0))
        self._least_gaps = (self._first_gaps * _NARROWEST).at(PRECISION) + _LEAST_GAP
        self._scales = diagonal(problem.factor)[columns:]
        self._shares = _class_shares(problem)[1:-1]

        # For each row and each gap: whether the gap is under the lower threshold of its class, or under the upper one.
        label = problem.rows.label.at(0)
        from_class = linear(label, lambda ring: ring[:, ::-1].cumsum(1)[:, ::-1])
        self._under_lower = from_class[:, 2:].masked()
        self._under_upper = from_class[:, 1:-1].masked()
        has_side = SecretTensor.cat([from_class[:, 1:2], from_class[:, :1] - label[:, -1:]], 1)
        self._side_weights = has_side if problem.weights is None else has_side * problem.weights

    def expand(self, coefficients: SecretTensor) -> Expansion:
        """Make one pass over the rows."""
        unbounded = (coefficients[self._columns :, 0] * self._scales + self._first_gaps).at(PRECISION)
        shortfalls = (self._least_gaps - unbounded).relu()
        gaps = unbounded + shortfalls
        self._residuals, weights, self._gap_scores, mixed, terms = self._row_terms(coefficients[: self._columns], gaps)
        values = SecretTensor.cat([self._residuals, mixed], 1)
        sums, grams = self.white.moments(values, weights, (self._weight_bits, _WEIGHT_PRECISION))
        totals = self.over_size(SecretTensor.cat([self._gap_scores, mixed], 1)).sum(0)

        # The classes' own factors. The derivative of each one's logarithm is q, and that of q is -q (1 + q).
        inverses, logarithms = _width_factors(gaps).reciprocal_and_log()
        scaled_inverses = (inverses.at(PRECISION) * self._scales).at(PRECISION)
        self._own_scores = scaled_inverses - self._scales
        own_gradient = (self._own_scores * self._shares).at(PRECISION)
        own_curvature = own_gradient * scaled_inverses

        count = len(gaps)
        nested = totals[count:][np.indices((count, count)).max(0)]  # A row that is above a gap is above the lower ones.
        among_gaps = nested * (self._scales.unsqueeze(1) * self._scales) + own_curvature * np.eye(count)
        across = (sums[:, 1:] * self._scales).neg()
        hessian = SecretTensor.cat(
            [SecretTensor.cat([grams[0], across], 1), SecretTensor.cat([across.t(), among_gaps], 1)]
        )
        gradient = SecretTensor.cat([sums[:, 0], totals[:count] * self._scales + own_gradient])
        is_out_of_range = shortfalls.sum().gt(0).at(0)
        value = self.mean(terms) + (logarithms.at(PRECISION) * self._shares).sum() - is_out_of_range * _OUT_OF_RANGE
        return Expansion(gradient.unsqueeze(1), hessian.unsqueeze(0), self.mean(weights), value)

    def findings(self, coefficients: SecretTensor, value: SecretTensor | None) -> Outputs:
        """Give the log-likelihood over the size as the fit."""
        return {"fit": required(value)}

    def scores(self) -> Scores:
        """Give each row's score for each coefficient and each gap."""

        def of_rows(*columns: SecretTensor) -> list[SecretTensor]:
            white, residuals, gap_scores, is_of_class, weights = columns
            by_gap = gap_scores * self._scales + is_of_class * weights * self._own_scores
            return [SecretTensor.cat([white * residuals, by_gap], 1)]

        is_of_class = self._under_upper - self._under_lower
        columns = self.white.formed, self._residuals, self._gap_scores, is_of_class, self.problem.row_weights
        return Scores(by_rows(of_rows, columns, cost=len(self.problem.factor))[0], None)

    def _row_terms(self, coefficients: SecretTensor, gaps: SecretTensor) -> list[SecretTensor]:
        """Give what the rows' two binary observations add up to.

        That is their residuals and their weights in the Hessian, the same by gap, and their terms of the value.
        """
        gaps = gaps.unsqueeze(1).masked()

        def of_rows(*columns: SecretTensor) -> list[SecretTensor]:
            predictor, under_lower, under_upper, side_weights = columns
            thresholds = SecretTensor.cat([under.matmul(gaps, bound=1) for under in (under_lower, under_upper)], 1)
            logits = (predictor + self._first_intercept - thresholds).at(ARGUMENT_PRECISION)
            probabilities, derivatives, softplus = logits.logistic()
            outcomes = np.array([1, 0])  # A row reaches its class, and does not pass it.
            sides = [probabilities.neg() + outcomes, derivatives.at(PRECISION), logits * outcomes - softplus]
            weighted = SecretTensor.cat([side.unsqueeze(1) for side in sides], 1) * side_weights.unsqueeze(1)
            # Every block of the Hessian takes the same rounded weights, so that it has no negative eigenvalue.
            rounded = weighted.at(_WEIGHT_PRECISION)
            lower = rounded[:, :2, :1] * under_lower.unsqueeze(1)
            by_gap = lower + rounded[:, :2, 1:] * under_upper.unsqueeze(1)
            summed = rounded.sum(2)
            return [summed[:, :1], summed[:, 1:2], by_gap[:, 0].neg(), by_gap[:, 1], summed[:, 2:]]

        columns = [self.predictors(coefficients), self._under_lower, self._under_upper, self._side_weights]
        return by_rows(of_rows, columns, cost=8 + len(gaps))


def _class_shares(problem: Problem) -> SecretTensor:
    """Give each class's total weight, over the size."""
    label = problem.rows.label
    weighted = label if problem.weights is None else label * problem.weights
    return (weighted.sum(0).at(PRECISION) * (1 / problem.rows.size)).at(PRECISION)


def _width_factors(gaps: SecretTensor) -> SecretTensor:
    """Give 1 - exp(-g) for each gap g."""
    return (gaps.neg().exp().neg() + 1).at(PRECISION)
