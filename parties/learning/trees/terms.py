"""What each row adds to a histogram, in 32-bit words, and the way back from sums of those to sums in full.

Rows are summed in blocks that are short enough for no sum to pass 2^30. The blocks' sums are then widened to 64 bits.
"""

import math

import numpy as np

from parties.engine import ring32
from parties.engine.arithmetic import multiply, open_masked, truncate
from parties.engine.bilinear import ELEMENTWISE
from parties.engine.shared import Shared, concatenate
from parties.engine.widening import widened
from parties.tensor import SecretTensor

PRECISION = 20  # Of the sums of gradients and of Hessians.
BLOCK_ROWS = 16_000
_LIMB_BITS = 15
_ROOM = 2**30 / 1.01  # For a block's sum. Rounding can take a term a little past its bound.


class Terms:
    """The words that stand for a row's gradient, Hessian and count. The count is the last.

    A plain classifier's gradient is at most 1, and its Hessian at most a quarter. Each takes one word, with at least 16
    and 18 fractional bits, and is rounded without bias. A residual, or a derivative times a class's weight, has no such
    bound. It keeps all its bits in two limbs, and the sum of the upper one is bounded by the number of rows.
    """

    def __init__(self, rows: int, has_hessian: bool, is_bounded: bool) -> None:
        """Without a Hessian of its own, each row has one of 1."""
        self._is_bounded = is_bounded
        gradient_bits = math.floor(math.log2(_ROOM / min(rows, BLOCK_ROWS)))
        self._bits = min(PRECISION, gradient_bits), min(PRECISION, gradient_bits + 2)
        limb = 1 << _LIMB_BITS
        # By word, what it adds to the gradient, to the Hessian and to the count.
        if is_bounded:
            units = [(1 << (PRECISION - self._bits[0]), 0, 0), (0, 1 << (PRECISION - self._bits[1]), 0), (0, 0, 1)]
        elif has_hessian:
            units = [(limb, 0, 0), (0, limb, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)]
        else:
            units = [(limb, 0, 0), (1, 0, 0), (0, 1 << PRECISION, 1)]
        self._units = np.array(units)

    def words(self, derivatives: list[SecretTensor], weight: Shared) -> Shared:
        """Give the words of the gradients and any Hessians along a new first axis, with their opening.

        `weight` is in 32-bit words, and broadcasts to a derivative. Where it is 0, so are all the words.
        """
        if self._is_bounded:
            pairs = zip(derivatives, self._bits, strict=True)
            parts = [ring32.narrowed([values.unsqueeze(0).number], bits)[0] for values, bits in pairs]
        else:
            whole = SecretTensor.cat([values.unsqueeze(0) for values in derivatives]).at(PRECISION).number.ring
            (upper,) = truncate((whole, _LIMB_BITS))
            limbs = upper, whole - (upper << _LIMB_BITS)
            parts = [limb.linear(lambda share: share.astype(np.int32)) for limb in limbs]
        weighted = multiply(concatenate(parts, 0), weight, ELEMENTWISE)
        open_masked(weighted)
        return concatenate(
            [weighted, weight.rearrange(lambda ring: np.broadcast_to(ring, (1, *weighted.shape[1:])))], 0
        )

    def sums(self, by_block: Shared) -> Shared:
        """Turn the words' sums, by block, node, word and column, into the three sums by kind, node and column."""
        (wide,) = widened(by_block)
        return wide.rearrange(lambda ring: np.tensordot(self._units, ring.sum(0), (0, 1)))
