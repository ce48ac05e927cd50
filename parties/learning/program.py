"""A job from the owners' rows to its secret outputs. Every node runs this, the dealer with no rows."""

from contextlib import AbstractContextManager

import numpy as np

from mpc_service.contract.plan.outputs import FAULT
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.tasks.opening import outputs_of
from parties.engine.aggregation import SecureSum
from parties.learning.aggregated.program import compute_sums
from parties.learning.inputs import Inputs
from parties.learning.progress import JobProgress
from parties.learning.table.contributed_rows import ContributedRows
from parties.learning.table.linked_rows import LinkedRows
from parties.learning.table.pooled import Outputs
from parties.learning.table.shared_rows import SharedRows
from parties.learning.table.sums import Sums
from parties.learning.tasks import RUNNERS
from parties.learning.tasks.steps import Work
from parties.tensor import SecretTensor, kept_where, summed
from parties.tensor.context import SESSION


def compute(plan: Plan, own: Inputs, progress: JobProgress, timed: AbstractContextManager[object]) -> Outputs:
    """Compute the outputs that the plan's task names. `timed` is entered around the training steps or the scoring."""
    if plan.only_sums:
        shares = compute_sums(plan, own, SecureSum(SESSION.get()), progress, timed)
        return {name: summed(shares[name], output.precision) for name, output in outputs_of(plan).items()}
    outputs = Outputs()
    shared = None
    join = None
    if plan.by_columns:
        linked = LinkedRows(plan, own.columns, progress.report)
        plan = linked.plan
        join = linked.join
        shared = SharedRows(plan, linked.read, progress.report)
        outputs["matches"] = SecretTensor(join.matches, precision=0)
        del linked
    elif plan.contributed:
        shared = SharedRows(plan, ContributedRows(plan, own.shares).read, progress.report)
    progress.steps = plan.model.steps
    work = Work(plan, own, Sums(plan, own.rows, shared), join, progress, timed)
    return _withheld_on_fault(outputs | RUNNERS[plan.job.task](work))


def _withheld_on_fault(outputs: Outputs) -> Outputs:
    """After a fault the other values mean nothing, and might tell more about the rows than a model does.

    That goes for the later faults too, so only the first that is set stays set.
    """
    faults = [name for name in outputs if name.startswith(FAULT)]
    if not faults:
        return outputs
    counts = SecretTensor.cat([outputs[name].at(0).sum().reshape(1) for name in faults]).unsqueeze(0)
    clear = (counts @ np.triu(np.ones((len(faults), len(faults) + 1)), 1)).le(0)[0]
    gates = [faults.index(name) if name in faults else -1 for name in outputs]
    return dict(zip(outputs, kept_where(clear[gates], list(outputs.values())), strict=True))
