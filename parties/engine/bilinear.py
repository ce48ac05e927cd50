"""The bilinear products of ring elements, in the clear, that multiplication on shares is built from."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from parties.engine.matmul import matmul
from parties.engine.ring import Ring, Shape


class Bilinear(NamedTuple):
    """A bilinear product of two arrays, and the shape that it has for operands of given shapes."""

    apply: Callable[[Ring, Ring], Ring]
    shape: Callable[[Shape, Shape], Shape]


def _matmul_shape(left: Shape, right: Shape) -> Shape:
    if len(left) != 2 or len(right) != 2 or left[1] != right[0]:
        raise ValueError(f"cannot multiply matrices of shapes {left} and {right}")
    return left[0], right[1]


def _batched_matmul(left: Ring, right: Ring) -> Ring:
    return np.stack([matmul(first, second) for first, second in zip(left, right, strict=True)])


ELEMENTWISE = Bilinear(np.multiply, np.broadcast_shapes)
MATMUL = Bilinear(matmul, _matmul_shape)
BATCHED_MATMUL = Bilinear(_batched_matmul, lambda left, right: (left[0], *_matmul_shape(left[1:], right[1:])))
ROWWISE = Bilinear(functools.partial(np.einsum, "ij,ij->i"), lambda left, _: left[:1])
