"""The terms and contrasts that a regression tests: what its release opens for them, and the tests that follow.

The test of one coefficient follows from its standard error. The others need covariances, which stay secret, so their
statistics are worked out on shares. `parties.learning.glm.wald` does that.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpc_service.contract.errors import required
from mpc_service.contract.job.design import Design
from mpc_service.contract.job.resolved import ResolvedJob
from mpc_service.contract.models.cards import Card, Opened, Output
from mpc_service.contract.models.contrasts import read_contrast
from mpc_service.contract.models.estimates import Floats, chi_square_test, contrast_of
from mpc_service.contract.models.fitted import ChiSquareTest, Contrast, FittedModel
from mpc_service.contract.models.scaling import combination_divisors

WALD_UNIT = 1024  # A joint statistic is opened as the root of itself over this and the padded size.

_NOT_ESTIMATED = "a coefficient was left out as constant or redundant"
_SEPARATED = "a coefficient has no finite estimate"
_UNRESOLVED = "the covariance is singular, or too small for the arithmetic"
_FEW_GROUPS = "clustered errors need more groups than there are coefficients to test"


class Fit(NamedTuple):
    """What the tests need of a fit. Each array has a row for each linear predictor, and the intercept first."""

    values: Floats  # In raw units.
    errors: Floats
    is_kept: NDArray[np.bool_]
    is_separated: NDArray[np.bool_]
    degrees_of_freedom: float  # Of the standard errors.
    correction: float  # What a clustered variance is multiplied by.
    label_scale: float  # The raw size of one unit of the linear predictor.


def contrast_multipliers(job: ResolvedJob, design: Design, has_intercept: bool) -> Floats:
    """Read the job's contrasts into a row each, with a column for the intercept and for each input."""
    names = ["intercept", *design.input_names]
    is_estimated = np.ones(len(names), bool)
    is_estimated[0] = has_intercept
    is_estimated[1:2] = not job.data.has_fixed_term
    offered = [name for name, estimated in zip(names, is_estimated, strict=True) if estimated]
    contrasts = required(job.model).contrasts or {}
    multipliers = np.zeros((len(contrasts), len(names)))
    for row, (name, text) in zip(multipliers, contrasts.items(), strict=True):
        row[is_estimated] = read_contrast(f"model.contrasts.{name}", text, offered)
    return multipliers


def estimated_terms(card: Card) -> dict[str, list[int]]:
    """Give the columns of each term but an offset or an exposure. The intercept's column is 0."""
    fixed = [0] if card.job.data.has_fixed_term else None
    return {name: [1 + place for place in places] for name, places in card.design.terms.items() if places != fixed}


