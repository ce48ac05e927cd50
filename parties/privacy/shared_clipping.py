"""Per-example gradient clipping on shares. `privacy.clipping` says how a row's norm is found, and how sums come."""

import math
from collections.abc import Sequence

import numpy as np

from mpc_service.contract.models.layers import CLIPPED_PRECISION, INPUT_SQUARES, clipping_slack
from parties.engine import comparison
from parties.engine.fixed import Fixed
from parties.engine.shared import Shared
from parties.privacy.clipping import OUTPUT_GRADIENT_PRECISION, RESIDUAL_CAP
from parties.tensor import SecretTensor

_SHRINK_BITS = 10  # The squares of inputs are held this much smaller, so that their products fit the ring.

# The clip factors that a row can get on shares, in units of 2^-16: four in each of the three octaves below 1, and then
# one in each of six more. A row that needs a smaller one gets 0.
_FACTORS = [(eighths << 13) >> octave for octave in range(3) for eighths in (8, 7, 6, 5)]
_FACTORS += [(1 << 13) >> octave for octave in range(6)]


def shared_sum(
    inputs: Sequence[SecretTensor], output_gradients: Sequence[SecretTensor], weight: SecretTensor, clip: float
) -> SecretTensor:
    """Clip and sum secret gradients of dense layers, for units of one row. Rows whose `weight` is 0 add nothing.

    Choosing the clip factor from a table, which avoids a square root and a division, is our own variant.
    The inputs have INPUT_PRECISION and their openings, and the gradients OUTPUT_GRADIENT_PRECISION. For n rows, and
    a network with that many `layers`, and that many `outputs` and `weights` in all of them:

    Cost: rounds=10, opened=(108.25+32*layers+20*outputs)*n, dealt=(503.5+40*layers+20*outputs)*n+8*weights
    """
    widths = [gradients.size(1) for gradients in output_gradients]
    columns = [slice(end - width, end) for width, end in zip(widths, np.cumsum(widths), strict=True)]
    slack = clipping_slack(sum(widths))

    joined = SecretTensor.cat(output_gradients, 1).masked()
    squares = _squared_norms(inputs, [joined[:, layer] for layer in columns])
    factors = _clip_factors(squares, weight, clip - slack)
    clipped = joined.mul(factors.unsqueeze(1), bound=RESIDUAL_CAP).at(CLIPPED_PRECISION).masked()

    parts = []
    for layer_inputs, layer in zip(inputs, columns, strict=True):
        of_weights = clipped[:, layer].t().matmul(layer_inputs, bound=2.0**30)
        of_biases = clipped[:, layer].sum(0)
        parts += [of_weights.reshape(-1), of_biases.reshape(-1)]
    return SecretTensor.cat(parts)


def _squared_norms(inputs: Sequence[SecretTensor], output_gradients: Sequence[SecretTensor]) -> SecretTensor:
    """Bound each row's squared gradient norm, over 2^_SHRINK_BITS, from above: a unit is added for each truncation."""
    layers = len(inputs)
    shrink = 2.0**-_SHRINK_BITS
    squares = [values.rowwise_dot(values, INPUT_SQUARES) * shrink for values in inputs]
    squares += [gradients.rowwise_dot(gradients, 2**15) for gradients in output_gradients]
    rounded = SecretTensor.cat([square.unsqueeze(1) for square in squares], 1).at(OUTPUT_GRADIENT_PRECISION)
    for_biases = np.repeat([shrink, 0], layers)
    upper: SecretTensor = (rounded + (for_biases + 2.0**-OUTPUT_GRADIENT_PRECISION)).masked()
    return upper[:, :layers].rowwise_dot(upper[:, layers:], bound=2.0**29)


def _clip_factors(squares: SecretTensor, weight: SecretTensor, clip: float) -> SecretTensor:
    """Choose the largest of _FACTORS that brings each norm within `clip`. All of it is done in whole numbers."""
    number = squares.number
    squared_clip = math.floor(clip * 2**16) ** 2 << (number.scale - _SHRINK_BITS)
    thresholds = np.array([squared_clip // factor**2 for factor in _FACTORS])
    # A row of weight 0 has 2^60 added, which is above every threshold.
    is_absent = Shared.public(number.ring.session, np.array(1 << weight.number.scale)) - weight.number.ring
    fits = comparison.below(number.ring + (is_absent << (60 - weight.number.scale)), thresholds, 64)
    steps = -np.diff(_FACTORS, append=0)
    return SecretTensor(Fixed(fits.value().linear(lambda share: steps @ share), 16, 16))
