"""All the tables of a result, under the names by which programs and files know them."""

from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.results.result import Result
from mpc_service.contract.results.summary.coefficients import Coefficients
from mpc_service.contract.results.summary.descriptive import flow_table, statistics_tables
from mpc_service.contract.results.summary.inference import inference_tables
from mpc_service.contract.results.summary.performance import performance_tables
from mpc_service.contract.results.summary.sentences import plan_of
from mpc_service.contract.results.summary.table import Table


def tables_of(result: Result, plan: Plan | None = None) -> dict[str, Table]:
    """Make the tables that a result has figures for, in the order of a paper. One without receipts needs its `plan`."""
    plan = plan or plan_of(result)
    tables: dict[str, Table] = {}
    if result.data and result.data.flow:
        tables["flow"] = flow_table(result.data.flow)
    if result.statistics:
        tables.update(statistics_tables(result.statistics, plan))
    if fit := _coefficients(result, plan):
        tables["coefficients"] = fit.table()
        if fit.scale.ratio_name:
            tables["ratios"] = fit.ratios()
        tables.update(inference_tables(fit.model, fit.scale, fit.card.settings.contrasts or {}, fit.labels))
    tables.update(performance_tables(result, plan))
    return tables


def effects_of(result: Result) -> dict[str, str]:
    """Give a regression's effects as a paper prints them, such as "2.57 (1.95 to 3.39)", by their labels."""
    fit = _coefficients(result, plan_of(result))
    return fit.effects() if fit else {}


def effect_name(result: Result) -> str:
    """Say what `effects_of` gives, such as "Odds ratio (95% CI)". It is empty unless the result is a regression's."""
    fit = _coefficients(result, plan_of(result))
    return fit.scale.heading(fit.has_intervals) if fit else ""


def _coefficients(result: Result, plan: Plan) -> Coefficients | None:
    model = result.model
    if not model or (model.coefficients is None and not model.classes):
        return None
    return Coefficients(model, plan.model.card, result.labels or {})
