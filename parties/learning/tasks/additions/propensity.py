"""Propensity weights: a logistic regression of the treatment on shares, whose inverse probabilities weight the fit.

A row's stabilised weight is the proportion of rows with its treatment, over its own probability of that treatment.
"""

import dataclasses
import math

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.plan.outputs import CHANGES, EVENTS
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.tasks.additions import propensity as contract
from parties.learning.evaluation.balance import balance
from parties.learning.evaluation.scoring import score_regression
from parties.learning.linear_algebra import PRECISION
from parties.learning.local.derived import for_propensity
from parties.learning.table.pooled import Outputs, by_rows
from parties.learning.table.sums import Sums
from parties.learning.tasks.fitting import Fit, count_faults, fit_model, refit
from parties.learning.tasks.steps import CheckedRows, Work, check_rows
from parties.tensor import SecretTensor

_LARGEST_WEIGHT = 2.0 ** math.ceil(math.log2(1 + math.exp(contract.LARGEST_LOG_ODDS)))


def fit(work: Work, checked: CheckedRows) -> Fit:
    """Fit the propensity model under the disclosure limits, and then the job's own model under its weights."""
    plan = required(work.plan.propensity)
    owners = work.owners.derived(for_propensity)
    own_checks = check_rows(dataclasses.replace(work, plan=plan, sums=Sums(plan, owners, None)))
    model = refit(work, plan, owners, "fitting the propensity model", guard=own_checks.guard)
    given, is_extreme = _weights(plan, model, work)

    # Whatever a failed model has left in the weights could fail the limits on them, and so hide the true cause.
    is_constant = model.outputs["fault:label"].at(0).reshape(1)
    faults = SecretTensor.cat([is_constant, count_faults(model.outputs).at(0).reshape(1), is_extreme]).gt(0).at(0)
    is_sound = faults.sum().le(0).at(0)
    plain = model.factored_rows.is_row * (1 / _LARGEST_WEIGHT)
    given = (plain + (given - plain) * is_sound).at(PRECISION)

    weighted = fit_model(work, checked.guard, checked.counts["tallies"], modelled_weights=given)
    weights = required(weighted.weights)
    outputs = {
        contract.BALANCE: balance(model.factored_rows, weights.values, own_checks.guard.is_hidden),
        contract.EFFECTIVE_PART: weights.effective_part(),
        contract.SEPARATED: model.outputs["separated"].sum().gt(0),
        contract.PREFIX + CHANGES: own_checks.counts[CHANGES],
    }
    verdicts: Outputs = {contract.PREFIX + name: flags for name, flags in own_checks.guard.outputs.items()}
    return weighted._replace(outputs={contract.FAULTS: faults} | weighted.outputs | outputs | verdicts)


def _weights(plan: Plan, model: Fit, work: Work) -> tuple[SecretTensor, SecretTensor]:
    """Give each row's stabilised weight over the largest that it may be, and count the rows whose weight is larger."""
    scored = score_regression(plan.model.card, model.outputs, model.factored_rows, work.progress.report)
    inverse_rows = model.outputs["tallies"][0].at(PRECISION).reciprocal(is_signed=False)
    treated_part = (inverse_rows * model.outputs[EVENTS]).at(PRECISION).reshape(1, 1)
    parts = SecretTensor.cat([treated_part.neg() + 1, treated_part])

    def of_rows(logits: SecretTensor, treatments: SecretTensor) -> list[SecretTensor]:
        # Padding has neither treatment, so its weight is 0.
        log_odds_against = logits.at(PRECISION) * (treatments @ np.array([[1], [-1]])).at(0)
        inverse_probabilities = (log_odds_against.exp() + 1) * (1 / _LARGEST_WEIGHT)
        weights = inverse_probabilities.at(PRECISION) * (treatments @ parts)
        return [weights.at(PRECISION), log_odds_against.gt(contract.LARGEST_LOG_ODDS).at(0)]

    weights, is_extreme = by_rows(of_rows, [scored.scores, scored.label], cost=16)
    return weights, is_extreme.sum(0)
