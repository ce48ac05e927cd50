"""Secret real numbers in fixed point, with lazy truncation.

Magnitudes must stay below LIMIT, in results and on the way to them. Nothing here can see an overflow: a caller bounds
its values from public facts, or checks its result with a secret flag.

A product of precise numbers does not fit the ring. Its operands are then split into a high limb with LIMB fractional
bits and a low limb with the rest, as in multi-word multiplication.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from parties.engine import shared
from parties.engine.arithmetic import multiply, open_masked, truncate
from parties.engine.bilinear import ELEMENTWISE, Bilinear
from parties.engine.ring import Ring, Shape, encode
from parties.engine.session import Session
from parties.engine.shared import Shared

LIMIT_BITS = 22
LIMIT = 2.0**LIMIT_BITS
MAX_PRECISION = 62 - LIMIT_BITS
LIMB = MAX_PRECISION // 2
_WRAPPING_SCALE = 66 - LIMIT_BITS  # Truncating any word by k bits leaves less than 2^(65 - k).

Left = TypeVar("Left")
Right = TypeVar("Right")


@dataclass(eq=False, repr=False, slots=True)
class Fixed:
    """A secret array of real numbers, each of which is ring * 2^(exponent - scale).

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
        """Encode public values as a trivially shared number."""
        ring, scale = _encode_shortest(values, precision)
        return cls(Shared.public(session, ring), scale, precision)

    @property
    def shape(self) -> Shape:
        """The shape of the array, which is public."""
        return self.ring.shape

    def rearrange(self, move: Callable[[Ring], Ring]) -> "Fixed":
        """Index, transpose or reshape the array together with its opening."""
        return self.with_ring(self.ring.rearrange(move))

    def linear(self, function: Callable[[Ring], Ring]) -> "Fixed":
        """Apply a linear function with public integer coefficients."""
        return self.with_ring(self.ring.linear(function))

    def with_ring(self, ring: Shared) -> "Fixed":
        """Interpret other ring elements at this number's scale, precision and exponent."""
        return Fixed(ring, self.scale, self.precision, self.exponent)

    def at(self, precision: int) -> "Fixed":
        """Rescale to exactly `precision` fractional bits and no exponent. Only dropping bits has a cost.

        Cost: rounds=1, opened=8*n, dealt=12*n
        """
        if precision == self.precision and self.exponent == 0 and self.scale >= precision:
            return self.truncate_pending()
        return Fixed(_rescale(self.ring, self.scale - self.exponent, precision), precision, precision)

    def wrapped_into_range(self, precision: int) -> "Fixed":
        """Rescale as `at` does, so that even a word that has overflowed gives a result below half of LIMIT.

        Magnitudes below 2^18 keep their value.

        Cost: rounds=1, opened=8*n, dealt=12*n
        """
        ring = self.ring << (_WRAPPING_SCALE - self.scale + self.exponent)
        return Fixed(_rescale(ring, _WRAPPING_SCALE, precision), precision, precision)

    def settled(self) -> "Fixed":
        """Rescale to the number's own precision, with no exponent. If a truncation is pending:

        Cost: rounds=1, opened=8*n, dealt=12*n
        """
        return self.at(self.precision)

    def truncate_pending(self) -> "Fixed":
        """Do the pending truncation, if there is one, in place, so that every later use shares it.

        Cost: rounds=1, opened=8*n, dealt=12*n
        """
        _truncate_together(self)
        return self

    def __neg__(self) -> "Fixed":
        return self.linear(np.negative)

    def __add__(self, other: "Fixed | ArrayLike") -> "Fixed":
        """Add locally, unless aligning the operands takes one past MAX_PRECISION. That one is truncated first.

        Cost: rounds=truncated, opened=8*n*truncated, dealt=12*n*truncated
        """
        (left, right), aligned = _align([self, self._as_fixed(other)])
        return aligned.with_ring(left + right)

    def __sub__(self, other: "Fixed | ArrayLike") -> "Fixed":
        """Subtract, after aligning the operands as addition does.

        Cost: rounds=truncated, opened=8*n*truncated, dealt=12*n*truncated
        """
        (left, right), aligned = _align([self, self._as_fixed(other)])
        return aligned.with_ring(left - right)

    def __mul__(self, other: "Fixed | ArrayLike") -> "Fixed":
        """Multiply elementwise, as `times` does. For two secrets:

        Cost: rounds=1, opened=16*n, dealt=8*n
        """
        return self.times(other, ELEMENTWISE)

    def times(self, other: "Fixed | ArrayLike", product: Bilinear, bound: float = LIMIT) -> "Fixed":
        """Compute a product whose magnitude the caller knows to be below `bound`. Its truncation is left pending.

        If the bound fits the ring at the operands' joint scale, that takes one exact multiplication. Otherwise it takes
        three, of limbs. Elementwise:

        Cost: rounds=1, opened=16*n, dealt=8*n
        Cost for two operands of 40 bits: rounds=3, opened=48*n, dealt=60*n
        Cost for a public factor: rounds=0
        """
        if isinstance(other, int) and product is ELEMENTWISE:
            if other == 1:
                return self
            if not self.exponent:
                return self.linear(lambda share: share * other)
        if not isinstance(other, Fixed):
            return self._times_public(np.asarray(other, np.float64), product)

        precision = max(self.precision, other.precision)
        exponent = self.exponent + other.exponent
        scale = min(self.scale, self.precision) + min(other.scale, other.precision)
        if bound * 2.0**scale <= 2.0**62:
            _truncate_together(self, other)
            return Fixed(multiply(self.ring, other.ring, product), scale, precision, exponent)

        left, right = _split_into_limbs(self, other)
        open_masked(*(limb for limb, _ in left + right))
        terms = []
        for (first, first_scale), (second, second_scale) in _limb_pairs(left, right):
            terms.append((multiply(first, second, product), first_scale + second_scale))
        return Fixed(_sum_limb_products(terms), MAX_PRECISION, precision, exponent)

    def _times_public(self, values: np.ndarray, product: Bilinear) -> "Fixed":
        # A factor below 1 moves its order of magnitude into the exponent.
        values = np.ldexp(values, self.exponent)
        largest = float(np.abs(values).max(initial=0))
        exponent = min(0, math.frexp(largest)[1] - 1) if largest else 0
        factor, scale = _encode_shortest(np.ldexp(values, -exponent), max(self.precision, LIMB))
        if scale == 0 and factor.shape == () and factor == 1:
            return replace(self, exponent=exponent)
        if scale:
            self.truncate_pending()
        if scale == 0 or self.scale + scale <= MAX_PRECISION:
            scaled = self.ring.linear(lambda share: product.apply(share, factor))
            return Fixed(scaled, self.scale + scale, self.precision, exponent)

        low_bits = max(0, scale - LIMB)
        public_limbs = [(factor >> low_bits, scale - low_bits)]
        if low_bits:
            public_limbs.append((factor & ((1 << low_bits) - 1), scale))
        (secret_limbs,) = _split_into_limbs(self)
        terms = []
        for (limb, limb_scale), (part, part_scale) in _limb_pairs(secret_limbs, public_limbs):
            share = np.asarray(product.apply(limb.share, np.asarray(part)))
            terms.append((Shared(limb.session, share), limb_scale + part_scale))
        return Fixed(_sum_limb_products(terms), MAX_PRECISION, self.precision, exponent)

    def _as_fixed(self, other: "Fixed | ArrayLike") -> "Fixed":
        return other if isinstance(other, Fixed) else Fixed.public(self.ring.session, other, self.precision)


