"""What all regressions with standard errors have in common.

The table's Gram matrix gives a factor that whitens its columns and drops the redundant ones. A linear fit follows from
that alone. The others run Newton's method in the whitened coordinates, where correlation costs no digits.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.kinds import hypotheses_of
from mpc_service.contract.models.cards import Card
from mpc_service.contract.plan.plan import Plan
from parties.learning.glm.covariance import Covariance
from parties.learning.glm.diagnosis import Diagnosis
from parties.learning.glm.inference import Directions, Inference
from parties.learning.glm.likelihood import Likelihood, Problem
from parties.learning.glm.newton import Newton
from parties.learning.glm.robust_covariance import Clusters
from parties.learning.glm.wald import coefficient_findings, hypothesis_findings, raw_weights
from parties.learning.learner import Fitting
from parties.learning.linear_algebra import PRECISION, balanced, checked_whitening, diagonal
from parties.learning.nn.learner import NetworkLearner
from parties.learning.table.pooled import Outputs, total
from parties.learning.table.scaling import Scaling
from parties.tensor import SecretTensor


class Solution(NamedTuple):
    """A fit to the standardised table."""

    coefficients: SecretTensor  # A column for each class but the first, or else one. The intercept comes first.
    standard_errors: SecretTensor  # By class and direction: the standard error, over a scale that the kind knows.
    outputs: Outputs  # Any further findings and faults.
    covariance: Callable[[], Covariance]  # Works it out, which takes about 50 rounds.


class RegressionLearner(NetworkLearner):
    """Fits a regression exactly, or as a network of one layer if the plan trains by epochs."""

    def curvature_bound(self, plan: Plan) -> float:
        """Give the multiple of the Gram matrix that stands in for the Hessian when the columns are whitened."""
        return 1

    def fixed_columns(self, plan: Plan) -> list[int]:
        """List the columns, counting the intercept, whose coefficients are not estimated. An offset's is fixed at 1."""
        return [1] if plan.job.data.has_fixed_term else []

    def gram(self, fitting: Fitting) -> SecretTensor | None:
        """Give the Gram matrix to whiten by, if it is not the table's own."""
        return None

    def with_thresholds(self, problem: Problem) -> Problem:
        """Add any parameters that follow the coefficients of the table's columns."""
        return problem

    @abstractmethod
    def solve(self, fitting: Fitting, problem: Problem, directions: Directions) -> Solution:
        """Find the coefficients, and their standard errors along each of the whitened `directions`."""

    def fit(self, fitting: Fitting) -> Outputs:
        """Solve the problem, and test any terms of several coefficients and any contrasts."""
        plan = fitting.plan
        if not plan.model.by_newton:
            return super().fit(fitting)
        with fitting.timed:
            solution = self.solution(fitting)
        card = plan.model.card
        if not hypotheses_of(card).findings:
            return solution.outputs
        scaling = required(fitting.scaling)
        kept = solution.outputs["kept"]
        return solution.outputs | hypothesis_findings(card, scaling, solution.coefficients, solution.covariance(), kept)

    def solution(self, fitting: Fitting) -> Solution:
        """Whiten the table and solve the problem. The outputs are all the faults and findings but the tests'."""
        plan = fitting.plan
        fitting.progress.report("training", fitting.progress.first_step, plan.model.steps)
        problem, is_collinear = self._whitened(fitting)
        problem = self.with_thresholds(problem)
        directions = _directions(plan, problem.factor, required(fitting.scaling))
        solution = self.solve(fitting, problem, directions)
        outputs = solution.outputs
        # The first fault that is set is the one that is reported.
        first_faults = {name: outputs[name] for name in outputs if name == "fault:tied"}
        first_faults["fault:collinear"] = is_collinear
        if plan.job.data.group:
            first_faults["fault:groups"] = outputs["groups"].lt(2)
        findings = {
            "size": SecretTensor(problem.rows.size, precision=0),
            **coefficient_findings(plan.model.card, solution.coefficients),
            "spread": solution.standard_errors * directions.lengths.t(),
            "intercept_scale": directions.intercept_scale,
            "kept": problem.kept,
        }
        return solution._replace(outputs=first_faults | outputs | findings)

    def _whitened(self, fitting: Fitting) -> tuple[Problem, SecretTensor]:
        """The problem with its whitening factor, and whether that factor failed."""
        plan = fitting.plan
        rows = required(fitting.rows)
        scaling = required(fitting.scaling)
        l2 = plan.model.settings.l2
        columns = 1 + plan.design.inputs
        fixed_columns = self.fixed_columns(plan)
        is_free = ~np.isin(np.arange(columns), fixed_columns)
        own_gram = self.gram(fitting)
        plain = fitting.gram.matrix[:columns, :columns] * np.outer(is_free, is_free)  # Fixed columns look redundant.
        moments = plain if own_gram is None else own_gram[:columns, :columns] * np.outer(is_free, is_free)

        penalty = _penalty(plan, plain, scaling, rows.size) if l2 else None
        curvature = moments if penalty is None else moments + penalty * (1 / self.curvature_bound(plan))
        is_plain = not (fixed_columns or l2) and own_gram is None
        factor, kept, failed = fitting.gram.whitening if is_plain else checked_whitening(curvature)
        fitting.progress.hold(factor=factor, kept=kept, failed=failed)
        weights = fitting.weights.values if fitting.weights else None
        return Problem(rows, factor, kept, curvature, penalty, None, weights), failed


