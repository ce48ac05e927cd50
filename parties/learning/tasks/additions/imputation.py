"""Multiple imputation: one further fit for each completed table, pooled on shares.

All fits are under the scaling of the observed values, so that their coefficients can be added up as they are.
"""

from mpc_service.contract.errors import required
from mpc_service.contract.plan.changes import imputed_columns
from mpc_service.contract.plan.outputs import EVENTS, FAULT
from mpc_service.contract.tasks.additions.imputation import DISAGREEMENT
from parties.learning.disclosure.guard import Guard, is_any
from parties.learning.disclosure.leverage import regression_breaches
from parties.learning.glm.rubin import RubinPool
from parties.learning.linear_algebra import PRECISION
from parties.learning.local.counts import donor_counts
from parties.learning.local.derived import completed, filled_with_medians
from parties.learning.owners import Asked
from parties.learning.table.factored_rows import FactoredRows
from parties.learning.table.gram import Gram
from parties.learning.table.pooled import Outputs
from parties.learning.table.scaling import Scaling, pool_scaling
from parties.learning.table.sums import Sums
from parties.learning.tasks.fitting import Fit, refit
from parties.learning.tasks.steps import CheckedRows, Work
from parties.tensor import SecretTensor, alike

_COMMON = ("tallies", "means", "gains", "size", EVENTS)  # The outputs that no imputed value touches.
_POOLED = ("weight:0", "bias:0", "thresholds", "spread", "intercept_scale")  # Those that Rubin's rules give.


def fit(work: Work, checked: CheckedRows) -> Fit:
    """Fit the job's model to each completed table, and give the pooled model. A fault of any fit is the job's."""
    plan = work.plan
    count = plan.job.data.imputation_count
    _check_donors(work, checked.guard)
    scaling = pool_scaling(plan, work.owners, None, checked.counts["tallies"])
    observed = _check_observed_leverage(work, checked.guard, scaling)

    pool = RubinPool(plan.model.card, count, observed.size)
    sums = Outputs()
    with work.timed:
        for number in alike(range(count), lambda _: 0):
            stage = f"imputation {number + 1} of {count}"
            work.progress.report(f"drawing {stage}", 0, 1)
            owners = work.owners.derived(completed, number)
            model = refit(work, plan, owners, f"fitting {stage}", scaling, checked.guard)
            solution = required(model.solution)
            pool.add(number, solution.coefficients, solution.covariance())
            sums = {name: term + sums.get(name, 0) for name, term in _terms(model.outputs, count).items()}

    is_kept = sums["kept"].gt(0).at(0)
    pooled, is_far = pool.findings(scaling, is_kept)
    outputs = {name: value.gt(0) if _is_flag(name) else value for name, value in sums.items()}
    outputs[DISAGREEMENT] = SecretTensor.cat([is_any(is_kept * count - sums["kept"]).reshape(1), is_far.reshape(1)])
    return Fit(outputs | pooled | {name: model.outputs[name] for name in _COMMON if name in model.outputs}, observed)


def _check_donors(work: Work, guard: Guard) -> None:
    """End the job if an owner would fill a column's gaps from a few people's values, or has none to fill them from.

    The limit comes first and treats none as few, so that the error does not tell one value from none.
    """
    columns = imputed_columns(work.plan)
    if not columns:
        return
    counts = work.owners.each(Asked(donor_counts, (len(columns),), 0))
    guard.withhold_if({"donors": is_any(guard.is_below(counts), 0)})
    work.owners.raise_faults("donors")


def _check_observed_leverage(work: Work, guard: Guard, scaling: Scaling) -> FactoredRows:
    """Apply the limit on leverage to the observed values, and give the rows that it was applied to.

    Each completed table is checked too. That alone would not do, since a row that is a donor shares its leverage with
    its copies.
    """
    owners = work.owners.derived(filled_with_medians)
    standardising = scaling.means, scaling.inverse_scales
    factored = FactoredRows(Sums(work.plan, owners, None), "training", standardising, work.progress.report)
    gram = Gram(work.plan, None, factored.maps)
    guard.withhold_if(regression_breaches(guard, owners, gram, standardising, scaling.tallies[0]))
    return factored


def _is_flag(name: str) -> bool:
    return name.startswith(FAULT) or name in ("separated", "kept")


def _terms(outputs: Outputs, count: int) -> Outputs:
    """Give what one fit adds to the counts of flags, and to the means of other findings such as a dispersion."""
    return {
        name: value.at(0) if _is_flag(name) else (value * (1 / count)).at(PRECISION)
        for name, value in outputs.items()
        if name not in (*_COMMON, *_POOLED)
    }
