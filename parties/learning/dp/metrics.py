"""The noisy sums over the holdout that its metrics follow from. `contract.results.metrics` reads them.

The AUC is the gap between the classes' mean ranks. Ranks come from a noisy histogram of the scores, which stays secret.
"""

import numpy as np

from mpc_service.contract.job.design import Design
from mpc_service.contract.models.scaling import padded_size
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.mechanisms import ERROR_CAP, MINOR_WEIGHT, SCORE_EDGES, SUM_PRECISION
from parties.learning.evaluation.scoring import Scored
from parties.learning.local.blocks import chunks
from parties.learning.local.either import Either, Terms, at, binned, cat, reaches
from parties.learning.table.pooled import Outputs, by_length, with_reference
from parties.learning.table.sums import added
from parties.privacy.mechanism import Mechanism
from parties.tensor import SecretTensor, known_to_parties, linear

_MINIMUM_LEAD = 2.0**-16  # The smallest margin by which one score can beat another.
_RANK_PRECISION = 12
_FIRST_POSITIVE = 1 + SCORE_EDGES.index(0)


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


def evaluate_privately(plan: Plan, scored: Scored) -> Outputs:
    """Give the noisy sums for a stored model's metrics. A row's terms are bounded whatever its scores are."""
    shape = shape_of(plan.design)

    def terms_of(index: slice) -> Terms:
        weight, scores, label = scored.rows(index)
        scores = _bounded_scores(plan.design, scores)
        if plan.design.label:
            label = label.wrapped_into_range(16)
        return metric_terms(plan.design, weight, scores, label)

    runs = by_length(chunks(len(scored.weight), max(shape[1], plan.model.shape.scores)))
    zeros = known_to_parties(np.zeros(shape), SUM_PRECISION)
    return {"metrics": noisy_sums(plan, added(map(terms_of, runs), zeros, SUM_PRECISION))}


def _bounded_scores(design: Design, scores: SecretTensor) -> SecretTensor:
    """Wrap the scores into the range in which comparisons are right, since they may have overflowed."""
    if design.classes > 2:
        scores = with_reference(scores, design.classes)
    return scores.wrapped_into_range(16)


def noisy_sums(plan: Plan, sums: SecretTensor) -> SecretTensor:
    """Add the noise to the sums of `metric_terms`.

    For two classes, the histograms first become the right and the wrong predictions, each class's rows, and each one's
    sum of ranks from -1 to 1.
    """
    if plan.design.classes == 2:
        histogram = Mechanism.of(plan, "scores").noised(sums.sum(0))
        bins = (histogram * (1 / padded_size(plan.layout.size))).at(SUM_PRECISION)
        ranks = linear(bins, lambda ring: 2 * ring.cumsum() - ring) / bins.sum() - 1
        is_right = np.arange(len(bins)) >= _FIRST_POSITIVE
        right = linear(sums, lambda ring: (ring * np.stack([~is_right, is_right])).sum().reshape(1))
        counts = SecretTensor.cat([right, sums.sum() - right, sums.sum(1)]) * MINOR_WEIGHT
        ranked = sums.matmul(ranks.wrapped_into_range(_RANK_PRECISION).clamp(-1, 1).unsqueeze(1))
        sums = SecretTensor.cat([counts, ranked[:, 0]])
    return Mechanism.of(plan, "metrics").noised(sums.reshape(-1))
