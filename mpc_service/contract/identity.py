"""A member's key and self-signed certificate, and the folder that keeps them beside the roster."""

import datetime
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from mpc_service.contract.errors import InputError
from mpc_service.contract.roster import Member, Role, Roster

# A caller trusts one exact certificate, so the host name proves nothing and every certificate has the same.
TLS_NAME = "node.mpc-service.invalid"
VALIDITY = datetime.timedelta(days=825)


@dataclass(frozen=True)
class Identity:
    member: Member
    key: bytes = field(repr=False)

    @classmethod
    def create(cls, name: str, role: Role, address: str) -> Self:
        key = ec.generate_private_key(ec.SECP256R1())
        subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
        now = datetime.datetime.now(datetime.UTC)
        certificate = (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(subject)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - datetime.timedelta(days=1))
            .not_valid_after(now + VALIDITY)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(TLS_NAME)]), critical=False)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .sign(key, hashes.SHA256())
        )
        pem = serialization.Encoding.PEM
        member = Member(name=name, role=role, address=address, certificate=certificate.public_bytes(pem).decode())
        return cls(member, key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))


@dataclass(frozen=True)
class Home:
    """The folder in which a member keeps its state."""

    path: Path

    def exists(self) -> bool:
        return (self.path / "card.json").exists()

    def identity(self) -> Identity:
        return Identity(Member.model_validate_json(self._read("card.json")), self._read("key.pem"))

    def roster(self) -> Roster:
        return Roster.model_validate_json(self._read("roster.json"))

    def save_identity(self, identity: Identity) -> None:
        self.write("key.pem", identity.key)
        self.write("card.json", identity.member.model_dump_json(indent=2).encode())

    def save_roster(self, roster: Roster) -> None:
        self.write("roster.json", roster.model_dump_json(indent=2).encode())

    def write(self, name: str, content: bytes) -> None:
        """Replace a file whole, readable by its owner alone."""
        target = self.path / name
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=target.parent, delete=False) as draft:
            draft.write(content)
        Path(draft.name).replace(target)

    def _read(self, name: str) -> bytes:
        try:
            return (self.path / name).read_bytes()
        except FileNotFoundError:
            raise InputError(f"{self.path} has no {name}. Give --home the folder of a member.") from None
