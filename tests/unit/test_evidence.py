"""The verifier of attestation evidence, on recordings of real chips and on simulated ones."""

import contextlib
import hashlib
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chips import SnpChip, TdxChip
from support.programs import call

from mpc_service.contract.attestation import snp, tdx
from mpc_service.contract.attestation.evidence import Binding, Evidence
from mpc_service.contract.attestation.requirement import AttestationError

SNP_MEASUREMENT = "7a1e5c266c0108dbc9bb94fa926951320940915d0aafb42464bd88b579ea158d3e1a0dc39b2c60bd95b9c480cd81841f"
MRTD = "91eb2b44d141d4ece09f0c75c2c53d247a3c68edd7fafe8a3520c942a604a407de03ae6dc5f87f27428b2538873118b7"
AMD_ROOTS = {  # As docs/attestation.md has them.
    "milan": "69d063b45344d26a2e94e1f4210de49ef555308287d4c174445c95639a540bcd",
    "genoa": "4c6598d19c18719c5dfd4a7d335f674e5bfe1d8f800cea2cf270c10d103db2f1",
    "turin": "1f084161a44bb6d93778a904877d4819cafa5d05ef4193b2ded9dd9c73dd3f6a",
}
RECORDED_AT = "2025-06-20T10:16:03Z"
SNP_FILES = "snp-virtee/report_milan.hex --certificates snp-virtee/vcek_milan.der"
TDX_FILES = "tdx-phala/tdx_quote --certificates tdx-phala/tdx_quote_collateral.json"
BINDING = Binding(nonce="0" * 64, certificate="the dealer's", roster="-".join(["00000"] * 8), plan="1" * 64)
CHIPS = {"genoa": SnpChip, "turin": lambda: SnpChip("turin"), "tdx": TdxChip}


class Recording(NamedTuple):
    verify: object
    report: bytes
    certificates: bytes
    signed_bytes: int  # A report's signature and padding are checked too.

    def claims(self, report=None, certificates=None):
        at = datetime.fromisoformat(RECORDED_AT)
        report = self.report if report is None else report
        return self.verify(report, self.certificates if certificates is None else certificates, at, None)


@pytest.fixture(scope="module")
def folder(reference):
    return reference / "data/attestation"


@pytest.fixture(scope="module", params=["snp", "tdx"])
def recording(request, folder):
    report, _, certificates = (folder / name for name in (SNP_FILES if request.param == "snp" else TDX_FILES).split())
    if request.param == "snp":
        return Recording(snp.verify_report, bytes.fromhex(report.read_text()), certificates.read_bytes(), 1184)
    return Recording(tdx.verify_quote, report.read_bytes(), certificates.read_bytes(), 48 + 584)


def verified(folder, arguments, status=0):
    return call("mpc-party", "attest", "verify", *arguments.split(), status=status, cwd=folder)


def test_genuine_evidence_is_accepted_at_its_date_and_its_measurement_is_printed(folder):
    printed = verified(folder, f"{SNP_FILES} --allow-milan --at {RECORDED_AT}")
    assert SNP_MEASUREMENT in printed and "TCB: bootloader=3,tee=0,snp=8,microcode=115" in printed
    printed = verified(folder, f"{TDX_FILES} --at 2025-06-20T12:16:03+02:00")
    assert f"(MRTD): {MRTD}" in printed and "(RTMR3)" in printed and "2025-06-20 10:16 UTC" in printed


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (f"{SNP_FILES} --at {RECORDED_AT}", "Milan chip"),
        (f"{SNP_FILES} --allow-milan --at 2030-05-01", "valid only from 2023-04-03 to 2030-04-03"),
        (
            f"snp-google/attestation.bin --certificates snp-google/vcek.der --allow-milan --at {RECORDED_AT}",
            "debugging",
        ),
        (f"snp-virtee/report_milan.hex --certificates snp-google/vcek.der --at {RECORDED_AT}", "signature is wrong"),
        ("snp-virtee/report_milan.hex --certificates amd-roots/ask_ark_milan.pem", "not that of a Milan, Genoa or"),
        (TDX_FILES, "collateral has expired"),
        (f"{TDX_FILES} --at 2025-07-20", "collateral has expired"),
        (f"{TDX_FILES.replace('quote', 'quote_outdated')} --at 2026-02-19T10:58:51Z", "TCB is outdated"),
        ("SOURCE.md --certificates SOURCE.md", "no TDX quote"),
        ("/dev/zero --certificates SOURCE.md", "which is the limit"),
    ],
)
def test_other_evidence_is_refused_with_status_1_and_the_reason(folder, arguments, why):
    assert why in verified(folder, arguments, status=1)


def flipped(content, bit):
    changed = bytearray(content)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


def test_any_single_changed_bit_of_the_signed_part_is_refused(recording):
    recording.claims()
    for bit in range(8 * recording.signed_bytes):
        with pytest.raises(AttestationError):
            recording.claims(flipped(recording.report, bit))


def test_a_changed_chip_certificate_is_refused(folder):
    report, _, certificate = (folder / name for name in SNP_FILES.split())
    recording = Recording(snp.verify_report, bytes.fromhex(report.read_text()), certificate.read_bytes(), 0)
    start = recording.certificates.index(b"Milan-B0")
    with pytest.raises(AttestationError, match="not signed by AMD"):
        recording.claims(certificates=flipped(recording.certificates, 8 * (start + 7)))


