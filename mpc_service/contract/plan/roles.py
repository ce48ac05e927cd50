"""The roles that a job asks for, or else gets by default.

They follow from the job, its parties, its stored model and the roster alone. Planning writes them in the plan, and
every node works them out again, so the front end cannot choose who could read the rows.
"""

from collections.abc import Iterable, Sequence

from mpc_service.contract import limits
from mpc_service.contract.errors import JobError
from mpc_service.contract.job.sections import Compute
from mpc_service.contract.members.roster import NOBODY, Roster
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.plan.topology import Roles

NEEDS_DEALER = (
    "this job needs a third member, which deals. Have a third party or an outside dealer join the roster, and name it "
    "here. Without one, only noisy sums can run: statistics and federated training with privacy, on rows that are "
    "split among the parties"
)


def roles_for(plan: Plan, roster: Roster) -> Roles:
    """Give the roles that the plan must have under this roster. Any that it has already are ignored."""
    asked = plan.job.compute or Compute()
    candidates = _candidates(plan, roster)
    named_holders = asked.holders or []
    _check_can_compute("compute.holders", named_holders, candidates)

    dealer = _dealer(asked, roster, candidates)
    if not dealer and not plan.only_sums:
        raise JobError(("compute.dealer", NEEDS_DEALER))
    eligible = [name for name in candidates if name != dealer]
    can_all_hold = set(plan.parties) <= set(eligible) and len(plan.parties) <= limits.HOLDERS
    holders = named_holders or (plan.parties if can_all_hold else eligible[:2])
    if len(holders) < 2:
        message = (
            f"two parties besides the dealer must hold the shares, and the roster has only {', '.join(candidates)} to "
            "compute; name another dealer, or have a party that is not input-only join"
        )
        raise JobError(("compute.dealer", message))
    return Roles(dealer=dealer, holders=plan.parties if set(holders) == set(plan.parties) else holders)


def role_notes(plan: Plan) -> list[str]:
    """Announce holders that were left to the default, unless they are simply the job's parties."""
    topology = plan.topology
    asked = plan.job.compute or Compute()
    if asked.holders or topology.all_hold_shares or plan.only_sums:
        return []
    return [
        f"{' and '.join(topology.holders)} hold the shares and {topology.dealer} deals, so any two of those three "
        "together could read all the rows. The job's key `compute` chooses others."
    ]


def likely_core(roster: Roster) -> list[str]:
    """Name the members that compute in jobs which leave their roles to the default.

    In a small consortium that may be any. In a large one it is those that a job of all the parties would get.
    """
    computing = sorted(member.name for member in roster.computing)
    outside = [member.name for member in roster.having("dealer")]
    if len(computing) <= limits.HOLDERS:
        return computing + outside
    dealer = _dealer(Compute(), roster, computing)
    holders = [name for name in computing if name != dealer][:2]
    return [*holders, dealer] if dealer else holders


def _candidates(plan: Plan, roster: Roster) -> list[str]:
    """List the parties that can compute: a stored model's holders, then the job's parties, and then the others.

    Each group is sorted, since neither a signature nor the roster's fingerprint need cover any order.
    """
    computing = sorted(member.name for member in roster.computing)
    preferred = [*sorted(plan.stored.holders if plan.stored else []), *sorted(plan.parties), *computing]
    return [name for name in dict.fromkeys(preferred) if name in computing]


def _dealer(asked: Compute, roster: Roster, candidates: Sequence[str]) -> str | None:
    """Choose the job's own dealer, or else the roster's, or else the first candidate that is not needed to hold."""
    outside = [member.name for member in roster.having("dealer")]
    if asked.dealer and asked.dealer != NOBODY:
        _check_can_compute("compute.dealer", [asked.dealer], [*outside, *candidates])
    holders = asked.holders or candidates[:2]
    standing = [name for name in [roster.default_dealer, *outside] if name and name not in (asked.holders or [])]
    spare = [name for name in candidates if name not in holders]
    chosen = asked.dealer or next(iter([*standing, *spare]), NOBODY)
    return None if chosen == NOBODY else chosen


def _check_can_compute(key: str, names: Iterable[str], able: Sequence[str]) -> None:
    for name in names:
        if name not in able:
            raise JobError((key, f"{name} is no member that can take this role; choose from {', '.join(able)}"))
