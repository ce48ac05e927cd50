"""The product of matrices modulo 2^64 or 2^32, by kernels that are compiled for this processor as the module loads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from llvmlite import binding as llvm

from parties.engine.kernel import CompiledProduct, Tiling
from parties.engine.ring import Array, ceil_div

# By the bytes of a word. Each tile fills about half of the vector registers, which are 32 of 512 bits or 16 of 256.
AVX512_TILINGS = {8: Tiling(8, rows=4, columns=16), 4: Tiling(4, rows=3, columns=64)}
NARROW_TILINGS = {8: Tiling(8, rows=4, columns=4, by_halves=True), 4: Tiling(4, rows=3, columns=16)}

_LEAST_WIDTH = 4  # A narrower result leaves the vector lanes empty.
_THREADING_THRESHOLD = 1 << 22  # Products of words.


class Kernel:
    """A compiled matrix product, for words of one size."""

    def __init__(self, tiling: Tiling) -> None:
        self._tiling = tiling
        self._dtype = np.dtype(f"i{tiling.word_bytes}")
        self._compiled = CompiledProduct(tiling)

    def __call__(self, left: Array, right: Array) -> Array:
        """Multiply two matrices with any strides. A large product uses torch's number of threads."""
        if left.dtype != self._dtype or right.dtype != self._dtype or left.shape[1] != right.shape[0]:
            raise ValueError(f"cannot multiply {left.dtype}{left.shape} by {right.dtype}{right.shape}")
        if right.shape[1] < _LEAST_WIDTH <= len(left) and left.strides[0] == left.itemsize:
            return self._product(right.T, left.T).T
        return self._product(left, right)

    def _product(self, left: Array, right: Array) -> Array:
        tiling = self._tiling
        rows, terms = left.shape
        width = right.shape[1]
        if width < _LEAST_WIDTH or rows == 0 or terms == 0:
            return np.asarray(left @ right)
        tiles = ceil_div(rows, tiling.rows)
        out = np.zeros((tiles * tiling.rows, ceil_div(width, tiling.columns) * tiling.columns), self._dtype)

        def add(run: slice) -> None:
            matrices = left[run], right, out[run]
            layouts = [number for matrix in matrices for number in (matrix.ctypes.data, *matrix.strides)]
            self._compiled.add(*layouts, len(matrices[0]), terms, width)

        threads = torch.get_num_threads() if rows * terms * width > _THREADING_THRESHOLD else 1
        step = ceil_div(tiles, threads) * tiling.rows
        if step >= rows:
            add(slice(rows))
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(add, [slice(start, start + step) for start in range(0, rows, step)]))
        return np.ascontiguousarray(out[:rows, :width])


_TILINGS = AVX512_TILINGS if llvm.get_host_cpu_features().get("avx512dq", False) else NARROW_TILINGS
_KERNELS = {word_bytes: Kernel(tiling) for word_bytes, tiling in _TILINGS.items()}


def matmul(left: Array, right: Array) -> Array:
    """Multiply two matrices of int64, or two of int32, in the clear, with the kernel that suits this processor."""
    return _KERNELS[left.itemsize](left, right)
