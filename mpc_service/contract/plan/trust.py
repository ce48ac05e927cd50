"""Whom a job's owners must trust, in plain words. docs/topologies.md has the reasons."""

from dataclasses import replace

from pydantic import BaseModel, Field

from mpc_service.contract.attestation.requirement import MILAN_RISK, Requirement, platform_of
from mpc_service.contract.job.fields import added_key
from mpc_service.contract.members.roster import Roster
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.plan.topology import Topology

_FIRST_FORMAT = 7  # Earlier plans name no roles, and their results have no `trust`.


class Trust(BaseModel):
    """The members that computed a result, and which of them together could have read the rows."""

    dealer: str | None = Field(description="Null if the job needed none.")
    holders: list[str] = Field(description="The members that held shares.")
    attestation: Requirement | None = added_key()  # What the dealer proved, if it ran in a confidential VM.
    statement: str


def trust_of(plan: Plan) -> Trust | None:
    """Give what a result says of its job's roles."""
    if plan.format < _FIRST_FORMAT:
        return None
    topology = plan.topology
    statement = " ".join(_coalitions(plan, topology))
    return Trust(
        dealer=topology.dealer, holders=list(topology.holders), attestation=plan.attestation, statement=statement
    )


def attestation_warnings(plan: Plan) -> list[str]:
    """Warn if the dealer's evidence could be forged by other means than those that every attested dealer is open to."""
    requirement = plan.attestation
    if requirement and requirement.test_root:
        return [
            f"The dealer is attested under a TEST ROOT ({requirement.test_root_hash}), and not by a chip's maker. "
            "Whoever has that root's key could pose as the dealer, so the attestation proves nothing."
        ]
    if requirement and requirement.chip == "milan":
        return [f"The dealer runs on an AMD Milan chip. {MILAN_RISK}, so its host could pose as the dealer."]
    return []


def topology_under(plan: Plan, roster: Roster) -> Topology:
    """Give the plan's topology. One of an earlier format does not name its dealer, which was always the roster's."""
    if plan.format >= _FIRST_FORMAT:
        return plan.topology
    dealer = next((member.name for member in roster.having("dealer")), plan.topology.named_dealer)
    return replace(plan.topology, named_dealer=dealer, only_sums=False)


def who_could_read(plan: Plan, roster: Roster) -> list[str]:
    """Say which coalitions could read the job's rows, and what a member who deviates from the protocol could do."""
    topology = topology_under(plan, roster)
    lines = _coalitions(plan, topology)
    if topology.only_sums:
        lines.append(
            "A member that does not follow the protocol could falsify the sums, or leave out its part of the noise. "
            "Nothing would detect that."
        )
    else:
        lines.append(
            "A party or a dealer that does not follow the protocol, and that sees the result, could steer other "
            "owners' rows into it. Nothing would detect that."
        )
    if all(member.address and member.address.startswith("127.") for member in roster.nodes if not member.input_only):
        lines.append("All nodes that compute are on one machine, whose administrator could read everything.")
    return lines


def _coalitions(plan: Plan, topology: Topology) -> list[str]:
    holders = topology.holders
    if topology.only_sums:
        lines = [
            "No member gets any row, so no coalition could read the rows: each owner sends only noisy sums, under "
            "masks that it agrees with the other owners.",
            "Members that pool what they know can take out their own sums and their own noise. They then learn the "
            "sums over the other owners' rows, with the noise that is left.",
        ]
    elif topology.all_hold_shares:
        lines = [
            f"The dealer ({topology.dealer}) together with any one party ({', '.join(holders)}) could read all the "
            "rows that the job uses. Neither the dealer alone nor other parties without it could, if all follow the "
            "protocol."
        ]
    else:
        lines = [
            f"Any two of {', '.join(holders)} and {topology.dealer} together could read all the rows that the job "
            f"uses: the dealer ({topology.dealer}) with either holder of shares, or the two holders "
            f"({' and '.join(holders)}). None of them alone could, nor with any other owners, if all follow the "
            "protocol."
        ]
    if plan.matches_ids and not topology.all_hold_shares:
        lines.append(
            "A member that matches IDs, together with any one owner whose IDs it matches, could test which IDs the "
            "other tables that it matches have."
        )
    if plan.contributed:
        lines.append(f"{' and '.join(plan.contributed.terms.parties)} together could read the contributed rows.")
    if plan.attestation:
        lines += [_trust_in_hardware(plan.attestation), *attestation_warnings(plan)]
    return lines


def _trust_in_hardware(requirement: Requirement) -> str:
    maker = "Intel" if requirement.chip == "tdx" else "AMD"
    return (
        f"The dealer runs in a confidential VM ({platform_of(requirement.chip)}), whose measurement each party checks "
        f"before it shares anything. In place of a dealer's operator, the owners trust the chip's maker ({maker}), the "
        "host's physical security, and the image that has this measurement. The maker, or anyone with physical access "
        "to the host, could learn all that the dealer knows."
    )
