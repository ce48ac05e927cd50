"""Fitting a model without privacy: a job's own, and any further regression whose coefficients stay on shares.

A further fit runs in the job's session, so every mask of it is fresh. It writes no checkpoint, and starts again if the
job is interrupted. All that it opens is its stopping bits, which `contract.tasks.additions` must disclose.
"""

from contextlib import nullcontext
from typing import NamedTuple

from mpc_service.contract.errors import required
from mpc_service.contract.plan.layout import Part
from mpc_service.contract.plan.outputs import FAULT
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.disclosure_limits import is_regression
from parties.learning.disclosure.guard import Guard
from parties.learning.disclosure.leverage import regression_breaches
from parties.learning.disclosure.products import check_interactions
from parties.learning.disclosure.weights import check_weights
from parties.learning.evaluation import scoring
from parties.learning.glm.regression import RegressionLearner, Solution
from parties.learning.kinds import learner_of
from parties.learning.learner import Fitting
from parties.learning.local import counts
from parties.learning.owners import Asked, Owners
from parties.learning.table.factored_rows import FactoredRows
from parties.learning.table.gram import Gram
from parties.learning.table.pooled import Outputs, Table, total
from parties.learning.table.row_weights import RowWeights, column_weights
from parties.learning.table.scaling import Scaling, pool_scaling
from parties.learning.table.sums import Sums
from parties.learning.tasks.steps import Work, find_table_faults, labels_of, standardised
from parties.tensor import SecretTensor


class Fit(NamedTuple):
    """A model on shares, with what it was fitted to.

    Attributes:
        outputs: Its scaling, its findings and its faults.
        rows: The training rows.
        weights: Their weights, if they have any.
        solution: For a further fit, its coefficients and the way to their covariance.
        gram: For a further fit, the Gram matrix of its rows.
    """

    outputs: Outputs
    rows: Table | FactoredRows
    weights: RowWeights | None = None
    solution: Solution | None = None
    gram: Gram | None = None

    @property
    def factored_rows(self) -> FactoredRows:
        """The training rows, for code that runs only after Newton's method."""
        assert isinstance(self.rows, FactoredRows)
        return self.rows


def count_faults(outputs: Outputs) -> SecretTensor:
    """Count the fault flags that are set. If there are any, the other outputs may be any words of the ring."""
    return total(flags.sum() for name, flags in outputs.items() if name.startswith(FAULT))


def fit_model(
    work: Work,
    guard: Guard | None,
    tallies: SecretTensor,
    scaling: Scaling | None = None,
    modelled_weights: SecretTensor | None = None,
) -> Fit:
    """Fit the model of a plan to its training rows.

    Args:
        work: The plan and the rows.
        guard: What applies the disclosure limits on a model. One of which nothing is released needs none.
        tallies: The counts of the training and the held-out rows, and any after those.
        scaling: The means and scales to standardise by, if not those of these rows.
        modelled_weights: A weight from 0 to 1 for each row, if the job's weights come from a model.
    """
    fitting, outputs, rows = _prepared(work, guard, tallies, scaling, modelled_weights)
    return Fit(outputs | learner_of(work.plan.model.card).fit(fitting), rows, fitting.weights)


def refit(
    work: Work, plan: Plan, owners: Owners, stage: str, scaling: Scaling | None = None, guard: Guard | None = None
) -> Fit:
    """Fit a further regression to the owners' rows in a split by rows. Nothing of it is opened but its stopping bits.

    Args:
        work: The job that it is a part of.
        plan: The regression, among the same parties.
        owners: The owners, with their rows as that plan encodes them.
        stage: What the job reports that it is doing, such as "fitting fold 2 of 5".
        scaling: The means and scales to standardise by, if not those of these rows.
        guard: What applies the disclosure limits, if the estimates go into some that are released.
    """
    further = Work(plan, Sums(plan, owners, None), None, work.progress.of_further_fit(stage), nullcontext())
    fitting, outputs, rows = _prepared(further, guard, owners.summed(Asked(counts.tallies, (3,), 0)), scaling, None)
    learner = learner_of(plan.model.card)
    assert isinstance(learner, RegressionLearner)
    solution = learner.solution(fitting)
    return Fit(outputs | solution.outputs, rows, fitting.weights, solution, fitting.gram)


