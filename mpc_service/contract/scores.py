"""From the opened sums over the holdout to its metrics."""

import math

import numpy as np

from mpc_service.contract.mechanisms import ERROR_CAP, MINOR_WEIGHT, SCORE_EDGES, deviation_of
from mpc_service.contract.outputs import Opened, padded_size
from mpc_service.contract.plan import Plan
from mpc_service.contract.result import Metrics

_Z = 1.959964
_CLEAR = 5  # A noisy count is of use once it is this many deviations of its noise.


def exact_metrics(plan: Plan, opened: Opened, rows: int) -> Metrics:
    metrics = Metrics(rows=rows)
    if label := plan.design.label:
        if not opened["wild"]:
            error, deviation = max(0.0, float(opened["squared_error"])), float(opened["squared_deviation"])
            mean_square = error * padded_size(plan.slots("holdout")) / rows
            metrics.rmse = math.sqrt(mean_square) * label.unit / float(opened["gains"][-1])
            metrics.r2 = 1 - error / deviation if deviation > 1e-9 else None
        return metrics
    metrics.accuracy = float(opened["correct"]) / rows
    if "positives" in opened:
        metrics.positives = positives = int(opened["positives"])
        if pairs := positives * (rows - positives):
            auc = (float(opened["rank_sum"]) - positives * (positives - 1)) / (2 * pairs)
            _set_auc(metrics, auc, positives, rows - positives)
    return metrics


def noisy_metrics(plan: Plan, opened: Opened) -> Metrics | None:
    """Nothing, if the noise drowns the holdout."""
    sums, noise = opened["metrics"], deviation_of(plan, "metrics")
    if label := plan.design.label:
        if sums[0] < _CLEAR * noise:
            return None
        rows = sums[0] / MINOR_WEIGHT
        error, deviation = sums[3] / rows, sums[2] / rows - (sums[1] / sums[0]) ** 2
        rmse = math.sqrt(max(error, noise / rows)) * ERROR_CAP * label.unit / float(opened["gains"][-1])
        is_clear = deviation * rows > _CLEAR * noise
        return Metrics(rows=round(rows), rmse=rmse, r2=1 - max(error, noise / rows) / deviation if is_clear else None)
    if (verdicts := sums[:2].sum()) < _CLEAR * noise * math.sqrt(2):
        return None
    metrics = Metrics(rows=round(verdicts / MINOR_WEIGHT), accuracy=float(np.clip(sums[0] / verdicts, 0, 1)))
    if plan.design.classes == 2 and sums[2:4].min() > _CLEAR * noise:
        counts = sums[2:4] / MINOR_WEIGHT
        ranks = sums[4:] / counts  # Each class's mean, from -1 to 1.
        lead = float(ranks[1] - ranks[0]) / 2
        in_sums = (noise / 2) ** 2 * float(((1 + (ranks / MINOR_WEIGHT) ** 2) / counts**2).sum())
        in_ranks = (lead * deviation_of(plan, "scores") / counts.sum()) ** 2 * len(SCORE_EDGES)
        metrics.positives = round(counts[1])
        _set_auc(metrics, min(max(0.5 + lead, 0), 1), counts[1], counts[0], in_sums + in_ranks)
    return metrics


def _set_auc(metrics: Metrics, auc: float, positives: float, negatives: float, noise_variance: float = 0) -> None:
    excess = (positives - 1) * (auc / (2 - auc) - auc**2) + (negatives - 1) * (2 / (1 + auc) - 1) * auc**2
    margin = _Z * math.sqrt(max(0.0, auc * (1 - auc) + excess) / (positives * negatives) + noise_variance)
    metrics.auc, metrics.auc_interval = auc, (max(0.0, auc - margin), min(1.0, auc + margin))
