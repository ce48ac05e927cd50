"""A job from the owners' rows to its secret outputs. Every node runs this, the dealer with no rows."""

from contextlib import AbstractContextManager

import numpy as np

from mpc_service.contract.design import declared
from mpc_service.contract.outputs import FAULT, KEPT, kept_of
from mpc_service.contract.plan import Part, Plan
from parties.learning import gate, metrics, regression, scoring, survival
from parties.learning.boosting import Boosting
from parties.learning.clusters import Clusters
from parties.learning.contributed_rows import ContributedRows
from parties.learning.course import Course
from parties.learning.inputs import Inputs
from parties.learning.least import few_rows, least_count
from parties.learning.linked_rows import LinkedRows
from parties.learning.network import Network
from parties.learning.pooling import pool_table
from parties.learning.private_metrics import evaluate_privately
from parties.learning.private_training import train_privately
from parties.learning.scaling import pool_scaling, pool_tallies
from parties.learning.shared_rows import SharedRows
from parties.learning.statistics import exact_statistics, private_statistics
from parties.learning.sums import Sums
from parties.learning.table import Outputs, Table, total
from parties.tensor import Join, SecretTensor


def compute(plan: Plan, own: Inputs, course: Course, timed: AbstractContextManager[object]) -> Outputs:
    """The outputs that `contract.outputs` names. `timed` is entered around the training steps, or else the scoring."""
    if plan.job.task == "release":
        return scoring.stored_values(plan, own)
    shared, join, outputs = None, None, Outputs()
    if plan.by_columns:
        linked = LinkedRows(plan, own.columns, course.report)
        plan, join, shared = linked.plan, linked.join, SharedRows(linked.plan, linked.read, course.report)
        outputs["matches"] = SecretTensor(join.matches, precision=0)
        del linked
    elif plan.contributed:
        shared = SharedRows(plan, ContributedRows(plan, own.shares).read, course.report)
    course.steps, sums = plan.steps, Sums(plan, own.rows, shared)
    if plan.job.statistics and plan.job.privacy:
        outputs |= private_statistics(sums, course.report)
    elif plan.job.statistics:
        outputs |= exact_statistics(sums, own, course.report)
    elif not plan.trains:
        outputs |= _apply(sums, own, join, course, timed)
    elif plan.job.privacy:
        outputs |= train_privately(sums, own, course, timed)
        outputs |= _kept(plan, outputs)
    else:
        outputs |= _train(sums, own, Clusters(plan, own.groups, join), course, timed)
    return _withheld_on_fault(outputs)


def _train(
    sums: Sums, own: Inputs, clusters: Clusters, course: Course, timed: AbstractContextManager[object]
) -> Outputs:
    plan, start = sums.plan, scoring.stored_values(sums.plan, own) if sums.plan.stored else None
    if start:
        outputs = {"tallies": pool_tallies(own.rows, sums.shared), "means": start["means"], "gains": start["gains"]}
    else:
        scaling = pool_scaling(plan, own.rows, sums.shared)
        # A resumed job shares its rows again, under new masks. Its model holds only for this very scaling.
        course.hold(means=scaling.means, gains=scaling.gains)
        outputs = {"tallies": scaling.tallies, "means": scaling.means, "gains": scaling.gains}
    table = _table(sums, outputs, "training", course)
    outputs |= few_rows(sums, own, outputs["tallies"])
    outputs |= {"fault:far": declared(table.far)} if start else {"fault:range": scaling.too_narrow}
    outputs |= _table_faults(plan, table, outputs)
    if plan.by_newton:
        with timed:
            outputs |= regression.fit(plan, table, scaling, course, clusters)
    elif plan.net:
        network = Network(plan, table, start)
        with timed:
            network.train(course)
        outputs |= network.outputs()
    else:
        with timed:
            outputs |= Boosting(plan, table, course).train()
    if plan.job.gate:
        members = scoring.score(plan.card, outputs, table, course.report, gate.sampled(plan, "training"))
    if plan.job.data.holdout:
        table = _table(sums, outputs, "holdout", course)
        if start:
            outputs["fault:far"] = (outputs["fault:far"] + declared(table.far)).gt(0)
        holdout = scoring.score(plan.card, outputs, table, course.report)
        outputs |= _metrics(plan, own, outputs, holdout, course)
    outputs |= _kept(plan, outputs)
    return outputs | (gate.gated(plan, outputs, members, holdout) if plan.job.gate else {})


