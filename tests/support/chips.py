"""Simulated chips that sign evidence under a test root, and Linux's configfs-tsm in front of one.

The layouts are written here from the makers' formats, and share no constant with the verifier. The recordings of real
chips in the reference data are what show that both are right.
"""

import contextlib
import functools
import hashlib
import json
import os
import struct
import sys
import threading
import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from mpc_service.contract.attestation.requirement import Requirement, tcb_text
from mpc_service.contract.members.roster import Member

_START = datetime.now(UTC).replace(microsecond=0) - timedelta(days=1)
_END = _START + timedelta(days=30)
_PSS = padding.PSS(padding.MGF1(hashes.SHA384()), 48)


def _name(text):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _certificate(subject, key, issuer, issuer_key, is_authority=False, extensions=None):
    builder = x509.CertificateBuilder(
        _name(issuer), _name(subject), key.public_key(), x509.random_serial_number(), _START, _END
    )
    builder = builder.add_extension(x509.BasicConstraints(is_authority, None), critical=True)
    for oid, value in (extensions or {}).items():
        builder = builder.add_extension(x509.UnrecognizedExtension(x509.ObjectIdentifier(oid), value), critical=False)
    if isinstance(issuer_key, rsa.RSAPrivateKey):
        return builder.sign(issuer_key, hashes.SHA384(), rsa_padding=_PSS)
    return builder.sign(issuer_key, hashes.SHA256())


def _pem(*certificates):
    return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in certificates).decode()


def _der(tag, content):
    length = len(content)
    return bytes([tag, length] if length < 128 else [tag, 0x82, *length.to_bytes(2)]) + content


