"""Per-example gradient clipping for DP-SGD: sums gradients so that one unit's have a norm of at most `clip`, exactly.

See Abadi, Chu, Goodfellow, McMahan, Mironov, Talwar and Zhang, "Deep Learning with Differential Privacy" (CCS 2016).

A row's gradient in a dense layer is the outer product of the gradient at the layer's output and of its input with a 1
for the bias. Its squared norm is therefore the sum over layers of (|input|^2 + 1) |output gradient|^2, and no row's
gradient is ever formed. See Goodfellow, "Efficient Per-Example Gradient Computations" (arXiv:1510.01799, 2015).
A convolution's gradient is a sum of such products over positions, so it is formed, which only federated training does.

Sums come flat, with each layer's weights and then its biases, at GRADIENT_SCALE. This module clips in the clear, and
`privacy.shared_clipping` on shares.
"""

from collections.abc import Sequence

import numpy as np

from mpc_service.contract.models.layers import CLIPPED_PRECISION
from mpc_service.contract.models.scaling import INPUT_PRECISION
from parties.engine.ring import Array, Ring

OUTPUT_GRADIENT_PRECISION = 16  # The fractional bits of the gradient at a layer's output.
OUTPUT_GRADIENT_CAP = 2.0  # The bound on each element of that gradient in a hidden layer.
RESIDUAL_CAP = 8.0  # The bound on the gradient at a numeric output.
MAX_UNITS_PER_SUM = 8192  # In one call in the clear, so that its sums stay below 2^53 and are exact.
GRADIENT_SCALE = INPUT_PRECISION + CLIPPED_PRECISION


class _DenseGradients:
    """The per-example gradients of a dense layer, which are kept as their two factors."""

    def __init__(self, inputs: Array, output_gradients: Array) -> None:
        self._inputs = inputs
        self._output_gradients = output_gradients

    def squared_norms(self) -> Array:
        return np.asarray((_row_squares(self._inputs) + 1) * _row_squares(self._output_gradients))

    def clipped_sums(self, factors: Array) -> list[Array]:
        clipped = np.trunc(self._output_gradients * factors)
        return [(clipped.T @ self._inputs).reshape(-1), clipped.sum(0)]


class _ConvolutionGradients:
    """The per-example gradients of a convolution, formed from windows and output gradients by row and position."""

    def __init__(self, windows: Array, output_gradients: Array) -> None:
        of_weights = (output_gradients.swapaxes(1, 2) @ windows).reshape(len(output_gradients), -1)
        of_biases = output_gradients.sum(1)
        self._gradients = np.concatenate([of_weights, of_biases], axis=1)

    def squared_norms(self) -> Array:
        return _row_squares(self._gradients)

    def clipped_sums(self, factors: Array) -> list[Array]:
        clipped = np.trunc(self._gradients * (factors * 2.0**INPUT_PRECISION))
        return [clipped.sum(0) * 2.0**-INPUT_PRECISION]


def _per_example_gradients(inputs: Array, output_gradients: Array) -> _DenseGradients | _ConvolutionGradients:
    """Choose the rule for a layer. Only a convolution's gradients have an axis of positions."""
    if output_gradients.ndim > 2:
        return _ConvolutionGradients(inputs, output_gradients)
    return _DenseGradients(inputs, output_gradients)


def clear_sum(inputs: Sequence[Array], slopes: Sequence[Array], units: Ring, clip: float) -> Ring:
    """Clip and sum an owner's own gradients in the clear, from each layer's inputs and the gradients at its outputs.

    Those gradients are the `slopes`, a name that released programs may use.

    `units` has each row's privacy unit. The norms of a unit's rows add up to at most `clip`, and rounding towards zero
    can only shorten them.

    Cost: rounds=0
    """
    layers = [_per_example_gradients(*layer) for layer in zip(inputs, slopes, strict=True)]
    squares = sum(layer.squared_norms() for layer in layers)
    norms = np.bincount(units, np.sqrt(squares))[units] * (1 + 1e-9)  # The margin covers floating-point error.
    factors = (clip / np.maximum(norms, clip) * 2.0**CLIPPED_PRECISION)[:, None]
    parts = [part for layer in layers for part in layer.clipped_sums(factors)]
    return np.asarray(np.concatenate(parts) * 2.0**INPUT_PRECISION, np.int64)


def clipped_words(gradient: Array, clip: float) -> Ring:
    """Clip one privacy unit's whole gradient in double precision, and round it towards zero, which only shortens it.

    One that is not finite counts as zero.

    Cost: rounds=0
    """
    gradient = np.asarray(gradient, np.float64)
    with np.errstate(over="ignore"):
        norm = np.sqrt(np.square(gradient).sum()) * (1 + 1e-9)  # The margin covers floating-point error.
    if not np.isfinite(norm):
        return np.zeros(len(gradient), np.int64)
    return np.asarray(gradient * (clip / max(norm, clip) * 2.0**GRADIENT_SCALE)).astype(np.int64)


def _row_squares(rows: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", rows, rows))
