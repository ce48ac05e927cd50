"""A secret matrix that is masked once and then read any number of times without a message."""

import numpy as np

from parties.engine.arithmetic import open_masked
from parties.engine.randomness import Stream
from parties.engine.ring import MATMUL, Ring, blank
from parties.engine.session import Session, combine
from parties.engine.shared import Shared

_CACHED_CELLS = 1 << 17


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

    def weighted_sums(self, first: int, weights: Shared) -> Shared:
        """For each column of `weights`, the sum of the rows from `first` on, each times its weight.

        This is Beaver's product, a few rows at a time, so that their masks never leave the processor's cache.
        Cost: rounds=1, opened=8*n_weights, dealt=8*n
        """
        session, (count, lines), width = self._session, weights.shape, self._masked.shape[1]
        (opening,) = open_masked(weights)
        sums, step = np.zeros((lines, width), np.int64), max(16, _CACHED_CELLS // width)
        for start in range(0, count, step):
            run, index = slice(start, start + step), slice(first + start, first + min(count, start + step))
            if session.is_dealer:
                sums += MATMUL.apply(opening.mask[run].T, self._mask(index))
            else:
                sums += MATMUL.apply(weights.share[run].T, self._masked[index])
                sums -= MATMUL.apply(opening.masked[run].T, self._mask(index))
        dealt = session.deal(lambda: sums, sums.shape)
        return Shared(session, blank(sums.shape) if session.is_dealer else sums + dealt)

    def _mask(self, index: slice | Ring) -> Ring:
        return combine([stream.rows(index, self._masked.shape[1]) for stream in self._streams])
