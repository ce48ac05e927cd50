"""A job from the owners' rows to its secret outputs. The holders and the dealer all run this."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import numpy as np

from mpc_service.contract.plan.outputs import FAULT
from mpc_service.contract.plan.plan import Plan
from parties.engine.ring import Ring
from parties.learning.disclosure.guard import Guard
from parties.learning.disclosure.linkage import linkage_figures
from parties.learning.local.site import Site
from parties.learning.owners import Owners
from parties.learning.progress import JobProgress
from parties.learning.table.contributed_rows import ContributedRows
from parties.learning.table.distinct_rows import DistinctRows
from parties.learning.table.linked_rows import LinkedRows
from parties.learning.table.pooled import Outputs
from parties.learning.table.shared_rows import SharedRows
from parties.learning.table.sums import Sums
from parties.learning.tasks import RUNNERS
from parties.learning.tasks.steps import Work
from parties.tensor import SecretTensor, kept_where


@dataclass(frozen=True, repr=False)
class NodeInputs:
    """What one node brings to the program. An outside dealer, and a dry run, bring none of it.

    Attributes:
        site: What answers for it, if it is an owner.
        public_model: The words of a stored model that has no holders, which every holder of this job must have.
        seed: A secret of the node's that is the same in every attempt, from which the order of linked rows follows.
    """

    site: Site | None = None
    public_model: Ring | None = None
    seed: bytes = field(default_factory=lambda: os.urandom(32))


def compute(plan: Plan, inputs: NodeInputs, progress: JobProgress, timed: AbstractContextManager[object]) -> Outputs:
    """Compute the outputs that the plan's task names. `timed` is entered around the training steps or the scoring."""
    outputs = Outputs()
    owners = Owners(plan, inputs.site)
    shared = None
    join = None
    if plan.by_columns:
        linked = LinkedRows(plan, owners, inputs.seed, progress.report)
        plan = linked.plan
        join = linked.join
        shared = SharedRows(plan, linked.read, progress.report)
        outputs["matches"] = SecretTensor(join.matches, precision=0)
        del linked
    elif plan.job.data.distinct:
        distinct = DistinctRows(plan, owners, progress.report)
        shared = SharedRows(plan, distinct.read, progress.report, distinct.counts)
    elif plan.contributed:
        shared = SharedRows(plan, ContributedRows(plan, owners).read, progress.report)
    progress.steps = plan.model.steps
    work = Work(plan, Sums(plan, owners, shared), join, progress, timed, inputs.public_model)
    outputs |= RUNNERS[plan.job.task](work)
    if plan.job.data.is_approximate:
        outputs |= linkage_figures(Guard(plan, owners, progress.tell_owner), owners, join)
    if not plan.job.privacy:
        owners.raise_faults("answers")
    return _withheld_on_fault(outputs)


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
