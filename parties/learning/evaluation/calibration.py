"""The calibration slope: the coefficient of the prediction in a regression of the label on it, with an intercept.

For two classes that is a logistic regression on the logit, by Newton's method with step shortening. Nobody has the
predictions in the clear, and there are only two coefficients, so `learning.glm` is of no use here. All scopes are
fitted side by side, and share one stopping bit for each pass.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpc_service.contract.models.scaling import padded_size
from mpc_service.contract.plan.outputs import SLOPE_PASSES, SLOPE_PRECISION
from parties.learning.linear_algebra import PRECISION
from parties.learning.local.blocks import chunks
from parties.learning.table.pooled import Outputs, by_length, total
from parties.tensor import RowStore, SecretTensor, alike, each_positive, kept_where, publish_bit

_ROW_PRECISION = 20
_TERMS = 20  # Of the sigmoid's series.
_LARGEST = 1024  # The squares of predictions beyond this could overflow.
_CONSTANT_BITS = -28  # Predictions whose mean square about their mean is below 2 to this are all the same.
_LARGEST_START = 2  # Of the first standardised slope. A steeper one could leave no row any curvature.
_LARGEST_MOVE = 2.0**-3  # A fit has converged once its step can move no row's linear predictor further.
_VALUE_SLACK = 2.0**-16  # A smaller fall of the log-likelihood over the size may be only rounding.
# With less information than this the classes are separated. The second is over the size, and can still be inverted.
_LEAST_INFORMATION = 2.0**-10
_LEAST_MEAN_INFORMATION = 2.0**-20


class Predictions(NamedTuple):
    """The rows of one scope, as three columns. Padding has the weight 0, and any prediction."""

    weight: SecretTensor
    predicted: SecretTensor  # A logit, or the standardised label.
    label: SecretTensor  # 1 for the positive class, or the standardised label.


class _Standardised:
    """The predictions of each scope, centred, and scaled so that their squares add up to the scope's padded size.

    Attributes:
        sizes: The padded sizes, by which all sums are divided.
        rows: The number of rows of each scope, over its size.
        means: The mean prediction of each.
        deviations: What its predictions were divided by.
        inverse_deviations: The reciprocals, which are 0 where all predictions are the same.
        wild: How many of its predictions are too large to be squared.
        stores: Its rows: the weight, the standardised prediction, and the square of that.
        label_sums: The sums of the label and of its product with the standardised prediction, over the size.
    """

    def __init__(self, scopes: Sequence[Predictions]) -> None:
        self.sizes = np.array([padded_size(max(1, len(scope.weight))) for scope in scopes])
        weights = [scope.weight.at(0).masked() for scope in scopes]
        values = [scope.predicted.at(_ROW_PRECISION) * weight for scope, weight in zip(scopes, weights, strict=True)]
        self.wild = _each_sum([SecretTensor.cat([own, own.neg()]).gt(_LARGEST).at(0) for own in values])
        self.rows = (_each_sum(weights).at(PRECISION) * (1 / self.sizes)).at(PRECISION)
        shrunk = [(own * (1 / int(size))).at(PRECISION) for own, size in zip(values, self.sizes, strict=True)]
        self.means = (_each_sum(shrunk) * self.rows.reciprocal(is_signed=False)).at(_ROW_PRECISION)

        centred = [own - weights[place] * self.means[place] for place, own in enumerate(values)]
        roots = [(own * (1 / math.sqrt(size))).at(PRECISION) for own, size in zip(centred, self.sizes, strict=True)]
        squares = _each_sum([own.square() for own in roots])
        self.inverse_deviations = squares.inv_sqrt(_CONSTANT_BITS)
        self.deviations = squares * self.inverse_deviations

        self.stores = []
        label_sums = []
        for place, scope in enumerate(scopes):
            standard = (centred[place] * self.inverse_deviations[place]).at(_ROW_PRECISION)
            store = RowStore(len(standard), 3, _ROW_PRECISION)
            store.append(SecretTensor.cat([weights[place], standard, standard.square().at(_ROW_PRECISION)], 1))
            self.stores.append(store)
            label = (scope.label.at(PRECISION) * (1 / int(self.sizes[place]))).at(PRECISION)
            label_sums.append(label.t() @ store.read(slice(0, store.rows))[:, :2])
        self.label_sums = SecretTensor.cat(label_sums).at(PRECISION)

    def slopes(self, standardised: SecretTensor, is_fitted: SecretTensor) -> list[Outputs]:
        """Give each scope's slope in the units of its predictions, and whether it has one. If not, the slope is 0."""
        has_slope = (is_fitted.at(0) - self.wild).gt(0).at(0)
        slopes = (standardised * self.inverse_deviations).at(SLOPE_PRECISION)
        kept = kept_where(has_slope, [slopes[place] for place in range(len(slopes))])
        return [{"slope": slope, "has_slope": has_slope[place]} for place, slope in enumerate(kept)]


