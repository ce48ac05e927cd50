"""Training a model, and scoring it on the holdout."""

from mpc_service.common.reading.cells import Index
from mpc_service.contract.errors import required
from mpc_service.contract.plan.layout import Part
from mpc_service.contract.plan.outputs import FAULT, KEPT, kept_of
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.disclosure_limits import is_regression
from parties.learning.disclosure.guard import Guard
from parties.learning.disclosure.leverage import check_regression
from parties.learning.disclosure.products import check_interactions
from parties.learning.disclosure.weights import check_weights
from parties.learning.dp.training import train_privately
from parties.learning.evaluation import gate, metrics, scoring
from parties.learning.kinds import learner_of
from parties.learning.learner import Fitting
from parties.learning.table.factored_rows import FactoredRows
from parties.learning.table.gram import Gram
from parties.learning.table.pooled import Outputs, Table, total
from parties.learning.table.row_weights import RowWeights
from parties.learning.table.scaling import pool_scaling
from parties.learning.tasks.steps import (
    Work,
    check_rows,
    find_table_faults,
    labels_of,
    metrics_and_verdicts,
    standardised,
)
from parties.tensor import SecretTensor


def run(work: Work) -> Outputs:
    """Train with DP-SGD if the job has privacy, and else with the learner of the model's kind."""
    if work.plan.job.privacy:
        outputs = train_privately(work.sums, work.own, work.progress, work.timed)
        return outputs | _kept(work.plan, outputs)
    checked = check_rows(work)
    outputs, sums_by_scope = _train_and_score(work, checked.guard, checked.counts["tallies"])
    return outputs | metrics_and_verdicts(work, checked, sums_by_scope)


def _train_and_score(work: Work, guard: Guard, tallies: SecretTensor) -> tuple[Outputs, dict[str, Outputs]]:
    """The outputs, and the sums over any holdout by scope."""
    plan = work.plan
    outputs, rows = _fit(work, guard, tallies)
    if plan.job.gate:
        members = _score(work, outputs, rows, gate.sampled(plan, "training"))
    sums_by_scope = {}
    if plan.job.data.holdout:
        rows = _pooled(work, outputs, "holdout")
        if plan.stored and isinstance(rows, Table):
            outputs["fault:far"] = (outputs["fault:far"] + required(rows.far)).gt(0)
        holdout = _score(work, outputs, rows)
        work.progress.report("evaluating", 0, 1)
        sums_by_scope = metrics.evaluate(plan, holdout)
        outputs["label_gain"] = outputs["gains"][-1]
    outputs |= _kept(plan, outputs)
    if plan.job.gate:
        outputs |= gate.gated(plan, outputs, members, holdout)
    return outputs, sums_by_scope


def _pooled(work: Work, values: Outputs, part: Part) -> Table | FactoredRows:
    """One part of the rows under a model's scaling: factored for Newton's method, and otherwise all on shares."""
    if work.plan.model.by_newton:
        return FactoredRows(work.sums, part, (values["means"], values["gains"]), work.progress.report)
    return standardised(work, values, part)


def _score(work: Work, values: Outputs, rows: Table | FactoredRows, slots: Index | None = None) -> scoring.Scored:
    card = work.plan.model.card
    if isinstance(rows, Table):
        return scoring.score(card, values, rows, work.progress.report, slots)
    scored = scoring.score_regression(card, values, rows, work.progress.report)
    return scored if slots is None else scored.rows(slots)


def _fit(work: Work, guard: Guard, tallies: SecretTensor) -> tuple[Outputs, Table | FactoredRows]:
    """The model's findings and faults, and the training rows."""
    plan = work.plan
    start = None
    scaling = None
    if plan.stored:
        start = scoring.stored_values(plan, work.own)
        outputs = {"tallies": tallies, "means": start["means"], "gains": start["gains"]}
    else:
        scaling = pool_scaling(plan, work.own.rows, work.sums.shared, tallies)
        # A resumed job shares its rows again, under new masks. Its model holds only for this very scaling.
        work.progress.hold(means=scaling.means, gains=scaling.inverse_scales)
        outputs = {"tallies": tallies, "means": scaling.means, "gains": scaling.inverse_scales}

    rows = _pooled(work, outputs, "training")
    factored = rows if isinstance(rows, FactoredRows) else None
    gram = Gram(plan, rows) if isinstance(rows, Table) else Gram(plan, rows.table, rows.maps)
    weights = None
    if is_regression(plan):
        check_regression(guard, work.own.rows, factored, gram, (outputs["means"], outputs["gains"]), tallies[0])
    elif "leverage" in guard.checks:
        check_interactions(guard, work.sums)
    if factored and plan.job.data.weights:
        weights = RowWeights(factored, work.own.weights, work.join)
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
        own=work.own,
        gram=gram,
        rows=factored,
        weights=weights,
        table_faults=total(flags.sum() for name, flags in outputs.items() if name.startswith(FAULT)),
        scaling=scaling,
        start=start,
        join=work.join,
        progress=work.progress,
        timed=work.timed,
    )
    return outputs | learner_of(plan.model.card).fit(fitting), rows


def _kept(plan: Plan, outputs: Outputs) -> Outputs:
    """The findings that stay as shares."""
    return {name: outputs[name.removeprefix(KEPT)] for name in kept_of(plan)}
