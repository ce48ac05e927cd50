"""Harrell's concordance: of the pairs in which one row's event comes while the other is at risk, those ranked rightly.

Each row is several items. Its event is two, with its score moved down and up by the width of a tie. It is also an item
of weight 1 where it leaves and, as in `glm.risk_sets`, perhaps one of weight -1 where it enters. Twice the concordant
pairs are then the weight of the items that come later in time than an event's item, and earlier by score.

Those are counted as merge sort counts inversions, but from the top: for each bit of the places in time, within the
blocks of items that agree in the higher bits. The places are all the numbers up to the count, so the blocks are public.
"""

import numpy as np

from mpc_service.contract.job.design import Survival
from parties.learning.evaluation.ranks import score_keys
from parties.learning.table.pooled import Outputs
from parties.learning.table.survival import SurvivalTimes, stacked_keys
from parties.tensor import Order, SecretTensor, linear, running_sums

_LARGEST = 128  # Of a log hazard.


def concordance(survival: Survival, weight: SecretTensor, score: SecretTensor, label: SecretTensor) -> Outputs:
    """Count the events, the comparable pairs, and twice the concordant pairs, among which a tie counts half."""
    times = SurvivalTimes(survival, label)
    events = times.events[:, 0]
    is_row = weight[:, 0].at(0)
    zeros = is_row * 0
    key, bits = score_keys(score[:, 0], _LARGEST)

    # Within one time come first the exits by an event, then the events' own items, and then all others.
    time_keys = [times.exit_keys] * 3
    turns = [zeros + 1, zeros + 1, events * -2 + 2]
    score_places = [key - 1, key + 2, key]
    is_event = [events, events, zeros]
    weights = [zeros, zeros, is_row]
    if times.has_entries:
        time_keys.append(times.entry_keys)
        turns.append(zeros + 2)
        score_places.append(key)
        is_event.append(zeros)
        weights.append(is_row.neg())
    items = SecretTensor.cat([SecretTensor.cat(column).unsqueeze(1) for column in (is_event, weights)], 1)

    by_time = Order(*stacked_keys(time_keys), (SecretTensor.cat(turns), 2))
    in_time = by_time.sorted(items)
    doubled_pairs = (in_time[:, 0] * running_sums(in_time[:, 1], from_end=True)).sum()
    places = by_time.unsorted(SecretTensor(np.arange(len(items))[:, None], precision=0))
    # The sort is stable, so an event's item comes before the other items of its score.
    by_score = Order((SecretTensor.cat(score_places), bits)).sorted(SecretTensor.cat([items, places], 1))
    return {"events": events.sum(), "pairs": doubled_pairs * 0.5, "concordant": _inversions(by_score)}


def _inversions(items: SecretTensor) -> SecretTensor:
    """Sum, over the events' items, the weights of the earlier items that have a later place.

    The columns are the flag of an event, the weight and the place.
    """
    count = len(items)
    layout = np.arange(count)  # The places in an order that has the same blocks as the secret one.
    inversions = SecretTensor(0, precision=0)
    for bit in reversed(range((count - 1).bit_length())):
        is_late = items[:, 2:].ge(1 << bit).at(0).masked()
        late = items[:, :2] * is_late
        is_first = np.diff(layout >> (bit + 1), prepend=-1) != 0
        firsts = np.maximum.accumulate(np.where(is_first, np.arange(count), 0))
        before = linear(late[:, 1], lambda ring: ring.cumsum() - ring)
        inversions = inversions + ((items[:, 0] - late[:, 0]) * (before - before[firsts])).sum()
        if bit:
            items = SecretTensor.cat([items[:, :2], items[:, 2:] - is_late * (1 << bit)], 1)
            items = Order((is_late[:, 0], 1)).sorted(items)
            layout = layout[np.argsort(layout >> bit & 1, kind="stable")]
    return inversions