def concatenate(parts: Sequence[Fixed], axis: int) -> Fixed:
    """Join arrays along an axis, after aligning them as addition does. With `truncated` parts of n elements:

    Cost: rounds=truncated, opened=8*n*truncated, dealt=12*n*truncated
    """
    rings, aligned = _align(parts)
    return aligned.with_ring(shared.concatenate(rings, axis))


def settle(numbers: Sequence[Fixed]) -> list[Fixed]:
    """Rescale each number as `Fixed.settled` does, in one round for all. With n elements to truncate in total:

    Cost: rounds=1, opened=8*n, dealt=12*n
    """
    without_exponents = [Fixed(number.ring, number.scale - number.exponent, number.precision) for number in numbers]
    _truncate_together(*without_exponents)
    return [number.settled() for number in without_exponents]


def _encode_shortest(values: ArrayLike, precision: int) -> tuple[Ring, int]:
    """Encode public values with as few of `precision` fractional bits as lose nothing. Return that scale too."""
    if isinstance(values, int):
        return np.array(values), 0
    ring = encode(values, precision)
    used_bits = int(np.bitwise_or.reduce(ring, axis=None)) | (1 << precision)
    trailing_zeros = (used_bits & -used_bits).bit_length() - 1
    return np.asarray(ring >> trailing_zeros), precision - trailing_zeros


