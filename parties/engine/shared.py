"""A secret array of ring elements, and what can be done to it without a message."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from parties.engine.ring import Ring, Shape, blank
from parties.engine.session import Session


class Opening(NamedTuple):
    """The secret is `masked - mask` modulo 2^bits. The parties know `masked` and share the dealer's `mask`."""

    masked: Ring
    mask: Ring
    bits: int = 64


@dataclass(eq=False, repr=False, slots=True)
class Shared:
    """The secret never changes, so an opening that is kept with it never hides a second value."""

    session: Session
    share: Ring
    opening: Opening | None = None

    @classmethod
    def public(cls, session: Session, values: Ring) -> Self:
        return cls(session, values if session.is_leader else blank(values.shape))

    @classmethod
    def from_opening(cls, session: Session, masked: Ring, mask: Ring) -> Self:
        if session.is_dealer:
            share = blank(mask.shape)
        else:
            share = np.subtract(masked, mask) if session.is_leader else np.negative(mask)
        return cls(session, share, Opening(masked, mask))

    @property
    def shape(self) -> Shape:
        return self.share.shape

    def opened(self, bits: int = 64) -> Opening | None:
        """The kept opening, if it covers that many bits."""
        return self.opening if self.opening and self.opening.bits >= bits else None

    def rearrange(self, move: Callable[[Ring], Ring]) -> "Shared":
        """Index, transpose or reshape. The opening moves along."""
        kept = self.opening and Opening(move(self.opening.masked), move(self.opening.mask), self.opening.bits)
        return Shared(self.session, move(self.share), kept)

    def linear(self, function: Callable[[Ring], Ring]) -> "Shared":
        """Apply a linear function with public integer coefficients."""
        return Shared(self.session, np.asarray(function(self.share)))

    def __add__(self, other: "Shared") -> "Shared":
        return self._combine(other, np.add)

    def __sub__(self, other: "Shared") -> "Shared":
        return self._combine(other, np.subtract)

    def __lshift__(self, bits: int) -> "Shared":
        return self.linear(lambda share: np.left_shift(share, bits)) if bits else self

    def _combine(self, other: "Shared", operation: np.ufunc) -> "Shared":
        mine, theirs = self.opened(), other.opened()
        if mine and theirs:
            masked, mask = operation(mine.masked, theirs.masked), operation(mine.mask, theirs.mask)
            return Shared.from_opening(self.session, np.asarray(masked), np.asarray(mask))
        if self.session.is_dealer:
            return Shared(self.session, blank(np.broadcast_shapes(self.shape, other.shape)))
        return Shared(self.session, np.asarray(operation(self.share, other.share)))


def concatenate(parts: Sequence[Shared], axis: int) -> Shared:
    return Shared(parts[0].session, np.concatenate([part.share for part in parts], axis))
