"""Pseudorandom streams by AES-CTR: two nodes that hold one key draw the same values without a message."""

import os
from typing import Any, Self

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import DTypeLike, NDArray

from parties.engine.ring import Ring

KEY_BYTES = 16
_BLOCK_BYTES = 16
_CHUNK_BYTES = 1 << 17  # Small enough to stay in the processor's cache.
_ZEROS = memoryview(bytes(_CHUNK_BYTES))


class Stream:
    """A cryptographically secure pseudorandom generator whose whole output follows from its key."""

    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(_BLOCK_BYTES))).encryptor()
        self._blocks = Cipher(algorithms.AES(key), modes.ECB()).encryptor()  # For scattered counters.

    @classmethod
    def fresh(cls) -> Self:
        """Make a stream whose key nobody else has."""
        return cls(os.urandom(KEY_BYTES))

    def draw(self, shape: tuple[int, ...], dtype: DTypeLike = np.int64) -> NDArray[Any]:
        """Draw the next uniform words, as an array of this shape and type."""
        values = np.empty(shape, dtype)
        target = values.reshape(-1).view(np.uint8).data
        for start in range(0, values.nbytes, _CHUNK_BYTES):
            self._cipher.update_into(_ZEROS[: values.nbytes - start], target[start:])
        return values

    def key(self) -> bytes:
        """Draw a key for another stream."""
        return self.draw((KEY_BYTES,), np.uint8).tobytes()

    def permutation(self, count: int) -> Ring:
        """Draw a random permutation of range(count)."""
        return np.argsort(self.draw((count,)), kind="stable")

    def rows(self, index: slice | Ring, width: int) -> Ring:
        """Read any rows of the endless pseudorandom matrix of this width that the key defines.

        The same rows always give the same words. A stream serves this or `draw`, never both.
        """
        blocks = (width + 1) // 2  # In a row. An AES block has two words.
        if isinstance(index, slice):
            self._cipher.reset_nonce((index.start * blocks).to_bytes(_BLOCK_BYTES, "big"))
            return self.draw((index.stop - index.start, 2 * blocks))[:, :width]
        counters = np.zeros((len(index), blocks, 2), ">i8")
        counters[..., 1] = index[:, None] * blocks + np.arange(blocks)
        drawn = self._blocks.update(counters.reshape(-1).view(np.uint8).data)
        return np.frombuffer(drawn, np.int64).reshape(len(index), 2 * blocks)[:, :width]
