"""Bearer tokens. Only their hashes are stored."""

import hashlib
import secrets
import time

from sqlalchemy.orm import Session

from mpc_service.frontend.tables import TokenRow


def issue_token(session: Session, name: str) -> str:
    token = f"mpc_{secrets.token_urlsafe(32)}"
    session.add(TokenRow(digest=_digest(token), name=name, created=time.time()))
    return token


def holder_of(session: Session, token: str) -> str | None:
    row = session.get(TokenRow, _digest(token))
    return row.name if row else None


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
