"""Harrell's concordance: of the pairs in which one row's event comes while the other lasts, those ranked rightly.

A row's key is twice its step, plus 1 if it was censored. In any order of the rows, one pass counts the pairs in which
the row with the event comes after the other. Four orders give the right pairs and all pairs, within strata.
"""

import numpy as np

from mpc_service.contract.design import SPAN, Survival
from parties.learning import survival
from parties.learning.table import Outputs, by_length, chunks
from parties.tensor import SecretTensor, linear, reaches

_LARGEST = 128  # Of a log hazard.


def concordance(
    layout: Survival, weight: SecretTensor, score: SecretTensor, label: SecretTensor, tie: float
) -> Outputs:
    members = survival.strata(layout, label, weight)
    stratum = (members @ np.arange(members.size(1))[:, None])[:, 0]
    key = (label[:, 0] * (2 * SPAN) - label[:, 1] + weight[:, 0] * 2 - 1).at(0)  # Padding has -1.
    place = score[:, 0].clamp(-_LARGEST, _LARGEST) + stratum * (4 * _LARGEST)
    ordered = _stacked(place, key, stratum).sort_by_first()
    place, key, stratum = ordered[0], ordered[1], ordered[2]
    is_new = linear(place, lambda ring: np.diff(ring, prepend=ring[:1])).gt(tie).at(0)
    rank, nudge = linear(is_new, np.cumsum), (key * 2.0**-12).at(20)
    orders = _stacked(rank - nudge, rank + nudge, stratum - nudge, stratum + nudge)
    keys = _stacked(orders, key.expand(orders.shape)).sort_by_first()[1].at(0)
    times = len(layout.times)
    pairs, earlier = SecretTensor(np.zeros(4), precision=0), SecretTensor(np.zeros((4, 1, times)), precision=0)
    events = SecretTensor(0, precision=0)
    for index in by_length(chunks(len(key), 2 * times)):
        reached = reaches(keys[:, index].reshape(-1), np.arange(2 * times)).reshape(4, -1, times, 2)
        ending, lasting = (
            reached[..., 0] - reached[..., 1],
            linear(reached[..., 1], lambda ring: ring.cumsum(1)) + earlier,
        )
        pairs, earlier = pairs + (ending * lasting).sum(2).sum(1), lasting[:, -1:]
        events = events + ending[0].sum()
    return {"events": events, "pairs": pairs[2] - pairs[3], "concordant": pairs[0] + pairs[1] - pairs[3] * 2}


def _stacked(*rows: SecretTensor) -> SecretTensor:
    return SecretTensor.cat([row.unsqueeze(0) for row in rows])
