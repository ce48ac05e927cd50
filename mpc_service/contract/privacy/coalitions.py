"""Which members may pool what they know in a private job, and the part of the noise that each must therefore add.

A coalition can subtract the noise that its own members drew. What the others drew must still be all that was accounted.
docs/privacy.md has the argument for each topology.
"""

from fractions import Fraction

from mpc_service.contract.errors import JobError, required
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.plan.topology import Topology

FOR_MORE_COLLUDERS = "make every party a holder, with a dealer that is none of them"


def most_colluders(topology: Topology) -> int:
    """Return the most colluders that noise can protect against: all but one of its contributors, the dealer aside."""
    return len(_contributors(topology)) - 1


def colluders_of(plan: Plan) -> int:
    """Return how many colluders a private job allows for. A plan that does not say allows for the most."""
    return required(plan.job.privacy).colluders or most_colluders(plan.topology)


def trusts_its_core(topology: Topology) -> bool:
    """Tell whether two members hold the shares of other owners' rows, so that any two of the core could read those."""
    return not topology.only_sums and set(topology.holders) != set(topology.owners)


def noise_parts(plan: Plan) -> dict[str, Fraction]:
    """Give the part of the accounted variance that each node of a private job adds, by name and in rank order.

    Against t of K contributors, each adds 1 / (K - t). If there is a dealer, each adds only 1 / K, and the dealer adds
    the t / K that the colluders could subtract. The dealer must then collude with none of them.
    """
    topology = plan.topology
    contributors = _contributors(topology)
    colluders = colluders_of(plan)
    parts = dict.fromkeys(topology.nodes, Fraction(0))
    if not topology.dealer:
        return parts | dict.fromkeys(contributors, Fraction(1, len(contributors) - colluders))
    parts[topology.dealer] = Fraction(colluders, len(contributors))
    return parts | dict.fromkeys(contributors, Fraction(1, len(contributors)))


def total_variance(plan: Plan) -> float:
    """Return the variance of the noise in a result, as a multiple of the variance that the accountant assumes.

    That is what a trusted curator would add. The excess is what a coalition could subtract.
    """
    return float(sum(noise_parts(plan).values()))


def check_colluders(plan: Plan) -> None:
    """Raise unless noise can protect against as many colluders as a private job names."""
    topology = plan.topology
    most = most_colluders(topology)
    if colluders_of(plan) <= most:
        return
    if trusts_its_core(topology):
        raise JobError(("privacy.colluders", f"{why_only_one(topology)}; set this to 1, or {FOR_MORE_COLLUDERS}"))
    message = f"of the job's {len(plan.parties)} parties, one must be left to add the noise; set this to {most} or less"
    raise JobError(("privacy.colluders", message))


def why_only_one(topology: Topology) -> str:
    """Say why a job that `trusts_its_core` allows for no more than one colluder."""
    return f"any two of {', '.join(topology.core)} could read the rows together, whatever the noise"


def _contributors(topology: Topology) -> tuple[str, ...]:
    """List the members that add equal parts of the noise: the owners of a job that is only sums, or the holders."""
    return topology.owners if topology.only_sums else topology.holders
