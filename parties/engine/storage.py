"""A secret matrix that is masked once and then read any number of times without a message."""

import numpy as np

from parties.engine.randomness import Stream
from parties.engine.ring import Ring, blank
from parties.engine.session import Session, combine
from parties.engine.shared import Shared


class MaskedRows:
    """Only the masked values are kept. Masks are drawn again for each read, which halves the memory."""

    def __init__(self, session: Session, rows: int, width: int) -> None:
        self._session = session
        self._streams = [Stream(stream.key()) for stream in session.streams]
        self._masked = blank((rows, width)) if session.is_dealer else np.empty((rows, width), np.int64)
        self.filled = 0

    def append(self, block: Shared) -> None:
        """Fill the next rows. No row can be written twice, so no mask hides two values.

        Cost: rounds=1, opened=8*n, dealt=0
        """
        index = slice(self.filled, self.filled + block.shape[0])
        self.filled = index.stop
        if not self._session.is_dealer:
            (self._masked[index],) = self._session.open("store", [block.share + self._mask(index)])

    def read(self, index: slice | Ring) -> Shared:
        """The rows, with their opening."""
        mask = self._mask(index)
        masked = blank(mask.shape) if self._session.is_dealer else self._masked[index]
        return Shared.from_opening(self._session, masked, mask)

    def _mask(self, index: slice | Ring) -> Ring:
        return combine([stream.rows(index, self._masked.shape[1]) for stream in self._streams])
