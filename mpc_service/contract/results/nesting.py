"""Likelihood-ratio tests between the nested analyses of a study, from the log-likelihoods that they released.

Nothing more is opened for them. A test is made only where its statistic has the usual chi-square distribution.
"""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from mpc_service.contract.errors import required
from mpc_service.contract.job.data_section import Data
from mpc_service.contract.job.declarations import NO_TERM
from mpc_service.contract.levels import fold, level_key
from mpc_service.contract.members.signing import canonical
from mpc_service.contract.models.estimates import chi_square_test
from mpc_service.contract.models.fitted import ChiSquareTest, FittedModel
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.results.result import Result

# The keys of `model` that leave the fit a plain maximum of the likelihood. Any other rules a test out.
_LIKELIHOOD_KEYS = {"kind", "ties", "strata"}
_REPORTING_KEYS = {"contrasts", "proportional_hazards", "heterogeneity", "site_estimates"}
# The keys of `data` that give a row's likelihood, and those that are compared by column or that choose no rows.
# Every other key is taken to choose the rows.
_OUTCOME_KEYS = {"label", "exposure", "offset"}
_COLUMN_KEYS = {"features", "interactions", "derive", "operands", "verbatim", "incomplete", "folds", "seed"}

_ERROR_PER_ROW = 2e-7  # What rounding on shares may add to the statistic: four times the most that was measured.
_LEAST_ERROR = 1e-3


class LikelihoodRatioTest(ChiSquareTest):
    """The test of whether an analysis fits the same rows better than another that is nested in it."""

    smaller: str
    larger: str


class _Fit(NamedTuple):
    """One analysis that was fitted by plain maximum likelihood."""

    name: str
    plan: Plan
    model: FittedModel
    inputs: set[str]

    @property
    def data(self) -> Data:
        return self.plan.job.data

    @property
    def parameters(self) -> int:
        """The coefficients that were estimated, without those that every model of this kind and label has."""
        tables = self.model.classes.values() if self.model.classes else [self.model]
        return sum(name not in self.model.redundant for table in tables for name in table.coefficients or {})


def likelihood_ratio_tests(
    plans: Mapping[str, Plan], results: Mapping[str, Result]
) -> tuple[list[LikelihoodRatioTest], list[str]]:
    """Test each pair of nested analyses, and say why a nested pair has no test or a doubtful one."""
    fits = [
        _Fit(name, plans[name], required(result.model), _inputs(plans[name].job.data))
        for name, result in results.items()
        if _is_plain_fit(plans[name], result)
    ]
    tests = []
    warnings = []
    for smaller, larger in itertools.permutations(fits, 2):
        if not _is_nested(smaller, larger):
            continue
        pair = f"{smaller.name} is nested in {larger.name}"
        if obstacle := _obstacle(smaller, larger):
            warnings.append(f"{pair}, but there is no likelihood-ratio test, because {obstacle}")
            continue
        chi2 = 2 * (required(larger.model.log_likelihood) - required(smaller.model.log_likelihood))
        error = _LEAST_ERROR + _ERROR_PER_ROW * required(larger.model.rows)
        if chi2 < -error:
            warnings.append(f"{pair}, but fits better, so there is no likelihood-ratio test. Check their warnings.")
            continue
        test = chi_square_test(max(0.0, chi2), larger.parameters - smaller.parameters)
        tests.append(LikelihoodRatioTest(smaller=smaller.name, larger=larger.name, **test.model_dump()))
        if error > 0.02 * max(chi2, test.df):
            warnings.append(f"{pair}, and on so many rows rounding can move their chi-square by {error:.1g}.")
    return tests, warnings


def _is_plain_fit(plan: Plan, result: Result) -> bool:
    """Tell whether a result has the maximum of an ordinary likelihood, of independent rows that were not drawn."""
    job, data = plan.job, plan.job.data
    if not (job.trains and job.model and result.model) or result.model.log_likelihood is None:
        return False
    if any(value for key, value in job.model if key not in _LIKELIHOOD_KEYS | _REPORTING_KEYS):
        return False
    if job.privacy or data.weights or data.group or data.holdout_fraction or data.incomplete == "multiple":
        return False
    if data.incomplete == "drop" or all(name in plan.complete for name in data.features or {}):
        return True
    return result.data is not None and result.data.imputed_cells == 0


def _inputs(data: Data) -> set[str]:
    """Describe the features and interactions so that equal descriptions span the same columns."""
    inputs = {canonical(sorted(map(fold, pair))) for pair in data.interactions}
    for name, feature in (data.features or {}).items():
        if name == NO_TERM:
            continue
        declaration = feature.model_dump(exclude={"term", "reference", "missing"})
        if values := declaration.get("values"):  # Their order only chooses the reference level.
            declaration["values"] = sorted(map(data.key_of(name), values))
        inputs.add(canonical([fold(name), declaration]))
    return inputs


def _is_nested(smaller: _Fit, larger: _Fit) -> bool:
    return (
        smaller.inputs < larger.inputs
        and _outcome(smaller) == _outcome(larger)
        and _derive_alike(smaller.data, larger.data)
    )


def _outcome(fit: _Fit) -> str:
    settings = required(fit.plan.job.model).model_dump(include=_LIKELIHOOD_KEYS)
    settings["ties"] = settings.get("ties") or "breslow"
    return canonical([settings, fit.data.model_dump(include=_OUTCOME_KEYS)])


def _derive_alike(one: Data, other: Data) -> bool:
    """Tell whether every name that both analyses have stands for the same column."""
    meanings = [
        dict.fromkeys(map(fold, data.columns), "") | {fold(name): text for name, text in data.definitions}
        for data in (one, other)
    ]
    return all(meanings[1].get(name, text) == text for name, text in meanings[0].items())


def _obstacle(smaller: _Fit, larger: _Fit) -> str | None:
    """Say why two nested analyses cannot be compared, with any fix, or return None."""
    columns = [*smaller.data.columns, *smaller.data.derived_columns]
    if _selection(smaller, columns) != _selection(larger, columns):
        return "they choose their rows differently. Give both the same parties, rules and missing codes."
    # Under one selection, the rows of one analysis are all among the other's. Equally many are then the same rows.
    if smaller.model.rows != larger.model.rows:
        return (
            f"their rows differ ({smaller.model.rows:,} and {larger.model.rows:,}). Have data.where leave out of both "
            "the rows that lack a value."
        )
    if separated := [fit.name for fit in (smaller, larger) if fit.model.separated]:
        return f"a coefficient of {separated[0]} has no finite estimate."
    if larger.parameters <= smaller.parameters:
        return f"all that {larger.name} adds is redundant."
    return None


def _selection(fit: _Fit, columns: list[str]) -> dict[str, Any]:
    """Gather all that decides which rows an analysis has before gaps are dropped, and how these columns are read."""
    data = fit.data
    selection = data.model_dump(exclude=_OUTCOME_KEYS | _COLUMN_KEYS | {"parties", "missing"})
    selection["where"] = set(map(canonical, selection["where"]))
    selection["codes"] = [(data.is_verbatim(name), set(map(level_key, data.missing_codes(name)))) for name in columns]
    if data.distinct:  # The parties' order decides which of a person's rows is kept.
        selection["parties"] = fit.plan.parties
    return selection | {"rows": fit.plan.rows, "contributed": fit.plan.contributed}