def test_a_certificate_with_a_name_that_cannot_be_parsed_is_refused():
    chip = SnpChip()
    x400_address = bytes.fromhex("3004a3023000")
    with pytest.raises(AttestationError, match="not an AMD chip's"):
        snp.verify_report(
            chip.report(bytes(64)), chip.certificates({"2.5.29.17": x400_address}), datetime.now(UTC), None
        )


@st.composite
def damaged(draw, content):
    """The content with a few stretches overwritten, cut out or put in."""
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(content)))
        patch = draw(st.binary(max_size=8) | st.sampled_from([b"\xff" * 4, b"\0" * 4, b"[" * 5000]))
        end = start + draw(st.sampled_from([len(patch), len(patch), len(patch), 0, 100, len(content)]))
        content = content[:start] + patch + content[end:]
    return content


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_hostile_evidence_is_refused_or_changes_no_claim(recording, data):
    part = data.draw(st.sampled_from(["report", "certificates"]))
    hostile = data.draw(damaged(getattr(recording, part)))
    genuine = recording.claims()
    with contextlib.suppress(AttestationError):  # Padding and other bytes that nobody signs may change.
        assert recording.claims(**{part: hostile}) == genuine


@pytest.mark.parametrize("chip", AMD_ROOTS)
def test_each_pinned_key_is_the_one_that_amds_root_certifies(folder, chip):
    signer, root = x509.load_pem_x509_certificates((folder / f"amd-roots/ask_ark_{chip}.pem").read_bytes())
    assert hashlib.sha256(root.public_bytes(Encoding.DER)).hexdigest() == AMD_ROOTS[chip]
    signer.verify_directly_issued_by(root)
    assert signer.public_key() == snp.signing_key_of(chip)


def check(chip, requirement=None, binding=BINDING, days=0):
    evidence = Evidence(binding=binding, report=chip.report(binding.report_data), certificates=chip.certificates())
    evidence.check(requirement or chip.requirement, BINDING, datetime.now(UTC) + timedelta(days))


@pytest.mark.parametrize("kind", CHIPS)
def test_a_simulated_chip_passes_under_its_own_root_alone_and_only_while_that_is_valid(kind):
    chip = CHIPS[kind]()
    check(chip)
    other = TdxChip() if kind == "tdx" else SnpChip(kind, root=1)
    for root in (None, other.requirement.test_root):
        with pytest.raises(AttestationError, match=r"not signed by|does not verify"):
            check(chip, chip.requirement.model_copy(update={"test_root": root}))
    with pytest.raises(AttestationError, match=r"valid only from|has expired"):
        check(chip, days=40)


@pytest.mark.parametrize("kind", CHIPS)
def test_each_register_and_each_part_of_the_tcb_is_held_to_the_roster(kind):
    chip = CHIPS[kind]()
    wanted = chip.requirement
    for place in range(len(wanted.measurements)):
        chip.measurements = [*wanted.measurements[:place], "ff" * 48, *wanted.measurements[place + 1 :]]
        with pytest.raises(AttestationError, match="another measurement"):
            check(chip)
    chip.measurements = wanted.measurements
    newer = {part: version + 1 for part, version in wanted.least_tcb.items()}
    chip.tcb = newer
    check(chip)
    for part, least in wanted.least_tcb.items():
        chip.tcb = newer | {part: least - 1}
        with pytest.raises(AttestationError, match=f"{part}={least - 1}.* is older than the roster allows"):
            check(chip)


@pytest.mark.parametrize(
    ("kind", "attribute", "value", "why"),
    [
        ("genoa", "allows_debugging", True, "allows debugging"),
        ("genoa", "allows_migration", True, "allows migration"),
        ("genoa", "vmpl", 2, "VMPL 2"),
        ("genoa", "generation", "milan", "on Milan, and the roster asks for AMD SEV-SNP on Genoa"),
        ("genoa", "launch_tcb", {"snp": 22}, "older than the roster allows"),
        ("genoa", "certified_tcb", {"snp": 22}, "another TCB than its chip's certificate"),
        ("turin", "chip_id", b"another", "another chip"),
        ("tdx", "allows_debugging", True, "allows debugging"),
        ("tdx", "allows_migration", True, "allows migration"),
        ("tdx", "status", "OutOfDate", "outdated"),
        ("tdx", "status", "SWHardeningNeeded", "outdated"),
    ],
)
def test_a_vm_that_is_not_as_required_is_refused(kind, attribute, value, why):
    chip = CHIPS[kind]()
    setattr(chip, attribute, value)
    with pytest.raises(AttestationError, match=why):
        check(chip)


@pytest.mark.parametrize(
    ("field", "value", "why"),
    [
        ("nonce", "2" * 64, "is a replay"),
        ("certificate", "another", "another key"),
        ("roster", "-".join(["22222"] * 8), "another roster"),
        ("plan", "", "another plan"),
    ],
)
def test_evidence_for_anything_else_is_refused_whether_it_says_so_or_not(field, value, why):
    chip = SnpChip()
    other = BINDING.model_copy(update={field: value})
    with pytest.raises(AttestationError, match=why):
        check(chip, binding=other)
    relabelled = Evidence(binding=BINDING, report=chip.report(other.report_data), certificates=chip.certificates())
    with pytest.raises(AttestationError, match="signed other data"):
        relabelled.check(chip.requirement, BINDING, datetime.now(UTC))
