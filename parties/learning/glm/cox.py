"""Cox regression. Who is at risk at each event, and the order of the times, stay secret."""

import math

from mpc_service.contract.errors import required
from mpc_service.contract.kinds.cox import CoxRegression
from mpc_service.contract.models.cards import Card
from mpc_service.contract.models.proportional_hazards import tested_terms
from mpc_service.contract.plan.plan import Plan
from parties.engine.fixed import LIMIT_BITS
from parties.learning.glm.inference import Inference
from parties.learning.glm.likelihood import EXPONENTIAL_SLACK, Expansion, Likelihood, Problem
from parties.learning.glm.proportional_hazards import Trend, time_scale, trend_tests
from parties.learning.glm.regression import NewtonLearner
from parties.learning.glm.risk_sets import RiskSets
from parties.learning.glm.robust_covariance import Scores
from parties.learning.learner import Fitting
from parties.learning.linear_algebra import PRECISION
from parties.learning.local.blocks import chunks, column_blocks
from parties.learning.table.pooled import Outputs, by_length, by_rows, total
from parties.learning.table.survival import SurvivalTimes
from parties.tensor import SecretBuffer, SecretTensor, each_positive

# While the squared hazards add up to less than 2 to twice this, no sum over a risk set can overflow.
_HAZARD_BITS = 20
_LARGEST_SCALE = 16  # Hazards that needed more would be lost in the rounding of the exponential.
_LEAST_RISK = 2.0**-20  # Of the scaled hazards.
_OUT_OF_RANGE = 256  # This is taken off the value at a point where the sums cannot be trusted, so that it is refused.


class CoxLearner(NewtonLearner):
    """Fits Cox regression."""

    kinds = (CoxRegression,)

    def fixed_columns(self, plan: Plan) -> list[int]:
        """The baseline hazard takes the place of an intercept."""
        return [0, *super().fixed_columns(plan)]

    def likelihood(self, fitting: Fitting, problem: Problem) -> Likelihood:
        """Use the partial likelihood."""
        return Cox(problem)

    def checks(self, card: Card, likelihood: Likelihood, inference: Inference) -> Outputs:
        """Test whether the hazards are proportional, if the job asks for that."""
        assert isinstance(likelihood, Cox)
        blocks = list(tested_terms(card).values())
        return trend_tests(likelihood.problem, inference, likelihood.trend(), blocks) if blocks else {}


