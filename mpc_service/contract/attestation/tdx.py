"""Verifies an Intel TDX quote against its collateral. dcap-qvl checks the signatures, and pins Intel's root."""

import json
from datetime import datetime

import dcap_qvl
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from mpc_service.contract.attestation.requirement import AttestationError, Claims, check_isolation

# Bits of a trust domain's attributes. Each of the lowest eight lets the host debug or profile it.
_UNDER_DEBUG = 0xFF
_MIGRATABLE = 1 << 29
_REASON_CHARACTERS = 200
_OUTDATED = "have the host update its firmware, and start the VM again"


def is_quote(content: bytes) -> bool:
    """Tell whether this has the form of a TDX quote."""
    try:
        return bool(dcap_qvl.parse_quote(content).is_tdx())
    except ValueError:
        return False


def verify_quote(quote: bytes, collateral: bytes, at: datetime, test_root: x509.Certificate | None) -> Claims:
    """Return the claims of a genuine quote from a platform that is up to date, or raise `AttestationError`."""
    if not is_quote(quote):
        raise AttestationError("it is no TDX quote")
    report = dcap_qvl.parse_quote(quote).report
    attributes = int.from_bytes(report.td_attributes, "little")
    check_isolation(allows_debugging=bool(attributes & _UNDER_DEBUG), allows_migration=bool(attributes & _MIGRATABLE))

    tcb = json.loads(_verified(quote, collateral, at, test_root))["tcb"]
    if tcb["status"] != "UpToDate":
        raise AttestationError(f"its TCB is outdated, since Intel rates it {tcb['status']}; {_OUTDATED}")
    registers = [report.mr_td, report.rt_mr0, report.rt_mr1, report.rt_mr2, report.rt_mr3]
    measurements = [register.hex() for register in registers]
    return Claims("tdx", measurements, {"evaluation": tcb["eval_data_number"]}, 0, report.report_data)


def rewritten_collateral(collateral: bytes) -> bytes:
    """Parse collateral and write it again. Raises `AttestationError` for anything else."""
    return str(_load(collateral).to_json()).encode()


def _load(collateral: bytes) -> dcap_qvl.QuoteCollateralV3:
    try:
        return dcap_qvl.QuoteCollateralV3.from_json(collateral.decode("utf-8-sig"))
    except ValueError:
        raise AttestationError("its collateral is not the JSON that dcap-qvl writes") from None


def _verified(quote: bytes, collateral: bytes, at: datetime, test_root: x509.Certificate | None) -> str:
    """Return what dcap-qvl finds, as JSON, if the signatures hold and the collateral is valid at that time."""
    parsed = _load(collateral)
    verifier = dcap_qvl.QuoteVerifier(test_root.public_bytes(Encoding.DER) if test_root else None)
    seconds = max(0, int(at.timestamp()))
    policy = dcap_qvl.QuotePolicy.claims_only(seconds)
    try:
        return str(verifier.verify_with_policy(quote, parsed, seconds, policy).to_json())
    except ValueError as error:
        reason = ascii(str(error).removeprefix("Verification failed: ")[:_REASON_CHARACTERS])
    if "expired" in reason.lower():
        raise AttestationError(
            f"its collateral has expired by {at:%Y-%m-%d}; get current collateral, or check the time"
        )
    if "No matching TCB level" in reason:
        raise AttestationError(f"its TCB is outdated ({reason}); {_OUTDATED}")
    raise AttestationError(f"the quote or its collateral does not verify ({reason})")
