"""How a query to a scoring endpoint and its answer are protected on their way through the front end.

A caller encrypts a part to each holder with HPKE, bound to the query's heading. The part starts with a new key, under
which that holder encrypts its answer. The front end can therefore neither read nor forge an answer.
"""

import hashlib
import secrets
from typing import Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.members import sealing
from mpc_service.contract.members.identity import Identity
from mpc_service.contract.members.roster import Member
from mpc_service.contract.members.signing import canonical, is_signed, sign
from mpc_service.contract.wire.stubs.scoring_pb2 import Heading, Part

MEDIA_TYPE = "application/octet-stream"
ENDPOINT_KEY = "endpoint"  # In the metadata of a node's calls about one.

Cause = Literal["forbidden", "replayed", "closed", "malformed", "too fast", "unavailable"]

_KEY_BYTES = 16
_NONCE_BYTES = 12


class RefusedQueryError(InputError):
    """A query is not answered. The message names the cause and the fix, and holds nothing private."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


def statement_of(heading: Heading) -> list[str | int]:
    """Give a heading in the form that is signed, and that ciphertexts are bound to."""
    return [heading.endpoint, heading.id, heading.caller, heading.kind, heading.rows]


def seal_part(heading: Heading, holder: Member, content: bytes, signing_key: bytes | None) -> tuple[Part, bytes]:
    """Encrypt and sign a holder's part of a query. Give it with the key that its answer will come under."""
    answer_key = secrets.token_bytes(_KEY_BYTES)
    sealed = sealing.seal(holder.sealing_key, answer_key + content, _context(heading, holder.name))
    signature = sign(signing_key, "query", _signed(heading, sealed)) if signing_key else ""
    return Part(sealed=sealed, signature=signature), answer_key


def open_part(heading: Heading, part: Part, holder: Identity, caller_key: str | None) -> tuple[bytes, bytes]:
    """Check a part, and give its content and the key for its answer. It must be signed if the caller has a key."""
    if caller_key and not is_signed(caller_key, "query", _signed(heading, part.sealed), part.signature):
        raise RefusedQueryError("forbidden", "the query is not signed with the caller's key; give that to `scorer`")
    try:
        content = sealing.unseal(holder.key, part.sealed, _context(heading, holder.member.name))
    except (InvalidTag, ValueError):
        content = b""
    if len(content) < _KEY_BYTES:
        raise RefusedQueryError("malformed", "its part was changed, or was not encrypted to it for this query")
    return content[_KEY_BYTES:], content[:_KEY_BYTES]


def seal_answer(answer_key: bytes, content: bytes) -> bytes:
    """Encrypt a holder's answer to the caller."""
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return nonce + AESGCM(answer_key).encrypt(nonce, content, None)


def open_answer(answer_key: bytes, sealed: bytes, holder: str) -> bytes:
    """Decrypt a holder's answer. Raises unless that holder made it, for the query that had this key."""
    try:
        return AESGCM(answer_key).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None)
    except (InvalidTag, ValueError):
        raise ServiceError(f"That is not the answer of {holder} to this query. Do not trust the front end.") from None


def _context(heading: Heading, holder: str) -> bytes:
    return f"mpc-service query {canonical([*statement_of(heading), holder])}".encode()


def _signed(heading: Heading, sealed: bytes) -> list[str | int]:
    return [*statement_of(heading), hashlib.sha256(sealed).hexdigest()]
