"""An additively secret-shared array of ring elements, and the operations on it that need no message."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from parties.engine.ring import Array, Ring, Shape, blank
from parties.engine.session import Session


class Opening(NamedTuple):
    """A secret in the form `masked - mask` modulo 2^bits. The parties know `masked`, and share the dealer's `mask`.

    Keeping it lets later protocols use the secret without opening it again. This is a variant, for n parties and a
    dealer, of the sharing in Patra, Schneider, Suresh and Yalame, "ABY2.0: Improved Mixed-Protocol Secure Two-Party
    Computation" (USENIX Security 2021).

    An opening of fewer than 64 bits holds for each party's own share too, with `masked` at the leader.
    """

    masked: Array
    mask: Array
    bits: int = 64

    @classmethod
    def zeros(cls, session: Session, shape: Shape, dtype: type) -> Self:
        """Make an opening of zeros, whose parts can be written."""
        return cls(blank(shape, dtype) if session.is_dealer else np.zeros(shape, dtype), np.zeros(shape, dtype))

    def rearrange(self, move: Callable[[Array], Array]) -> "Opening":
        """Index, transpose or reshape both arrays."""
        return Opening(move(self.masked), move(self.mask), self.bits)

    def write(self, source: "Opening") -> None:
        """Copy another opening into this view of one that `zeros` made. The dealer's blank stays as it is."""
        self.mask[...] = source.mask
        if self.masked.flags.writeable:
            self.masked[...] = source.masked


@dataclass(eq=False, repr=False, slots=True)
class Shared:
    """This node's additive share of a secret array. The dealer holds a blank of the same shape.

    The secret never changes, so an opening that is kept with it never hides a second value.
    """

    session: Session
    share: Array  # Its type gives the ring. That is 64 bits outside `engine.ring32`.
    opening: Opening | None = None

    @classmethod
    def public(cls, session: Session, values: Array) -> Self:
        """Share public values trivially: the leader holds them, and every other share is zero."""
        return cls(session, values if session.is_leader else blank(values.shape, values.dtype))

    @classmethod
    def public_opened(cls, session: Session, values: Ring) -> Self:
        """Share public values as their own opening, so that adding them to a secret keeps its opening."""
        return cls.from_opening(session, values, blank(values.shape))

    @classmethod
    def from_opening(cls, session: Session, masked: Ring, mask: Ring) -> Self:
        """Make shares of `masked - mask` that keep this opening."""
        if session.is_dealer:
            share = blank(mask.shape, mask.dtype)
        elif session.is_leader:
            share = np.subtract(masked, mask)
        else:
            share = np.negative(mask)
        return cls(session, share, Opening(masked, mask))

    @property
    def shape(self) -> Shape:
        """The shape of the secret, which is public."""
        return self.share.shape

    def opened(self, bits: int = 64) -> Opening | None:
        """Return the kept opening, if it covers that many bits."""
        if self.opening and self.opening.bits >= bits:
            return self.opening
        return None

    def rearrange(self, move: Callable[[Ring], Ring]) -> "Shared":
        """Index, transpose or reshape the secret together with its opening.

        If the opening covers all 64 bits, `move` may also sum elements.
        """
        return Shared(self.session, move(self.share), self.opening.rearrange(move) if self.opening else None)

    def linear(self, function: Callable[[Ring], Ring]) -> "Shared":
        """Apply a linear function with public integer coefficients. The result has no opening."""
        return Shared(self.session, np.asarray(function(self.share)))

    def __add__(self, other: "Shared") -> "Shared":
        return self._combine(other, np.add)

    def __sub__(self, other: "Shared") -> "Shared":
        return self._combine(other, np.subtract)

    def __lshift__(self, bits: int) -> "Shared":
        return self.linear(lambda share: np.left_shift(share, bits)) if bits else self

    def _combine(self, other: "Shared", operation: np.ufunc) -> "Shared":
        """Add or subtract. The result has an opening if both operands have one."""
        mine = self.opened()
        theirs = other.opened()
        if mine and theirs:
            mask = np.asarray(operation(mine.mask, theirs.mask))
            masked = blank(mask.shape, mask.dtype) if self.session.is_dealer else operation(mine.masked, theirs.masked)
            return Shared.from_opening(self.session, np.asarray(masked), mask)
        if self.session.is_dealer:
            shape = np.broadcast(self.share, other.share).shape
            return Shared(self.session, blank(shape, self.share.dtype))
        return Shared(self.session, np.asarray(operation(self.share, other.share)))


def concatenate(parts: Sequence[Shared], axis: int) -> Shared:
    """Join secret arrays along an axis. The result has an opening if every part has one."""
    session = parts[0].session

    def join_at_parties(arrays: list[Array]) -> Array:
        """Join arrays for which the dealer holds only blanks."""
        if not session.is_dealer:
            return np.concatenate(arrays, axis)
        shape = list(arrays[0].shape)
        shape[axis] = sum(array.shape[axis] for array in arrays)
        return blank(tuple(shape), arrays[0].dtype)

    whole = Shared(session, join_at_parties([part.share for part in parts]))
    openings = [opening for part in parts if (opening := part.opened())]
    if len(openings) == len(parts):
        masked = join_at_parties([opening.masked for opening in openings])
        mask = np.concatenate([opening.mask for opening in openings], axis)
        whole.opening = Opening(masked, mask)
    return whole
