"""Integers modulo 2^64, held in numpy arrays of int64, and the fixed-point numbers that they stand for."""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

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
