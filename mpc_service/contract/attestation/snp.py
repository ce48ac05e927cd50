"""Verifies an AMD SEV-SNP attestation report against its chip's certificate (VCEK).

The offsets are those of ATTESTATION_REPORT in AMD's firmware ABI (publication 56860), and the certificate's extensions
are those of publication 57230.
"""

import warnings
from datetime import datetime
from importlib import resources
from typing import cast

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_public_key
from cryptography.utils import CryptographyDeprecationWarning

from mpc_service.contract.attestation.requirement import (
    TCB_PARTS,
    AttestationError,
    Chip,
    Claims,
    check_isolation,
)

REPORT_BYTES = 0x4A0
_VERSIONS = range(2, 6)

_VERSION = slice(0x00, 0x04)
_POLICY = slice(0x08, 0x10)
_VMPL = slice(0x30, 0x34)
_REPORT_DATA = slice(0x50, 0x90)
_MEASUREMENT = slice(0x90, 0xC0)
_CHIP_ID = slice(0x1A0, 0x1E0)
_SIGNED = slice(0x000, 0x2A0)
_SIGNATURE_R = slice(0x2A0, 0x2E8)
_SIGNATURE_S = slice(0x2E8, 0x330)
_PADDING = slice(0x330, None)

_REPORTED_TCB = 0x180
# The current, the committed and the launch TCB. A VM that ever ran on old firmware may have been read then.
_OTHER_TCBS = (0x38, 0x1E0, 0x1F0)
# The byte of a TCB that has each part's version, in the order of `TCB_PARTS`.
_TCB_BYTES: dict[Chip, tuple[int, ...]] = {"milan": (0, 1, 6, 7), "genoa": (0, 1, 6, 7), "turin": (0, 1, 2, 3, 7)}

_MIGRATION_AGENT = 1 << 18
_DEBUG = 1 << 19

_AMD_OID = "1.3.6.1.4.1.3704.1"
_PRODUCT_OID = f"{_AMD_OID}.2"
_CHIP_ID_OID = f"{_AMD_OID}.4"
_TCB_OIDS = {
    "bootloader": f"{_AMD_OID}.3.1",
    "tee": f"{_AMD_OID}.3.2",
    "snp": f"{_AMD_OID}.3.3",
    "microcode": f"{_AMD_OID}.3.8",
    "fmc": f"{_AMD_OID}.3.9",
}
_DER_HEADER = 2  # A short value follows its tag and its length.
_PSS = padding.PSS(padding.MGF1(hashes.SHA384()), padding.PSS.DIGEST_LENGTH)
_NO_CERTIFICATE = "its certificate is not an AMD chip's (VCEK); give that one, in DER or PEM"
_UNREADABLE = (
    ValueError,
    UnsupportedAlgorithm,
    x509.InvalidVersion,
    x509.DuplicateExtension,
    x509.UnsupportedGeneralNameType,
)


def verify_report(report: bytes, certificate: bytes, at: datetime, test_root: x509.Certificate | None) -> Claims:
    """Return the claims of a genuine report, or raise `AttestationError`. The certificate is in DER or in PEM."""
    if len(report) != REPORT_BYTES or _number(report[_VERSION]) not in _VERSIONS:
        raise AttestationError(f"it is no SEV-SNP report of version {_VERSIONS[0]} to {_VERSIONS[-1]}")
    if any(report[_PADDING]):
        raise AttestationError("it was changed, since it does not end in zeros")
    try:
        vcek = _load(certificate)
        extensions = _extensions(vcek)
        chip = _chip_of(extensions)
        _check_issued(vcek, chip, at, test_root)
        _check_signature(report, vcek)
    except _UNREADABLE:
        raise AttestationError(_NO_CERTIFICATE) from None
    _check_certified(report, extensions, chip)

    policy = _number(report[_POLICY])
    check_isolation(allows_debugging=bool(policy & _DEBUG), allows_migration=bool(policy & _MIGRATION_AGENT))
    tcbs = [_tcb_at(report, offset, chip) for offset in (_REPORTED_TCB, *_OTHER_TCBS)]
    oldest = {part: min(tcb[part] for tcb in tcbs) for part in TCB_PARTS[chip]}
    return Claims(chip, [report[_MEASUREMENT].hex()], oldest, _number(report[_VMPL]), report[_REPORT_DATA])


