"""What a roster requires of an attested dealer, and what a chip's report claims about one."""

import hashlib
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from mpc_service.contract.errors import ServiceError

Chip = Literal["milan", "genoa", "turin", "tdx"]  # The first three are generations of AMD's, with SEV-SNP.
Measurement = Annotated[str, StringConstraints(pattern="^[0-9a-f]{96}$")]

# The parts of the trusted computing base (TCB) that have a version. Intel rates a platform as a whole, and numbers
# each evaluation in which it does so.
TCB_PARTS: dict[Chip, tuple[str, ...]] = {
    "milan": ("bootloader", "tee", "snp", "microcode"),
    "genoa": ("bootloader", "tee", "snp", "microcode"),
    "turin": ("fmc", "bootloader", "tee", "snp", "microcode"),
    "tdx": ("evaluation",),
}
MILAN_RISK = "A preprint (arXiv 2605.12990) claims that reports of Milan chips can be forged"


class AttestationError(ServiceError):
    """The evidence is refused. The text is a clause that says why."""


def registers_of(chip: Chip) -> tuple[str, ...]:
    """Name the measurements that a report of this chip has, in their order."""
    return ("MRTD", "RTMR0", "RTMR1", "RTMR2", "RTMR3") if chip == "tdx" else ("launch digest",)


def platform_of(chip: Chip) -> str:
    """Name the maker, the technology and any generation."""
    return "Intel TDX" if chip == "tdx" else f"AMD SEV-SNP on {chip.capitalize()}"


def tcb_text(tcb: dict[str, int]) -> str:
    """Write the versions of a TCB as `attest card` takes them."""
    return ",".join(f"{part}={version}" for part, version in tcb.items())


def claim_lines(chip: Chip, measurements: list[str], tcb: dict[str, int], vmpl: int, tcb_heading: str) -> list[str]:
    """Write a report's claims or a roster's requirement, alike so that they can be compared."""
    registers = zip(registers_of(chip), measurements, strict=True)
    return [
        f"Platform: {platform_of(chip)}",
        *(f"Measurement ({register}): {measurement}" for register, measurement in registers),
        f"{tcb_heading}: {tcb_text(tcb)}",
        *([] if chip == "tdx" else [f"VMPL: {vmpl}"]),
    ]


@dataclass(frozen=True)
class Claims:
    """What a genuine report says of a VM that allows neither debugging nor migration.

    `vmpl` is the privilege level that asked for the report under SEV-SNP. It is 0 under TDX.
    """

    chip: Chip
    measurements: list[str]
    tcb: dict[str, int]
    vmpl: int
    report_data: bytes


class Requirement(BaseModel):
    """What stands on an attested dealer's card in place of a certificate."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal[1] = 1
    chip: Chip
    measurements: list[Measurement]
    least_tcb: dict[str, Annotated[int, Field(ge=0)]]
    vmpl: Annotated[int, Field(ge=0, le=3)] = 0
    test_root: Annotated[str, StringConstraints(max_length=8192)] | None = Field(
        None, description="A certificate in PEM that stands in for the maker's. Whoever has its key can forge evidence."
    )

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        registers = registers_of(self.chip)
        if len(self.measurements) != len(registers):
            raise ValueError(f"{self.chip} needs exactly these measurements, in this order: {', '.join(registers)}")
        if set(self.least_tcb) != set(TCB_PARTS[self.chip]):
            raise ValueError(f"the least TCB of {self.chip} has exactly these parts: {', '.join(TCB_PARTS[self.chip])}")
        if self.chip == "tdx" and self.vmpl:
            raise ValueError("tdx has no VMPL")
        try:
            self.parsed_test_root()
        except (ValueError, x509.InvalidVersion):
            raise ValueError("the test root is not a certificate in PEM") from None
        return self

    def parsed_test_root(self) -> x509.Certificate | None:
        """Return the test root's certificate, or None if the maker's own root applies."""
        return None if self.test_root is None else x509.load_pem_x509_certificate(self.test_root.encode())

    @property
    def test_root_hash(self) -> str | None:
        """The SHA-256 of any test root, by which an owner's policy pins it."""
        root = self.parsed_test_root()
        return hashlib.sha256(root.public_bytes(Encoding.DER)).hexdigest() if root else None

    def described(self) -> list[str]:
        """Give the lines that an owner reads before it accepts a roster with this requirement."""
        lines = claim_lines(self.chip, self.measurements, self.least_tcb, self.vmpl, tcb_heading="Least TCB")
        if self.chip == "milan":
            lines.append(f"Warning: {MILAN_RISK}.")
        if self.test_root:
            lines.append(f"Warning: its evidence is under the TEST ROOT {self.test_root_hash}, and proves nothing.")
        return lines

    def check(self, claims: Claims) -> None:
        """Raise `AttestationError` unless a report's claims meet this requirement."""
        if claims.chip != self.chip:
            raise AttestationError(
                f"it comes from {platform_of(claims.chip)}, and the roster asks for {platform_of(self.chip)}"
            )
        for register, found, wanted in zip(
            registers_of(self.chip), claims.measurements, self.measurements, strict=True
        ):
            if found != wanted:
                raise AttestationError(
                    f"it has another measurement than the roster: its {register} is {found}; start the agreed image"
                )
        if any(claims.tcb[part] < least for part, least in self.least_tcb.items()):
            raise AttestationError(
                f"its TCB ({tcb_text(claims.tcb)}) is older than the roster allows ({tcb_text(self.least_tcb)}); "
                "have the host update its firmware, and start the VM again"
            )
        if claims.vmpl != self.vmpl:
            raise AttestationError(f"it comes from VMPL {claims.vmpl}, and the roster asks for VMPL {self.vmpl}")


def check_isolation(allows_debugging: bool, allows_migration: bool) -> None:
    """Refuse a VM whose memory its host could read, or could move to a machine that was never attested."""
    if allows_debugging:
        raise AttestationError("the VM allows debugging, so its host can read its memory; start it without")
    if allows_migration:
        raise AttestationError("the VM allows migration, so its memory can leave the chip; start it without")