class NewtonLearner(RegressionLearner):
    """Solves by Newton's method."""

    @abstractmethod
    def likelihood(self, fitting: Fitting, problem: Problem) -> Likelihood:
        """Set up this kind's likelihood."""

    def checks(self, card: Card, likelihood: Likelihood, inference: Inference) -> Outputs:
        """Give the findings of any tests of the model's assumptions."""
        return {}

    def solve(self, fitting: Fitting, problem: Problem, directions: Directions) -> Solution:
        """Make the passes, and then work out the standard errors and the diagnosis."""
        plan = fitting.plan
        scaling = required(fitting.scaling)
        if plan.job.data.has_fixed_term:
            centred = problem.rows.encoded(1) - problem.rows.is_row * scaling.means[0]
            problem = problem._replace(offset=(centred.at(PRECISION) * plan.design.features[0].unit).at(PRECISION))
        likelihood = self.likelihood(fitting, problem)
        newton = Newton(likelihood, fitting)
        trial = newton.run(is_futile=total(iter([fitting.table_faults, *likelihood.faults.values()])))

        inference = Inference(newton, likelihood, trial, directions, fitting)
        findings = likelihood.findings(inference.coefficients, inference.value)
        diagnosis = Diagnosis(newton, likelihood, trial, inference, fitting).flags(findings.pop("fault:newton", 0))
        outputs = likelihood.faults | diagnosis | findings | self.checks(plan.model.card, likelihood, inference)
        meat = None
        if plan.model.card.has_sandwich_errors:
            meat = Clusters(plan, fitting.owners, fitting.join).meat(likelihood.scores(), problem.rows.is_row)
            errors = meat.standard_errors(inference.bread()) * inference.inverse_scale
            standard_errors = errors.reshape(-1, len(directions.rows))
            outputs["groups"] = meat.groups
        else:
            standard_errors = inference.standard_errors

        coefficients = problem.factor @ inference.coefficients
        if problem.origin is not None:
            coefficients = coefficients + problem.origin
        if plan.job.data.offset:
            coefficients = coefficients + offset_coefficient(plan, scaling) * np.eye(len(coefficients))[:, 1:2]
        return Solution(coefficients, standard_errors, outputs, lambda: inference.covariance(meat))


def offset_coefficient(plan: Plan, scaling: Scaling) -> SecretTensor:
    """Give the coefficient that takes the standardised offset back to its raw units."""
    deviation = scaling.inverse_scales[0].at(PRECISION).reciprocal(is_signed=False)
    return (deviation * plan.design.features[0].unit).at(PRECISION)


def _penalty(plan: Plan, gram: SecretTensor, scaling: Scaling, size: int) -> SecretTensor:
    """l2 times the variance of each input over the training rows, on a diagonal and over `size`."""
    variances = diagonal(gram) / (scaling.tallies[0] * (1 / size)).at(PRECISION)
    return (variances * (plan.model.settings.l2 / size * np.diag([0] + [1] * plan.design.inputs))).at(PRECISION)


def _directions(plan: Plan, factor: SecretTensor, scaling: Scaling) -> Directions:
    """Express each reported coefficient as a combination of the whitened ones.

    The first is the intercept at raw values of zero, which may lie very far from the data. It is also divided by
    `intercept_divisor` and `intercept_scale`, which depend only on what is released anyway.
    """
    weights, scales = raw_weights(plan.model.card, scaling, np.eye(1, len(factor)))
    rows, lengths, _ = balanced(SecretTensor.cat([weights @ factor, factor[1:]]))
    return Directions(rows, lengths, scales[0])
