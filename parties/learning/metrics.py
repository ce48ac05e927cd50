"""The sums over the holdout that its metrics follow from. No row's prediction leaves the shares."""

import math
from collections.abc import Callable

import numpy as np

from mpc_service.contract.outputs import padded_size
from parties.learning.linear_algebra import PRECISION
from parties.learning.table import Outputs, Table, chunks, total
from parties.tensor import SecretTensor

_SCORE_PRECISION = 20
_TIE = 2.0**-15  # Scores within twice this are tied. Rounding sets equal rows' scores apart by less.
_LARGEST = 1024  # A residual beyond this many deviations of the label could overflow when squared and summed.


def evaluate(table: Table, predict: Callable[[SecretTensor], SecretTensor], widest: int) -> Outputs:
    """`widest` is the most values that `predict` holds for one row."""
    blocks = (table.read(index) for index in chunks(table.store.rows, widest))
    # Adding 0 copies a column out of its chunk, so that the chunks need not stay in memory.
    parts = [(rows.weight[:, 0] + 0, predict(rows.inputs), rows.label + 0) for rows in blocks]
    weight, scores, label = (SecretTensor.cat(list(column)) for column in zip(*parts, strict=True))
    if not table.design.classes:
        return _errors(weight, scores[:, 0], label[:, 0])
    weight, scores, label = weight.at(0), scores.at(_SCORE_PRECISION), label.at(0)
    if scores.size(1) < table.design.classes:
        scores = SecretTensor.cat([scores[:, :1] * 0, scores], 1)
    runs = chunks(len(scores), 8 * table.design.classes)
    outputs = {"correct": total(_correct(weight[run], scores[run], label[run]) for run in runs)}
    if table.design.classes == 2:
        outputs |= {"positives": label[:, 1].sum(), "rank_sum": _rank_sum(weight, scores[:, 1], label[:, 1])}
    return outputs


def _correct(weight: SecretTensor, scores: SecretTensor, label: SecretTensor) -> SecretTensor:
    """A tie for the highest score goes to the first class, as it does in the exported model."""
    own = (scores * label).sum(1, keepdim=True)
    earlier = label @ np.tri(label.size(1), k=-1)
    beaten = (scores + earlier.at(_SCORE_PRECISION) * 2.0**-_SCORE_PRECISION).gt(own).sum(1)
    return (beaten.lt(0.5) * weight).sum()


def _rank_sum(weight: SecretTensor, score: SecretTensor, positive: SecretTensor) -> SecretTensor:
    """Twice the sum of the positive rows' ranks, from 0, with ties sharing their ranks.

    The rows are sorted twice, with ties broken for the positives and then against them. Padding sorts to the end.
    """
    key = (score.clamp(-_LARGEST, _LARGEST) - 2 * _LARGEST) * weight
    nudge = (positive * 2 - 1).at(_SCORE_PRECISION) * _TIE
    keys = SecretTensor.cat([(key + nudge).unsqueeze(0), (key - nudge).unsqueeze(0)])
    ranked = SecretTensor.cat([keys.unsqueeze(0), positive.expand(keys.shape).unsqueeze(0)]).sort_by_first()
    return (ranked[1].at(0) * np.arange(len(score))).sum()


def _errors(weight: SecretTensor, predicted: SecretTensor, label: SecretTensor) -> Outputs:
    """Sums of squares, over the padded size of the holdout."""
    shrink = 1 / math.sqrt(padded_size(len(label)))
    weight, label = weight.at(0), label.at(PRECISION)
    residual = (predicted.at(PRECISION) - label) * weight
    mean = (label * (shrink * shrink)).at(PRECISION).sum() / (weight.sum() * (shrink * shrink)).at(PRECISION)
    error, deviation = (
        (values * shrink).at(PRECISION).square().sum()
        for values in (residual.clamp(-_LARGEST, _LARGEST), (label - mean) * weight)
    )
    return {"squared_error": error, "squared_deviation": deviation, "wild": residual.abs().gt(_LARGEST).sum().gt(0)}
