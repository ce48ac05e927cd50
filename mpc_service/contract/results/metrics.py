"""Works out a model's metrics from the sums that a job opened over its scored rows."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from mpc_service.contract.models.cards import Opened
from mpc_service.contract.models.scaling import padded_size
from mpc_service.contract.plan.outputs import CALIBRATION_GRID, ROC_GRID, has_calibration_slope
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.disclosure_limits import HIDDEN
from mpc_service.contract.privacy.mechanisms import ERROR_CAP, MINOR_WEIGHT, SCORE_EDGES, noise_standard_deviation
from mpc_service.contract.results.result import CalibrationBin, Metrics, RocPoint

NORMAL_QUANTILE = 1.959964  # At 97.5%.
MIN_SIGNAL_TO_NOISE = 5  # A noisy count is of use once it is this many standard deviations of its noise.


def exact_metrics(plan: Plan, opened: Opened, scope: str) -> Metrics | None:
    """Work out the metrics of a job without privacy for one scope. Return None if it has no rows or they are hidden."""
    sums = {name.removeprefix(f"{scope}/"): value for name, value in opened.items() if name.startswith(f"{scope}/")}
    rows = int(sums.get("rows", 0))
    if not rows:
        return None
    metrics = Metrics(rows=rows)
    padding = padded_size(plan.layout.size) / rows  # This turns a mean over the padded size into one over the rows.
    if plan.design.survival:
        if sums["events"] != HIDDEN:
            metrics.events = int(sums["events"])
            metrics.concordance = float(sums["concordant"] / sums["pairs"] / 2) if sums["pairs"] else None
    elif label := plan.design.label:
        if not sums["wild"]:
            residual = max(0.0, float(sums["squared_error"]))
            total = 4 * float(sums["squared_deviation"])
            metrics.rmse = math.sqrt(residual * padding) * label.unit / float(opened["label_gain"])
            metrics.r2 = 1 - residual / total if total * padding > 1e-9 else None
    else:
        _add_classification(metrics, sums, plan.model.card.class_labels, padding)
    if sums.get("has_slope"):
        metrics.calibration_slope = float(sums["slope"])
    return metrics


def missing_metrics(plan: Plan, metrics: Metrics) -> Iterator[str]:
    """Say why an exact metric does not exist. One that a disclosure limit hides has that limit's warning."""
    if metrics.positives in (0, metrics.rows):
        yield "There is no AUC, because all scored rows are of one class. Score or hold out more rows."
    if plan.design.label and metrics.r2 is None:
        yield "There is no R2, because all scored rows have the same label. Score or hold out more rows."
    if metrics.events is not None and metrics.concordance is None:
        yield "There is no concordance, because no scored row outlives another's event. Score or hold out more rows."


def missing_slopes(plan: Plan, by_scope: dict[str, Metrics | None]) -> Iterator[str]:
    """Say which scopes lack their calibration slope, unless a disclosure limit hides it. "" is that of all rows."""
    if not has_calibration_slope(plan):
        return
    lacking = [
        scope or "all the scored rows"
        for scope, metrics in by_scope.items()
        if metrics and metrics.calibration_slope is None and (plan.design.label or metrics.positives is not None)
    ]
    if lacking:
        separation = "they separate the classes, there is one class only, " if plan.design.classes else ""
        yield (
            f"There is no calibration slope for {', '.join(lacking)}. Either the predictions are all the same, "
            f"{separation}or one is an extreme outlier."
        )


def _add_classification(metrics: Metrics, sums: Opened, names: list[str], padding: float) -> None:
    """Add each metric whose sums are shown. A plan of format 1 opened only those of the accuracy and the AUC."""
    if sums["correct"] != HIDDEN:
        metrics.accuracy = float(sums["correct"]) / metrics.rows
    if "loss" in sums:
        metrics.log_loss = max(0.0, float(sums["loss"])) * padding
    if np.all(sums.get("confusion", HIDDEN) != HIDDEN):
        lines = (dict(zip(names, line, strict=True)) for line in sums["confusion"].astype(int).tolist())
        metrics.confusion = dict(zip(names, lines, strict=True))
    if sums.get("positives", HIDDEN) == HIDDEN:
        return
    positives = int(sums["positives"])
    negatives = metrics.rows - positives
    metrics.positives = positives
    if "brier" in sums:
        metrics.brier = max(0.0, float(sums["brier"])) * padding
    if positives and negatives:
        # This is the Mann-Whitney statistic, from twice the sum of the positives' ranks, counted from 0.
        auc = (float(sums["rank_sum"]) - positives * (positives - 1)) / (2 * positives * negatives)
        _set_auc(metrics, auc, positives, negatives)
    if "roc" in sums:
        _add_curves(metrics, sums, negatives, positives)


