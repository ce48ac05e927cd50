"""How a query to a scoring endpoint and its answer are protected on their way through the front end.

A caller encrypts a part to each holder with HPKE, bound to the query's heading. The part starts with a new key, under
which that holder encrypts its answer. The front end can therefore neither read nor forge an answer.

The heading commits to all the parts. Otherwise the front end could pair one holder's true share with a share of its own
choosing, and the check of a lookup's selector would then open the true share to the other holder.
"""

import hashlib
import secrets
from collections.abc import Sequence
from typing import Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.members import sealing
from mpc_service.contract.members.identity import Identity
from mpc_service.contract.members.roster import Member
from mpc_service.contract.members.signing import canonical, is_signed, sign
from mpc_service.contract.wire.stubs.scoring_pb2 import Heading, Part, Query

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
    commitments = canonical({holder: digest.hex() for holder, digest in heading.commitments.items()})
    return [heading.endpoint, heading.id, heading.caller, heading.kind, heading.rows, commitments]


def seal_query(
    heading: Heading, holders: Sequence[Member], contents: Sequence[bytes], signing_key: bytes | None
) -> tuple[Query, dict[str, bytes]]:
    """Encrypt and sign each holder's content. Give the query, and by holder the key that its answer will come under."""
    query = Query(heading=heading)
    answer_keys = {holder.name: secrets.token_bytes(_KEY_BYTES) for holder in holders}
    plaintexts = {name: key + content for (name, key), content in zip(answer_keys.items(), contents, strict=True)}
    for name, plaintext in plaintexts.items():
        query.heading.commitments[name] = hashlib.sha256(plaintext).digest()
    for holder in holders:
        sealed = sealing.seal(holder.sealing_key, plaintexts[holder.name], _context(query.heading, holder.name))
        signature = sign(signing_key, "query", _signed(query.heading, sealed)) if signing_key else ""
        query.parts[holder.name].CopyFrom(Part(sealed=sealed, signature=signature))
    return query, answer_keys


def open_part(heading: Heading, part: Part, holder: Identity, caller_key: str | None) -> tuple[bytes, bytes]:
    """Check a part, and give its content and the key for its answer. It must be signed if the caller has a key."""
    if caller_key and not is_signed(caller_key, "query", _signed(heading, part.sealed), part.signature):
        raise RefusedQueryError("forbidden", "the query is not signed with the caller's key; give that to `scorer`")
    try:
        content = sealing.unseal(holder.key, part.sealed, _context(heading, holder.member.name))
    except (InvalidTag, ValueError):
        content = b""
    is_committed = hashlib.sha256(content).digest() == heading.commitments.get(holder.member.name)
    if len(content) < _KEY_BYTES or not is_committed:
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
