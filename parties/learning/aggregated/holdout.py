"""The noisy sums over the holdout of a federated model. `contract.results.metrics` reads them.

The AUC is the gap between the classes' mean ranks. Ranks come from a noisy histogram of the scores, which the owners
learn, so that each can sum its own rows' ranks.
"""

import numpy as np

from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.mechanisms import MINOR_WEIGHT, SUM_PRECISION
from mpc_service.contract.tasks.opening import outputs_of
from parties.engine.aggregation import SecureSum
from parties.engine.ring import Ring, encode
from parties.learning.inputs import Floats, OwnRows
from parties.learning.local.private_metrics import IS_RIGHT, shape_of
from parties.learning.local.progress import Progress
from parties.learning.local.sums import Measure, own_sums
from parties.privacy.aggregated_mechanism import AggregatedMechanism

_RANK_PRECISION = 16


def noisy_metrics(plan: Plan, own: OwnRows | None, measure: Measure, sums: SecureSum, progress: Progress) -> Ring:
    """Give this node's share of the noisy sums of `measure`, which are those of `private_metrics.metric_terms`.

    If an earlier attempt may have released any of them, they are all zero, and the result has no metrics.
    """
    if may_be_released(plan, progress):
        return np.zeros(outputs_of(plan)["metrics"].shape, np.int64)
    progress.report("evaluating", 0, 1)
    words = own_sums(plan, own, "holdout", measure, shape_of(plan.design), SUM_PRECISION)
    spend(plan, sums, progress)
    if plan.design.classes == 2:
        histogram = AggregatedMechanism(plan, "scores", sums).opened(words.sum(0), SUM_PRECISION)
        words = _of_two_classes(words, _ranks(histogram))
    return sums.shared(AggregatedMechanism(plan, "metrics", sums).noised(words.reshape(-1), SUM_PRECISION))


def may_be_released(plan: Plan, progress: Progress) -> bool:
    """Tell whether an earlier attempt has spent the metrics, so that no sum for them may be released again."""
    return progress.spent >= plan.model.steps + 2


def spend(plan: Plan, sums: SecureSum, progress: Progress) -> None:
    """Record the metrics as spent, once the slowest owner has its sums. An interruption until then costs nothing."""
    sums.wait_for_all()
    progress.spend(plan.model.steps + 2)


def _ranks(histogram: Floats) -> Floats:
    """Give each bin's mid-rank, from -1 to 1. These operations are exactly rounded, so every owner gets the same."""
    at_or_below = np.cumsum(histogram)
    return np.asarray((2 * at_or_below - histogram) / max(at_or_below[-1], 1) - 1).clip(-1, 1)


def _of_two_classes(histograms: Ring, ranks: Floats) -> Ring:
    """Reduce each class's histogram to the right and the wrong predictions, each class's rows, and its sum of ranks.

    Each sum is rounded once, which moves it by less than a unit. The release's sensitivity leaves room for that.
    """
    right = (histograms * IS_RIGHT).sum()
    counts = np.array([right, histograms.sum() - right, *histograms.sum(1)])
    ranked = (histograms @ encode(ranks, _RANK_PRECISION)) >> _RANK_PRECISION
    return np.concatenate([encode(counts * MINOR_WEIGHT, 0), ranked])
