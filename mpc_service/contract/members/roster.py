"""The roster, which lists the members of a consortium.

Each member's own certificate is pinned in it, so there is no certificate authority that could speak for a member. The
one exception is an attested dealer, which makes its key at boot. Its card says what it must prove.
"""

import hashlib
import json
import re
import textwrap
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, field_serializer, model_validator

from mpc_service.contract.attestation.requirement import Requirement
from mpc_service.contract.errors import InputError, required
from mpc_service.contract.members.signing import canonical, public_text

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$"
Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN)]
NOBODY = "none"  # What a job, a roster or a policy writes where there is to be no dealer.
ANYBODY = "any"  # What a policy writes to accept every member in a role.
RESERVED = ("analyst", "contributors", NOBODY, ANYBODY)
Role = Literal["party", "dealer", "frontend", "relay"]


def split_address(address: str) -> tuple[str, int]:
    """Split HOST:PORT into the host, without any IPv6 brackets, and the port."""
    found = re.fullmatch(r"([A-Za-z0-9][A-Za-z0-9_.-]{0,252}|\[[0-9A-Fa-f:]+\]):([0-9]{1,5})", address)
    if not found or not 0 < int(found[2]) < 65536:
        raise InputError(f"{address!r} is not an address. Write HOST:PORT, like node.example.org:7000.")
    return found[1].strip("[]"), int(found[2])


class Member(BaseModel):
    """A member's public card: its name, role, address and public keys.

    A member without an address can only dial out, and is reached through the relay. A party that is `input_only` never
    computes for others, so nobody needs to reach it. A dealer with an `attestation` has an empty certificate, except in
    the memory of a member to which it has proved one.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal[1] = 1
    name: Name
    role: Role
    address: str | None
    certificate: str = ""
    sealing_key: Annotated[str, StringConstraints(pattern="^[0-9a-f]{64}$")] | None = None  # For uploads.
    input_only: bool = Field(False, exclude_if=lambda input_only: not input_only)
    attestation: Requirement | None = Field(None, exclude_if=lambda requirement: requirement is None)

    @property
    def parsed(self) -> x509.Certificate:
        """The member's X.509 certificate, parsed."""
        return x509.load_pem_x509_certificate(self.certificate.encode())

    @property
    def public_key(self) -> str:
        """The certificate's public key in hexadecimal, which also verifies the member's signatures."""
        return public_text(self.parsed.public_key())

    @field_serializer("certificate")
    def _stored_certificate(self, certificate: str) -> str:
        return "" if self.attestation else certificate

    @model_validator(mode="after")
    def _check_card(self) -> Self:
        if self.input_only and self.role != "party":
            raise InputError(f"A {self.role} has no input to give. Leave out --input-only.")
        if self.input_only and self.address is not None:
            raise InputError("An input-only party accepts no connections. Leave out --address, or --input-only.")
        if self.address is not None:
            split_address(self.address)
        elif self.role in ("frontend", "relay"):
            raise InputError(f"A {self.role} must accept connections. Give it --address HOST:PORT.")
        if self.attestation:
            # The fingerprint would not cover a certificate here, so whoever passed the file on could choose it.
            if self.role != "dealer" or not self.address or self.certificate or self.sealing_key:
                raise ValueError("only a dealer is attested, and its card has an address and no keys")
            return self
        try:
            public_text(self.parsed.public_key())
        except (UnsupportedAlgorithm, x509.InvalidVersion):
            raise ValueError("the certificate is not of a kind that `init` makes") from None
        # Certificates go into one list of trusted ones, where a second, or another's name, could shadow a member.
        if self.parsed.public_bytes(Encoding.PEM).decode() != self.certificate:
            raise ValueError("a card holds exactly one certificate")
        if self.parsed.subject.rfc4514_string() != f"CN={self.name}":
            raise ValueError(f"the certificate was not made for {self.name}")
        return self


