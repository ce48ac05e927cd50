"""The product of a caller's encrypted vector with a holder's secret matrix, under the BFV scheme of Microsoft SEAL.

The vector is the coefficients of a polynomial. The holder multiplies that by a polynomial of its weights, so that each
inner product is one coefficient of the result. Three steps then keep the weights from showing in anything else:

1. It adds a fresh public-key encryption of zero, which makes the ciphertext's second polynomial pseudorandom.
2. It switches to the last modulus. That divides by 2^120 and rounds, which erases the noise and its trace of the
   weights (de Castro, Juvekar and Vaikuntanathan, "Fast Vector Oblivious Linear Evaluation from Ring Learning with
   Errors", ePrint 2020/685).
3. Of the first polynomial it sends only the coefficients with the inner products, so no other can be decrypted.

A caller gives the random half of each ciphertext as a seed, and so cannot choose it. With a chosen one, or with the
whole first polynomial, one crafted query could carry off all the weights.
"""

import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tenseal.sealapi as seal
from numpy.typing import NDArray

from mpc_service.contract.limits import ENCRYPTED_INPUTS

Words = NDArray[np.int64]

PLAIN_BITS = 50  # An inner product must be below half of 2 to this. The last modulus leaves ten bits for rounding.
_DEGREE = ENCRYPTED_INPUTS
_MODULUS_BITS = [60, 60, 60, 38]  # For 128-bit security. SEAL keeps the last for keys, and ciphertexts do not have it.
_POLYNOMIAL_BYTES = 8 * _DEGREE * (len(_MODULUS_BITS) - 1)
_SEED_BYTES = 64
CIPHERTEXT_BYTES = _POLYNOMIAL_BYTES + _SEED_BYTES

# In SEAL's serialisation.
_HEADER_BYTES = 16
_SEED_PREFIX_BYTES = _HEADER_BYTES + 1


class MalformedCiphertextError(ValueError):
    """The bytes are no ciphertexts under these parameters."""


class Caller:
    """The side that has the secret key, and vectors of `width` whole numbers."""

    def __init__(self, width: int, outputs: int) -> None:
        self._places = _places(width, outputs)
        secret_key = seal.KeyGenerator(_context()).secret_key()
        self._encryptor = seal.Encryptor(_context(), secret_key)
        self._decryptor = seal.Decryptor(_context(), secret_key)

    def encrypt(self, vectors: Words) -> bytes:
        """Encrypt zero, which serves as the public key, and then each vector."""
        encrypted = [self._encryptor.encrypt_zero_symmetric()]
        encrypted += [self._encryptor.encrypt_symmetric(_plaintext(vector)) for vector in vectors]
        return b"".join(map(_seeded_bytes, encrypted))

    def decrypt(self, answer: bytes) -> Words:
        """Give the inner products, with a row for each vector."""
        products = []
        for ciphertexts in self.ciphertexts(answer):
            by_block = zip(ciphertexts, self._places, strict=True)
            products.append(np.concatenate([self.coefficients(own)[places] for own, places in by_block]))
        return np.array(products)

    def ciphertexts(self, answer: bytes) -> list[list[Any]]:
        """Rebuild each vector's ciphertexts, with zeros for the coefficients that were not sent."""
        sizes = [_DEGREE + len(places) for places in self._places]
        by_vector = []
        for words in np.frombuffer(answer, "<i8").reshape(-1, sum(sizes)):
            ciphertexts = []
            for own, places in zip(np.split(words, np.cumsum(sizes)[:-1]), self._places, strict=True):
                first = np.zeros(_DEGREE, "<i8")
                first[places] = own[_DEGREE:]
                ciphertexts.append(
                    _load(seal.Ciphertext(), _answer_prefix() + first.tobytes() + own[:_DEGREE].tobytes())
                )
            by_vector.append(ciphertexts)
        return by_vector

    def coefficients(self, ciphertext: Any) -> Words:
        """Decrypt all the coefficients of a ciphertext, as signed numbers."""
        plaintext = seal.Plaintext()
        self._decryptor.decrypt(ciphertext, plaintext)
        words = np.zeros(_DEGREE, np.int64)
        words[: plaintext.coeff_count()] = [plaintext[place] for place in range(plaintext.coeff_count())]
        spare_bits = 64 - PLAIN_BITS
        return words << spare_bits >> spare_bits