def pooled_rows(work: Work, values: Outputs, part: Part) -> Table | FactoredRows:
    """Bring one part of the rows under a model's scaling: factored for Newton's method, and else all on shares."""
    if work.plan.model.by_newton:
        return FactoredRows(work.sums, part, (values["means"], values["gains"]), work.progress.report)
    return standardised(work, values, part)


def _prepared(
    work: Work,
    guard: Guard | None,
    tallies: SecretTensor,
    scaling: Scaling | None,
    modelled_weights: SecretTensor | None,
) -> tuple[Fitting, Outputs, Table | FactoredRows]:
    """Bring the rows onto shares and check them. Give what a learner needs, the scaling and faults, and the rows."""
    plan = work.plan
    start = None
    if plan.stored:
        start = scoring.stored_values(plan, work.owners, work.public_model)
        outputs = {"tallies": tallies, "means": start["means"], "gains": start["gains"]}
    else:
        scaling = scaling or pool_scaling(plan, work.owners, work.sums.shared, tallies)
        # A resumed job shares its rows again, under new masks. Its model holds only for this very scaling.
        work.progress.hold(means=scaling.means, gains=scaling.inverse_scales)
        outputs = {"tallies": tallies, "means": scaling.means, "gains": scaling.inverse_scales}

    rows = pooled_rows(work, outputs, "training")
    factored = rows if isinstance(rows, FactoredRows) else None
    gram = Gram(plan, rows) if isinstance(rows, Table) else Gram(plan, rows.table, rows.maps)
    if guard and is_regression(plan):
        _check_regression(work, guard, gram, outputs)
    elif guard and "leverage" in guard.checks:
        check_interactions(guard, work.sums)

    weights = None
    if factored and plan.job.data.weights:
        if modelled_weights is None:
            weights = RowWeights(factored, column_weights(factored, work.join))
        else:
            weights = RowWeights(factored, modelled_weights)
        if guard:
            check_weights(guard, weights, tallies[0])
        outputs["fault:weights"] = weights.faults(gram.whitening)

    if scaling:
        outputs["fault:range"] = scaling.too_narrow
    else:
        outputs["fault:far"] = required(required(gram.table).far)
    labels = labels_of(rows) if isinstance(rows, Table) else rows.label_blocks()
    outputs |= find_table_faults(plan, labels, outputs)
    fitting = Fitting(
        plan=plan,
        owners=work.owners,
        gram=gram,
        rows=factored,
        weights=weights,
        table_faults=count_faults(outputs),
        scaling=scaling,
        start=start,
        join=work.join,
        progress=work.progress,
        timed=work.timed,
    )
    return fitting, outputs, rows


def _check_regression(work: Work, guard: Guard, gram: Gram, outputs: Outputs) -> None:
    """Apply the limits on a regression's parameters and leverage.

    Leverage does not depend on the scaling, but its arithmetic needs columns of about unit size. A stored model's
    scaling was made for other rows, so these are then standardised once more, by their own.
    """
    plan = work.plan
    tallies = outputs["tallies"]
    lost_columns = None
    if plan.stored and "leverage" in guard.checks:
        own = pool_scaling(plan, work.owners, work.sums.shared, tallies)
        outputs = {"means": own.means, "gains": own.inverse_scales}
        gram = Gram(plan, standardised(work, outputs, "training"))
        lost_columns = own.too_narrow[: len(plan.design.features)].sum()
    standardising = outputs["means"], outputs["gains"]
    guard.withhold_if(regression_breaches(guard, work.owners, gram, standardising, tallies[0], lost_columns))
