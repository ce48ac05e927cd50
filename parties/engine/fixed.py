"""Secret real numbers in fixed point.

Magnitudes must stay below LIMIT, in results and on the way to them. Nothing here can see an overflow: a caller bounds
its values from public facts, or checks its result with a secret flag.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from parties.engine import shared
from parties.engine.arithmetic import multiply, open_masked, truncate
from parties.engine.ring import ELEMENTWISE, Bilinear, Ring, Shape, encode
from parties.engine.session import Session
from parties.engine.shared import Shared

LIMIT_BITS = 22
LIMIT = 2.0**LIMIT_BITS
MAX_PRECISION = 62 - LIMIT_BITS
LIMB = MAX_PRECISION // 2
_TAMING_SCALE = 66 - LIMIT_BITS  # Truncating any word by k bits leaves less than 2^(65 - k).

Left = TypeVar("Left")
Right = TypeVar("Right")


@dataclass(eq=False, repr=False, slots=True)
class Fixed:
    """The number ring * 2^(exponent - scale).

    A product keeps its `scale` until it is next multiplied or compared, and only then is truncated to `precision`.
    The `exponent`, never positive, holds the small part of public factors: a mean over 70,000 rows or a learning rate
    of 1e-5 costs no digits until it is added to something larger. LIMIT applies to the number without it.
    """

    ring: Shared
    scale: int
    precision: int
    exponent: int = 0
    _limbs: tuple[Shared, Shared] | None = field(default=None, init=False)

    @classmethod
    def public(cls, session: Session, values: ArrayLike, precision: int) -> Self:
        ring, scale = _shortest(values, precision)
        return cls(Shared.public(session, ring), scale, precision)

    @property
    def shape(self) -> Shape:
        return self.ring.shape

    def rearrange(self, move: Callable[[Ring], Ring]) -> "Fixed":
        return self.holding(self.ring.rearrange(move))

    def linear(self, function: Callable[[Ring], Ring]) -> "Fixed":
        return self.holding(self.ring.linear(function))

    def holding(self, ring: Shared) -> "Fixed":
        return Fixed(ring, self.scale, self.precision, self.exponent)

    def at(self, precision: int) -> "Fixed":
        """The same number with exactly `precision` fractional bits and no exponent."""
        if precision == self.precision and self.exponent == 0 and self.scale >= precision:
            return self.reduced()
        return Fixed(_rescaled(self.ring, self.scale - self.exponent, precision), precision, precision)

    def tamed(self, precision: int) -> "Fixed":
        """As `at`, for magnitudes below 2^18. Whatever word the ring holds, the result is below half of LIMIT."""
        ring = self.ring << (_TAMING_SCALE - self.scale + self.exponent)
        return Fixed(_rescaled(ring, _TAMING_SCALE, precision), precision, precision)

    def settled(self) -> "Fixed":
        return self.at(self.precision)

    def reduced(self) -> "Fixed":
        """Do the truncation that is due, in place, so that every later use shares it."""
        _reduce_together(self)
        return self

    def __neg__(self) -> "Fixed":
        return self.linear(np.negative)

    def __add__(self, other: "Fixed | ArrayLike") -> "Fixed":
        (left, right), model = _aligned([self, self._secret(other)])
        return model.holding(left + right)

    def __sub__(self, other: "Fixed | ArrayLike") -> "Fixed":
        (left, right), model = _aligned([self, self._secret(other)])
        return model.holding(left - right)

    def __mul__(self, other: "Fixed | ArrayLike") -> "Fixed":
        return self.times(other, ELEMENTWISE)

    def times(self, other: "Fixed | ArrayLike", product: Bilinear, bound: float = LIMIT) -> "Fixed":
        """A product whose magnitude the caller knows to be below `bound`.

        If that fits the ring at the operands' joint scale, it takes one exact product. Otherwise it takes three.
        """
        if isinstance(other, int) and product is ELEMENTWISE and (other == 1 or not self.exponent):
            return self if other == 1 else self.linear(lambda share: share * other)
        if not isinstance(other, Fixed):
            return self._times_public(np.asarray(other, np.float64), product)
        precision, exponent = max(self.precision, other.precision), self.exponent + other.exponent
        scale = min(self.scale, self.precision) + min(other.scale, other.precision)
        if bound * 2.0**scale <= 2.0**62:
            _reduce_together(self, other)
            return Fixed(multiply(self.ring, other.ring, product), scale, precision, exponent)
        left, right = _split(self, other)
        open_masked(*(limb for limb, _ in left + right))
        terms = [
            (multiply(first, second, product), first_scale + second_scale)
            for (first, first_scale), (second, second_scale) in _pairs(left, right)
        ]
        return Fixed(_sum_limbs(terms), MAX_PRECISION, precision, exponent)

    def _times_public(self, values: np.ndarray, product: Bilinear) -> "Fixed":
        values = np.ldexp(values, self.exponent)
        largest = float(np.abs(values).max(initial=0))
        exponent = min(0, math.frexp(largest)[1] - 1) if largest else 0
        ring, scale = _shortest(np.ldexp(values, -exponent), max(self.precision, LIMB))
        if scale == 0 and ring.shape == () and ring == 1:
            return replace(self, exponent=exponent)
        if scale:
            self.reduced()
        if scale == 0 or self.scale + scale <= MAX_PRECISION:
            scaled = self.ring.linear(lambda share: product.apply(share, ring))
            return Fixed(scaled, self.scale + scale, self.precision, exponent)
        spare = max(0, scale - LIMB)
        public = [(ring >> spare, scale - spare), (ring & ((1 << spare) - 1), scale)][: 1 + (spare > 0)]
        terms = [
            (Shared(limb.session, np.asarray(product.apply(limb.share, np.asarray(part)))), limb_scale + part_scale)
            for (limb, limb_scale), (part, part_scale) in _pairs(_split(self)[0], public)
        ]
        return Fixed(_sum_limbs(terms), MAX_PRECISION, self.precision, exponent)

    def _secret(self, other: "Fixed | ArrayLike") -> "Fixed":
        return other if isinstance(other, Fixed) else Fixed.public(self.ring.session, other, self.precision)


def concatenate(parts: Sequence[Fixed], axis: int) -> Fixed:
    rings, model = _aligned(parts)
    return model.holding(shared.concatenate(rings, axis))


def settle(numbers: Sequence[Fixed]) -> list[Fixed]:
    """Each number as `settled` gives it, in one round for all."""
    unscaled = [Fixed(number.ring, number.scale - number.exponent, number.precision) for number in numbers]
    _reduce_together(*unscaled)
    return [number.settled() for number in unscaled]


def _shortest(values: ArrayLike, precision: int) -> tuple[Ring, int]:
    """Public values, with as few of `precision` fractional bits as lose nothing."""
    if isinstance(values, int):
        return np.array(values), 0
    ring = encode(values, precision)
    used = int(np.bitwise_or.reduce(ring, axis=None)) | 1 << precision
    spare = (used & -used).bit_length() - 1
    return np.asarray(ring >> spare), precision - spare


def _rescaled(ring: Shared, scale: int, target: int) -> Shared:
    return truncate((ring, min(scale - target, 62)))[0] if scale > target else ring << (target - scale)


def _reduce_together(*numbers: Fixed, splitting: bool = False) -> None:
    """In one round. With `splitting`, those that have more than LIMB fractional bits also get their limbs."""
    unique = dict.fromkeys(numbers)
    due = [(number, number.precision) for number in unique if number.scale > number.precision]
    whole = [own for own in unique if splitting and min(own.scale, own.precision) > LIMB and not own._limbs]
    if cuts := due + [(number, LIMB) for number in whole]:
        rings = truncate(*((number.ring, min(number.scale - scale, 62)) for number, scale in cuts))
        for (number, scale), ring in zip(due, rings, strict=False):
            number.ring, number.scale = ring, scale
        for number, high in zip(whole, rings[len(due) :], strict=True):
            number._limbs = high, number.ring - (high << (number.scale - LIMB))


def _aligned(numbers: Sequence[Fixed]) -> tuple[list[Shared], Fixed]:
    """The numbers' rings at one scale and exponent, and a number that has those. Truncates only if it must."""
    precision = max(number.precision for number in numbers)
    exponent = max(number.exponent for number in numbers)
    scales = [number.scale + exponent - number.exponent for number in numbers]
    scale = scales[0]
    if len(set(scales)) > 1:
        scale = max(own if own <= MAX_PRECISION else precision for own in scales)
    rings = [_rescaled(number.ring, own, scale) for number, own in zip(numbers, scales, strict=True)]
    return rings, Fixed(rings[0], scale, precision, exponent)


