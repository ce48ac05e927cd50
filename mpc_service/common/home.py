"""The folder in which a member keeps its state. It and all in it are readable by their owner alone."""

import functools
import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

from pydantic import BaseModel, ValidationError

from mpc_service.contract.errors import InputError
from mpc_service.contract.members.identity import Identity
from mpc_service.contract.members.roster import Member, Roster

POLICY_DEFAULTS = "defaults.json"  # What a party's policy.yaml is laid over. It is written once, at enrolment.

Stored = TypeVar("Stored", bound=BaseModel)


@dataclass(frozen=True)
class Home:
    """A member's state folder: its key, its card, the roster that it has accepted, and its other files."""

    path: Path

    def exists(self) -> bool:
        """Return whether a member has been set up in this folder."""
        return (self.path / "card.json").exists()

    def card(self) -> Member:
        """Read this member's newest card, which after a renewal is not yet in the roster."""
        if not self.exists():
            raise InputError(f"{self.path} is no member's folder. Run `init`, or give --home the right folder.")
        return read_document(self.path / "card.json", Member)

    def identity(self) -> Identity:
        """Read this member's private key, with the card that the others know it by."""
        card = self.card()
        listed = self.roster().find(card.name) if self.has_roster() else None
        if listed and listed.certificate and listed.public_key == card.public_key:
            card = listed
        return Identity(card, (self.path / "key.pem").read_bytes())

    def has_roster(self) -> bool:
        """Return whether this member has accepted a roster."""
        return (self.path / "roster.json").exists()

    def roster(self) -> Roster:
        """Read the roster that this member has accepted. An attested dealer finds its own certificate in it."""
        if not self.has_roster():
            raise InputError(f"{self.card().name} has accepted no roster yet. Run `roster accept`.")
        roster = read_document(self.path / "roster.json", Roster)
        if roster.attested_dealer and roster.attested_dealer.name == self.card().name:
            return roster.trusting(self.card().certificate)
        return roster

    def save_identity(self, identity: Identity) -> None:
        """Store this member's private key and card, and export its certificate."""
        self.write("key.pem", identity.key)
        self.write("card.json", identity.member.model_dump_json(indent=2).encode())
        self._export_certificate()

    def save_roster(self, roster: Roster) -> None:
        """Store the accepted roster, and export the certificate that it lists for this member."""
        self.write("roster.json", roster.model_dump_json(indent=2).encode())
        self._export_certificate()

    def write(self, name: str, content: bytes | Iterable[bytes]) -> None:
        """Write a file atomically: it is replaced whole, or left as it was. The content may come in pieces."""
        target = self.reserve(name)
        descriptor, draft = tempfile.mkstemp(dir=target.parent, prefix=".")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines([content] if isinstance(content, bytes) else content)
                file.flush()
                os.fsync(descriptor)
            Path(draft).replace(target)
        finally:
            Path(draft).unlink(missing_ok=True)

    def reserve(self, name: str) -> Path:
        """Create the private folders that lead to a file, and return the file's path."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in reversed(Path(name).parents[:-1]):
            (self.path / folder).mkdir(mode=0o700, exist_ok=True)
        return self.path / name

    def lock(self) -> IO[bytes]:
        """Lock the folder against a second server, for as long as the returned file stays open."""
        import fcntl  # Windows lacks it. Only members take the lock, and the client there imports this module.

        path = self.reserve("lock")
        path.touch(0o600)
        holder = path.open("rb")
        try:
            fcntl.flock(holder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder.close()
            raise InputError(f"A node is already running on {self.path}. Stop it first.") from None
        return holder

    def _export_certificate(self) -> None:
        self.write("certificate.pem", self.identity().member.certificate.encode())


def read_document(path: Path, kind: type[Stored]) -> Stored:
    """Read a card, a roster or an invitation, and raise an `InputError` that names any fault."""
    try:
        document: Stored = _parsed(path.read_bytes(), kind)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its path.") from None
    except ValidationError as error:
        what = "card" if kind is Member else kind.__name__.lower()
        fault = error.errors()[0]
        where = "".join(f"{key}: " for key in fault["loc"])
        raise InputError(f"{path} is not a sound {what} ({where}{fault['msg']}). Get an unchanged copy.") from None
    return document


@functools.lru_cache(maxsize=16)
def _parsed(content: bytes, kind: type[Stored]) -> Stored:
    return kind.model_validate_json(content)