def _integer(value):
    return _der(0x02, value.to_bytes(value.bit_length() // 8 + 1))


class _Chip:
    """What the two makers' chips have in common. A test changes attributes to make a chip misbehave."""

    allows_debugging = False
    allows_migration = False

    def card(self, address):
        return Member(name="dealer", role="dealer", address=address, attestation=self.requirement)

    @property
    def pin(self):
        """The line of a policy that accepts this chip's root."""
        return f"test_roots: [{hashlib.sha256(self.root.public_bytes(Encoding.DER)).hexdigest()}]"


@functools.cache
def _amd_root_key(number):
    return rsa.generate_private_key(65537, 2048)


class SnpChip(_Chip):
    """An AMD chip. `requirement` is what it meets until a test changes it."""

    provider = "sev_guest"

    def __init__(self, generation="genoa", root=0):
        self.generation = generation
        self.measurements = ["ab" * 48]
        self.tcb = {"bootloader": 9, "tee": 1, "snp": 23, "microcode": 213}
        self.tcb |= {"fmc": 2} if generation == "turin" else {}
        self.launch_tcb = {}  # Where it differs from `tcb`.
        self.certified_tcb = {}
        self.vmpl = 0
        self.chip_id = self.certified_id = bytes(range(1, 9 if generation == "turin" else 65))
        self._root_key = _amd_root_key(root)
        self._key = ec.generate_private_key(ec.SECP384R1())
        self.root = _certificate("Test root", self._root_key, "Test root", self._root_key, is_authority=True)
        self.requirement = Requirement(
            chip=generation, measurements=self.measurements, least_tcb=self.tcb, test_root=_pem(self.root)
        )

    def certificates(self, further_extensions=None):
        arcs = {"bootloader": 1, "tee": 2, "snp": 3, "microcode": 8, "fmc": 9}
        values = {f"3.{arcs[part]}": _integer(level) for part, level in (self.tcb | self.certified_tcb).items()}
        values |= {"2": _der(0x16, f"{self.generation.capitalize()}-B1".encode()), "4": self.certified_id}
        extensions = {f"1.3.6.1.4.1.3704.1.{arc}": value for arc, value in values.items()}
        extensions |= further_extensions or {}
        vcek = _certificate("SEV-VCEK", self._key, "Test root", self._root_key, extensions=extensions)
        return vcek.public_bytes(Encoding.DER)

    def report(self, report_data):
        policy = 0x30000 | self.allows_migration << 18 | self.allows_debugging << 19
        tcb = self._packed(self.tcb)
        signed = struct.pack(
            "<IIQ32xII8s16x64s48s192x8s24x64s8s8x8s168x",
            *(3, 0, policy, self.vmpl, 1, tcb, report_data, bytes.fromhex(self.measurements[0])),
            *(tcb, self.chip_id, tcb, self._packed(self.tcb | self.launch_tcb)),
        )
        r, s = decode_dss_signature(self._key.sign(signed, ec.ECDSA(hashes.SHA384())))
        return (signed + r.to_bytes(72, "little") + s.to_bytes(72, "little")).ljust(1184, b"\0")

    def _packed(self, tcb):
        if self.generation == "turin":
            return struct.pack("4B3xB", tcb["fmc"], tcb["bootloader"], tcb["tee"], tcb["snp"], tcb["microcode"])
        return struct.pack("2B4x2B", tcb["bootloader"], tcb["tee"], tcb["snp"], tcb["microcode"])


class TdxChip(_Chip):
    """An Intel chip with its quoting enclave, and the collateral that Intel would publish for it."""

    provider = "tdx_guest"
    _ENCLAVE_SIGNER = bytes(range(32))
    _PLATFORM = bytes.fromhex("00aa00000000")

    def __init__(self):
        self.measurements = [f"{number:02}" * 48 for number in range(10, 15)]
        self.tcb = {"evaluation": 19}
        self.status = "UpToDate"
        self._root_key, self._authority_key, self._chip_key, self._rating_key, self._quoting_key = (
            ec.generate_private_key(ec.SECP256R1()) for _ in range(5)
        )
        root = "Intel SGX Root CA", self._root_key
        authority = "Intel SGX PCK Platform CA", self._authority_key
        self.root = _certificate(*root, *root, is_authority=True)
        self._authority = _certificate(*authority, *root, is_authority=True)
        self._rater = _certificate("Intel SGX TCB Signing", self._rating_key, *root)
        extensions = {"1.2.840.113741.1.13.1": self._platform_extension()}
        self._chip = _certificate("Intel SGX PCK Certificate", self._chip_key, *authority, extensions=extensions)
        self.requirement = Requirement(
            chip="tdx", measurements=self.measurements, least_tcb=self.tcb, test_root=_pem(self.root)
        )

    def certificates(self):
        dates = {"issueDate": f"{_START:%Y-%m-%dT%H:%M:%SZ}", "nextUpdate": f"{_END:%Y-%m-%dT%H:%M:%SZ}"}
        dates["tcbEvaluationDataNumber"] = self.tcb["evaluation"]
        rated = {"tcbDate": dates["issueDate"], "tcbStatus": "UpToDate"}
        components = [{"svn": 0}] * 16
        level = {"sgxtcbcomponents": components, "pcesvn": 1, "tdxtcbcomponents": components}
        platform = dates | {"id": "TDX", "version": 3, "fmspc": self._PLATFORM.hex(), "pceId": "0000", "tcbType": 0}
        platform["tdxModule"] = {"mrsigner": "00" * 48, "attributes": "00" * 8, "attributesMask": "FF" * 8}
        platform["tcbLevels"] = [rated | {"tcb": level, "tcbStatus": self.status}]
        enclave = dates | {"id": "TD_QE", "version": 2, "miscselect": "00" * 4, "miscselectMask": "FF" * 4}
        enclave |= {"attributes": "00" * 16, "attributesMask": "FF" * 16, "mrsigner": self._ENCLAVE_SIGNER.hex()}
        enclave |= {"isvprodid": 2, "tcbLevels": [rated | {"tcb": {"isvsvn": 4}}]}
        collateral = {
            "pck_crl_issuer_chain": _pem(self._authority, self.root),
            "root_ca_crl": self._revocations(self.root, self._root_key),
            "pck_crl": self._revocations(self._authority, self._authority_key),
        }
        for key, document in {"tcb_info": platform, "qe_identity": enclave}.items():
            collateral[key] = json.dumps(document)
            collateral[f"{key}_signature"] = self._signed(self._rating_key, collateral[key].encode()).hex()
            collateral[f"{key}_issuer_chain"] = _pem(self._rater, self.root)
        return json.dumps(collateral).encode()

    def report(self, report_data):
        attributes = 1 << 28 | self.allows_debugging | self.allows_migration << 29
        mrtd, *rtmrs = map(bytes.fromhex, self.measurements)
        signed = struct.pack("<HHI4x16s20x", 4, 2, 0x81, bytes.fromhex("939a7233f79c4ca9940a0db3957f0607"))
        signed += struct.pack("<120xQ8x48s144x192s64s", attributes, mrtd, b"".join(rtmrs), report_data)

        quoting_key = self._quoting_key.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)[1:]
        authentication = bytes(32)
        vouched = hashlib.sha256(quoting_key + authentication).digest()
        enclave = struct.pack("<128x32s96xHH60x64s", self._ENCLAVE_SIGNER, 2, 4, vouched)
        chain = _pem(self._chip, self._authority, self.root).encode()
        certified = enclave + self._signed(self._chip_key, enclave) + struct.pack("<H", 32) + authentication
        certified += struct.pack("<HI", 5, len(chain)) + chain
        proof = (
            self._signed(self._quoting_key, signed) + quoting_key + struct.pack("<HI", 6, len(certified)) + certified
        )
        return signed + struct.pack("<I", len(proof)) + proof

    def _platform_extension(self):
        def entry(arcs, value):
            return _der(0x30, _der(0x06, bytes.fromhex("2a864886f84d010d01") + bytes(arcs)) + value)

        tcb = [entry([2, number], _integer(0)) for number in range(1, 17)]
        tcb += [entry([2, 17], _integer(1)), entry([2, 18], _der(0x04, bytes(16)))]
        values = [bytes(16), None, bytes(2), self._PLATFORM]
        entries = [entry([arc], _der(0x04, value)) for arc, value in enumerate(values, 1) if value]
        entries.insert(1, entry([2], _der(0x30, b"".join(tcb))))
        return _der(0x30, b"".join(entries) + entry([5], _der(0x0A, b"\0")))

    @staticmethod
    def _revocations(issuer, key):
        builder = x509.CertificateRevocationListBuilder(issuer.subject, _START, _END)
        builder = builder.add_extension(x509.CRLNumber(1), critical=False)
        return builder.sign(key, hashes.SHA256()).public_bytes(Encoding.DER).hex()

    @staticmethod
    def _signed(key, message):
        r, s = decode_dss_signature(key.sign(message, ec.ECDSA(hashes.SHA256())))
        return r.to_bytes(32) + s.to_bytes(32)


class Configfs:
    """A folder of reports with the dealer's entry in it, whose `inblob` and `outblob` are named pipes to a chip.

    Attributes:
        options: What points `attest serve` at it.
        replays: Whether it gives the last report again, whatever it is asked.
        other_writes: How often another process seems to write to the entry during a request.
    """

    def __init__(self, folder, chip):
        self.folder, self.chip = folder, chip
        self.replays = False
        self.other_writes = 0
        self._is_closed = False
        self._entry = folder / "mpc-party"
        self._entry.mkdir(parents=True)
        (self._entry / "provider").write_text(f"{chip.provider}\n")
        (self._entry / "generation").write_text("0\n")
        os.mkfifo(self._entry / "inblob")
        os.mkfifo(self._entry / "outblob")
        self.collateral = folder / "collateral.json" if isinstance(chip, TdxChip) else None
        if self.collateral:
            self.collateral.write_bytes(chip.certificates())
        self.options = [f"--tsm={folder}", *([f"--certificates={self.collateral}"] if self.collateral else [])]
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._is_closed = True
        while self._thread.is_alive():
            for pipe in ("inblob", "outblob"):
                os.close(os.open(self._entry / pipe, os.O_RDWR))
            self._thread.join(0.01)

    def _serve(self):
        generation = 0
        report = None
        while not self._is_closed:
            report_data = (self._entry / "inblob").read_bytes()
            if len(report_data) != 64:
                continue
            privilege = self._entry / "privlevel"
            generation += 1 + privilege.exists() + self.other_writes
            privilege.unlink(missing_ok=True)
            (self._entry / "generation").write_text(f"{generation}\n")
            certificates = self.chip.certificates()
            if self.collateral:
                self.collateral.with_suffix(".new").write_bytes(certificates)
                self.collateral.with_suffix(".new").replace(self.collateral)
            else:
                (self._entry / "auxblob").write_bytes(_certificate_table(certificates))
            report = report if self.replays and report else self.chip.report(report_data)
            with contextlib.suppress(BrokenPipeError):
                (self._entry / "outblob").write_bytes(report)


def _certificate_table(vcek):
    """The table of the GHCB specification, with another certificate ahead of the chip's."""
    other = b"not the chip's"
    ask_entry = struct.pack("<16sII", uuid.UUID("4ab7b379-bbac-4fe4-a02f-05aef327c782").bytes, 72, len(other))
    vcek_guid = uuid.UUID("63da758d-e664-4564-adc5-f4b93be8accd").bytes
    return ask_entry + struct.pack("<16sII24x", vcek_guid, 72 + len(other), len(vcek)) + other + vcek


def run_trial(folder):
    """Serve a chip in a new folder until interrupted, for a trial by hand."""
    chip = SnpChip()
    with Configfs(folder / "tsm", chip) as configfs, contextlib.suppress(KeyboardInterrupt):
        (folder / "root.pem").write_text(chip.requirement.test_root)
        required = f"--chip genoa --measurement {chip.measurements[0]} --least-tcb {tcb_text(chip.tcb)}"
        print(f"attest card:  {required} --test-root {folder / 'root.pem'}")
        print(f"attest serve: {' '.join(configfs.options)}")
        print(f"policy.yaml:  {chip.pin}", flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    run_trial(Path(sys.argv[1]).absolute())
