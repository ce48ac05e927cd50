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
    """Encode real values in fixed point: multiply by 2^scale and round to the nearest integer."""
    scaled = np.ldexp(np.asarray(values, np.float64), scale)
    if not (np.abs(scaled) < 2.0**62).all():
        raise OverflowError(f"a value is not finite, or too large for {scale} fractional bits")
    return np.asarray(np.rint(scaled), np.int64)


@functools.lru_cache(maxsize=1024)
def blank(shape: Shape, dtype: DTypeLike = np.int64) -> Array:
    """Return read-only zeros that take no memory. The dealer holds these where a party has a share."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def high_bits(values: Ring, dropped: int) -> Ring:
    """Shift ring elements to the right as unsigned integers, dropping their lowest bits."""
    return (values.view(np.uint64) >> np.uint64(dropped)).view(np.int64)


def ceil_div(numerator: int, denominator: int) -> int:
    """Divide integers, rounding up."""
    return -(-numerator // denominator)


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
