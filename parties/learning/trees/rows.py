"""The training rows of boosted trees: their bins, and which node of the growing tree each is in."""

import math
import operator

import numpy as np

from parties.engine import comparison
from parties.engine.arithmetic import multiply, open_masked
from parties.engine.bilinear import MATMUL, Bilinear
from parties.engine.bits import BitColumns
from parties.engine.logistic import sigmoid_and_derivative
from parties.engine.matmul import matmul
from parties.engine.ring import blank
from parties.engine.shared import Opening, Shared, concatenate
from parties.engine.widening import widened
from parties.learning.local.blocks import chunks
from parties.learning.table.pooled import Rows, by_length
from parties.learning.trees.bins import Bins
from parties.learning.trees.terms import BLOCK_ROWS, PRECISION, Terms
from parties.tensor import SecretTensor, from_words

LEAF_PRECISION = 19  # No leaf is above the root of the number of rows, so its word is below 2^30.
_MINIMUM_HESSIAN = 2.0**-14  # Of a row.
_BINNED_CELLS = 6_000_000  # At a time. The allocator reuses memory only for arrays below 32 MB.
# With the bins as the left factor, only their opening is read, and they need no shares.
_BY_BINS = Bilinear(lambda bins, terms: matmul(terms, bins), lambda bins, terms: (terms[0], bins[1]))


class TrainingRows:
    """A run of the table's rows.

    Each node of the current level has the words of every row, which are zeros unless the row is in it. A level's
    histograms are then one matrix product of those with the rows' flags for each column of the bins.
    """

    def __init__(self, rows: Rows, terms: Terms, is_classifier: bool, class_weights: SecretTensor | None) -> None:
        self._is_classifier = is_classifier
        self._terms = terms
        self._label = from_words(rows.label.number.ring.rearrange(lambda ring: ring.T.copy()), PRECISION)
        self._class_weight = None if class_weights is None else (class_weights.unsqueeze(0) @ self._label).masked()
        self._weight = rows.weight.t().at(0).number.ring.linear(lambda share: share.astype(np.int32))
        open_masked(self._weight)
        count = len(rows.weight)
        self._blocks = chunks(count, 1, math.ceil(count / math.ceil(count / BLOCK_ROWS)))

    def find_bins(self, bins: Bins, inputs: SecretTensor) -> None:
        """Work out and keep which columns of the bins each row has reached. This comes before all else."""
        session = self._weight.session
        shape = (len(inputs), len(bins.features))
        opening = Opening.zeros(session, shape, np.int32)
        for part in by_length(chunks(len(inputs), 1, max(128, _BINNED_CELLS // shape[1]))):
            bins.find_reached(inputs[part], opening.rearrange(operator.itemgetter(part)))
        self._reached = Shared(session, blank(shape, np.int32), opening)
        self._columns = BitColumns(self._reached)

    def differentiate(self, scores: SecretTensor) -> None:
        """Work out the loss's derivatives in each of these rows' scores, which have a line for each score."""
        if not self._is_classifier:
            derivatives = [scores - self._label]
        elif len(scores) == 1:
            probabilities, hessians = map(SecretTensor, sigmoid_and_derivative(scores.number))
            derivatives = [_less(probabilities, self._label[1:]), _less(hessians, SecretTensor(-_MINIMUM_HESSIAN))]
        else:
            probabilities = scores.softmax(0).masked()
            derivatives = [probabilities - self._label, probabilities - probabilities.square() + _MINIMUM_HESSIAN]
        if self._class_weight is not None:
            derivatives = [values * self._class_weight for values in derivatives]
        self._words = self._terms.words(derivatives, self._weight)

    def plant(self, score: int) -> tuple[Shared, Shared]:
        """Put all the rows in the root of a new tree for that score. Give its own sums, and its histograms."""
        self._by_node = self._words.rearrange(lambda ring: ring[None, :, score])
        starts = [block.start for block in self._blocks]
        sums = self._by_node.linear(lambda share: np.add.reduceat(share, starts, axis=2, dtype=np.int32))
        return sums.linear(lambda share: np.moveaxis(share, 2, 0)[..., None]), self._histograms(self._by_node)

    def route(self, selectors: Shared) -> None:
        """Find whether each row goes right at its node. A node's selector flags the columns that send rows right."""
        self._goes_right = self._columns.read(selectors, self._members, np.int32)

    def descend(self, selectors: Shared) -> Shared:
        """Move the rows to the next level, whose left children come first. Give the histograms of the right ones."""
        self.route(selectors)
        right = comparison.select(self._goes_right, self._by_node)
        open_masked(right)
        self._by_node = concatenate([self._by_node - right, right], 0)
        return self._histograms(right)

    def leaf_values(self, leaves: Shared) -> SecretTensor:
        """Give each row the value of the leaf that it was last routed to. The leaves are in 32-bit words."""
        left_and_rise = leaves.linear(lambda share: np.diff(share.reshape(2, -1), axis=0, prepend=np.int32(0)))
        by_row = multiply(left_and_rise, self._members, MATMUL)
        rise = comparison.select(self._goes_right, by_row.linear(lambda share: share[1]))
        (values,) = widened(by_row.linear(lambda share: share[0]) + rise)
        return from_words(values.rearrange(lambda ring: ring << (PRECISION - LEAF_PRECISION)), PRECISION)

    @property
    def _members(self) -> Shared:
        """By node, a 1 for each row in it."""
        return self._by_node.rearrange(lambda ring: ring[:, -1])

    def _histograms(self, by_node: Shared) -> Shared:
        """Sum the words by block, node, word and column of the bins."""
        words = by_node.rearrange(lambda ring: ring.reshape(-1, ring.shape[2]))
        sums = []
        for block in self._blocks:
            bins = self._reached.rearrange(operator.itemgetter(block))
            sums.append(multiply(bins, words.rearrange(operator.itemgetter(np.s_[:, block])), _BY_BINS))
        return concatenate(sums, 0).linear(lambda share: share.reshape(len(sums), *by_node.shape[:2], -1))


def _less(fine: SecretTensor, other: SecretTensor) -> SecretTensor:
    """Subtract at the first one's scale. An ordinary subtraction would truncate so fine a number first."""
    aligned = other.number.ring << (fine.number.scale - other.number.scale)
    return SecretTensor(fine.number.with_ring(fine.number.ring - aligned))
