"""A secret matrix of which each owner knows some rows, and the products that this knowledge makes cheap.

An owner's rows q are input once, as X = q + A, where the dealer knows the mask A. The other operand of a product is
opened as usual, as v = V - b. The parties multiply their shares of q by the public V, which leaves the term in
q b = X b - A b. There X is public, and the dealer deals A b.

The share of an owner that is a party is all of q. The rows of any other owner are shared between two parties, as
`engine.inputs` says. Nothing is opened but X and V, and each is hidden by a mask of its own. All that is dealt comes as
fresh shares.
"""

import bisect
import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np

from mpc_service.common.spool import Spool
from mpc_service.contract.errors import required
from parties.engine.arithmetic import open_masked
from parties.engine.inputs import delivered
from parties.engine.matmul import matmul
from parties.engine.private import Private
from parties.engine.randomness import Stream
from parties.engine.ring import Ring, blank
from parties.engine.session import Session, combine
from parties.engine.shared import Shared

_SENT_CELLS = 1 << 21  # In one round of the input.
_CACHED_CELLS = 1 << 16


class _Known(NamedTuple):
    """What this node knows of a few rows of one owner."""

    share: Ring | None = None  # Of q, at a party that has one.
    masked: Ring | None = None  # X, at the parties. That of the dealer's own rows is 0.
    mask_parts: tuple[Ring, ...] = ()  # The shares of A, at the dealer.


class _Piece(NamedTuple):
    owner: int
    rank: int  # The owner's.
    rows: slice  # Among the rows that the product is over.
    known: _Known


class _HeldWords(NamedTuple):
    """The words of one owner's rows from `first` on."""

    first: int
    words: Ring

    def read(self, run: slice) -> Ring:
        return self.words[run.start - self.first : run.stop - self.first]


