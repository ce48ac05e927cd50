"""Sums of products over the rows of a tall secret matrix, with no truncation for any row.

The matrix's columns must have sums of squares of at most `size`, a power of two. That bounds every sum, and leaves the
other factor a fixed number of bits. A factor that needs more is cut into limbs, which are summed separately.
"""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from parties.engine import fixed, shared
from parties.engine.arithmetic import multiply, open_masked, truncate
from parties.engine.bilinear import ELEMENTWISE, MATMUL
from parties.engine.fixed import LIMIT_BITS, MAX_PRECISION, Fixed
from parties.engine.owned_rows import OwnedRows
from parties.engine.private import Private
from parties.engine.ring import blank, ceil_div
from parties.engine.shared import Shared
from parties.tensor.context import SESSION
from parties.tensor.secret import SecretTensor
from parties.tensor.store import RowStore

_WORD_BITS = 62  # Truncation takes magnitudes below 2 to this.
_CHUNK_CELLS = 1 << 19
_MOST_FRACTIONAL_BITS = 32  # Of a row's factor. Its functions are no more accurate than this.


class ExactMoments(NamedTuple):
    """The words of X'v and of the doubled X' diag(w) X, for each limb. Those of several runs of rows add up exactly."""

    sums: Shared
    grams: Shared

    def plus(self, other: "ExactMoments") -> "ExactMoments":
        """Add the moments of other rows."""
        return ExactMoments(self.sums + other.sums, self.grams + other.grams)


class _Limbs(NamedTuple):
    """How a factor is cut."""

    number: int
    bits: int  # Of each limb.
    precision: int  # The fractional bits of the whole factor.


class ExactRows(ABC):
    """A secret matrix in one or more blocks of rows. What is given or found by block runs along the first dimension.

    Attributes:
        rows: The number of rows in all blocks.
        precision: The matrix's fractional bits.
    """

    def __init__(self, rows: int, precision: int, size: int) -> None:
        self.rows = rows
        self.precision = precision
        self._size_bits = size.bit_length() - 1

    def opened(self, matrices: SecretTensor) -> SecretTensor:
        """Round and mask matrices as `times` does, so that any number of products with them can share that."""
        return matrices.at(MAX_PRECISION - self.precision).masked()

    def times(self, matrices: SecretTensor, in_full: bool = False) -> SecretTensor:
        """Multiply each block by its matrix.

        The matrices are rounded to the bits that the rows leave of MAX_PRECISION, unless they are wanted `in_full`.
        """
        if not in_full:
            ring = self._times(self.opened(matrices).number.ring)
            return SecretTensor(Fixed(ring, MAX_PRECISION, MAX_PRECISION))
        low, high = _limbs(matrices.number.at(MAX_PRECISION).ring, self.precision, 2)
        both = self._times(shared.concatenate([low, high], 2))
        of_low, of_high = (Shared(both.session, half) for half in np.split(both.share, 2, axis=1))
        (rounded,) = truncate((of_low, self.precision))
        return SecretTensor(Fixed(of_high + rounded, MAX_PRECISION, MAX_PRECISION))

    def moments(
        self, values: SecretTensor, weights: SecretTensor, bits: tuple[int, int]
    ) -> tuple[SecretTensor, SecretTensor]:
        """Compute X'v / size, and X' diag(w) X / size for each column w of the weights.

        `bits` gives the weights' whole bits and the fewest fractional bits that they need. The values may be up to
        four times as large as the weights' bound, and keep at least 24 fractional bits.
        """
        return self.scaled(self.exact_moments(values, weights, bits), bits)

    def exact_moments(self, values: SecretTensor, weights: SecretTensor, bits: tuple[int, int]) -> ExactMoments:
        """Take the sums behind `moments`, and round none of them."""
        of_values, of_weights = self._layouts(bits)
        rounded_values, rounded_weights = fixed.settle(
            [_with_precision(values.number, of_values.precision), _with_precision(weights.number, of_weights.precision)]
        )
        value_limbs = _limbs(rounded_values.ring, of_values.bits, of_values.number)
        weight_limbs = _limbs(rounded_weights.ring, of_weights.bits, of_weights.number)
        open_masked(*value_limbs, *weight_limbs)
        sums = self._transposed_times(shared.concatenate(value_limbs, 1))
        return ExactMoments(sums, self._doubled_grams(shared.concatenate(weight_limbs, 1)))

    def scaled(self, moments: ExactMoments, bits: tuple[int, int]) -> tuple[SecretTensor, SecretTensor]:
        """Join the limbs of exact moments, and divide by the size."""
        of_values, of_weights = self._layouts(bits)
        sum_scale = self.precision + of_values.precision + self._size_bits
        gram_scale = 2 * self.precision + of_weights.precision + self._size_bits + 1
        parts = fixed.settle(
            _by_limb(moments.sums, 2, of_values.number, sum_scale, of_values.bits)
            + _by_limb(moments.grams, 1, of_weights.number, gram_scale, of_weights.bits)
        )
        first, second = parts[: of_values.number], parts[of_values.number :]
        return SecretTensor(sum(first[1:], first[0])), SecretTensor(sum(second[1:], second[0]))

    def _layouts(self, bits: tuple[int, int]) -> tuple[_Limbs, _Limbs]:
        """Lay out the values and the weights, in the bits that the rows and their number leave."""
        whole_bits, fractional_bits = bits
        value_limb = _WORD_BITS - self._size_bits - self.precision - 1
        of_values = _layout(min(LIMIT_BITS, whole_bits + 2), 24, value_limb)
        return of_values, _layout(whole_bits, fractional_bits, value_limb - self.precision)

    @abstractmethod
    def _times(self, matrices: Shared) -> Shared: ...

    @abstractmethod
    def _transposed_times(self, values: Shared) -> Shared: ...

    @abstractmethod
    def _doubled_grams(self, weights: Shared) -> Shared: ...