def _kept(plan: Plan, outputs: Outputs) -> Outputs:
    return {name: outputs[name.removeprefix(KEPT)] for name in kept_of(plan)}


def _apply(
    sums: Sums, own: Inputs, join: Join | None, course: Course, timed: AbstractContextManager[object]
) -> Outputs:
    plan, values = sums.plan, scoring.stored_values(sums.plan, own)
    with timed:
        table = _table(sums, values, "training", course)
        scored = scoring.score(plan.card, values, table, course.report)
    if plan.job.privacy:
        return evaluate_privately(plan, scored) | {"label_gain": values["gains"][-1]}
    if plan.job.task == "predict":
        return {"fault:far": declared(table.far)} | scoring.predictions(plan, values, scored, join)
    outputs = {"tallies": pool_tallies(own.rows, sums.shared)}
    outputs |= few_rows(sums, own, outputs["tallies"]) | {"fault:far": declared(table.far)}
    outputs |= _table_faults(plan, table, outputs)
    return outputs | _metrics(plan, own, values, scored, course)


def _table(sums: Sums, values: Outputs, part: Part, course: Course) -> Table:
    groups = slice(len(sums.plan.design.groups))  # Rows to predict for have no label.
    scaling = values["means"][groups], values["gains"][groups]
    return pool_table(sums.plan, sums.own, sums.shared, scaling, part, course.report)


def _metrics(plan: Plan, own: Inputs, values: Outputs, scored: scoring.Scored, course: Course) -> Outputs:
    course.report("evaluating", 0, 1)
    return metrics.evaluate(plan, scored, least_count(own)) | {"label_gain": values["gains"][-1]}


def _table_faults(plan: Plan, table: Table, outputs: Outputs) -> Outputs:
    design = plan.design
    needed = 1 + design.inputs if plan.by_newton and not plan.model.l2 else int(plan.trains)
    faults = {"fault:rows": outputs["tallies"][0].le(needed)}
    if design.survival:
        counts = total(survival.tally(design.survival, chunk.label, chunk.weight) for chunk in table)
        return faults | {"fault:events": counts[-1].lt(1), "fault:tied": counts[:-1].gt(0).sum().lt(2)}
    if design.label and plan.trains:
        is_constant = outputs["gains"][-1].le(0)
        if plan.model.kind == "poisson" and not design.label.origin:  # The holdout alone may have events.
            is_constant = (is_constant + outputs["means"][-1].lt(2.0**-30)).gt(0)
        return faults | {"fault:label": is_constant}
    if design.classes:
        absent = total(chunk.label.sum(0) for chunk in table).lt(0.5)
        faults["fault:label"] = absent.sum().ge(design.classes - 1)
        faults |= {"fault:class": absent} if plan.by_newton else {}
    return faults


def _withheld_on_fault(outputs: Outputs) -> Outputs:
    """After a fault the other values mean nothing, and might tell more about the rows than a model does.

    That goes for the later faults too, so only the first that is set stays set.
    """
    faults = [name for name in outputs if name.startswith(FAULT)]
    if not faults:
        return outputs
    counts = SecretTensor.cat([outputs[name].at(0).sum().reshape(1) for name in faults]).unsqueeze(0)
    clear = (counts @ np.triu(np.ones((len(faults), len(faults) + 1)), 1)).le(0)[0].masked()
    return {
        name: clear[faults.index(name) if name in faults else -1].mul(tensor, bound=1)
        for name, tensor in outputs.items()
    }
