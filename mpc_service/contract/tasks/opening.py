"""Everything that a job opens, for the machines and in plain words: its task's outputs, and those of every task.

A party sends shares of exactly these, and the recipient adds them up.
"""

from collections.abc import Sequence

import numpy as np

from mpc_service.contract.errors import ServiceError
from mpc_service.contract.models.cards import Opened, Output, count_of, decoded
from mpc_service.contract.plan import earlier_formats
from mpc_service.contract.plan.outputs import SALT_BYTES
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy import disclosure_limits
from mpc_service.contract.privacy.mechanisms import releases_of
from mpc_service.contract.results.flow import flow_lines
from mpc_service.contract.results.linkage import linkage_lines, linkage_outputs
from mpc_service.contract.tasks import task_of


def outputs_of(plan: Plan) -> dict[str, Output]:
    """Lay out what goes to the recipients of the result, by name, in the order in which it travels."""
    if plan.format == 1:
        return earlier_formats.first_outputs(plan)
    outputs = {}
    if plan.by_columns:
        outputs["matches"] = Output(())
    outputs |= linkage_outputs(plan)
    if disclosure_limits.limits_apply(plan):
        for limit, terms in disclosure_limits.checks_of(plan).items():
            outputs[disclosure_limits.FLAGS + limit] = Output((len(terms),))
        outputs[disclosure_limits.ENFORCED] = Output(())
    return outputs | task_of(plan.job).outputs(plan)


def disclosure_of(plan: Plan) -> list[str]:
    """Tell an owner in plain words all that the job opens."""
    job = plan.job
    lines = task_of(job).disclose(plan) + flow_lines(plan)
    if disclosure_limits.limits_apply(plan):
        lines.append(
            "To every party and the front end too: which disclosure limits the job breaches, and for which terms."
        )
    if job.gate:
        lines.append(
            f"To every party and the front end too: whether the loss attack's AUC, over all parties' rows, is clearly "
            f"below {job.gate:g}. If it is not, nothing of the model is opened, and it stays as shares."
        )
    if plan.stored and plan.stored.holders and (job.reads_rows or job.serves):
        if job.trains:
            lines.append(f"What is trained from {plan.stored.id} gives that model away.")
        else:
            lines.append(
                f"The job counts as {plan.queries:,} queries to {plan.stored.id}. Enough of those can copy it."
            )
    return lines + linkage_lines(plan, matchers_of(plan))


def matchers_of(plan: Plan) -> str:
    """Name who matches the hashed IDs."""
    topology = plan.topology
    if topology.all_hold_shares:
        return "the dealer"
    return f"the members that match them (some of {', '.join(topology.core)})"


def check_outputs(plan: Plan) -> None:
    """Raise unless all that the job opens can be worked out, within the limits."""
    outputs_of(plan)
    releases_of(plan)


def reconstruct(plan: Plan, shares: Sequence[bytes]) -> Opened:
    """Add up the holders' shares of the outputs."""
    layout = outputs_of(plan)
    size = 8 * count_of(layout) + SALT_BYTES
    if len(shares) != len(plan.topology.holders) or any(len(share) != size for share in shares):
        raise ServiceError("The parties' shares do not fit the job. Run one version on every node.")
    return decoded(layout, np.sum([np.frombuffer(share, "<i8") for share in shares], axis=0))
