"""What each scored row adds to the sums behind a private job's metrics, in the clear or on shares."""

import numpy as np

from mpc_service.contract.job.design import Design
from mpc_service.contract.privacy.mechanisms import ERROR_CAP, MINOR_WEIGHT, SCORE_EDGES, SUM_PRECISION
from parties.learning.local.either import Either, Terms, at, binned, cat, reaches

_MINIMUM_LEAD = 2.0**-16  # The smallest margin by which one score can beat another.
_IS_POSITIVE = np.arange(1 + len(SCORE_EDGES)) > SCORE_EDGES.index(0)
IS_RIGHT = np.stack([~_IS_POSITIVE, _IS_POSITIVE])  # For two classes: whether a score in each bin predicts each one.


def shape_of(design: Design) -> tuple[int, int]:
    """Give the shape of the sums of `metric_terms`, which depends on the kind of label."""
    if not design.classes:
        return 1, 5
    if design.classes == 2:
        return 2, 1 + len(SCORE_EDGES)
    return 1, 2


def metric_terms(design: Design, weight: Either, scores: Either, label: Either) -> Terms:
    """Work out what each row adds to the sums behind the metrics, in the clear or on shares.

    A number adds its count, its value and square, and its squared error, all clamped, and whether that changed either.
    With two classes a row adds to its class's histogram of scores. With more, it counts as right or wrong.
    """
    weight = at(weight, 0)
    if not design.classes:
        unclamped = at(cat([scores - label, label]), SUM_PRECISION)
        clamped = unclamped.clamp(-ERROR_CAP, ERROR_CAP) * (1 / ERROR_CAP)
        error = clamped[:, :1]
        value = clamped[:, 1:]
        reached = reaches(unclamped.reshape(-1, 1), [-ERROR_CAP, ERROR_CAP])
        is_within = (reached[:, :1] - reached[:, 1:]).reshape(-1, 2)
        is_capped = (is_within[:, :1] * is_within[:, 1:]).neg() + 1
        terms = [weight * MINOR_WEIGHT, value * MINOR_WEIGHT, value * value, error * error, is_capped * MINOR_WEIGHT]
        return Terms(weight, cat(terms))
    label = at(label, 0)
    if design.classes == 2:
        logit = scores[:, 1:] - scores[:, :1] if scores.shape[1] > 1 else scores
        return Terms(label, binned(logit, SCORE_EDGES, weight))
    ahead = reaches((scores - (scores * label).sum(1, keepdim=True)).reshape(-1, 1), [_MINIMUM_LEAD])
    wrong = reaches(ahead.reshape(len(scores), -1).sum(1, keepdim=True), [1])
    return Terms(weight, cat([weight - wrong, wrong]) * MINOR_WEIGHT)
