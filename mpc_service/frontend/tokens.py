"""Bearer tokens. Only their hashes are stored. Tokens of one name see the same jobs, so one can replace another."""

import re
import secrets

from sqlalchemy import ColumnElement, bindparam, select, true
from sqlalchemy.orm import InstrumentedAttribute, Session

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.contract.errors import InputError
from mpc_service.contract.members.roster import NAME_PATTERN
from mpc_service.contract.members.signing import sha256
from mpc_service.frontend.tables import TokenRow

_BY_DIGEST = select(TokenRow).where(TokenRow.digest == bindparam("digest"))  # Built once, as every request asks.


def issue_token(session: Session, name: str, days: float, admin: bool = False, clock: Clock = SYSTEM_CLOCK) -> str:
    """Create a token for `name` that is valid for `days`, and return its secret, which cannot be had again."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise InputError(f"{name!r} cannot name a token's holder. Use up to 63 letters, digits, dots and dashes.")
    token = f"mpc_{secrets.token_urlsafe(32)}"
    now = clock.now()
    session.add(TokenRow(digest=sha256(token), name=name, admin=admin, created=now, expires=now + days * 86_400))
    return token


def find_token(session: Session, token: str) -> TokenRow | None:
    """Look up a token by its secret, whether or not it is still valid."""
    return session.scalar(_BY_DIGEST, {"digest": sha256(token)})


def all_tokens(session: Session) -> list[TokenRow]:
    """Return every token that was ever issued, the oldest first."""
    return list(session.scalars(select(TokenRow).order_by(TokenRow.created)))


def token_state(token: TokenRow, clock: Clock = SYSTEM_CLOCK) -> str:
    """Return whether a token is `valid`, `expired` or `revoked`."""
    if token.revoked:
        return "revoked"
    return "expired" if clock.now() > token.expires else "valid"


def visible(requester: InstrumentedAttribute[str], token: TokenRow) -> ColumnElement[bool]:
    """Return the SQL condition for the rows that a token may see: those of its own name, or all for an admin."""
    return true() if token.admin else requester == token.name


def may_see(token: TokenRow, requester: str) -> bool:
    """Tell the same of a row that has been read."""
    return token.admin or requester == token.name


def revoke_tokens(session: Session, which: str, clock: Clock = SYSTEM_CLOCK) -> list[TokenRow]:
    """Revoke the token whose ID is `which`, or all the tokens of that name, and return them."""
    chosen = [token for token in all_tokens(session) if which in (token.id, token.name)]
    if not chosen:
        raise InputError("No token has this ID or name. `mpc-service tokens` lists them.")
    for token in chosen:
        if not token.revoked:
            token.revoked = clock.now()
    return chosen