class Cox(Likelihood):
    """The partial log-likelihood of Cox's proportional hazards model."""

    value_slack = EXPONENTIAL_SLACK
    least_ridge = 2.0**-25  # The Hessian is a difference, so rounding can leave it a negative eigenvalue.
    is_fitted_by_owners = True

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        plan = problem.rows.plan
        survival = required(plan.design.survival)
        self._times = times = SurvivalTimes(survival, problem.rows.label)
        self._risk_sets = RiskSets(times, problem.rows.is_row, problem.weights, plan.model.settings.ties == "efron")
        self._events = times.events if problem.weights is None else times.events * problem.weights
        self._event_weights = self._risk_sets.is_event
        if self._risk_sets.event_weights is not None:
            self._event_weights = self._risk_sets.event_weights
        self._tolerance = 2.0**-16 + 0.05 / self.size  # For a mean over the rows that is 0 but for rounding.
        self._mean_precision = min(20, (56 - self.size.bit_length()) // 2)
        self.value_floor = -2 * math.log(self.size) - 1 if problem.offset is None else -_OUT_OF_RANGE / 2
        self._levels = [levels.masked() for levels in times.levels]
        self._inverse_shares = [self.over_size(levels.sum(0)).reciprocal(is_signed=False) for levels in self._levels]

    @property
    def faults(self) -> Outputs:
        """Flag times that are all tied."""
        return {"fault:tied": self._risk_sets.is_tied}

    def predictors(self, coefficients: SecretTensor) -> SecretTensor:
        """Centre the linear predictor in each level of the strata, which only keeps the hazards in range."""
        predictors = super().predictors(coefficients)
        for levels, inverse_shares in zip(self._levels, self._inverse_shares, strict=True):
            means = (levels.t() @ self.over_size(predictors)) * inverse_shares.unsqueeze(1)
            predictors = predictors - levels @ means.at(PRECISION)
        return predictors

    def expand(self, coefficients: SecretTensor) -> Expansion:
        """Make one pass over the rows."""
        columns = [self.predictors(coefficients), self.problem.row_weights, self._events]
        hazards, squares, own_terms = by_rows(self._of_rows, columns, cost=8)
        scale = self._scale_for(squares.sum())
        self._hazards = (hazards * scale).at(PRECISION)
        risks = self._risk_sets.sums(self._hazards)
        columns = [risks, self._risk_sets.is_event, self._event_weights]
        inverse_risks, self._increments, risk_terms, too_small = by_rows(self._of_events, columns, cost=16)

        self._baseline = self._risk_sets.accumulated(self._increments)
        expected = (self._hazards * self._baseline).at(PRECISION)
        residuals = self._events - expected
        gradient, grams = self.white.moments(residuals, expected, (LIMIT_BITS, 28))
        self._means = self._risk_set_means(inverse_risks)

        # The residuals add up to zero, unless the baseline hazard has overflowed.
        imbalance = self.mean(residuals)
        tolerance = self._tolerance
        excesses = [squares.sum() - 1, too_small.sum(), imbalance - tolerance, imbalance.neg() - tolerance]
        is_out_of_range = total(iter(each_positive(excesses))).at(0)
        mean_events = self.mean(self._events)
        value = own_terms.sum() - risk_terms.sum() + scale.log() * mean_events - is_out_of_range * _OUT_OF_RANGE
        of_means = self._gram_of_means(None if self.problem.weights is None else self._event_weights)
        return Expansion(gradient, grams - of_means, mean_events, value)

    def trend(self) -> Trend:
        """Expand the last pass in each input's product with the time scale of the test of proportional hazards."""
        by_row = time_scale(self.problem, self._times, self._risk_sets)
        by_item = self._risk_sets.at_exits(by_row)
        powers = SecretTensor.cat([by_item, by_item.square()], 1)
        expected = (self._hazards * self._risk_sets.accumulated(powers * self._increments)).at(PRECISION)
        score, grams = self.white.moments(by_row * self._events - expected[:, :1], expected, (LIMIT_BITS, 28))
        weights = (powers * self._event_weights).at(PRECISION)
        cross, own = (grams[power] - self._gram_of_means(weights[:, power : power + 1]) for power in range(2))

        # What is expected adds up to what is observed, unless the weighted baseline hazard has overflowed.
        imbalance = self.mean(expected[:, 1:]) - self.mean(weights[:, 1:])
        return Trend(score, cross, own, imbalance.abs().gt(self._tolerance).at(0))

    def findings(self, coefficients: SecretTensor, value: SecretTensor | None) -> Outputs:
        """Give the partial log-likelihood over the size as the fit."""
        return {"fit": required(value)}

    def scores(self) -> Scores:
        """Give Lin and Wei's score residuals, one for each coefficient."""
        residuals = SecretBuffer(self.white.rows, self.white.columns, PRECISION)
        for block in column_blocks(self._means.rows, self.white.columns):
            white = self.white.formed.read(slice(0, self.white.rows))[:, block]
            means = self._means[:, block].at(PRECISION)
            expected = self._baseline * white - self._risk_sets.accumulated(means * self._increments)
            observed = (white - self._risk_sets.of_own_event(means)) * self._events
            residuals[:, block] = observed - expected * self._hazards
        return Scores(residuals[:], None)

    def _of_rows(self, predictors: SecretTensor, weights: SecretTensor, events: SecretTensor) -> list[SecretTensor]:
        """Give the rows' weighted hazards, the squares that bound their sums, and their events' terms of the value."""
        hazards = (predictors.exp() * weights).at(PRECISION)
        squares = (hazards * 2.0**-_HAZARD_BITS).at(20).square()
        return [hazards, squares, self.over_size(predictors) * events]

    def _scale_for(self, squares: SecretTensor) -> SecretTensor:
        """Give the factor for the hazards that keeps the largest sum in range, and the smallest as precise as it can.

        By Cauchy-Schwarz, a sum of hazards times a whitened column is at most their norm times the root of the size.
        """
        root = math.sqrt(self.size)
        bounded = squares.at(PRECISION).clamp((_LARGEST_SCALE * root) ** -2, 1)
        return (bounded.inv_sqrt().at(PRECISION) * (1 / root)).at(PRECISION)

    def _of_events(self, risks: SecretTensor, is_event: SecretTensor, weights: SecretTensor) -> list[SecretTensor]:
        """Give the events' inverse risks, their steps of the baseline hazard, and their terms of the value.

        The last result flags an event whose risk is too small to invert.
        """
        inverses, logs = risks.reciprocal_and_log()
        inverses = inverses.at(PRECISION) * is_event
        increments = inverses if self.problem.weights is None else inverses * weights
        terms = self.over_size(logs) * weights
        return [inverses, increments, terms, risks.lt(_LEAST_RISK).at(0) * is_event]

    def _risk_set_means(self, inverse_risks: SecretTensor) -> SecretBuffer:
        """Average the rows over each event's risk set, by their hazards. Other items get zeros."""
        means = SecretBuffer(len(inverse_risks), self.white.columns, self._mean_precision)
        for block in column_blocks(means.rows, means.width):
            white = self.white.formed.read(slice(0, self.white.rows))[:, block]
            means[:, block] = self._risk_sets.sums(self._hazards * white) * inverse_risks
        return means

    def _gram_of_means(self, weights: SecretTensor | None) -> SecretTensor:
        def of_chunk(index: slice) -> SecretTensor:
            means = self._means[index].masked()
            if weights is None:
                return self.over_size(means.t().matmul(means, bound=64 * self.size))
            return means.t() @ (means * self.over_size(weights[index]))

        return total(map(of_chunk, by_length(chunks(self._means.rows, self._means.width))))