def _add_curves(metrics: Metrics, sums: Opened, negatives: int, positives: int) -> None:
    """Add the ROC curve and the calibration table.

    `roc` counts each class's rows at or above each threshold. Calibration bins part only at thresholds that are shown.
    """
    reached = {
        threshold: counts for threshold, counts in zip(ROC_GRID, sums["roc"].T, strict=True) if counts[0] != HIDDEN
    }
    if positives and negatives:
        metrics.roc = [
            RocPoint(threshold=threshold, false_positive_rate=wrong / negatives, true_positive_rate=right / positives)
            for threshold, (wrong, right) in reached.items()
        ]
    reached |= {0: np.array([negatives, positives]), 1: np.zeros(2)}

    probability_sums = dict(zip([0, *CALIBRATION_GRID], sums["chances"], strict=True))
    metrics.calibration = []
    for start, stop in itertools.pairwise(edge for edge in [0, *CALIBRATION_GRID, 1] if edge in reached):
        counts = reached[start] - reached[stop]
        rows = int(counts.sum())
        metrics.calibration.append(
            CalibrationBin(
                chances=(start, stop),
                rows=rows,
                predicted=probability_sums[start] / rows if rows and probability_sums[start] >= 0 else None,
                observed=counts[1] / rows if rows else None,
            )
        )


def noisy_metrics(plan: Plan, opened: Opened) -> Metrics | None:
    """Estimate the metrics of a private job from its noisy sums. Return None if the noise drowns them."""
    noise = noise_standard_deviation(plan, "metrics")
    if label := plan.design.label:
        return _noisy_regression(opened["metrics"], noise, label.unit, float(opened["label_gain"]))
    return _noisy_classification(plan, opened["metrics"], noise)


def noisy_notes(plan: Plan, opened: Opened, metrics: Metrics) -> Iterator[str]:
    """Say why a private job lacks its AUC or R2, and for about how many rows it capped the errors."""
    remedy = "Score or hold out more rows, or use a larger epsilon."
    if plan.design.classes == 2 and metrics.auc is None:
        yield f"There is no AUC, because one class has too few scored rows beside the noise. {remedy}"
    label = plan.design.label
    if not label:
        return
    if metrics.r2 is None:
        yield f"There is no R2, because the label varies too little among the scored rows beside the noise. {remedy}"
    if plan.format < 5:
        return
    cap = ERROR_CAP * label.unit / float(opened["label_gain"])
    capped_rows = min(max(0, round(opened["metrics"][4] / MINOR_WEIGHT)), metrics.rows)
    margin = math.ceil(NORMAL_QUANTILE * noise_standard_deviation(plan, "metrics") / MINOR_WEIGHT)
    yield (
        f"Under privacy, RMSE and R2 cap each error, and each label's distance from the mean, at {cap:.4g}. That "
        f"affected about {capped_rows:,} of the {metrics.rows:,} scored rows, give or take {margin:,}. If it affected "
        "any, the true RMSE can be far higher. For a label with a heavy tail, offer its logarithm as a column."
    )


def _noisy_regression(sums: np.ndarray, noise: float, unit: float, inverse_scale: float) -> Metrics | None:
    """Estimate the RMSE and R2. The count and the label's sum are weighted by MINOR_WEIGHT."""
    count, label_sum, label_squares, squared_errors = sums[:4]
    if count < MIN_SIGNAL_TO_NOISE * noise:
        return None
    rows = count / MINOR_WEIGHT
    mean_squared_error = max(squared_errors / rows, noise / rows)
    variance = label_squares / rows - (label_sum / count) ** 2
    rmse = math.sqrt(mean_squared_error) * ERROR_CAP * unit / inverse_scale
    r2 = 1 - mean_squared_error / variance if variance * rows > MIN_SIGNAL_TO_NOISE * noise else None
    return Metrics(rows=round(rows), rmse=rmse, r2=r2)


def _noisy_classification(plan: Plan, sums: np.ndarray, noise: float) -> Metrics | None:
    """Estimate the accuracy and, for two classes, the AUC.

    The sums count the right and the wrong predictions. For two classes, each one's count and sum of ranks follow.
    """
    count = sums[:2].sum()
    if count < MIN_SIGNAL_TO_NOISE * noise * math.sqrt(2):
        return None
    metrics = Metrics(rows=round(count / MINOR_WEIGHT), accuracy=float(np.clip(sums[0] / count, 0, 1)))
    if plan.design.classes == 2 and sums[2:4].min() > MIN_SIGNAL_TO_NOISE * noise:
        counts = sums[2:4] / MINOR_WEIGHT
        mean_ranks = sums[4:] / counts  # From -1 to 1.
        lead = float(mean_ranks[1] - mean_ranks[0]) / 2
        auc = min(max(0.5 + lead, 0), 1)
        # The AUC has noise from these sums, and from the histogram of scores that the ranks were read from.
        from_sums = (noise / 2) ** 2 * float(((1 + (mean_ranks / MINOR_WEIGHT) ** 2) / counts**2).sum())
        from_ranks = (lead * noise_standard_deviation(plan, "scores") / counts.sum()) ** 2 * len(SCORE_EDGES)
        metrics.positives = round(counts[1])
        _set_auc(metrics, auc, counts[1], counts[0], from_sums + from_ranks)
    return metrics


def _set_auc(metrics: Metrics, auc: float, positives: float, negatives: float, noise_variance: float = 0) -> None:
    """Set the AUC and its 95% interval, which allows for the sampling of the rows and for any noise."""
    excess = (positives - 1) * (auc / (2 - auc) - auc**2) + (negatives - 1) * (2 / (1 + auc) - 1) * auc**2
    margin = NORMAL_QUANTILE * math.sqrt(max(0.0, auc * (1 - auc) + excess) / (positives * negatives) + noise_variance)
    metrics.auc = auc
    metrics.auc_interval = (max(0.0, auc - margin), min(1.0, auc + margin))