class OwnedRows:
    """The owners' private rows, stacked in their order.

    The products are exact modulo 2^64. Where a result has one part for each owner, that runs along its first axis.
    The masked rows that a party receives are kept in a spool, so they need not fit its memory.
    """

    def __init__(self, session: Session, private: Private) -> None:
        """Input the rows. With n elements from each party, up to 2^21:

        Cost: rounds=1, opened=8*n
        """
        self._session = session
        self._counts = private.counts
        (self._width,) = private.row_shape
        self._firsts = list(itertools.accumulate(private.counts, initial=0))  # Each owner's first row, and the end.
        self._run = slice(0, self._firsts[-1])  # The stacked rows that products are over,
        self._owners = slice(0, len(private.counts))  # and their owners.

        # What this node has of each owner's rows, by the owner's rank. The words are its own rows, or what it was sent.
        self._words: dict[int, Callable[[slice], Ring]] = {session.rank: private.own}
        keys = [stream.key() for stream in session.streams]
        ranks = range(session.parties) if session.is_dealer else [session.rank]
        self._keys = {rank: [key] for rank, key in zip(ranks, keys, strict=True)}  # Those of the masks' shares.
        for rank, item in delivered(session, private).items():
            self._words[rank] = functools.partial(session.deliveries.words, rank, item)
            self._keys[rank] = session.deliveries.keys(rank, item)

        count_at = dict(zip(session.topology.owner_ranks, private.counts, strict=True))
        spool = Spool()
        if session.is_party:
            self._input_from_parties([count_at.get(rank, 0) for rank in range(session.parties)], spool)
        if session.topology.dealer_is_owner:
            self._input_from_dealer(count_at[session.parties], spool)

    def part(self, run: slice) -> Self:
        """Give a run of the stacked rows, under the masks that they have. Its sums add up to those of the whole.

        It holds its words in memory and refers to no others, so it can be sent to another worker of this node.
        """
        if run == self._run:
            return self
        part = copy.copy(self)
        part._run = run
        first_owner = bisect.bisect_right(self._firsts, run.start) - 1
        part._owners = slice(first_owner, bisect.bisect_left(self._firsts, run.stop))
        part._words = {}
        for _, rank, own_run in part._runs_by_owner():
            if rank in self._words:
                part._words[rank] = _HeldWords(own_run.start, self._words[rank](own_run)).read
        return part

    def times(self, matrices: Shared) -> Shared:
        """Multiply each owner's rows by that owner's matrix. With n elements in the result:

        Cost: rounds=1, opened=8*n_matrices, dealt=8*n
        """
        session = self._session
        (opening,) = open_masked(matrices)
        product = np.zeros((self._run.stop - self._run.start, matrices.shape[2]), np.int64)
        for owner, _, rows, known in self._pieces():
            if session.is_dealer:
                product[rows] = matmul(combine(known.mask_parts), opening.mask[owner])
            if known.masked is not None:
                product[rows] -= matmul(known.masked, opening.mask[owner])
            if known.share is not None:
                product[rows] += matmul(known.share, opening.masked[owner])
        return self._with_dealt(product)

    def transposed_times(self, values: Shared) -> Shared:
        """Compute q'v over each owner's rows. With n elements in the result:

        Cost: rounds=1, opened=8*n_values, dealt=8*n
        """
        session = self._session
        (opening,) = open_masked(values)
        sums = np.zeros((len(self._counts), self._width, values.shape[1]), np.int64)
        for owner, _, rows, known in self._pieces():
            if session.is_dealer:
                sums[owner] += matmul(combine(known.mask_parts).T, opening.mask[rows])
            if known.masked is not None:
                sums[owner] -= matmul(known.masked.T, opening.mask[rows])
            if known.share is not None:
                sums[owner] += matmul(known.share.T, opening.masked[rows])
        return self._by_owner_with_dealt(sums)

    def doubled_grams(self, weights: Shared) -> Shared:
        """Compute 2 q' diag(w) q over each owner's rows, for each column w of the weights.

        This is a product of three factors with no truncation between them. With w = W - b, it is q'Wq - q'bq. Adding
        a matrix to its transpose stands in for the two mixed terms of each, which is why the result is doubled.
        With n elements in the result:

        Cost: rounds=1, opened=8*n_weights, dealt=8*(n_weights*width+n)
        Cost with a dealing owner: rounds=2, total=8*(2*n_weights+n_weights*width+n)
        """
        session = self._session
        (opening,) = open_masked(weights)
        sums = np.zeros((len(self._counts), weights.shape[1], self._width, self._width), np.int64)
        for piece in self._pieces():
            for column in range(weights.shape[1]):
                sums[piece.owner, column] -= self._mask_gram(piece, opening.mask[piece.rows, column, None])
                sums[piece.owner, column] += self._public_gram(piece, opening.masked[piece.rows, column, None])
        if not session.topology.all_hold_shares:
            session.end_round()
        return self._by_owner_with_dealt(sums).linear(lambda share: share + share.swapaxes(2, 3))

    def _mask_gram(self, piece: _Piece, weight_mask: Ring) -> Ring | int:
        """Give this node's term of q'bq = X'bX - 2 X'(bA) + A'bA. The dealer deals bA, unless X is 0."""
        session = self._session
        masked = piece.known.masked
        shape = (len(weight_mask), self._width)
        if session.is_dealer:
            mask = combine(piece.known.mask_parts)
            weighted_mask = weight_mask * mask
            if piece.rank != session.rank:
                session.deal(weighted_mask.view, shape)
            return matmul(mask.T, weighted_mask)
        if masked is None:
            return 0
        weighted_mask = session.deal(masked.view, shape)  # A party never calls the first argument.
        return matmul(masked.T, weight_mask * masked - (weighted_mask << 1))

    def _public_gram(self, piece: _Piece, public_weight: Ring) -> Ring | int:
        """Give this node's term of q'Wq.

        Where two parties share q, it has the mixed term 2 q1'(W q0). The first party sends W q0 + R to the second,
        under a new mask R that the dealer knows. The dealer also knows q1, which is -A1, and so makes up for 2 q1'R.
        """
        session = self._session
        share = piece.known.share
        if piece.rank < session.parties:
            return 0 if share is None else matmul(share.T, public_weight * share)

        shape = (len(public_weight), self._width)
        if share is None:
            return matmul(piece.known.mask_parts[1].T, session.streams[0].draw(shape)) << 1
        weighted: Ring = public_weight * share
        passed = session.pass_on("weighted", lambda: weighted + session.mask(shape), shape, 0, [1])
        return matmul(share.T, weighted if session.is_leader else weighted + (passed << 1))

    def _input_from_parties(self, counts: list[int], spool: Spool) -> None:
        session = self._session
        others = [rank for rank in range(session.parties) if rank != session.rank]
        received = {rank: spool.zeros((counts[rank], self._width), np.int64) for rank in others}
        step = max(1, _SENT_CELLS // self._width)
        rounds = [
            [slice(min(start, count), min(start + step, count)) for count in counts]
            for start in range(0, max(counts), step)
        ]
        for runs in session.alike(rounds, lambda runs: tuple(run.stop - run.start for run in runs)):
            shapes = [(run.stop - run.start, self._width) for run in runs]
            masked = blank(shapes[session.rank])
            if len(masked):
                masked = required(self._of_party(session.rank, runs[session.rank]).masked)
            heard = session.announce("input", masked, shapes, range(session.parties))
            for rank in others:
                received[rank][runs[rank]] = heard[rank]
        self._words |= {rank: words.__getitem__ for rank, words in received.items()}

    def _input_from_dealer(self, count: int, spool: Spool) -> None:
        """The mask is -q. The first party draws its share of that, and the second is sent the rest."""
        session = self._session
        dealer = session.parties
        if session.is_dealer or session.is_leader:
            self._keys[dealer] = [session.streams[0].key()]
        received = spool.zeros((count if session.rank == 1 else 0, self._width), np.int64)
        for run in session.alike(self._cut(slice(0, count)), lambda run: run.stop - run.start):
            shape = (run.stop - run.start, self._width)
            second_part = session.pass_on("deal", functools.partial(self._second_part, run), shape, dealer, [1])
            if session.rank == 1:
                received[run] = second_part
        if session.rank == 1:
            self._words[dealer] = received.__getitem__

    def _second_part(self, run: slice) -> Ring:
        return self._of_dealer(run).mask_parts[1]

    def _with_dealt(self, own_term: Ring) -> Shared:
        """Add the dealer's term, which it deals, to the term that each party has computed."""
        session = self._session
        dealt = session.deal(own_term.view, own_term.shape)
        return Shared(session, blank(own_term.shape) if session.is_dealer else own_term + dealt)

    def _by_owner_with_dealt(self, own_terms: Ring) -> Shared:
        """Do so for sums by owner. Those of an owner who has none of these rows are 0, and nothing is dealt."""
        around = [(self._owners.start, len(own_terms) - self._owners.stop)] + [(0, 0)] * (own_terms.ndim - 1)
        return self._with_dealt(own_terms[self._owners]).linear(lambda share: np.pad(share, around))

    def _cut(self, run: slice) -> list[slice]:
        """Cut some of an owner's rows into runs that stay in the processor's cache."""
        step = max(16, _CACHED_CELLS // self._width)
        return [slice(start, min(start + step, run.stop)) for start in range(run.start, run.stop, step)]

    def _runs_by_owner(self) -> Iterator[tuple[int, int, slice]]:
        """Yield each owner that has some of the rows, with its rank and their place among its own."""
        for owner, (first, end) in enumerate(itertools.pairwise(self._firsts)):
            run = slice(max(first, self._run.start) - first, min(end, self._run.stop) - first)
            if run.start < run.stop:
                yield owner, self._session.topology.owner_ranks[owner], run

    def _pieces(self) -> Iterator[_Piece]:
        session = self._session
        runs = [(owner, rank, run) for owner, rank, whole in self._runs_by_owner() for run in self._cut(whole)]
        for owner, rank, run in session.alike(runs, lambda item: (item[0], item[2].stop - item[2].start)):
            first = self._firsts[owner] - self._run.start
            if rank < session.parties:
                known = self._of_party(rank, run)
            elif rank == session.parties:
                known = self._of_dealer(run)
            else:
                known = self._of_input_only(rank, run)
            yield _Piece(owner, rank, slice(first + run.start, first + run.stop), known)

    def _mask_parts(self, rank: int, run: slice) -> tuple[Ring, ...]:
        return tuple(Stream(key).rows(run, self._width) for key in self._keys[rank])

    def _of_party(self, rank: int, run: slice) -> _Known:
        if self._session.is_dealer:
            return _Known(mask_parts=self._mask_parts(rank, run))
        words = self._words[rank](run)
        if rank != self._session.rank:
            return _Known(masked=words)
        (mask,) = self._mask_parts(rank, run)
        return _Known(share=words, masked=words + mask)

    def _of_dealer(self, run: slice) -> _Known:
        session = self._session
        dealer = session.parties
        if session.rank == 1:
            return _Known(share=-self._words[dealer](run))
        (first_part,) = self._mask_parts(dealer, run)
        if session.is_leader:
            return _Known(share=-first_part)
        return _Known(mask_parts=(first_part, -self._words[dealer](run) - first_part))

    def _of_input_only(self, rank: int, run: slice) -> _Known:
        session = self._session
        parts = self._mask_parts(rank, run)
        if session.is_dealer:
            return _Known(mask_parts=parts)
        masked = self._words[rank](run)
        return _Known(share=masked - parts[0] if session.is_leader else -parts[0], masked=masked)
