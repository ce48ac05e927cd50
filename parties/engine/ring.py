"""Integers modulo 2^64, held in numpy arrays of int64, and the fixed-point numbers that they stand for."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from parties.engine.matmul import matmul

Array = NDArray[Any]
Ring = NDArray[np.int64]
Shape = tuple[int, ...]


def encode(values: ArrayLike, scale: int) -> Ring:
    """`values` times 2^scale, to the nearest integer."""
    scaled = np.ldexp(np.asarray(values, np.float64), scale)
    if not (np.abs(scaled) < 2.0**62).all():
        raise OverflowError(f"a value is not finite, or too large for {scale} fractional bits")
    return np.asarray(np.rint(scaled), np.int64)


@functools.lru_cache(maxsize=1024)
def blank(shape: Shape, dtype: DTypeLike = np.int64) -> Array:
    """What the dealer holds where a party has a share. It takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def high_bits(values: Ring, dropped: int) -> Ring:
    """A logical shift to the right."""
    return (values.view(np.uint64) >> np.uint64(dropped)).view(np.int64)


class Bilinear(NamedTuple):
    """A product of two arrays, and the shape that it has for operands of given shapes."""

    apply: Callable[[Ring, Ring], Ring]
    shape: Callable[[Shape, Shape], Shape]


def _matmul_shape(left: Shape, right: Shape) -> Shape:
    if len(left) != 2 or len(right) != 2 or left[1] != right[0]:
        raise ValueError(f"cannot multiply matrices of shapes {left} and {right}")
    return left[0], right[1]


ELEMENTWISE = Bilinear(np.multiply, np.broadcast_shapes)
MATMUL = Bilinear(matmul, _matmul_shape)
ROWWISE = Bilinear(functools.partial(np.einsum, "ij,ij->i"), lambda left, _: left[:1])
