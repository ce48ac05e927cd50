"""The named accounts of the owner's page. The node keeps a salted scrypt hash of each one's password."""

import contextlib
import hashlib
import hmac
import secrets
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.home import Home
from mpc_service.contract.errors import InputError
from mpc_service.contract.levels import composed
from mpc_service.contract.members.roster import Name
from parties.node import log
from parties.node.database import transaction

OWNER = "owner"  # The account that `mpc-party password` sets, and that a sign-in without a name means.

_FILE = "password.json"
_MINIMUM_LENGTH = 10
_MAXIMUM_LENGTH = 1000


class Credential(BaseModel):
    """What is stored of a password. The salt is new each time that one is set."""

    salt: str
    hash: str


class _SinglePassword(Credential):
    format: Literal[1]


class _NamedPasswords(BaseModel):
    format: Literal[2] = 2
    accounts: dict[Name, Credential]


_STORED: TypeAdapter[_SinglePassword | _NamedPasswords] = TypeAdapter(
    Annotated[_SinglePassword | _NamedPasswords, Field(discriminator="format")]
)


class Accounts:
    """The accounts in a node's folder. They are read at each use, so a running page follows a change at once.

    Names are kept in lower case, so that no two differ by case alone.
    """

    def __init__(self, home: Home, clock: Clock = SYSTEM_CLOCK) -> None:
        self._home = home
        self._clock = clock

    def credentials(self) -> dict[str, Credential]:
        """Return each account's credential by its name. A file of format 1 has the account `owner` alone."""
        path = self._home.path / _FILE
        if not path.exists():
            return {}
        try:
            stored = _STORED.validate_json(path.read_bytes())
        except ValidationError:
            raise InputError(
                f"{_FILE} in the node's folder is damaged, or is of a later release. Delete it, and add the accounts "
                "again with `mpc-party accounts add`."
            ) from None
        if isinstance(stored, _SinglePassword):
            return {OWNER: Credential(salt=stored.salt, hash=stored.hash)}
        return stored.accounts

    def check(self, name: str, password: str) -> Credential | None:
        """Return the account's credential if this is its password.

        A name that no account has costs the same hash, so the time taken does not tell which names exist.
        """
        credential = self.credentials().get(name)
        compared = credential or Credential(salt=secrets.token_hex(16), hash="")
        is_right = hmac.compare_digest(_hashed(password, compared.salt), compared.hash)
        return credential if is_right else None

    def require_free(self, name: str) -> None:
        """Raise `InputError` unless a new account can have this name."""
        try:
            TypeAdapter(Name).validate_python(name)
        except ValidationError:
            raise InputError(
                "An account's name has up to 63 letters, digits, dots, hyphens and underscores, and starts with a "
                "letter or a digit. Choose one like ana.lopez."
            ) from None
        if name in self.credentials():
            raise InputError(f"The account {name} exists. `mpc-party accounts password {name}` changes its password.")

    def require_existing(self, name: str) -> None:
        """Raise `InputError` unless an account has this name."""
        if name not in self.credentials():
            raise InputError(f"There is no account {name[:80]!r}. `mpc-party accounts list` shows those that exist.")

    def add(self, name: str, password: str, by: str) -> None:
        """Add an account for the operator, whom the log names as `by`."""
        credential = _new_credential(password)
        with self._changing(name, "added", by) as credentials:
            self.require_free(name)
            credentials[name] = credential

    def change_password(self, name: str, password: str, by: str) -> None:
        """Give an account a new password, which ends its sessions."""
        credential = _new_credential(password)
        with self._changing(name, "new password", by) as credentials:
            self.require_existing(name)
            credentials[name] = credential

    def remove(self, name: str, by: str) -> None:
        """Remove an account, which ends its sessions. What it approved stays approved."""
        with self._changing(name, "removed", by) as credentials:
            self.require_existing(name)
            del credentials[name]

    @contextlib.contextmanager
    def _changing(self, name: str, change: str, by: str) -> Iterator[dict[str, Credential]]:
        """Yield the credentials, and then log and store them. The database's lock keeps two changes apart."""
        with transaction(self._home) as database:
            credentials = self.credentials()
            yield credentials
            log.append(database, self._home, self._clock, "account", account=name, change=change, by=by)
            self._home.write(_FILE, _NamedPasswords(accounts=credentials).model_dump_json().encode())


def account_name(typed: str) -> str:
    """Return a name as it was typed, in the form in which accounts are stored."""
    return typed.strip().lower()


def _new_credential(password: str) -> Credential:
    if not _MINIMUM_LENGTH <= len(password) <= _MAXIMUM_LENGTH:
        raise InputError(f"Choose a password of {_MINIMUM_LENGTH} to {_MAXIMUM_LENGTH:,} characters.")
    salt = secrets.token_hex(16)
    return Credential(salt=salt, hash=_hashed(password, salt))


def _hashed(password: str, salt: str) -> str:
    return hashlib.scrypt(composed(password).encode(), salt=salt.encode(), n=2**15, r=8, p=3, maxmem=1 << 26).hex()