def least_squares_slopes(scopes: Sequence[Predictions]) -> list[Outputs]:
    """Regress a numeric label on its prediction, in each scope."""
    predictions = _Standardised(scopes)
    return predictions.slopes(predictions.label_sums[:, 1], predictions.inverse_deviations.gt(0))


def logistic_slopes(scopes: Sequence[Predictions], stops_early: bool) -> list[Outputs]:
    """Regress a label of two classes on its logit, in each scope. There is no slope where the classes are separated.

    Coefficients have a line for each scope, with the intercept and the slope. The first step is from all zeros to
    perfect calibration, which is near the optimum for a good model.
    """
    predictions = _Standardised(scopes)
    sizes = predictions.sizes
    least_information = np.maximum(_LEAST_INFORMATION / sizes, _LEAST_MEAN_INFORMATION)
    accepted = SecretTensor(np.zeros((len(scopes), 2)), precision=PRECISION).at(PRECISION)
    best_value = (predictions.rows * -math.log(2)).at(PRECISION)
    step = _side_by_side(predictions.means, predictions.deviations.clamp(0, _LARGEST_START)).at(PRECISION)

    for _ in alike(range(SLOPE_PASSES), lambda _: 0):
        point = accepted + step
        value, gradient, hessian = _expansion(predictions, point)
        newton_step, information = _newton_step(gradient, hessian)
        # No standardised prediction is above the root of the size.
        reach = newton_step[:, 1] * np.sqrt(sizes)
        moves = _side_by_side(reach + newton_step[:, 0], reach - newton_step[:, 0])
        is_accepted, has_information, is_far = (
            flags.at(0)
            for flags in each_positive(
                [
                    value - best_value + _VALUE_SLACK,
                    _side_by_side(hessian[:, 0], information) - least_information[:, None],
                    SecretTensor.cat([moves, moves.neg()], 1) - _LARGEST_MOVE,
                ]
            )
        )
        can_move = is_accepted * has_information[:, 0] * has_information[:, 1]
        is_converged = (can_move - is_far.sum(1)).gt(0).at(0)

        shortened = (step * 0.25).at(PRECISION)
        accepted = accepted + step * is_accepted.unsqueeze(1)
        step = shortened * (is_accepted.neg() + 1).unsqueeze(1) + newton_step * can_move.unsqueeze(1)
        best_value = best_value + (value - best_value) * is_accepted
        finished_scopes = (is_converged + is_accepted - can_move).sum()
        if stops_early and publish_bit("stop", finished_scopes.gt(len(scopes) - 1).number):
            break
    return predictions.slopes((accepted + step)[:, 1], is_converged)


def _expansion(predictions: _Standardised, point: SecretTensor) -> tuple[SecretTensor, SecretTensor, SecretTensor]:
    """Give each scope's log-likelihood, its gradient and the three entries of minus its Hessian, over the size."""
    coefficients = point.at(_ROW_PRECISION).masked()

    def of_block(block: SecretTensor, place: int) -> SecretTensor:
        logits = block[:, :2] @ coefficients[place].unsqueeze(1)
        terms = SecretTensor.cat(logits.logistic(_TERMS), 1).at(_ROW_PRECISION)
        return (terms.t() @ block * (1 / int(predictions.sizes[place]))).at(PRECISION)

    by_scope = []
    for place, store in enumerate(predictions.stores):
        blocks = (store.read(run) for run in by_length(chunks(store.rows, 8)))
        by_scope.append(total(of_block(block, place) for block in blocks).unsqueeze(0))
    sums = SecretTensor.cat(by_scope)
    value = (point * predictions.label_sums).sum(1).at(PRECISION) - sums[:, 2, 0]
    return value, predictions.label_sums - sums[:, 0, :2], sums[:, 1]


def _newton_step(gradient: SecretTensor, hessian: SecretTensor) -> tuple[SecretTensor, SecretTensor]:
    """Solve for the step by elimination, which also gives the information on the slope."""
    alone = _side_by_side(gradient[:, 0], hessian[:, 1]) * hessian[:, :1].reciprocal(is_signed=False)
    left = _side_by_side(gradient[:, 1], hessian[:, 2]) - alone * hessian[:, 1:2]
    information = left[:, 1]
    slope = left[:, 0] * information.reciprocal(is_signed=False)
    return _side_by_side(alone[:, 0] - alone[:, 1] * slope, slope).at(PRECISION), information


def _side_by_side(first: SecretTensor, second: SecretTensor) -> SecretTensor:
    return SecretTensor.cat([first.unsqueeze(1), second.unsqueeze(1)], 1)


def _each_sum(columns: Sequence[SecretTensor]) -> SecretTensor:
    return SecretTensor.cat([column.sum().reshape(1) for column in columns])
