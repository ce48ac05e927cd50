"""Sums of products over the rows of a tall secret matrix, with no truncation for any row.

The matrix's columns must have sums of squares of at most `size`, a power of two. That bounds every sum, and leaves the
other factor a fixed number of bits. A factor that needs more is cut into limbs, which are summed separately.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator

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

    def times(self, matrices: SecretTensor, in_full: bool = False) -> SecretTensor:
        """Multiply each block by its matrix.

        The matrices are rounded to the bits that the rows leave of MAX_PRECISION, unless they are wanted `in_full`.
        """
        high_bits = MAX_PRECISION - self.precision
        if not in_full:
            ring = self._times(matrices.number.at(high_bits).ring)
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
        whole_bits, fractional_bits = bits
        value_limb = _WORD_BITS - self._size_bits - self.precision - 1
        weight_limb = value_limb - self.precision
        value_layout = _layout(min(LIMIT_BITS, whole_bits + 2), 24, value_limb)
        weight_layout = _layout(whole_bits, fractional_bits, weight_limb)
        rounded_values, rounded_weights = fixed.settle(
            [_with_precision(values.number, value_layout[1]), _with_precision(weights.number, weight_layout[1])]
        )
        value_limbs = _limbs(rounded_values.ring, value_limb, value_layout[0])
        weight_limbs = _limbs(rounded_weights.ring, weight_limb, weight_layout[0])
        open_masked(*value_limbs, *weight_limbs)

        sums = self._transposed_times(shared.concatenate(value_limbs, 1))
        grams = self._doubled_grams(shared.concatenate(weight_limbs, 1))
        sum_scale = self.precision + value_layout[1] + self._size_bits
        gram_scale = 2 * self.precision + weight_layout[1] + self._size_bits + 1
        parts = fixed.settle(
            _by_limb(sums, 2, len(value_limbs), sum_scale, value_limb)
            + _by_limb(grams, 1, len(weight_limbs), gram_scale, weight_limb)
        )
        first, second = parts[: len(value_limbs)], parts[len(value_limbs) :]
        return SecretTensor(sum(first[1:], first[0])), SecretTensor(sum(second[1:], second[0]))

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


def _layout(whole_bits: int, fractional_bits: int, limb_bits: int) -> tuple[int, int]:
    """Count the limbs that a factor needs, and the fractional bits for which those have room."""
    count = ceil_div(whole_bits + fractional_bits, limb_bits)
    return count, min(_MOST_FRACTIONAL_BITS, count * limb_bits - whole_bits)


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
