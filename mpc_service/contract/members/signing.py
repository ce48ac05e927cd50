"""Signatures on JSON documents, with ECDSA over P-256.

Each signed message starts with its purpose (domain separation), so that no signature can stand in for another kind.
"""

import hashlib
import json
from typing import Annotated, Any, Literal

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import AfterValidator

Purpose = Literal["notice", "job", "log", "result", "query"]


def new_key() -> bytes:
    """Generate a private key, and return it as unencrypted PKCS #8 in PEM."""
    return ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def load_key(pem: bytes) -> ec.EllipticCurvePrivateKey:
    """Parse a private key from PEM, and raise ValueError unless it is on P-256."""
    key = serialization.load_pem_private_key(pem, None)
    if not isinstance(key, ec.EllipticCurvePrivateKey) or key.curve.name != "secp256r1":
        raise ValueError("the key is not on the curve P-256")
    return key


def public_text(key: object) -> str:
    """Write a public key as its compressed point in hexadecimal, and raise ValueError unless it is on P-256."""
    if not isinstance(key, ec.EllipticCurvePublicKey) or key.curve.name != "secp256r1":
        raise ValueError("the key is not on the curve P-256")
    return key.public_bytes(serialization.Encoding.X962, serialization.PublicFormat.CompressedPoint).hex()


def load_public(text: str) -> ec.EllipticCurvePublicKey:
    """Parse a public key that `public_text` wrote."""
    return ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), bytes.fromhex(text))


PublicKey = Annotated[str, AfterValidator(lambda text: public_text(load_public(text)))]


def canonical(document: Any) -> str:
    """Serialise a document as JSON with sorted keys and no spaces, so that equal documents hash and sign alike."""
    return json.dumps(document, sort_keys=True, separators=(",", ":"))


def sha256(text: str) -> str:
    """Return the SHA-256 of a text's UTF-8, in hexadecimal."""
    return hashlib.sha256(text.encode()).hexdigest()


def sign(key: bytes, purpose: Purpose, document: Any) -> str:
    """Sign a document for one purpose, and return the signature in hexadecimal."""
    return load_key(key).sign(_message(purpose, document), ec.ECDSA(hashes.SHA256())).hex()


def is_signed(public_key: str, purpose: Purpose, document: Any, signature: str) -> bool:
    """Return whether the holder of `public_key` signed the document for this purpose.

    The signature must be spelt as `sign` spells it, in lower case and without spaces.
    """
    try:
        load_public(public_key).verify(bytes.fromhex(signature), _message(purpose, document), ec.ECDSA(hashes.SHA256()))
    except (InvalidSignature, ValueError):
        return False
    return bytes.fromhex(signature).hex() == signature


def _message(purpose: Purpose, document: Any) -> bytes:
    return f"mpc-service {purpose}\n{canonical(document)}".encode()