class Holder:
    """The side that has a matrix of whole numbers, with a row of weights for each output."""

    def __init__(self, weights: Words) -> None:
        outputs, width = weights.shape
        self._places = _places(width, outputs)
        blocks = np.split(weights, np.cumsum([len(places) for places in self._places])[:-1])
        self._blocks = [_plaintext(block[:, ::-1].reshape(-1)) for block in blocks]
        self._evaluator = seal.Evaluator(_context())

    def read(self, query: bytes, vectors: int) -> list[Any]:
        """Parse what `Caller.encrypt` gave for that many vectors, or raise `MalformedCiphertextError`."""
        if len(query) != (1 + vectors) * CIPHERTEXT_BYTES:
            raise MalformedCiphertextError
        starts = range(0, len(query), CIPHERTEXT_BYTES)
        return [_from_seeded_bytes(query[start : start + CIPHERTEXT_BYTES]) for start in starts]

    def multiply(self, ciphertexts: list[Any]) -> bytes:
        """Give the encrypted inner products for the ciphertexts that `read` gave."""
        zero, *vectors = ciphertexts
        encryptor = self._public_encryptor(zero)
        parts = []
        for vector in vectors:
            for block, places in zip(self._blocks, self._places, strict=True):
                first, second = self._rounded(self._rerandomised_product(vector, block, encryptor))
                parts += [second, first[places]]
        return np.concatenate(parts).tobytes()

    def _public_encryptor(self, zero: Any) -> Any:
        """An encryption of zero is a public key, under parameters that have the ciphertexts' moduli and no other."""
        self._evaluator.transform_to_ntt_inplace(zero)
        return seal.Encryptor(_key_context(), _load(seal.PublicKey(), _body(zero), _key_context()))

    def _rerandomised_product(self, vector: Any, block: Any, encryptor: Any) -> Any:
        result = seal.Ciphertext()
        encryptor.encrypt_zero(_key_context().key_parms_id(), result)
        if not block.is_zero():  # SEAL refuses to multiply by zero.
            product = seal.Ciphertext()
            self._evaluator.multiply_plain(vector, block, product)
            self._evaluator.add_inplace(result, product)
        return result

    def _rounded(self, ciphertext: Any) -> Words:
        """Switch to the last modulus, and give the two polynomials."""
        self._evaluator.mod_switch_to_inplace(ciphertext, _context().last_parms_id())
        return np.frombuffer(_body(ciphertext)[-16 * _DEGREE :], "<i8").reshape(2, _DEGREE)


def _places(width: int, outputs: int) -> list[Words]:
    """Give, for each block of outputs that fits one polynomial, the coefficients that have their inner products."""
    per_block = _DEGREE // width
    return [np.arange(1, 1 + min(per_block, outputs - start)) * width - 1 for start in range(0, outputs, per_block)]


def _plaintext(coefficients: Words) -> Any:
    terms = [f"{word:X}x^{power}" for power, word in enumerate((coefficients % (1 << PLAIN_BITS)).tolist()) if word]
    return seal.Plaintext(" + ".join(reversed(terms)).removesuffix("x^0") or "0")


def _context_with(moduli: list[Any]) -> Any:
    parameters = seal.EncryptionParameters(seal.SCHEME_TYPE.BFV)
    parameters.set_poly_modulus_degree(_DEGREE)
    parameters.set_coeff_modulus(moduli)
    parameters.set_plain_modulus(1 << PLAIN_BITS)
    return seal.SEALContext(parameters, True, seal.SEC_LEVEL_TYPE.TC128)


@functools.cache
def _context() -> Any:
    return _context_with(seal.CoeffModulus.Create(_DEGREE, _MODULUS_BITS))


@functools.cache
def _key_context() -> Any:
    return _context_with(seal.CoeffModulus.Create(_DEGREE, _MODULUS_BITS)[:-1])


# Only coefficients and seeds cross the network. Each side puts them into a serialisation of its own making, so SEAL
# never parses a size or a level that another member chose.


@functools.cache
def _template_encryptor() -> Any:
    return seal.Encryptor(_context(), seal.KeyGenerator(_context()).secret_key())


@functools.cache
def _seeded_template() -> bytes:
    return _body(_template_encryptor().encrypt_zero_symmetric())


@functools.cache
def _answer_prefix() -> bytes:
    ciphertext = seal.Ciphertext()
    _template_encryptor().encrypt_zero_symmetric(_context().last_parms_id(), ciphertext)
    return _body(ciphertext)[: -16 * _DEGREE]


def _seeded_bytes(ciphertext: Any) -> bytes:
    body = _body(ciphertext)
    end = -_SEED_PREFIX_BYTES - _SEED_BYTES
    return body[end - _POLYNOMIAL_BYTES : end] + body[-_SEED_BYTES:]


def _from_seeded_bytes(given: bytes) -> Any:
    template = _seeded_template()
    end = -_SEED_PREFIX_BYTES - _SEED_BYTES
    parts = template[: end - _POLYNOMIAL_BYTES], given[:-_SEED_BYTES], template[end:-_SEED_BYTES], given[-_SEED_BYTES:]
    try:
        return _load(seal.Ciphertext(), b"".join(parts))
    except (RuntimeError, ValueError):  # A coefficient is not below its modulus.
        raise MalformedCiphertextError from None


def _body(serialisable: Any) -> bytes:
    """Serialise one of SEAL's objects, without its header or compression. The library writes only to a path."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "object")
        serialisable.save(str(path))
        content = path.read_bytes()
    return bytes(pa.input_stream(pa.py_buffer(content[_HEADER_BYTES:]), compression="zstd").read())


def _load(target: Any, body: bytes, context: Any = None) -> Any:
    """Fill one of SEAL's objects from what `_body` gives. SEAL checks that it is valid."""
    header = seal.Serialization.SEALHeader()
    header.compr_mode = seal.COMPR_MODE_TYPE.NONE
    header.size = _HEADER_BYTES + len(body)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "object")
        seal.Serialization.SaveHeader(header, str(path))
        with path.open("ab") as file:
            file.write(body)
        target.load(context or _context(), str(path))
    return target
