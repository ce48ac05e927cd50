"""The roles that a job asks for, or else gets by default.

They follow from the job, its parties, its stored model and the roster alone. Planning writes them in the plan, and
every node works them out again, so the front end cannot choose who could read the rows.
"""

from collections.abc import Iterable, Sequence

from mpc_service.contract import limits
from mpc_service.contract.attestation.requirement import Requirement
from mpc_service.contract.errors import JobError
from mpc_service.contract.job.sections import Compute
from mpc_service.contract.members.roster import NOBODY, Roster
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.plan.topology import Roles

_WITHOUT_DEALER = (
    "Without one, only noisy sums can run: statistics and federated training with privacy, on rows that are split "
    "among the parties"
)
NEEDS_DEALER = f"this job needs a third member, which deals. {_WITHOUT_DEALER}"


def roles_for(plan: Plan, roster: Roster, parties_are_open: bool = False) -> Roles:
    """Give the roles that the plan must have under this roster. Any that it has already are ignored.

    `parties_are_open` says that the job is signed and names no parties. The front end could then leave any party out,
    so the defaults do not follow from the plan's parties.
    """
    asked = plan.job.compute or Compute()
    candidates = _candidates(plan, roster, parties_are_open)
    named_holders = asked.holders or []
    _check_can_compute("compute.holders", named_holders, candidates)

    dealer = _dealer(asked, roster, candidates)
    if not dealer and not plan.only_sums:
        raise JobError(("compute.dealer", _needs_dealer(roster, candidates, named_holders)))
    eligible = [name for name in candidates if name != dealer]
    can_all_hold = set(plan.parties) <= set(eligible) and len(plan.parties) <= limits.HOLDERS
    has_everyone = set(plan.parties) == {member.name for member in roster.having("party")}
    if parties_are_open and not has_everyone:
        can_all_hold = can_all_hold and is_outside_dealer(dealer, roster)
    holders = named_holders or (plan.parties if can_all_hold else eligible[:2])
    if len(holders) < 2:
        message = (
            f"two parties besides the dealer must hold the shares, and the roster has only {', '.join(candidates)} to "
            "compute; name another dealer, or have a party that is not input-only join"
        )
        raise JobError(("compute.dealer", message))
    if set(holders) == set(plan.parties):
        holders = plan.parties
    return Roles(dealer=dealer, holders=holders, attestation=attestation_of(dealer, roster))


def attestation_of(dealer: str | None, roster: Roster) -> Requirement | None:
    """Give what the roster requires this dealer to prove, if anything."""
    member = roster.find(dealer) if dealer else None
    return member.attestation if member else None


def is_outside_dealer(name: str | None, roster: Roster) -> bool:
    """Tell whether this is the roster's dealer, which is no party of any job."""
    return any(member.name == name for member in roster.having("dealer"))


def filler_for(parties: Sequence[str], computing: Iterable[str]) -> list[str]:
    """Name the party that joins a single one, since shares need a second, though it brings nothing."""
    return sorted(set(computing) - set(parties))[:1] if len(parties) == 1 else []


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


def _needs_dealer(roster: Roster, candidates: Sequence[str], holders: Sequence[str]) -> str:
    """Say which members could deal, or else that one must join."""
    able = [member.name for member in roster.having("dealer")]
    if len(candidates) > 2:
        able += [name for name in candidates if name not in holders]
    if able:
        return f"this job needs a dealer; choose from {', '.join(able)}. {_WITHOUT_DEALER}"
    return (
        "this job needs a third member, which deals. Have a third party or an outside dealer join the roster, and "
        f"name it here. {_WITHOUT_DEALER}"
    )


def _candidates(plan: Plan, roster: Roster, parties_are_open: bool) -> list[str]:
    """List the parties that can compute: a stored model's holders, then the job's parties, and then the others.

    Each group is sorted, since neither a signature nor the roster's fingerprint need cover any order.
    """
    computing = sorted(member.name for member in roster.computing)
    parties = [] if parties_are_open else plan.parties
    preferred = [*sorted(plan.stored.holders if plan.stored else []), *sorted(parties), *computing]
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
