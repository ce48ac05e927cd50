"""The roles of a plan under a roster, held to what its analyst signed and to what its contributors were promised."""

from mpc_service.contract.errors import JobError
from mpc_service.contract.job.sections import Compute
from mpc_service.contract.members.roster import Roster
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.plan.roles import filler_for, is_outside_dealer, roles_for
from mpc_service.contract.plan.topology import Roles
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.validation.plans import needed_parties
from mpc_service.contract.validation.signed_jobs import default_mode


def checked_roles(plan: Plan, roster: Roster, signed_job: Job | None) -> Roles:
    """Give the roles that the plan must have, or raise `JobError`. Planning does so, and then each node for itself."""
    needed = needed_parties(plan)
    filler = filler_for(needed, (member.name for member in roster.computing))
    if not set(plan.parties) <= {*needed, *filler}:
        raise JobError(("data.parties", "the plan has a party that neither its job nor its model calls for"))
    # The holders of sums could read no rows, so there it does not matter which parties the front end has left out.
    parties_are_open = bool(signed_job and not signed_job.data.parties) and not plan.only_sums
    roles = roles_for(plan, roster, parties_are_open)
    if plan.model.is_federated and plan.job.to_parties and not set(roles.holders) <= set(plan.job.to_parties):
        message = f"{' and '.join(roles.holders)} add up the gradients, and so learn a federated model; use shared"
        raise JobError(("training.mode", message))
    if not plan.contributed:
        return roles

    terms = plan.contributed.terms
    is_as_promised = is_outside_dealer(roles.dealer, roster) and set(terms.parties) <= set(roles.holders)
    if not terms.two_holders and not is_as_promised:
        message = (
            f"contributors were promised that an outside dealer deals and that {', '.join(terms.parties)} all hold "
            "shares; choose such roles, or set data.contributions to false"
        )
        raise JobError(("compute", message))
    if signed_job and _contributions_weaken(signed_job, plan, roles, roster):
        message = (
            f"because of the contributed rows, {' and '.join(roles.holders)} would hold shares of all rows; a signed "
            "job must name its holders for that, or set data.contributions to false"
        )
        raise JobError(("compute", message))
    return roles


def _contributions_weaken(asked: Job, plan: Plan, roles: Roles, roster: Roster) -> bool:
    """Tell whether contributed rows, which no signature covers, let owners read rows who otherwise could not."""
    all_hold_shares = roles.holders == plan.parties
    if (asked.compute or Compute()).holders or (all_hold_shares and is_outside_dealer(roles.dealer, roster)):
        return False
    mode = asked.training.mode or default_mode(plan.job, has_contributions=False)
    if asked.privacy and (asked.statistics or (plan.job.trains and mode == "federated")):
        return True
    if all_hold_shares or asked.data.parties:  # Contributions add no party to those that are named.
        return False
    keepers = plan.stored.keepers if plan.stored else []
    rows = {party: size for party, size in plan.rows.items() if size or party in keepers}
    if len(rows) < 2:
        return False
    without = roles_for(plan.model_copy(update={"rows": rows, "contributed": None}), roster, parties_are_open=True)
    return without.holders == list(rows) and set(without.holders) != set(roles.holders)
