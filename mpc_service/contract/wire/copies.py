"""Which parties may be handed a copy of a result that went to the analyst. Each party's receipt says whom it allows."""

from mpc_service.contract.members.entries import Entry
from mpc_service.contract.plan.plan import Plan

COPIES = "copies"  # The detail of a receipt that lists them.
RESULT_BYTES = 256 << 20  # The longest result that a node takes.


def is_copied(plan: Plan) -> bool:
    """Return whether the job's parties may get copies of its result. Earlier plans were approved without that."""
    return plan.format >= 6 and not plan.job.to_parties and not plan.job.predicts


def copied_to(receipt: Entry) -> list[str]:
    """Return the parties that the signer of a receipt lets have a copy."""
    listed = receipt.details.get(COPIES)
    return listed.split(", ") if listed else []
