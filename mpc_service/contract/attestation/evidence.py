"""The evidence that an attested dealer gives, and what ties it to one verifier, key, roster and plan.

A chip signs 64 bytes of the VM's choosing. The dealer chooses the hash of a `Binding`. Since the measured image puts
only its own certificate there, and never lets that key out, whoever completes a TLS handshake with that certificate
runs the measured image.
"""

import hashlib
from datetime import datetime
from typing import Annotated, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, StringConstraints

from mpc_service.contract.attestation import snp, tdx
from mpc_service.contract.attestation.requirement import AttestationError, Requirement

NONCE_BYTES = 32
BLOB_BYTES = 1 << 18  # The most that a report, a certificate or the collateral may have.
DEALER_KEY = "dealer_certificate_hash"  # The detail of a receipt in which all signers must agree.
_LABEL = "mpc-service attested dealer 1"

_Blob = Annotated[bytes, Field(max_length=BLOB_BYTES)]


class Binding(BaseModel):
    """What the dealer has its chip vouch for."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    nonce: Annotated[str, StringConstraints(pattern="^[0-9a-f]{64}$")]
    certificate: Annotated[str, StringConstraints(pattern=r"^[ -~\n]*$", max_length=8192)]
    roster: Annotated[str, StringConstraints(pattern="^[0-9a-f-]{47}$")]  # Its fingerprint.
    plan: Annotated[str, StringConstraints(pattern="^([0-9a-f]{64})?$")]  # Its hash, or nothing outside a job.

    @property
    def report_data(self) -> bytes:
        """The SHA-512 of a label and the four fields. No field can hold the zero byte that separates them."""
        fields = [_LABEL, self.nonce, self.certificate, self.roster, self.plan]
        return hashlib.sha512("\0".join(fields).encode()).digest()


class Evidence(BaseModel):
    """A chip's report, with what it takes to verify that offline."""

    model_config = ConfigDict(extra="forbid", frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    binding: Binding
    report: _Blob
    certificates: _Blob = Field(description="The chip's certificate under SEV-SNP, and the collateral under TDX.")

    def check(self, requirement: Requirement, expected: Binding, at: datetime) -> None:
        """Raise `AttestationError` unless the evidence is genuine, meets the requirement and has that binding."""
        verify = tdx.verify_quote if requirement.chip == "tdx" else snp.verify_report
        claims = verify(self.report, self.certificates, at, requirement.parsed_test_root())
        requirement.check(claims)
        binding = self.binding
        if claims.report_data != binding.report_data:
            raise AttestationError(
                "its report is a replay or another machine's, since the chip signed other data than came with it"
            )
        if binding.nonce != expected.nonce:
            raise AttestationError("its report is a replay, since it answers another nonce")
        if binding.certificate != expected.certificate:
            raise AttestationError(
                "it vouches for another key than the one at the dealer's address, where someone may be intercepting"
            )
        if binding.roster != expected.roster:
            raise AttestationError(
                f"the dealer runs with another roster, {binding.roster}; start it again with {expected.roster}"
            )
        if binding.plan != expected.plan:
            raise AttestationError("the dealer has another plan for this job; do not trust the front end")


class Attestation(BaseModel):
    """The evidence that one member accepted, and when it did. Its receipt for the job has the hash of this."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal[1] = 1
    verifier: Annotated[str, StringConstraints(pattern="^[!-~]{1,63}$")]
    time: AwareDatetime
    evidence: Evidence

    @property
    def receipt_details(self) -> dict[str, str]:
        """What the verifier signs in its receipt: the hashes of this record and of the dealer's certificate."""
        evidence = self.evidence
        time = str(int(self.time.timestamp()))
        parts = [self.verifier.encode(), time.encode(), evidence.report, evidence.certificates]
        digests = b"".join(hashlib.sha256(part).digest() for part in parts)
        return {
            "attestation_hash": hashlib.sha256(digests).hexdigest(),
            DEALER_KEY: hashlib.sha256(evidence.binding.certificate.encode()).hexdigest(),
        }