class OwnedRowStore(ExactRows):
    """Rows that their owners know, in a block for each owner. See `engine.owned_rows`."""

    def __init__(self, private: Private, precision: int, size: int) -> None:
        super().__init__(sum(private.counts), precision, size)
        self._owned = OwnedRows(SESSION.get(), private)

    def part(self, run: slice) -> Self:
        """Give a run of the stacked rows, without a message. It still has a block, maybe empty, for each owner."""
        part = copy.copy(self)
        part.rows = run.stop - run.start
        part._owned = self._owned.part(run)
        return part

    def _times(self, matrices: Shared) -> Shared:
        return self._owned.times(matrices)

    def _transposed_times(self, values: Shared) -> Shared:
        return self._owned.transposed_times(values)

    def _doubled_grams(self, weights: Shared) -> Shared:
        return self._owned.doubled_grams(weights)


class SharedRowStore(ExactRows):
    """Rows that nobody knows, in one block. Their weighted Gram matrix takes two ordinary products."""

    def __init__(self, store: RowStore, size: int) -> None:
        super().__init__(store.rows, store.precision, size)
        self._store = store

    def _times(self, matrices: Shared) -> Shared:
        session = matrices.session
        open_masked(matrices)
        matrix = matrices.rearrange(lambda ring: ring[0])
        product = np.zeros((self.rows, matrix.shape[1]), np.int64)
        for index, rows in self._chunks(1):
            product[index] = multiply(rows, matrix, MATMUL).share
        return Shared(session, product)

    def _transposed_times(self, values: Shared) -> Shared:
        sums = Shared(values.session, blank((self._store.width, values.shape[1])))
        for index, rows in self._chunks(1):
            sums += multiply(rows.rearrange(np.transpose), _taken(values, index), MATMUL)
        return sums.rearrange(lambda ring: ring[None])

    def _doubled_grams(self, weights: Shared) -> Shared:
        width = self._store.width
        columns = weights.shape[1]
        sums = Shared(weights.session, blank((columns * width, width)))
        for index, rows in self._chunks(columns):
            weighted = multiply(_taken(weights, np.s_[index, :, None]), _taken(rows, np.s_[:, None]), ELEMENTWISE)
            sums += multiply(weighted.rearrange(lambda ring: ring.reshape(len(ring), -1).T), rows, MATMUL)
        return (sums << 1).rearrange(lambda ring: ring.reshape(1, columns, width, width))

    def _chunks(self, copies: int) -> Iterator[tuple[slice, Shared]]:
        step = max(16, _CHUNK_CELLS // (copies * self._store.width))
        runs = [slice(start, min(self.rows, start + step)) for start in range(0, self.rows, step)]
        for run in SESSION.get().alike(runs, lambda run: run.stop - run.start):
            yield run, self._store.read(run).number.ring


def _taken(values: Shared, index: slice | tuple[slice | None, ...]) -> Shared:
    return values.rearrange(lambda ring: ring[index])


def _layout(whole_bits: int, fractional_bits: int, limb_bits: int) -> _Limbs:
    """Count the limbs that a factor needs, and the fractional bits for which those have room."""
    count = ceil_div(whole_bits + fractional_bits, limb_bits)
    return _Limbs(count, limb_bits, min(_MOST_FRACTIONAL_BITS, count * limb_bits - whole_bits))


def _with_precision(number: Fixed, precision: int) -> Fixed:
    return Fixed(number.ring, number.scale, precision, number.exponent)


def _limbs(words: Shared, limb_bits: int, count: int) -> list[Shared]:
    """Cut words into signed limbs, the lowest first. The last takes all the bits that are left."""
    if count == 1:
        return [words]
    tops = [words, *truncate(*((words, place * limb_bits) for place in range(1, count)))]
    return [lower - (upper << limb_bits) for lower, upper in itertools.pairwise(tops)] + tops[-1:]


def _by_limb(sums: Shared, axis: int, count: int, scale: int, limb_bits: int) -> list[Fixed]:
    """Part the sums of each limb along an axis, and give each part the scale at which it adds to the whole."""
    parts = np.split(sums.share, count, axis)
    return [
        Fixed(Shared(sums.session, part), scale - place * limb_bits, MAX_PRECISION) for place, part in enumerate(parts)
    ]
