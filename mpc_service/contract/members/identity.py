"""A member's key and self-signed certificate."""

import datetime
import ipaddress
from dataclasses import dataclass, field
from typing import Protocol, Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.x509.oid import ExtendedKeyUsageOID

from mpc_service.contract.members.roster import Member, Role, Roster, split_address
from mpc_service.contract.members.sealing import public_sealing_key
from mpc_service.contract.members.signing import load_key, new_key

# A member pins one exact certificate, so the host name proves nothing and every certificate has this one.
TLS_NAME = "node.mpc-service.invalid"
# Apple's systems refuse a server's certificate that spans more than 825 days, and ours begin two days in the past.
VALID_DAYS = 820
# They also require the first of these purposes. A member shows the same certificate when it calls another.
_PURPOSES = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]


@dataclass(frozen=True)
class Identity:
    """A member's public card together with its private key, in PEM."""

    member: Member
    key: bytes = field(repr=False)

    @classmethod
    def create(
        cls,
        name: str,
        role: Role,
        address: str | None,
        key: bytes = b"",
        days: int = VALID_DAYS,
        input_only: bool = False,
    ) -> Self:
        """Make a self-signed certificate and its card, for a new key unless `key` is given.

        It is valid for `days` from now, and for two days before in case another member's clock is behind.
        """
        key = key or new_key()
        now = datetime.datetime.now(datetime.UTC)
        private = load_key(key)
        subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
        hosts = [TLS_NAME]
        if address and role == "frontend":  # Analysts' programs do check the front end's host name.
            hosts += [split_address(address)[0], "localhost", "127.0.0.1"]
        alternative_names = [_general_name(host) for host in dict.fromkeys(hosts)]
        certificate = (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(subject)
            .public_key(private.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - datetime.timedelta(days=2))
            .not_valid_after(now + datetime.timedelta(days=days))
            .add_extension(x509.SubjectAlternativeName(alternative_names), critical=False)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage(_PURPOSES), critical=False)
            .sign(private, hashes.SHA256())
        )
        pem = certificate.public_bytes(serialization.Encoding.PEM).decode()
        member = Member(
            name=name,
            role=role,
            address=address,
            certificate=pem,
            sealing_key=public_sealing_key(key),
            input_only=input_only,
        )
        return cls(member, key)


class Membership(Protocol):
    """Where a member finds its own identity and the roster that it trusts, such as its home folder.

    Either can change while a server runs, so callers ask each time and keep neither.
    """

    def identity(self) -> Identity:
        """Return the member's private key, with the card that the other members know it by."""

    def roster(self) -> Roster:
        """Return the roster that the member has accepted."""


@dataclass(frozen=True)
class Credentials:
    """A `Membership` that does not change, and that needs no folder."""

    own: Identity
    members: Roster

    def identity(self) -> Identity:
        """Return the member's private key and card."""
        return self.own

    def roster(self) -> Roster:
        """Return the roster."""
        return self.members


def _general_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)
