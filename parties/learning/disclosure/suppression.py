"""Secondary suppression: which further cells of a table to hide, so that its totals do not give a small one back."""

import numpy as np

from parties.learning.disclosure.guard import Guard, is_any, is_negative
from parties.tensor import SecretTensor, linear

Voids = SecretTensor | int  # A flag for each line or column that no offered row is in, or 0 for none.


def suppressed(
    is_small: SecretTensor, lines: int, cells: int, void_lines: Voids = 0, void_columns: Voids = 0
) -> SecretTensor:
    """Flag the cells to hide. `is_small` has the table's `lines` and `cells` first, and then any remainders.

    A remainder is a set that is not shown but follows from a total, such as the rows without a value. The hidden cells
    form a rectangle: every line and every column with a small cell, and the last line and the last column without one.
    Each hidden line and column then has a large hidden cell, or is hidden whole. Choosing by position rather than by
    size makes tables with a common margin hide the same cells. A void line or column is known to be empty, so hiding it
    would protect nothing, and it is passed over.
    """
    small_lines = is_any(is_small, 1)
    small_columns = is_any(is_small, 0)
    hidden_lines = _with_last_large(small_lines[:lines], void_lines) * is_any(small_lines)
    return hidden_lines.unsqueeze(1) * _with_last_large(small_columns[:cells], void_columns).unsqueeze(0)


def kept_thresholds(guard: Guard, reached: SecretTensor, is_allowed: SecretTensor) -> SecretTensor:
    """Flag the thresholds of cumulative counts that can be shown, so that no two differ by a small count.

    `reached` has a line of falling counts for each class, and its first column, the total, is always shown. Going
    through the others, each that `is_allowed` is kept if it differs enough from the last that was kept.
    """
    points = reached.size(1)
    differences = reached.unsqueeze(2) - reached[:, None, 1:]
    can_follow = ((is_any(guard.is_small(differences), 0).neg() + 1) * is_allowed).masked()
    last_kept = SecretTensor(np.eye(points)[0], precision=0)
    kept = []
    for point in range(1, points):
        moving = last_kept * can_follow[:, point - 1]
        kept.append(moving.sum(0, keepdim=True))
        last_kept = last_kept - moving + kept[-1] * np.eye(points)[point]
    return SecretTensor.cat(kept)


def _with_last_large(is_small: SecretTensor, is_void: Voids) -> SecretTensor:
    """Flag the small lines or columns, and the last of the others that is not void."""
    is_large = is_small.neg() + 1 - is_void
    later_large = linear(is_large, lambda ring: ring[::-1].cumsum()[::-1] - ring)
    return is_small + is_negative(later_large - is_large)
