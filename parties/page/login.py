"""Signing in to the owner's page: the accounts' sessions, and the limit on wrong passwords."""

import secrets
from collections import deque
from typing import NamedTuple

from mpc_service.common.clock import Clock
from mpc_service.common.home import Home
from mpc_service.contract.errors import InputError
from mpc_service.contract.members.signing import sha256
from parties.page.accounts import OWNER, Accounts, Credential

_SESSION_SECONDS = 8 * 3600
_LOCKOUT_SECONDS = 60

MAX_WRONG_PASSWORDS = 5  # In any minute.


class _Session(NamedTuple):
    account: str
    credential: Credential  # The account's, when it signed in.
    expires: float


def set_password(home: Home, password: str, by: str = "the operator") -> None:
    """Set the password of the account `owner`, which is added if need be."""
    accounts = Accounts(home)
    if OWNER in accounts.credentials():
        accounts.change_password(OWNER, password, by)
    else:
        accounts.add(OWNER, password, by)


class Sessions:
    """The accounts' login sessions.

    Each ends after eight hours, when the node stops, or when its account is removed or gets a new password.
    """

    def __init__(self, home: Home, clock: Clock) -> None:
        self._clock = clock
        self._accounts = Accounts(home, clock)
        self._sessions: dict[str, _Session] = {}  # By the hash of the token.
        if not self._accounts.credentials():
            raise InputError("The owner's page needs a password. Add an account with `mpc-party accounts add NAME`.")

    def open(self, account: str, password: str) -> str | None:
        """Start a session and return its bearer token, or return None if the name or the password is wrong."""
        credential = self._accounts.check(account, password)
        if not credential:
            return None
        now = self._clock.now()
        for key, session in list(self._sessions.items()):
            if session.expires <= now:
                self._sessions.pop(key, None)
        token = secrets.token_urlsafe(32)
        self._sessions[sha256(token)] = _Session(account, credential, now + _SESSION_SECONDS)
        return token

    def account_of(self, token: str) -> str | None:
        """Return the name of the account whose session the token is, or None if it is none or has ended."""
        session = self._sessions.get(sha256(token))
        if not session or session.expires <= self._clock.now():
            return None
        if self._accounts.credentials().get(session.account) != session.credential:
            return None
        return session.account

    def close(self, token: str) -> None:
        """End the token's session, if it has one."""
        self._sessions.pop(sha256(token), None)


class LoginThrottle:
    """A sliding-window limit on wrong passwords. It has one count for all callers, who all come from loopback."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._failures: deque[float] = deque(maxlen=MAX_WRONG_PASSWORDS)  # When the latest came, the oldest first.

    def is_locked(self) -> bool:
        """Return whether the last minute had so many wrong passwords that no other may be tried."""
        if len(self._failures) < MAX_WRONG_PASSWORDS:
            return False
        return self._clock.monotonic() - self._failures[0] <= _LOCKOUT_SECONDS

    def count_failure(self) -> None:
        """Count a wrong password towards the limit."""
        self._failures.append(self._clock.monotonic())