def _rescale(ring: Shared, scale: int, target: int) -> Shared:
    if scale <= target:
        return ring << (target - scale)
    (truncated,) = truncate((ring, min(scale - target, 62)))
    return truncated


def _truncate_together(*numbers: Fixed, splitting: bool = False) -> None:
    """Do the pending truncations in place, in one round.

    With `splitting`, the same round gives limbs to the numbers that have more than LIMB fractional bits.
    """
    unique = dict.fromkeys(numbers)
    pending = [number for number in unique if number.scale > number.precision]
    unsplit = []
    if splitting:
        unsplit = [number for number in unique if min(number.scale, number.precision) > LIMB and not number._limbs]
    if not pending and not unsplit:
        return
    requests = [(number.ring, min(number.scale - number.precision, 62)) for number in pending]
    requests += [(number.ring, min(number.scale - LIMB, 62)) for number in unsplit]
    rings = truncate(*requests)
    for number, ring in zip(pending, rings[: len(pending)], strict=True):
        number.ring = ring
        number.scale = number.precision
    for number, high in zip(unsplit, rings[len(pending) :], strict=True):
        low = number.ring - (high << (number.scale - LIMB))
        number._limbs = high, low


def _align(numbers: Sequence[Fixed]) -> tuple[list[Shared], Fixed]:
    """Bring the numbers' rings to one scale and exponent, and truncate only if that is needed.

    Return the rings, and a number that has that scale and exponent.
    """
    precision = max(number.precision for number in numbers)
    exponent = max(number.exponent for number in numbers)
    scales = [number.scale + exponent - number.exponent for number in numbers]
    common = scales[0]
    if len(set(scales)) > 1:
        common = max(scale if scale <= MAX_PRECISION else precision for scale in scales)
    rings = [_rescale(number.ring, scale, common) for number, scale in zip(numbers, scales, strict=True)]
    return rings, Fixed(rings[0], common, precision, exponent)


def _split_into_limbs(*numbers: Fixed) -> list[list[tuple[Shared, int]]]:
    """Give each number as limbs with their scales: one with at most LIMB fractional bits and, if needed, the rest."""
    _truncate_together(*numbers, splitting=True)
    limbs = []
    for number in numbers:
        if number._limbs:
            high, low = number._limbs
            limbs.append([(high, LIMB), (low, number.scale)])
        else:
            limbs.append([(number.ring, number.scale)])
    return limbs


def _limb_pairs(left: list[Left], right: list[Right]) -> list[tuple[Left, Right]]:
    """List the pairs of limbs whose products matter. The product of the two low limbs is below 2^-40."""
    pairs = [(left[0], right[0])]
    pairs += [(low, right[0]) for low in left[1:]]
    pairs += [(left[0], low) for low in right[1:]]
    return pairs


def _sum_limb_products(terms: list[tuple[Shared, int]]) -> Shared:
    """Add the product of the high limbs and the cross terms, at MAX_PRECISION.

    A cross term is below an operand times 2^-20, so at scale 60 the terms fit while the operands add up to less
    than LIMIT. For matrices that is over a row and a column, where the low limbs' random signs mostly cancel.
    """
    (high, high_scale), *crosses = terms
    total = high << (MAX_PRECISION - high_scale)
    if not crosses:
        return total
    common = max(scale for _, scale in crosses)
    first, *rest = (cross << (common - scale) for cross, scale in crosses)
    return total + _rescale(sum(rest, first), common, MAX_PRECISION)
