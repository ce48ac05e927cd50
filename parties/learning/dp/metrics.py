"""The noisy sums over secret scores that the metrics follow from. `contract.results.metrics` reads them.

The AUC is the gap between the classes' mean ranks. Ranks come from a noisy histogram of the scores, which stays secret.
"""

import numpy as np

from mpc_service.contract.job.design import Design
from mpc_service.contract.models.scaling import padded_size
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.mechanisms import MINOR_WEIGHT, SUM_PRECISION
from parties.learning.evaluation.scoring import Scored
from parties.learning.local.blocks import chunks
from parties.learning.local.either import Terms
from parties.learning.local.private_metrics import IS_RIGHT, metric_terms, shape_of
from parties.learning.table.pooled import Outputs, by_length, with_reference
from parties.learning.table.sums import added
from parties.privacy.mechanism import Mechanism
from parties.tensor import SecretTensor, known_to_parties, linear

_RANK_PRECISION = 12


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
        right = linear(sums, lambda ring: (ring * IS_RIGHT).sum().reshape(1))
        counts = SecretTensor.cat([right, sums.sum() - right, sums.sum(1)]) * MINOR_WEIGHT
        ranked = sums.matmul(ranks.wrapped_into_range(_RANK_PRECISION).clamp(-1, 1).unsqueeze(1))
        sums = SecretTensor.cat([counts, ranked[:, 0]])
    return Mechanism.of(plan, "metrics").noised(sums.reshape(-1))