@dataclass(frozen=True)
class Hypotheses:
    """The tests of a regression that is fitted by Newton's method. Each is that its coefficients, or their sum, are 0.

    Attributes:
        card: The model.
        has_intercept: Whether a contrast may name the intercept.
        thresholds: The names of an ordinal model's thresholds, whose errors are found as those of contrasts are.
    """

    card: Card
    has_intercept: bool
    thresholds: list[str]

    @property
    def predictors(self) -> int:
        """The number of linear predictors. A term is tested in all of them together, and a contrast in each."""
        return required(self.card.net).scores

    @cached_property
    def joint_terms(self) -> dict[str, list[int]]:
        """The columns of each term that has more than one coefficient."""
        terms = estimated_terms(self.card) if self.card.format >= 4 else {}
        return {name: columns for name, columns in terms.items() if len(columns) * self.predictors > 1}

    @cached_property
    def multipliers(self) -> Floats:
        """A row for each contrast and then for each threshold, with the multiplier of each raw coefficient."""
        contrasts = contrast_multipliers(self.card.job, self.card.design, self.has_intercept)
        if not (count := len(self.thresholds)):
            return contrasts
        less_intercept = -np.eye(1, contrasts.shape[1]).repeat(count, 0)
        return np.block([[contrasts, np.zeros((len(contrasts), count - 1))], [less_intercept, np.eye(count)[:, 1:]]])

    @property
    def findings(self) -> dict[str, Output]:
        """Lay out what the tests follow from, besides the coefficients and their standard errors."""
        findings: dict[str, Output] = {}
        if terms := len(self.joint_terms):
            findings |= {"wald": Output((terms,), 40), "wald_resolved": Output((terms,))}
        if contrasts := len(self.multipliers):
            findings["contrast_spread"] = Output((self.predictors, contrasts), 40)
            findings["contrast_scale"] = Output((contrasts,), 40)
        return findings

    def disclosure(self) -> Iterator[str]:
        """Tell an owner which tests a release opens."""
        if self.joint_terms:
            yield f"One joint Wald statistic for each of these terms: {', '.join(self.joint_terms)}."
        if contrasts := self.card.settings.contrasts:
            listed = "; ".join(contrasts.values())
            yield f"The standard error of each of these contrasts, which shows how its coefficients covary: {listed}."

    def summarise(self, fitted: FittedModel, opened: Opened, fit: Fit) -> list[str]:
        """Add the tests to a result, and give the reasons for those that are null."""
        untested: dict[str, list[str]] = defaultdict(list)
        fitted.terms = {}
        for name, columns in estimated_terms(self.card).items():
            fitted.terms[name], reason = self._term(name, columns, opened, fit)
            if reason:
                untested[reason].append(f"the term {name}")
        combinations = list(self._contrasts(opened, fit))
        first_threshold = len(combinations) - len(self.thresholds)
        for place, (name, _, reason) in enumerate(combinations):
            if reason:
                untested[reason].append(f"the {'contrast' if place < first_threshold else 'threshold'} {name}")
        fitted.contrasts = {name: contrast for name, contrast, _ in combinations[:first_threshold]} or None
        if self.thresholds:  # Nobody asks whether a threshold is 0.
            own = combinations[first_threshold:]
            fitted.thresholds = {name: threshold.model_copy(update={"p": None}) for name, threshold, _ in own}
        warnings = [f"There is no test of {', '.join(names)}, because {reason}." for reason, names in untested.items()]
        if any(group.factors for group in self.card.design.features):
            warnings.append(
                "A main effect beside an interaction is the effect where the other factor is 0 in its raw units, or at "
                "its reference level, and so is its test. Use model.contrasts for the effect elsewhere."
            )
        return warnings

    def _term(self, name: str, columns: list[int], opened: Opened, fit: Fit) -> tuple[ChiSquareTest, str | None]:
        """The test of a term's kept coefficients, and the reason if it is null."""
        is_kept = fit.is_kept[:, columns]
        count = int(is_kept.sum())
        untested = ChiSquareTest(chi2=None, df=count, p=None)
        if not count:
            return untested, _NOT_ESTIMATED
        if (fit.is_separated[:, columns] & is_kept).any():
            return untested, _SEPARATED
        if "groups" in opened and count >= opened["groups"]:
            return untested, _FEW_GROUPS
        if count == 1:
            (error,) = fit.errors[:, columns][is_kept]
            if not error > 0:
                return untested, _UNRESOLVED
            statistic = (fit.values[:, columns][is_kept][0] / error) ** 2
        else:
            place = list(self.joint_terms).index(name)
            if not opened["wald_resolved"][place]:
                return untested, _UNRESOLVED
            statistic = opened["wald"][place] ** 2 * WALD_UNIT * opened["size"] / fit.correction
        return chi_square_test(float(statistic), count, fit.degrees_of_freedom), None

    def _contrasts(self, opened: Opened, fit: Fit) -> Iterator[tuple[str, Contrast, str | None]]:
        """Yield each contrast with its name, and the reason if it is null. A multinomial model has one by class."""
        if not len(self.multipliers):
            return
        design = self.card.design
        scales = opened["contrast_scale"] * combination_divisors(design, self.multipliers) * fit.label_scale
        errors = opened["contrast_spread"] * scales * math.sqrt(fit.correction / float(opened["size"]))
        nothing = Contrast(estimate=None, standard_error=None, interval=None, p=None)
        for place, own_name in enumerate([*(self.card.settings.contrasts or {}), *self.thresholds]):
            is_named = self.multipliers[place] != 0
            for predictor in range(self.predictors):
                name = f"{own_name} ({design.class_names[1 + predictor]})" if self.predictors > 1 else own_name
                estimate = float(fit.values[predictor] @ self.multipliers[place])
                error = float(errors[predictor, place])
                if not fit.is_kept[predictor, is_named].all():
                    yield name, nothing, _NOT_ESTIMATED
                elif fit.is_separated[predictor, is_named].any():
                    yield name, nothing, _SEPARATED
                else:
                    yield name, contrast_of(estimate, error, fit.degrees_of_freedom), None if error > 0 else _UNRESOLVED
