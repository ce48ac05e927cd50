"""Gets reports from the chip through configfs-tsm, as Linux's Documentation/ABI/testing/configfs-tsm-report has it."""

import struct
import threading
import uuid
from pathlib import Path

from mpc_service.contract.attestation.requirement import Requirement, platform_of
from mpc_service.contract.errors import ServiceError

# Under SEV-SNP, `auxblob` starts with a table of a GUID, an offset and a length for each certificate.
_TABLE_ENTRY = struct.Struct("<16sII")
_VCEK = uuid.UUID("63da758d-e664-4564-adc5-f4b93be8accd")


class Tsm:
    """The dealer's own entry in the folder of `reports`. Raises unless it is of the kind that the roster asks for."""

    def __init__(self, reports: Path, requirement: Requirement) -> None:
        self._entry = reports / "mpc-party"
        self._is_snp = requirement.chip != "tdx"
        self._vmpl = requirement.vmpl
        self._lock = threading.Lock()
        try:
            self._entry.mkdir(exist_ok=True)
            provider = (self._entry / "provider").read_text().strip()
        except OSError as error:
            raise ServiceError(
                f"{reports} gives no reports ({error.strerror}). Run this as root in a confidential VM, on Linux 6.7 "
                "or later, with configfs mounted and the module sev-guest or tdx-guest loaded."
            ) from None
        if provider != ("sev_guest" if self._is_snp else "tdx_guest"):
            raise ServiceError(
                f"This VM's reports are those of {provider}, and the roster asks for {platform_of(requirement.chip)}. "
                "Correct the dealer's card, or rent such a VM."
            )

    def report(self, report_data: bytes) -> tuple[bytes, bytes]:
        """Return a report over those 64 bytes, and the chip's certificate if the host supplies one."""
        writes = {"privlevel": str(self._vmpl).encode()} if self._is_snp else {}
        writes["inblob"] = report_data
        with self._lock:
            generation = self._generation()
            for name, content in writes.items():
                (self._entry / name).write_bytes(content)
            report = (self._entry / "outblob").read_bytes()
            table = (self._entry / "auxblob").read_bytes() if self._is_snp else b""
            if self._generation() != generation + len(writes):
                raise ServiceError("another process asked for a report through the same entry")
        return report, _chip_certificate(table)

    def _generation(self) -> int:
        """Linux counts the writes to an entry."""
        return int((self._entry / "generation").read_text())


def _chip_certificate(table: bytes) -> bytes:
    """Hosts write a GUID in either byte order. An entry of zeros ends the table."""
    for start in range(0, len(table) - _TABLE_ENTRY.size + 1, _TABLE_ENTRY.size):
        guid, offset, length = _TABLE_ENTRY.unpack_from(table, start)
        if guid in (_VCEK.bytes, _VCEK.bytes_le):
            return table[offset : offset + length]
        if not any(guid):
            break
    return b""