class Roster(BaseModel):
    """The cards of all members of a consortium. No two have the same name or the same key.

    `default_dealer` is the party that deals for a job which names no dealer, or `none`.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal[1] = 1
    members: list[Member]
    default_dealer: Name | None = Field(None, exclude_if=lambda name: name is None)

    @model_validator(mode="after")
    def _check_distinct(self) -> Self:
        if len({member.name.casefold() for member in self.members}) < len(self.members):
            raise ValueError("two members have the same name")
        if len({member.public_key for member in self.pinned}) < len(self.pinned):
            raise ValueError("two members have the same key")
        return self

    @property
    def fingerprint(self) -> str:
        """The hash by which members confirm to each other that they hold the same roster.

        It is 160 bits of SHA-256, in groups to read aloud. The order of the members makes no difference.
        """
        cards = sorted(
            [member.name, member.role, member.address or "", _credential(member)]
            + (["input only"] if member.input_only else [])
            for member in self.members
        )
        covered = {"cards": cards, "default dealer": self.default_dealer} if self.default_dealer else cards
        digest = hashlib.sha256(json.dumps(covered).encode()).hexdigest()
        return "-".join(textwrap.wrap(digest[:40], 5))

    def matches(self, fingerprint: str) -> bool:
        """Return whether a typed fingerprint is this roster's, whatever its letter case and separators."""
        return re.sub(r"[\s:-]", "", fingerprint.lower()) == self.fingerprint.replace("-", "")

    @property
    def nodes(self) -> list[Member]:
        """The members that take part in jobs: the parties, and then any outside dealer."""
        return [*self.having("party"), *self.having("dealer")]

    @property
    def pinned(self) -> list[Member]:
        """The members whose certificates the roster fixes, which are all but an attested dealer."""
        return [member for member in self.members if not member.attestation]

    @property
    def attested_dealer(self) -> Member | None:
        """The outside dealer, if it must prove what it runs."""
        return next((member for member in self.members if member.attestation), None)

    def trusting(self, certificate: str) -> Self:
        """Return a copy in which the attested dealer has this certificate. It has the same fingerprint and JSON.

        Raises `ValidationError` unless the certificate is one that such a dealer could have made.
        """
        dealer = required(self.attested_dealer)
        Member(name=dealer.name, role=dealer.role, address=dealer.address, certificate=certificate)
        certified = dealer.model_copy(update={"certificate": certificate})
        members = [certified if member is dealer else member for member in self.members]
        return self.model_copy(update={"members": members})

    @property
    def computing(self) -> list[Member]:
        """The parties that can hold shares or deal, which are all but the input-only ones."""
        return [member for member in self.having("party") if not member.input_only]

    @property
    def relayed(self) -> list[Member]:
        """The nodes that others may have to reach, and that have no address."""
        return [member for member in self.nodes if not member.address and not member.input_only]

    def having(self, role: Role) -> list[Member]:
        """Return the members that have this role."""
        return [member for member in self.members if member.role == role]

    def find(self, name: str) -> Member | None:
        """Return the member of this name, or None if there is none."""
        return next((member for member in self.members if member.name == name), None)

    def only(self, role: Role) -> Member:
        """Return the one member that has this role, and raise if there is not exactly one."""
        members = self.having(role)
        if len(members) != 1:
            raise InputError(f"The roster lists {len(members)} members as {role}; it needs exactly one.")
        return members[0]

    def check_complete(self) -> None:
        """Refuse a roster with which no job could run.

        It needs one front end, and at least two parties that compute. It may have one outside dealer. It may have one
        relay, and needs it if a member that computes has no address.
        """
        self.only("frontend")
        if len(self.having("dealer")) > 1:
            raise InputError(f"The roster lists {len(self.having('dealer'))} members as dealer; it may have one.")
        if len(self.having("party")) < 2:
            raise InputError("The roster needs at least two parties. Add their cards.")
        if len(self.computing) < 2:
            raise InputError("The roster needs two parties that are not input-only. Have one run `renew --computing`.")
        self.check_default_dealer()
        if self.relayed and not self.having("relay"):
            names = ", ".join(member.name for member in self.relayed)
            raise InputError(f"The card of {names} has no address. Add a relay, or give it an address.")
        if self.having("relay"):
            self.only("relay")

    def check_default_dealer(self) -> None:
        """Refuse a default dealer that could not deal."""
        able = [member.name for member in self.computing]
        if self.default_dealer and self.default_dealer not in [*able, NOBODY]:
            raise InputError(
                f"{self.default_dealer} cannot deal by default, since it is no party that computes. Run "
                f"`roster dealer` with one of: {', '.join([*able, NOBODY])}."
            )

    def members_of(self, names: Sequence[str]) -> list[Member]:
        """Return the nodes of these names, in their order. Those of `Topology.nodes` are then in rank order."""
        known = {member.name: member for member in self.nodes}
        if unknown := [name for name in names if name not in known]:
            raise InputError(f"The roster has no party called {', '.join(unknown)}.")
        return [known[name] for name in names]

    def workers(self, parties: list[str]) -> list[Member]:
        """Return the nodes of a job whose `parties` all hold shares, in rank order. Any outside dealer is last."""
        known = {member.name: member for member in self.having("party")}
        if unknown := [name for name in parties if name not in known]:
            raise InputError(f"The roster has no party called {', '.join(unknown)}.")
        return [*(known[name] for name in parties), *self.having("dealer")]


def _credential(member: Member) -> str:
    """Give what a member is known by, as the fingerprint covers it."""
    if member.attestation:
        return canonical(member.attestation.model_dump())
    return member.certificate + (member.sealing_key or "")
