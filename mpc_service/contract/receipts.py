"""Seals a result with the parties' receipts, and verifies one offline.

Each owner in the core and each holder signs the hash of the plan, and a hash of the commitments to all the holders'
shares of the outputs. An owner that only gives input signs the plan's hash with that of its input. The result carries
the shares, so anyone can compute its figures again, and need not trust the member who assembled it. That member's
own signature, the seal, covers every character that carries meaning, the text and the cost included.

Under an attested dealer, each signer also names the dealer's certificate and the evidence that it accepted for it.
One signer's evidence shows what holds that key, so the result carries no more. The others' is in their logs.
"""

import base64
import hashlib
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mpc_service.contract.attestation.evidence import DEALER_KEY, Attestation
from mpc_service.contract.attestation.requirement import AttestationError
from mpc_service.contract.errors import ServiceError
from mpc_service.contract.job.parsing import refuse_repeated_keys
from mpc_service.contract.members.entries import Entry
from mpc_service.contract.members.identity import Membership
from mpc_service.contract.members.roster import Roster
from mpc_service.contract.members.signing import is_signed, sha256, sign
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.plan.roles import attestation_of
from mpc_service.contract.results.result import Cost, Receipts, Result
from mpc_service.contract.tasks.assembly import assemble, empty_result
from mpc_service.contract.validation.plans import parse_plan

_TOLERANCE = 1e-9  # Machines differ in the last digits of logarithms and p-values.


class VerificationError(ServiceError):
    """A result has failed a check of its signatures or its figures."""

    def __init__(self, why: str) -> None:
        super().__init__(f"The result is not genuine: {why}. Do not use it.")


class Verified(NamedTuple):
    """What a genuine result vouches for: the plan that ran, the receipts and the model."""

    plan: Plan
    receipts: Receipts
    onnx: bytes  # The model that the shares give, as its kind exports it, or empty if they give none.


def commitment(share: bytes) -> bytes:
    """Return the hash commitment to one party's share of the outputs.

    A share ends in a random salt. Without that, the other parties could test guesses at the result against this hash.
    """
    return hashlib.sha256(share).digest()


def result_hash(commitments: Sequence[bytes]) -> str:
    """Return the hash that the core signs, from the commitments of all holders in rank order."""
    return hashlib.sha256(b"".join(commitments)).hexdigest()


def seal(
    membership: Membership,
    plan: Plan,
    shares: Sequence[bytes],
    entries: list[Entry],
    cost: Cost | None,
    attestation: Attestation | None = None,
) -> tuple[Result, bytes]:
    """Assemble a result from the holders' shares and the signers' receipts, sign it, and return it with its model.

    Both are in the order of the plan's topology. Without `shares`, the result only shows that the job's
    recipients have had theirs.
    """
    identity = membership.identity()
    result, onnx = _reconstruct_result(plan, shares)
    result.cost = cost
    receipts = Receipts(
        plan=plan.model_dump_json(),
        roster=membership.roster(),
        entries=entries,
        shares=[base64.b64encode(share).decode() for share in shares],
        attestation=attestation,
        sealed_by=identity.member.name,
    )
    result.receipts = receipts
    try:
        _check_entries(plan, receipts, shares)
        _check_attestation(plan, receipts)
    except VerificationError:
        raise ServiceError(
            "The parties' receipts do not fit their shares or this roster. Compare the rosters."
        ) from None
    document = json.loads(result.model_dump_json(exclude={"receipts": {"seal"}}))
    receipts.seal = sign(identity.key, "result", document)
    return result, onnx


def verify(content: bytes, fingerprint: str | None = None) -> Verified:
    """Check that a result's JSON is what the members of its roster signed, or raise `VerificationError`.

    The result carries its own roster, so only a `fingerprint` from elsewhere shows who those members are.
    """
    try:
        document = json.loads(content, object_pairs_hook=refuse_repeated_keys)
        receipts = Receipts.model_validate(document["receipts"])
        plan = parse_plan(receipts.plan)
        shares = [base64.b64decode(share, validate=True) for share in receipts.shares]
        del document["receipts"]["seal"]
    except (ValueError, KeyError, TypeError, RecursionError, ServiceError):
        raise VerificationError("it is not a result with whole receipts") from None
    if fingerprint is not None and not receipts.roster.matches(fingerprint):
        raise VerificationError(f"its roster has the fingerprint {receipts.roster.fingerprint}, and not the one given")
    if not is_signed(_key_of(receipts.roster, receipts.sealed_by), "result", document, receipts.seal):
        raise VerificationError(f"it was changed after {receipts.sealed_by} sealed it")
    _check_entries(plan, receipts, shares)
    _check_attestation(plan, receipts)
    result, onnx = _reconstruct_result(plan, shares)
    stated = _figures(document)
    expected = _figures(json.loads(result.model_dump_json()))
    for key in sorted(stated.keys() | expected.keys()):
        if not agree(stated.get(key), expected.get(key)):
            raise VerificationError(f"{key!r} is not what the parties' shares give")
    return Verified(plan, receipts, onnx)


