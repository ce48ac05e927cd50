"""A job from the owners' rows to its secret outputs. Every node runs this, the dealer with no rows."""

from contextlib import AbstractContextManager

import numpy as np

from mpc_service.contract import limits
from mpc_service.contract.design import declared
from mpc_service.contract.outputs import FAULT
from mpc_service.contract.plan import Plan
from parties.learning import metrics, network, regression
from parties.learning.clusters import Clusters
from parties.learning.contributed_rows import ContributedRows
from parties.learning.course import Course
from parties.learning.inputs import Inputs
from parties.learning.linked_rows import LinkedRows
from parties.learning.pooling import pool_table
from parties.learning.private_training import train_privately
from parties.learning.scaling import Scaling, pool_scaling
from parties.learning.shared_rows import SharedRows
from parties.learning.statistics import exact_statistics, private_statistics
from parties.learning.sums import Sums
from parties.learning.table import Outputs, Table, total
from parties.tensor import SecretTensor, one_each


def compute(plan: Plan, own: Inputs, course: Course, timed: AbstractContextManager[object]) -> Outputs:
    """The outputs that `contract.outputs` names. `timed` is entered around the training steps alone."""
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
    elif plan.job.privacy:
        outputs |= train_privately(sums, own, course, timed)
    else:
        outputs |= _train(sums, own, Clusters(plan, own.groups, join), course, timed)
    return _withheld_on_fault(outputs)


def _train(
    sums: Sums, own: Inputs, clusters: Clusters, course: Course, timed: AbstractContextManager[object]
) -> Outputs:
    plan, shared, outputs = sums.plan, sums.shared, Outputs()
    scaling = pool_scaling(plan, own.rows, shared)
    if shared:  # No owner can count these rows for its own policy.
        least = one_each(np.array(min(own.least_rows, limits.ROWS + 1)), 0)
        outputs["fault:few"] = least.gt(scaling.tallies[0])
    # A resumed job shares its rows again, under new masks. Its model holds only for this very scaling.
    course.hold(means=scaling.means, gains=scaling.gains)
    table = pool_table(plan, own.rows, shared, (scaling.means, scaling.gains), "training", course.report)
    outputs |= {"tallies": scaling.tallies, "means": scaling.means, "gains": scaling.gains}
    outputs |= _table_faults(plan, table, scaling)

    if plan.by_newton:
        with timed:
            fitted, predict = regression.fit(plan, table, scaling, course, clusters)
        outputs |= fitted
    else:
        model = network.Network(plan, table)
        with timed:
            model.train(course)
        outputs |= model.outputs()
        predict = model.predict

    if plan.job.data.holdout:
        holdout = pool_table(plan, own.rows, shared, (scaling.means, scaling.gains), "holdout", course.report)
        course.report("evaluating", 0, 1)
        outputs |= metrics.evaluate(holdout, predict, max(plan.layers))
    return outputs


def _table_faults(plan: Plan, table: Table, scaling: Scaling) -> Outputs:
    rows = scaling.tallies[0]
    needed = 1 + plan.design.inputs if plan.by_newton and not plan.model.l2 else 1
    faults = {"fault:range": scaling.too_narrow, "fault:rows": rows.le(needed)}
    if not plan.design.classes:
        is_constant = scaling.gains[-1].le(0)
        if plan.is_poisson and not declared(plan.design.label).origin:  # The holdout alone may have events.
            is_constant = (is_constant + scaling.means[-1].lt(2.0**-30)).gt(0)
        return faults | {"fault:label": is_constant}
    absent = total(chunk.label.sum(0) for chunk in table).lt(0.5)
    faults["fault:label"] = absent.sum().ge(plan.design.classes - 1)
    return faults | ({"fault:class": absent} if plan.by_newton else {})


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