def _split(*numbers: Fixed) -> list[list[tuple[Shared, int]]]:
    """Each number as limbs with their scales: one with at most 20 fractional bits and, if it has more, the rest."""
    _reduce_together(*numbers, splitting=True)
    return [
        list(zip(number._limbs, (LIMB, number.scale), strict=True)) if number._limbs else [(number.ring, number.scale)]
        for number in numbers
    ]


def _pairs(left: list[Left], right: list[Right]) -> list[tuple[Left, Right]]:
    """The pairs of limbs that matter. The product of the two low limbs is below 2^-40."""
    return [(left[0], right[0]), *((low, right[0]) for low in left[1:]), *((left[0], low) for low in right[1:])]


def _sum_limbs(terms: list[tuple[Shared, int]]) -> Shared:
    """Add the product of the high limbs and the cross terms, at MAX_PRECISION.

    A cross term is below an operand times 2^-20, so at scale 60 the terms fit while the operands add up to less
    than LIMIT. For matrices that is over a row and a column, where the low limbs' random signs mostly cancel.
    """
    (high, high_scale), *crosses = terms
    total = high << (MAX_PRECISION - high_scale)
    if not crosses:
        return total
    scale = max(scale for _, scale in crosses)
    first, *rest = (cross << (scale - own) for cross, own in crosses)
    return total + _rescaled(sum(rest, first), scale, MAX_PRECISION)
