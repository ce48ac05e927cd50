"""Evaluating a stored model on all the owners' rows."""

from mpc_service.contract.errors import required
from parties.learning.dp.metrics import evaluate_privately
from parties.learning.evaluation import metrics
from parties.learning.table.pooled import Outputs
from parties.learning.tasks.steps import (
    Work,
    check_rows,
    find_table_faults,
    labels_of,
    metrics_and_verdicts,
    score_stored_model,
)


def run(work: Work) -> Outputs:
    """Give the sums that the metrics follow from, with noise or within the disclosure limits."""
    plan = work.plan
    if plan.job.privacy:
        values, _, scored = score_stored_model(work)
        return evaluate_privately(plan, scored) | {"label_gain": values["gains"][-1]}

    checked = check_rows(work)
    values, table, scored = score_stored_model(work)
    outputs = checked.counts | {"label_gain": values["gains"][-1], "fault:far": required(table.far)}
    outputs |= find_table_faults(plan, labels_of(table), outputs)
    work.progress.report("evaluating", 0, 1)
    return outputs | metrics_and_verdicts(work, checked, metrics.evaluate(plan, scored))