def _figures(result: dict[str, Any]) -> dict[str, Any]:
    """Return the parts of a result that follow from its plan and shares, and that no later release may reword."""
    figures = {key: value for key, value in result.items() if key not in ("warnings", "cost", "receipts")}
    if isinstance(guarantee := figures.get("privacy"), dict):
        figures["privacy"] = {key: value for key, value in guarantee.items() if key not in ("statement", "outside")}
    if isinstance(trust := figures.get("trust"), dict):
        figures["trust"] = {key: value for key, value in trust.items() if key != "statement"}
    return figures


def _reconstruct_result(plan: Plan, shares: Sequence[bytes]) -> tuple[Result, bytes]:
    if shares or not plan.job.to_parties:
        return assemble(plan, shares)
    notice = f"The result went to {', '.join(plan.job.to_parties)} alone, and is in results/{plan.id} on the node."
    result = empty_result(plan)
    result.warnings.append(notice)
    return result, b""


def _check_entries(plan: Plan, receipts: Receipts, shares: Sequence[bytes]) -> None:
    """Check that every owner and holder signed a receipt for this plan, and those in the core for these shares."""
    topology = plan.topology
    signers = list(topology.signers)
    if [entry.node for entry in receipts.entries] != signers:
        raise VerificationError("it lacks a party's receipt")
    if unknown := set(signers) - {member.name for member in receipts.roster.having("party")}:
        raise VerificationError(f"its roster has no party called {', '.join(sorted(unknown))}")
    signed = receipts.entries[signers.index(topology.leader)].details.get("result_hash")
    for entry in receipts.entries:
        is_in_core = entry.node in topology.core
        event = "opened" if is_in_core else "gave"
        if entry.event != event or not entry.is_signed_by(_key_of(receipts.roster, entry.node)):
            raise VerificationError(f"{entry.node} did not sign its receipt")
        if entry.details.get("job_hash") != sha256(receipts.plan):
            raise VerificationError(f"{entry.node} ran a different job")
        if is_in_core and entry.details.get("result_hash") != signed:
            raise VerificationError("the parties signed different results")
    needs_shares = bool(shares) or not plan.job.to_parties
    if needs_shares and result_hash([commitment(share) for share in shares]) != signed:
        raise VerificationError("its shares are not those that the parties signed")


def _check_attestation(plan: Plan, receipts: Receipts) -> None:
    """Check the dealer's evidence again, at the time at which its verifier did, and that all used the key in it."""
    if plan.attestation != attestation_of(plan.topology.dealer, receipts.roster):
        raise VerificationError("its plan and its roster ask for different attestations of the dealer")
    attestation = receipts.attestation
    if not plan.attestation:
        if attestation:
            raise VerificationError("it has evidence, though its dealer is not attested")
        return
    if not attestation:
        raise VerificationError("it lacks the dealer's evidence")
    details = {entry.node: entry.details for entry in receipts.entries}
    named = attestation.receipt_details
    if not named.items() <= details.get(attestation.verifier, {}).items():
        raise VerificationError("its evidence is not that which a party signed for")
    if any(own.get(DEALER_KEY) != named[DEALER_KEY] for own in details.values()):
        raise VerificationError("the parties used different dealers")
    evidence = attestation.evidence
    expected = evidence.binding.model_copy(
        update={"roster": receipts.roster.fingerprint, "plan": sha256(receipts.plan)}
    )
    try:
        evidence.check(plan.attestation, expected, attestation.time)
    except AttestationError as error:
        raise VerificationError(f"the dealer's evidence is refused: {error}") from None


def _key_of(roster: Roster, name: str) -> str:
    if (member := roster.find(name)) and not member.attestation:
        return member.public_key
    raise VerificationError(f"its roster has no key of a member {name!r}")


def agree(left: Any, right: Any) -> bool:
    """Return whether two JSON values are equal, but for the last digits of their floats."""
    if isinstance(left, dict) and isinstance(right, dict):
        return all(agree(left.get(key), right.get(key)) for key in left.keys() | right.keys())
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(agree, left, right))
    if isinstance(left, float) and isinstance(right, float):
        return math.isclose(left, right, rel_tol=_TOLERANCE)
    return bool(left == right)
