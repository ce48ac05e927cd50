"""The one way by which a result leaves the shares."""

import numpy as np

from mpc_service.contract.outputs import outputs_of
from mpc_service.contract.plan import Plan
from parties.engine.session import Session
from parties.learning.table import Outputs


def release(session: Session, plan: Plan, outputs: Outputs) -> list[bytes]:
    """Hand the outputs that the plan names to the recipients that it names.

    Gives this party's share if the analyst is to have it, every share if this party is a recipient, and else nothing.
    A sharing of zero is added first, so that a share says nothing even to the dealer, who knows all the masks.
    """
    named = outputs_of(plan)
    if {name: tuple(tensor.shape) for name, tensor in outputs.items()} != {n: out.shape for n, out in named.items()}:
        raise RuntimeError("the outputs are not those that the job releases")
    rings = [outputs[name].number.at(output.precision).ring for name, output in named.items()]
    if session.is_dealer:
        return []
    share = np.concatenate([ring.share.reshape(-1) for ring in rings])
    share += session.zero(share.shape)
    if plan.job.release == "analyst":
        return [share.tobytes()]
    recipients = [plan.parties.index(name) for name in plan.job.release]
    return [part.tobytes() for part in session.announce("release", share, [share.shape] * session.parties, recipients)]
