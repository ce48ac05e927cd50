"""The degrees of freedom of estimates that were pooled by Rubin's rules, and the intervals and tests under them.

A model's own findings give the pooled estimates and their total standard errors. The part of each variance that is due
to the missing values follows from the standard error within the imputations, which is opened beside it.
"""

import math

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.kinds import hypotheses_of
from mpc_service.contract.models.cards import Opened
from mpc_service.contract.models.estimates import add_ratio_intervals, chi_square_test, contrast_of
from mpc_service.contract.models.fitted import Contrast, Estimates, FittedModel, Imputation
from mpc_service.contract.models.hypotheses import estimated_terms
from mpc_service.contract.plan.outputs import EVENTS
from mpc_service.contract.plan.plan import Plan

WITHIN = "within:"  # Before the name of a finding: the same without the variance between the imputations.
WITHIN_FINDINGS = ("spread", "contrast_spread")
RELATIVE_INCREASE = "relative_increase"  # For each joint test: the mean of the variance between over that within.

METHOD = "chained equations at each site, with predictive mean matching"


def barnard_rubin(share: float, imputations: int, complete: float) -> float:
    """Give the degrees of freedom of an estimate that owes this `share` of its variance to missing values.

    `complete` are those that it would have without any.
    """
    observed = (complete + 1) / (complete + 3) * complete * (1 - share)
    return 1 / (share**2 / (imputations - 1) + 1 / observed)


def joint_degrees_of_freedom(increase: float, coefficients: int, imputations: int) -> float:
    """Give the denominator's degrees of freedom of the pooled Wald test D1, as Li, Raghunathan and Rubin have them."""
    if increase <= 0:
        return math.inf
    between = coefficients * (imputations - 1)
    if between > 4:
        return 4 + (between - 4) * (1 + (1 - 2 / between) / increase) ** 2
    return between * (1 + 1 / coefficients) * (1 + 1 / increase) ** 2 / 2


class PooledInference:
    """Restates a model's intervals and p-values at the degrees of freedom that its imputations leave."""

    def __init__(self, plan: Plan, opened: Opened) -> None:
        self._card = plan.model.card
        self._opened = opened
        self._count = plan.job.data.imputation_count
        coefficients = (opened["kept"] > 0).sum() * len(opened["spread"])
        information = opened[EVENTS] + 1 if plan.design.survival else opened["tallies"][0]  # Cox has no intercept.
        self._complete = max(1.0, float(information - coefficients))

    def restate(self, model: FittedModel) -> None:
        """Restate every figure that depends on degrees of freedom, and describe the imputation."""
        model.log_likelihood = None
        model.imputation = Imputation(
            imputations=self._count, method=METHOD, missing_information={}, degrees_of_freedom={}
        )
        tables = {f" ({name})": table for name, table in model.classes.items()} if model.classes else {"": model}
        for predictor, (suffix, table) in enumerate(tables.items()):
            self._restate_table(table, predictor, suffix, model.imputation)
            add_ratio_intervals(table, model.separated)
        self._restate_terms(model)

        shares = iter(self._shares("contrast_spread").T.flat) if "contrast_spread" in self._opened else iter(())
        for combinations in (model.contrasts or {}, model.thresholds or {}):
            for name, contrast in combinations.items():
                combinations[name] = self._restated(contrast, next(shares))

    def _shares(self, finding: str) -> np.ndarray:
        """The part of each variance that is due to the missing values."""
        total = self._opened[finding]
        ratios = np.divide(self._opened[WITHIN + finding], total, out=np.ones_like(total), where=total > 0)
        return np.asarray(np.clip(1 - ratios**2, 0, 1 - 1e-9))

    def _degrees_of_freedom(self, share: float) -> float:
        return barnard_rubin(float(share), self._count, self._complete)

    def _restate_table(self, table: Estimates, predictor: int, suffix: str, imputation: Imputation) -> None:
        values = {"intercept": table.intercept, **required(table.coefficients)}
        shares = dict(
            zip(["intercept", *self._card.design.input_names], self._shares("spread")[predictor], strict=False)
        )
        for name, error in required(table.standard_errors).items():
            imputation.degrees_of_freedom[name + suffix] = None
            imputation.missing_information[name + suffix] = None
            if error is None:
                continue
            share = float(shares[name])
            degrees_of_freedom = self._degrees_of_freedom(share)
            restated = contrast_of(required(values[name]), error, degrees_of_freedom)
            required(table.intervals)[name] = restated.interval
            required(table.p_values)[name] = restated.p
            imputation.degrees_of_freedom[name + suffix] = degrees_of_freedom
            imputation.missing_information[name + suffix] = share + (1 - share) * 2 / (degrees_of_freedom + 3)

    def _restate_terms(self, model: FittedModel) -> None:
        joint_terms = list(hypotheses_of(self._card).joint_terms)
        terms = required(model.terms)
        for name, columns in estimated_terms(self._card).items():
            test = terms[name]
            if test.chi2 is None:
                continue
            if test.df == 1:  # A column that was left out has a share of 0.
                degrees_of_freedom = self._degrees_of_freedom(self._shares("spread")[:, columns].max())
            else:
                increase = float(self._opened[RELATIVE_INCREASE][joint_terms.index(name)])
                degrees_of_freedom = min(joint_degrees_of_freedom(increase, test.df, self._count), self._complete)
            terms[name] = chi_square_test(test.chi2, test.df, degrees_of_freedom)

    def _restated(self, contrast: Contrast, share: float) -> Contrast:
        if contrast.estimate is None or contrast.standard_error is None:
            return contrast
        restated = contrast_of(contrast.estimate, contrast.standard_error, self._degrees_of_freedom(share))
        return restated.model_copy(update={"p": None}) if contrast.p is None else restated
