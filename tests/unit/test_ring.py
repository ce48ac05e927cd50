"""Encoding into the ring, and the compiled kernel that multiplies its matrices."""

from unittest import mock

import numpy as np
import pytest

from parties.engine.matmul import AVX512_TILINGS, NARROW_TILINGS, Kernel
from parties.engine.ring import encode


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e13])
def test_what_the_ring_cannot_hold_is_refused(value):
    with pytest.raises(OverflowError, match="not finite, or too large"):
        encode([1, value], 20)


@pytest.mark.parametrize("tiling", [*AVX512_TILINGS.values(), *NARROW_TILINGS.values()])
def test_the_matrix_kernel_equals_numpy_in_every_layout(tiling):
    matmul = Kernel(tiling)
    random = np.random.default_rng(0)
    layouts = [
        lambda matrix: matrix,
        np.asfortranarray,
        lambda matrix: matrix[::-1, ::-1],
        lambda matrix: np.repeat(matrix, 2, 1)[:, ::2],
        lambda matrix: np.broadcast_to(matrix[:1], matrix.shape),
        lambda matrix: np.broadcast_to(matrix[:, :1], matrix.shape),
    ]
    sizes = [*random.integers(0, 36, (300, 3)), (5, 1030, 7), (70, 513, 130), (2, 2000, 1100)]
    for rows, depth, width in sizes:
        left, right = (
            layouts[random.integers(len(layouts))](
                random.integers(-(2**63), 2**63, shape).astype(f"i{tiling.word_bytes}")
            )
            for shape in ((rows, depth), (depth, width))
        )
        with mock.patch("torch.get_num_threads", return_value=3):
            np.testing.assert_array_equal(matmul(left, right), left @ right)
