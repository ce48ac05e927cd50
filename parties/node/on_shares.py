"""Runs the program on shares at a member of the core. Of all that a worker does, only this needs torch."""

from contextlib import AbstractContextManager, nullcontext

from mpc_service.contract.plan.plan import Plan
from parties.engine.cost_model import CountingSession
from parties.engine.deliveries import Wanted
from parties.engine.ring import Ring
from parties.engine.session import Session
from parties.learning.local.progress import Progress
from parties.learning.program import NodeInputs, compute
from parties.learning.progress import JobProgress
from parties.node.release import layouts_of
from parties.tensor import computing


def output_words(
    session: Session, plan: Plan, inputs: NodeInputs, progress: JobProgress, timed: AbstractContextManager[object]
) -> dict[str, Ring]:
    """Compute this node's share of each output, at the precision with which it is released."""
    with computing(session):
        outputs = compute(plan, inputs, progress, timed)
        return {
            name: outputs[name].number.at(output.precision).ring.share
            for layout in layouts_of(plan).values()
            for name, output in layout.items()
        }


def wanted_arrays(plan: Plan, progress: Progress) -> Wanted:
    """List what the job needs of its input-only owners, by a dry run. Noisy sums that are spent need nothing more.

    A fit that makes all its passes needs all that a shorter one does.
    """
    session = CountingSession(plan.topology, stops=False)
    output_words(session, plan, NodeInputs(), JobProgress(spent=progress.spent), nullcontext())
    return session.wanted
