"""A secret matrix of which each party knows some rows, and the products that this knowledge makes cheap.

An owner sends its rows q once, as X = q + A, where A is a mask that only it and the dealer know. The other operand of
a product is opened as usual, as v = V - b. The owner multiplies q by the public V in the clear, which leaves the term
in q b = X b - A b. There X is public, and the dealer deals A b.

Nothing is opened but X and V, and each is hidden by a mask of its own. All that is dealt comes as fresh shares.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from parties.engine.arithmetic import open_masked
from parties.engine.matmul import matmul
from parties.engine.randomness import Stream
from parties.engine.ring import Ring, blank
from parties.engine.session import Session
from parties.engine.shared import Shared

_SENT_CELLS = 1 << 21  # In one round of the input.
_CACHED_CELLS = 1 << 16


class _Piece(NamedTuple):
    """A few rows of one owner, as far as this node knows them."""

    owner: int
    rows: slice  # Among all owners' rows.
    plain: Ring | None  # q, at the owner.
    masked: Ring  # X, at the parties.
    mask: Ring  # A, at the dealer.


class OwnedRows:
    """The parties' private rows, `counts[rank]` from each, stacked in rank order.

    The products are exact modulo 2^64. Where a result has one part for each owner, that runs along its first axis.
    """

    def __init__(self, session: Session, own: Callable[[slice], Ring], counts: Sequence[int], width: int) -> None:
        """Send the masked rows. `own` gives a run of this party's, and must give the same words each time.

        With n elements from each party, up to 2^21:

        Cost: rounds=1, opened=8*n
        """
        self._session = session
        self._own = own
        self._counts = counts
        self._width = width
        streams = [Stream(stream.key()) for stream in session.streams]
        self._streams = dict(enumerate(streams)) if session.is_dealer else {session.rank: streams[0]}
        if session.is_dealer:
            return

        others = [rank for rank in range(session.parties) if rank != session.rank]
        self._masked = {rank: np.zeros((counts[rank], width), np.int64) for rank in others}
        step = max(1, _SENT_CELLS // width)
        rounds = [
            [slice(min(start, count), min(start + step, count)) for count in counts]
            for start in range(0, max(counts), step)
        ]
        for runs in session.alike(rounds, lambda runs: tuple(run.stop - run.start for run in runs)):
            own_run = runs[session.rank]
            masked = own(own_run) + streams[0].rows(own_run, width)
            shapes = [(run.stop - run.start, width) for run in runs]
            heard = session.announce("input", masked, shapes, range(session.parties))
            for rank in others:
                self._masked[rank][runs[rank]] = heard[rank]

    def times(self, matrices: Shared) -> Shared:
        """Multiply each owner's rows by that owner's matrix. With n elements in the result:

        Cost: rounds=1, opened=8*n_matrices, dealt=8*n
        """
        session = self._session
        (opening,) = open_masked(matrices)
        product = np.zeros((sum(self._counts), matrices.shape[2]), np.int64)
        for piece in self._pieces():
            if session.is_dealer:
                product[piece.rows] = matmul(piece.mask, opening.mask[piece.owner])
                continue
            product[piece.rows] -= matmul(piece.masked, opening.mask[piece.owner])
            if piece.plain is not None:
                product[piece.rows] += matmul(piece.plain, opening.masked[piece.owner])
        return self._with_dealt(product)

    def transposed_times(self, values: Shared) -> Shared:
        """Compute q'v over each owner's rows. With n elements in the result:

        Cost: rounds=1, opened=8*n_values, dealt=8*n
        """
        session = self._session
        (opening,) = open_masked(values)
        sums = np.zeros((session.parties, self._width, values.shape[1]), np.int64)
        for piece in self._pieces():
            if session.is_dealer:
                sums[piece.owner] += matmul(piece.mask.T, opening.mask[piece.rows])
                continue
            sums[piece.owner] -= matmul(piece.masked.T, opening.mask[piece.rows])
            if piece.plain is not None:
                sums[piece.owner] += matmul(piece.plain.T, opening.masked[piece.rows])
        return self._with_dealt(sums)

    def doubled_grams(self, weights: Shared) -> Shared:
        """Compute 2 q' diag(w) q over each owner's rows, for each column w of the weights.

        This is a product of three factors with no truncation between them. With w = W - b, the owner computes q'Wq,
        and q'bq = X'bX - X'(bA) - (bA)'X + A'bA. The dealer deals bA and A'bA. Adding a matrix to its transpose stands
        in for the two mixed terms, which is why the result is doubled. With n elements in the result:

        Cost: rounds=1, opened=8*n_weights, dealt=8*(n_weights*width+n)
        """
        session = self._session
        (opening,) = open_masked(weights)
        sums = np.zeros((session.parties, weights.shape[1], self._width, self._width), np.int64)
        for piece in self._pieces():
            for column in range(weights.shape[1]):
                weight_mask = opening.mask[piece.rows, column, None]
                if session.is_dealer:
                    weighted_mask = weight_mask * piece.mask
                    session.deal(weighted_mask.view, weighted_mask.shape)
                    sums[piece.owner, column] -= matmul(piece.mask.T, weighted_mask)
                    continue
                weighted_mask = session.deal(piece.mask.view, piece.masked.shape)
                mixed: Ring = (weighted_mask << 1) - weight_mask * piece.masked
                sums[piece.owner, column] += matmul(piece.masked.T, mixed)
                if piece.plain is not None:
                    public_weight = opening.masked[piece.rows, column, None]
                    sums[piece.owner, column] += matmul(piece.plain.T, public_weight * piece.plain)
        return self._with_dealt(sums).linear(lambda share: share + share.swapaxes(2, 3))

    def _with_dealt(self, own_term: Ring) -> Shared:
        """Add the dealer's term, which it deals, to the term that each party has computed."""
        session = self._session
        dealt = session.deal(own_term.view, own_term.shape)
        return Shared(session, blank(own_term.shape) if session.is_dealer else own_term + dealt)

    def _pieces(self) -> Iterator[_Piece]:
        """Yield all the rows, in pieces that stay in the processor's cache."""
        session = self._session
        step = max(16, _CACHED_CELLS // self._width)
        runs = [
            (owner, slice(start, min(start + step, count)))
            for owner, count in enumerate(self._counts)
            for start in range(0, count, step)
        ]
        for owner, run in session.alike(runs, lambda item: (item[0], item[1].stop - item[1].start)):
            first = sum(self._counts[:owner])
            rows = slice(first + run.start, first + run.stop)
            unknown = blank((run.stop - run.start, self._width))
            if session.is_dealer:
                yield _Piece(owner, rows, None, unknown, self._streams[owner].rows(run, self._width))
            elif owner == session.rank:
                plain = self._own(run)
                yield _Piece(owner, rows, plain, plain + self._streams[owner].rows(run, self._width), unknown)
            else:
                yield _Piece(owner, rows, None, self._masked[owner][run], unknown)
