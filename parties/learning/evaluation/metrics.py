"""The sums over the scored rows that their metrics follow from. No row's prediction leaves the shares."""

import math
from decimal import Decimal

import numpy as np

from mpc_service.contract.job.design import Design
from mpc_service.contract.models.scaling import padded_size
from mpc_service.contract.plan.outputs import (
    CALIBRATION_GRID,
    ROC_GRID,
    has_calibration_slope,
    scopes_of,
    slope_stops_early,
)
from mpc_service.contract.plan.plan import Plan
from parties.learning.evaluation.calibration import Predictions, least_squares_slopes, logistic_slopes
from parties.learning.evaluation.concordance import concordance
from parties.learning.evaluation.ranks import Ranking
from parties.learning.evaluation.scoring import Scored
from parties.learning.linear_algebra import PRECISION, diagonal
from parties.learning.local.blocks import chunks
from parties.learning.table.pooled import Outputs, by_length, by_rows, with_reference
from parties.tensor import SecretTensor, linear

_SCORE_PRECISION = 20
_TERMS = 20  # Of the sigmoid's series. A mean loss or probability needs fewer digits than a fit does.
_LARGEST_LOGIT = 128  # Logits beyond this are tied.
_LARGEST = 1024  # A residual beyond this many standard deviations of the label could overflow when squared and summed.
_ROC_LOGITS = np.array([float((Decimal(point) / (1 - Decimal(point))).ln()) for point in ROC_GRID])


def evaluate(plan: Plan, scored: Scored) -> dict[str, Outputs]:
    """Compute the metrics' sums for each scope. `disclosure.metrics` decides which of them can be released."""
    size = padded_size(plan.layout.size)
    starts = np.cumsum([0, *plan.layout.own_slots(plan.layout.scored_part)])
    scopes = {"": scored}
    for party in scopes_of(plan)[1:]:
        place = plan.parties.index(party)
        scopes[party] = scored.rows(slice(starts[place], starts[place + 1]))
    by_scope = {scope: _sums(plan.design, own, size) for scope, own in scopes.items()}
    if has_calibration_slope(plan):
        for sums, slope in zip(by_scope.values(), _slopes(plan, list(scopes.values())), strict=True):
            sums |= slope
    return by_scope


def _slopes(plan: Plan, scopes: list[Scored]) -> list[Outputs]:
    """Find the calibration slope of each scope."""
    if plan.design.label:
        return least_squares_slopes([Predictions(*own) for own in scopes])
    logits = [Predictions(own.weight, _logits(own.scores), own.label[:, 1:]) for own in scopes]
    return logistic_slopes(logits, slope_stops_early(plan))


def _logits(scores: SecretTensor) -> SecretTensor:
    """Give the logit of the second of two classes, from a score for that class or for each."""
    return scores[:, 1:] - scores[:, :1] if scores.size(1) == 2 else scores


def _sums(design: Design, scored: Scored, size: int) -> Outputs:
    weight, scores, label = scored
    if design.label:
        return {"rows": weight.sum()} | _errors(weight[:, 0], scores[:, 0], label[:, 0], size)
    scores = scores.at(_SCORE_PRECISION)
    if design.survival:
        return {"rows": weight.sum()} | concordance(design.survival, weight, scores, label)
    label = label.at(0)
    if design.classes == 2:
        sums = _of_two_classes(weight.at(0), _logits(scores), label, size)
    else:
        sums = Outputs()
        for run in by_length(chunks(len(scores), 8 * design.classes)):
            part = _of_classes(with_reference(scores[run], design.classes), label[run].masked(), size)
            sums = {name: sums[name] + value for name, value in part.items()} if sums else part
    return sums | {"rows": weight.sum(), "correct": diagonal(sums["confusion"]).sum()}


def _of_classes(scores: SecretTensor, label: SecretTensor, size: int) -> Outputs:
    """Sum a block's log loss and confusion matrix.

    A tie for the highest score goes to the first class, as it does in the exported model.
    """
    losses = (scores.log_softmax(1) * label).sum(1).neg().at(PRECISION)
    distinct = scores.at(30) - np.arange(label.size(1)) * 2.0**-30
    return {
        "loss": (losses * (1 / size)).at(PRECISION).sum(),
        "confusion": label.t() @ distinct.ge(distinct.amax(1)).at(0),
    }


def _of_two_classes(weight: SecretTensor, logits: SecretTensor, label: SecretTensor, size: int) -> Outputs:
    """Sum the losses and the confusion matrix, and take the ranks, ROC curve and calibration from one sort."""

    def of_rows(logit: SecretTensor, weight: SecretTensor, positive: SecretTensor) -> list[SecretTensor]:
        probability, _, softplus = logit.logistic(_TERMS)
        weighted = probability * weight
        errors = weighted - positive
        losses = [softplus * weight - logit * positive, errors.mul(errors, bound=2)]
        return [weighted, SecretTensor.cat(losses, 1), logit.gt(0).at(0)]

    probabilities, losses, is_called = by_rows(of_rows, [logits, weight, label[:, 1:]], cost=4)
    mean_losses = (losses * (1 / size)).at(PRECISION).sum(0)
    called = label.t() @ is_called
    by_class = label.sum(0)
    ranking = Ranking(logits[:, 0], [label[:, 0], label[:, 1], probabilities[:, 0]], _LARGEST_LOGIT, _ROC_LOGITS)
    negatives, positives, probability_sums = ranking.sums_from_thresholds()

    def by_bin(overall: SecretTensor, from_thresholds: SecretTensor) -> SecretTensor:
        edges = from_thresholds[np.flatnonzero(np.isin(ROC_GRID, CALIBRATION_GRID))]
        return linear(SecretTensor.cat([overall.reshape(1), edges]), lambda ring: -np.diff(ring, append=0))

    return {
        "loss": mean_losses[0],
        "brier": mean_losses[1],
        "confusion": SecretTensor.cat([by_class.unsqueeze(1) - called, called], 1),
        "positives": by_class[1],
        "rank_sum": ranking.rank_sum(),
        "roc": SecretTensor.cat([negatives.unsqueeze(0), positives.unsqueeze(0)]),
        "binned": by_bin(by_class.sum(), negatives + positives),
        "chances": by_bin(probabilities.sum(), probability_sums).at(_SCORE_PRECISION),
    }


def _errors(weight: SecretTensor, predicted: SecretTensor, label: SecretTensor, size: int) -> Outputs:
    """Give the residual sum of squares over `size`, and the total sum of squares over 4 `size`."""
    shrink = 1 / math.sqrt(size)
    weight = weight.at(0)
    label = label.at(PRECISION)
    residual = (predicted.at(PRECISION) - label) * weight
    mean = (label * (shrink * shrink)).at(PRECISION).sum() / (weight.sum() * (shrink * shrink)).at(PRECISION)
    clamped = residual.clamp(-_LARGEST, _LARGEST)
    centred = (label - mean) * weight * 0.5  # A stored scaling allows twice as much.
    return {
        "squared_error": (clamped * shrink).at(PRECISION).square().sum(),
        "squared_deviation": (centred * shrink).at(PRECISION).square().sum(),
        "wild": residual.abs().gt(_LARGEST).sum().gt(0),
    }
