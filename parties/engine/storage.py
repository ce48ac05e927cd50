"""Secret matrices that are masked once and then read any number of times without a message."""

import numpy as np

from parties.engine.arithmetic import open_masked
from parties.engine.bilinear import MATMUL
from parties.engine.inputs import runs_by_owner
from parties.engine.private import Private
from parties.engine.randomness import Stream
from parties.engine.ring import Ring, blank
from parties.engine.session import Session, combine
from parties.engine.shared import Opening, Shared

_CACHED_CELLS = 1 << 17


class MaskedRows:
    """A secret matrix that is stored as its masked opening, so that a product with its rows need not open them.

    Only the masked values are kept. Masks are derived again from a key for each read, which halves the memory.
    """

    def __init__(self, session: Session, rows: int, width: int) -> None:
        self._session = session
        self._streams = [Stream(stream.key()) for stream in session.streams]
        self._masked = blank((rows, width)) if session.is_dealer else np.empty((rows, width), np.int64)
        self.filled = 0

    def append(self, block: Shared) -> None:
        """Fill the next rows. No row can be written twice, so no mask hides two values.

        Cost: rounds=1, opened=8*n
        """
        index = slice(self.filled, self.filled + block.shape[0])
        self.filled = index.stop
        if not self._session.is_dealer:
            (masked,) = self._session.open("store", [block.share + self._mask(index)])
            self._masked[index] = masked

    def read(self, index: slice | Ring) -> Shared:
        """Return shares of these rows, with their opening."""
        mask = self._mask(index)
        masked = blank(mask.shape) if self._session.is_dealer else self._masked[index]
        return Shared.from_opening(self._session, masked, mask)

    def weighted_sums(self, first: int, weights: Shared) -> Shared:
        """For each column of `weights`, sum the rows from `first` on, each times its weight.

        This is `arithmetic.multiply` with a matrix Beaver triple, a few rows at a time, so that their masks never leave
        the processor's cache. With n elements in the result:

        Cost: rounds=1, opened=8*n_weights, dealt=8*n
        """
        session = self._session
        rows, columns = weights.shape
        width = self._masked.shape[1]
        (opening,) = open_masked(weights)
        sums = np.zeros((columns, width), np.int64)
        step = max(16, _CACHED_CELLS // width)
        for start in range(0, rows, step):
            block = slice(start, start + step)
            stored = slice(first + start, first + min(rows, start + step))
            if session.is_dealer:
                sums += MATMUL.apply(opening.mask[block].T, self._mask(stored))
            else:
                sums += MATMUL.apply(weights.share[block].T, self._masked[stored])
                sums -= MATMUL.apply(opening.masked[block].T, self._mask(stored))
        mask_product = session.deal(lambda: sums, sums.shape)
        return Shared(session, blank(sums.shape) if session.is_dealer else sums + mask_product)

    def _mask(self, index: slice | Ring) -> Ring:
        return combine([stream.rows(index, self._masked.shape[1]) for stream in self._streams])


class InputRows:
    """The parties' stacked rows, which are kept in the masked form in which they are input.

    A row's mask comes from a stream that only its owner and the dealer have, and is derived again for each read.
    """

    def __init__(self, session: Session, private: Private) -> None:
        self._session = session
        self._own = private.own
        self._counts = private.counts
        (self._width,) = private.row_shape
        self._starts = np.cumsum([0, *private.counts])
        ranks = range(session.parties) if session.is_dealer else [session.rank]
        self._streams = {rank: Stream(stream.key()) for rank, stream in zip(ranks, session.streams, strict=True)}
        shape = (int(self._starts[-1]), self._width)
        self._masked = blank(shape) if session.is_dealer else np.empty(shape, np.int64)

    def fill(self, run: slice) -> None:
        """Input a run of the rows. A row and its mask never change. With n elements from each party:

        Cost: rounds=1, opened=8*n
        """
        session = self._session
        if session.is_dealer:
            return
        runs = runs_by_owner(self._counts, run)
        shapes = [(own.stop - own.start, self._width) for own in runs]
        masked = blank(shapes[session.rank])
        if len(masked):
            masked = self._own(runs[session.rank]) + self._streams[session.rank].rows(runs[session.rank], self._width)
        heard = session.announce("input", masked, shapes, range(session.parties))
        np.concatenate(heard, out=self._masked[run])

    def read(self, index: slice | Ring) -> Opening:
        """Give the opening of these rows."""
        rows = np.arange(*index.indices(len(self._masked))) if isinstance(index, slice) else index
        mask = np.zeros((len(rows), self._width), np.int64)
        for rank, stream in self._streams.items():
            is_own = (self._starts[rank] <= rows) & (rows < self._starts[rank + 1])
            mask[is_own] = stream.rows(rows[is_own] - self._starts[rank], self._width)
        return Opening(blank(mask.shape) if self._session.is_dealer else self._masked[index], mask)
