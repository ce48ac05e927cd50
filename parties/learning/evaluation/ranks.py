"""The AUC and the ROC curve, from one sort of the rows by their scores.

Scores are rounded at random to a grid, so equal ones can land on neighbouring points. Two scores are therefore tied if
their points are the same or neighbours. That ties all within 2^-14 of each other, and none beyond 2^-13.
"""

import math
from collections.abc import Sequence

import numpy as np

from parties.tensor import Order, Runs, SecretTensor, gaps_reach, padded, running_sums

_GRID_BITS = 14


def score_keys(scores: SecretTensor, bound: int) -> tuple[SecretTensor, int]:
    """Round scores to whole points of the grid, from 1 on, and give their bits. `bound` is a power of two."""
    margin = 4 * 2.0**-_GRID_BITS
    keys = (scores.clamp(margin - bound, bound - margin) + bound).words(_GRID_BITS)
    return keys, int(math.log2(bound)) + 1 + _GRID_BITS


class Ranking:
    """Rows in the secret order of their scores, with public thresholds sorted in among them.

    Args:
        scores: A vector. Those beyond `bound` in magnitude are tied.
        columns: The vectors that are to be summed. The first two flag the negative and the positive rows.
        bound: A power of two.
        thresholds: The scores at which sums are wanted.
    """

    def __init__(
        self, scores: SecretTensor, columns: Sequence[SecretTensor], bound: int, thresholds: np.ndarray
    ) -> None:
        keys, self._bits = score_keys(scores, bound)
        self._thresholds = len(thresholds)
        # The sort is stable, so a threshold comes before the rows that equal it.
        keys = SecretTensor.cat([SecretTensor(np.ceil((thresholds + bound) * 2**_GRID_BITS), precision=0), keys])
        self._order = Order((keys, self._bits))
        self._keys = self._order.sorted(keys)
        self._columns = [self._order.sorted(padded(column, [(len(thresholds), 0)])) for column in columns]

    def sums_from_thresholds(self) -> list[SecretTensor]:
        """Sum each column over the rows whose score is at least each threshold."""
        from_end = (running_sums(column, from_end=True) for column in self._columns)
        return [self._order.unsorted(sums)[: self._thresholds] for sums in from_end]

    def rank_sum(self) -> SecretTensor:
        """Compute twice the sum of the positive rows' ranks, counted from 0, where ties share theirs."""
        gaps = gaps_reach(self._keys, self._bits, [1, 2])
        is_end = gaps[0]
        is_apart = gaps[1]
        counts = SecretTensor.cat([column.unsqueeze(1) for column in (*self._columns[:2], is_end - is_apart)], 1)
        by_point = Runs(is_end).totals(counts).masked()
        negatives = by_point[:, 0]
        positives = by_point[:, 1]
        has_neighbour = by_point[:-1, 2]

        # A positive row wins twice over each negative one below it, and once over one that it is tied with.
        wins = positives * (running_sums(negatives) * 2 - negatives)
        between_neighbours = (positives[:-1] * negatives[1:] - positives[1:] * negatives[:-1]) * has_neighbour
        count = positives.sum()
        return wins.sum() + between_neighbours.sum() + count * (count - 1)
