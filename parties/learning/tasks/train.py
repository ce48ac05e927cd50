"""Training a model, and scoring it on the holdout."""

from mpc_service.common.reading.cells import Index
from mpc_service.contract.errors import required
from mpc_service.contract.plan.outputs import KEPT, kept_of
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.tasks.additions import additions_of
from parties.learning.dp.training import train_privately
from parties.learning.evaluation import gate, metrics, scoring
from parties.learning.table.factored_rows import FactoredRows
from parties.learning.table.pooled import Outputs, Table
from parties.learning.tasks.additions import FITTERS, FOLLOWERS, SCORERS
from parties.learning.tasks.fitting import Fit, fit_model, pooled_rows
from parties.learning.tasks.steps import CheckedRows, Work, check_rows, metrics_and_verdicts


def run(work: Work) -> Outputs:
    """Train with DP-SGD if the job has privacy, and else with the learner of the model's kind."""
    if work.plan.job.privacy:
        outputs = train_privately(work.sums, work.public_model, work.progress, work.timed)
        return outputs | _kept(work.plan, outputs)
    checked = check_rows(work)
    outputs, sums_by_scope = _train_and_score(work, checked)
    return outputs | metrics_and_verdicts(work, checked, sums_by_scope)


def _train_and_score(work: Work, checked: CheckedRows) -> tuple[Outputs, dict[str, Outputs]]:
    """The outputs, and the sums over any scored rows by scope."""
    plan = work.plan
    fit = _fit(work, checked)
    outputs = dict(fit.outputs)
    scored = None
    for addition in additions_of(plan.job):
        if addition.key in SCORERS:
            scored, added = SCORERS[addition.key](work, checked, fit)
            outputs |= added
        elif not addition.replaces_fit:
            outputs |= FOLLOWERS[addition.key](work, checked, fit)
    if plan.job.gate:
        members = _score(work, outputs, fit.rows, gate.sampled(plan, "training"))
    del fit  # The training rows make room for the holdout.
    if plan.job.data.holdout:
        rows = pooled_rows(work, outputs, "holdout")
        if plan.stored and isinstance(rows, Table):
            outputs["fault:far"] = (outputs["fault:far"] + required(rows.far)).gt(0)
        scored = _score(work, outputs, rows)
    sums_by_scope = {}
    if scored:
        work.progress.report("evaluating", 0, 1)
        sums_by_scope = metrics.evaluate(plan, scored)
        outputs["label_gain"] = outputs["gains"][-1]
    outputs |= _kept(plan, outputs)
    if plan.job.gate:
        outputs |= gate.gated(plan, outputs, members, required(scored))
    return outputs, sums_by_scope


def _fit(work: Work, checked: CheckedRows) -> Fit:
    """Fit the job's own model, or have the addition do it that replaces that fit.

    Such a fit rests on further ones, which round differently in each attempt. So it cannot go on from a checkpoint.
    """
    for addition in additions_of(work.plan.job):
        if addition.replaces_fit:
            work.progress.is_due = lambda: False
            return FITTERS[addition.key](work, checked)
    return fit_model(work, checked.guard, checked.counts["tallies"])


def _score(work: Work, values: Outputs, rows: Table | FactoredRows, slots: Index | None = None) -> scoring.Scored:
    card = work.plan.model.card
    if isinstance(rows, Table):
        return scoring.score(card, values, rows, work.progress.report, slots)
    scored = scoring.score_regression(card, values, rows, work.progress.report)
    return scored if slots is None else scored.rows(slots)


def _kept(plan: Plan, outputs: Outputs) -> Outputs:
    """The findings that stay as shares."""
    return {name: outputs[name.removeprefix(KEPT)] for name in kept_of(plan)}