def rewritten_certificate(certificate: bytes) -> bytes:
    """Parse a chip's certificate and write it again, in DER. Raises `AttestationError` for anything else."""
    try:
        return _load(certificate).public_bytes(Encoding.DER)
    except _UNREADABLE:
        raise AttestationError(_NO_CERTIFICATE) from None


def signing_key_of(chip: Chip) -> rsa.RSAPublicKey:
    """Return the pinned key (ASK) with which AMD certifies the chips of a generation."""
    pem = resources.files(__package__).joinpath("amd_keys", f"{chip}.pem").read_bytes()
    return cast(rsa.RSAPublicKey, load_pem_public_key(pem))


def _load(certificate: bytes) -> x509.Certificate:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CryptographyDeprecationWarning)  # AMD gives each the serial number 0.
        if certificate.lstrip().startswith(b"-----"):
            return x509.load_pem_x509_certificate(certificate)
        return x509.load_der_x509_certificate(certificate)


def _extensions(vcek: x509.Certificate) -> dict[str, bytes]:
    return {
        extension.oid.dotted_string: extension.value.value
        for extension in vcek.extensions
        if isinstance(extension.value, x509.UnrecognizedExtension)
    }


def _chip_of(extensions: dict[str, bytes]) -> Chip:
    """The product is named with its stepping, as in `Milan-B0`."""
    product = extensions.get(_PRODUCT_OID, b"")[_DER_HEADER:].partition(b"-")[0].lower()
    for chip in _TCB_BYTES:
        if product == chip.encode():
            return chip
    raise AttestationError("its certificate is not that of a Milan, Genoa or Turin chip (VCEK)")


def _check_issued(vcek: x509.Certificate, chip: Chip, at: datetime, test_root: x509.Certificate | None) -> None:
    issuer = test_root.public_key() if test_root else signing_key_of(chip)
    if not isinstance(issuer, rsa.RSAPublicKey):
        raise AttestationError("the test root has no RSA key, as AMD's has")
    try:
        issuer.verify(vcek.signature, vcek.tbs_certificate_bytes, _PSS, hashes.SHA384())
    except InvalidSignature:
        signer = "the test root" if test_root else "AMD"
        raise AttestationError(f"its chip's certificate was not signed by {signer}") from None
    if not vcek.not_valid_before_utc <= at <= vcek.not_valid_after_utc:
        raise AttestationError(
            f"its chip's certificate is valid only from {vcek.not_valid_before_utc:%Y-%m-%d} to "
            f"{vcek.not_valid_after_utc:%Y-%m-%d}; get a current one, and check the clock"
        )


def _check_signature(report: bytes, vcek: x509.Certificate) -> None:
    key = vcek.public_key()
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError("a chip's key is on an elliptic curve")
    signature = encode_dss_signature(_number(report[_SIGNATURE_R]), _number(report[_SIGNATURE_S]))
    try:
        key.verify(signature, report[_SIGNED], ec.ECDSA(hashes.SHA384()))
    except InvalidSignature:
        raise AttestationError(
            "its signature is wrong, so it was changed, or the certificate is another chip's or firmware's"
        ) from None


def _check_certified(report: bytes, extensions: dict[str, bytes], chip: Chip) -> None:
    """A chip has one key for each TCB. Without this check, a key that leaked from old firmware could claim any."""
    reported = _tcb_at(report, _REPORTED_TCB, chip)
    certified = {part: int.from_bytes(extensions.get(_TCB_OIDS[part], b"")[_DER_HEADER:]) for part in reported}
    if reported != certified:
        raise AttestationError("it claims another TCB than its chip's certificate has")
    chip_id = report[_CHIP_ID]
    is_masked = not any(chip_id)  # A host may have the firmware leave it out.
    if not is_masked and chip_id != extensions.get(_CHIP_ID_OID, b"").ljust(len(chip_id), b"\0"):
        raise AttestationError("it names another chip than its certificate does")


def _tcb_at(report: bytes, offset: int, chip: Chip) -> dict[str, int]:
    return {part: report[offset + place] for part, place in zip(TCB_PARTS[chip], _TCB_BYTES[chip], strict=True)}


def _number(field: bytes) -> int:
    return int.from_bytes(field, "little")
