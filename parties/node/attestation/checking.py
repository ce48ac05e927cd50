"""A party's check of the attested dealer, which comes before it takes a key from that dealer or sends it anything."""

from typing import NamedTuple

from mpc_service.common.clock import Clock
from mpc_service.common.home import Home
from mpc_service.contract.attestation.evidence import Attestation
from mpc_service.contract.attestation.requirement import AttestationError
from mpc_service.contract.errors import InputError, ServiceError, required
from mpc_service.contract.members.identity import Credentials, Membership
from mpc_service.contract.members.roster import Member
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.wire.attesting import DealerUnreachableError, attest, dealer_certificate
from parties.node import log
from parties.node.policy import read_policy
from parties.transport.errors import PeerLostError


class Checked(NamedTuple):
    """The members that a node may link to for a job, and the attestation that its receipt names, if there is one."""

    membership: Membership
    attestation: Attestation | None = None


def check_dealer(home: Home, plan: Plan, clock: Clock) -> Checked:
    """Challenge the job's dealer if it is attested, and give a roster with the certificate that it has proved.

    A job keeps to the key of its first attempt. A dealer that has booted since has lost the secrets from which it
    shuffles linked rows, so a resumed job would score its model on rows that it has trained on.
    """
    if not plan.attestation or home.card().name == plan.topology.dealer:
        return Checked(home)
    membership, attestation = _challenge(home, plan, clock)
    earlier = log.entries_about(home, [plan.id], ["attested"])
    if not earlier:
        log.record(home, "attested", clock, job=plan.id, attestation=attestation.model_dump_json())
        return Checked(membership, attestation)
    first = Attestation.model_validate_json(earlier[0].details["attestation"])
    if first.evidence.binding.certificate != attestation.evidence.binding.certificate:
        raise ServiceError(
            "the attested dealer has started again since this job began, and kept nothing; submit it again"
        )
    return Checked(membership, first)


def card_to_dial(home: Home, member: Member, clock: Clock) -> Member:
    """Give a member's card with its certificate, for a call outside any job. An attested dealer must prove its own."""
    if not member.attestation:
        return member
    membership, _ = _challenge(home, None, clock)
    return required(membership.roster().attested_dealer)


def _challenge(home: Home, plan: Plan | None, clock: Clock) -> tuple[Credentials, Attestation]:
    verifier = Credentials(home.identity(), home.roster())
    dealer = verifier.roster().attested_dealer
    if not dealer or (plan and plan.attestation != dealer.attestation):
        raise InputError("the roster no longer has the attested dealer that the job names; submit it again")
    read_policy(home).check_attestation(required(dealer.attestation))
    try:
        certificate = dealer_certificate(verifier)
        attestation = attest(verifier, certificate, plan, clock.utc_now())
    except DealerUnreachableError as error:
        raise PeerLostError(dealer.name, str(error)) from error
    except AttestationError as error:
        raise ServiceError(f"the attestation of {dealer.name} is refused, so nothing was shared: {error}") from None
    return Credentials(verifier.identity(), verifier.roster().trusting(certificate)), attestation
