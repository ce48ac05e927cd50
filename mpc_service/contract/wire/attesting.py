"""A member's challenge to the attested dealer, by which it learns the dealer's certificate."""

import secrets
import ssl
from datetime import datetime

import grpc
from pydantic import ValidationError

from mpc_service.contract.attestation.evidence import NONCE_BYTES, Attestation, Binding, Evidence
from mpc_service.contract.attestation.requirement import AttestationError
from mpc_service.contract.errors import ServiceError, required
from mpc_service.contract.members.identity import Credentials
from mpc_service.contract.members.roster import Member
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.wire import channels
from mpc_service.contract.wire.diagnosis import ConnectionFaultError, certificate_shown
from mpc_service.contract.wire.stubs.probe_pb2 import Challenge
from mpc_service.contract.wire.stubs.probe_pb2_grpc import AttesterStub

_CONNECT_SECONDS = 5
_ANSWER_SECONDS = 60  # A chip makes one report at a time, and all of a job's owners ask at once.
_DETAIL_CHARACTERS = 300


class DealerUnreachableError(ServiceError):
    """The attested dealer gave no evidence, which may pass. The text goes on from its name, and says why."""


def dealer_certificate(verifier: Credentials) -> str:
    """Return the certificate that is shown at the attested dealer's address, in PEM. Nothing vouches for it yet."""
    own = verifier.identity().member
    try:
        shown = certificate_shown(own, required(verifier.roster().attested_dealer), None, _CONNECT_SECONDS)
    except ConnectionFaultError as fault:
        raise DealerUnreachableError(f"cannot be reached from {own.name}: {fault}") from None
    return ssl.DER_cert_to_PEM_cert(shown or b"")


def attest(verifier: Credentials, certificate: str, plan: Plan | None, now: datetime) -> Attestation:
    """Challenge the holder of that certificate, and raise `AttestationError` unless it is the roster's dealer.

    With a `plan`, the dealer must also have that very plan under the job's ID.
    """
    roster = verifier.roster()
    try:
        dealer = required(roster.trusting(certificate).attested_dealer)
        expected = Binding(
            nonce=secrets.token_hex(NONCE_BYTES),
            certificate=certificate,
            roster=roster.fingerprint,
            plan=plan.hash if plan else "",
        )
    except ValidationError:
        raise AttestationError("what answers at the dealer's address is no dealer; check its card") from None
    evidence = _ask(verifier, dealer, Challenge(nonce=expected.nonce, job=plan.id if plan else ""))
    evidence.check(required(dealer.attestation), expected, now)
    return Attestation(verifier=verifier.identity().member.name, time=now, evidence=evidence)


def _ask(verifier: Credentials, dealer: Member, challenge: Challenge) -> Evidence:
    identity = verifier.identity()
    try:
        with channels.dial(identity, dealer) as channel:
            proof = AttesterStub(channel).Attest(challenge, timeout=_ANSWER_SECONDS)
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            raise AttestationError("the dealer gives no evidence; start it with `mpc-party attest serve`") from None
        if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
            details = (error.details() or "")[:_DETAIL_CHARACTERS]
            raise DealerUnreachableError(f"could get no evidence, and says {details!a}") from None
        raise DealerUnreachableError(
            f"did not answer the challenge of {identity.member.name}. Check that it runs, and that it was started "
            "with the same roster"
        ) from error
    try:
        return Evidence.model_validate_json(proof.evidence)
    except ValidationError:
        raise AttestationError("the dealer's answer is no evidence; run one version on every node") from None
