"""AES-CTR streams: two nodes that hold one key draw the same values without a message."""

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import DTypeLike

from parties.engine.ring import Array, Ring, Shape

KEY_BYTES = 16
_BLOCK_BYTES = 16
_ZEROS = memoryview(bytes(1 << 17))  # Small enough to stay in the processor's cache.


class Stream:
    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(_BLOCK_BYTES))).encryptor()

    def draw(self, shape: Shape, dtype: DTypeLike = np.int64) -> Array:
        values = np.empty(shape, dtype)
        self._fill(values)
        return values

    def key(self) -> bytes:
        """A key for another stream."""
        return self.draw((KEY_BYTES,), np.uint8).tobytes()

    def permutation(self, count: int) -> Ring:
        return np.argsort(self.draw((count,)), kind="stable")

    def rows(self, index: slice | Ring, width: int) -> Ring:
        """Rows of the endless matrix that this stream spells. A stream serves this or `draw`, never both."""
        blocks = (width + 1) // 2
        if isinstance(index, slice):
            values = np.empty((index.stop - index.start, 2 * blocks), np.int64)
            runs = [(index.start, values)]
        else:
            values = np.empty((len(index), 2 * blocks), np.int64)
            runs = list(zip(index.tolist(), values, strict=True))
        for row, run in runs:
            self._cipher.reset_nonce((row * blocks).to_bytes(_BLOCK_BYTES, "big"))
            self._fill(run)
        return values[:, :width]

    def _fill(self, values: Array) -> None:
        target = values.reshape(-1).view(np.uint8).data
        for start in range(0, len(target), len(_ZEROS)):
            part = target[start : start + len(_ZEROS)]
            self._cipher.update_into(_ZEROS[: len(part)], part)
