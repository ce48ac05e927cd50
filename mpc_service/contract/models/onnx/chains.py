"""Builds a network's layers and weights from the operators of an ONNX graph, one at a time.

An elementwise affine map, such as a batch normalisation, is folded into the layer before it. If that cannot be done, it
stays pending for the layer after it.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from mpc_service.contract import limits
from mpc_service.contract.errors import JobError
from mpc_service.contract.levels import Level
from mpc_service.contract.models.layers import Conv, Dense, Dropout, Layer, Net, Reshape, Shape, Window, shape_after


class Chain:
    """A network that is being imported, with the weights and biases of each layer that has them."""

    def __init__(self, shape: Shape, has_weights: bool) -> None:
        self.shape = shape  # Of a row, as the graph has it.
        self.has_weights = has_weights
        self.weights: list[tuple[np.ndarray, np.ndarray]] = []
        self.gives_probabilities = False
        self.classes: list[Level] = []  # In the order of the scores, if the file names them.
        self.centre = 0.0  # The raw value that a first convolution's zero stands for.
        self._inputs = math.prod(shape)
        self._layers: list[Layer] = []
        self._layer_shape: Shape = (self._inputs,)  # Of a row after the layers so far.
        self._pending: tuple[np.ndarray, np.ndarray] | None = None  # A scale and a shift that no layer has yet.
        self._work = 0

    def net(self) -> Net:
        """Finish the network. A final sigmoid on a single score is dropped, so that the network gives a logit."""
        if self._pending:
            raise _unsupported("ends in a scale or a shift that no layer takes up")
        self._ensure_shape((math.prod(self.shape),))
        ops = [layer.op for layer in self._layers if layer.op != "reshape"]
        if ops[-1:] == ["sigmoid"] and self._layer_shape == (1,):
            self._layers.pop(max(place for place, layer in enumerate(self._layers) if layer.op == "sigmoid"))
            self.gives_probabilities = True
        return Net(inputs=self._inputs, layers=self._layers or [Reshape(shape=self._layer_shape)])

    def reshape(self, shape: Shape) -> None:
        """Record that the graph has reshaped each row. A layer for that is added only once one is needed."""
        self.shape = shape

    def end_in_probabilities(self) -> None:
        """Record a final softmax, which is left out so that the network gives logits."""
        self.gives_probabilities = True

    def name_classes(self, classes: list[Level]) -> None:
        """Record which class each final probability is for. They must come from a dense layer's softmax or sigmoid."""
        ops = [layer.op for layer in self._layers]
        is_softmax = self.gives_probabilities and ops[-1:] == ["dense"] and self.shape == (len(classes),)
        is_sigmoid = not self.gives_probabilities and ops[-2:] == ["dense", "sigmoid"] and len(classes) == 2
        if is_sigmoid and self.shape == (2,):
            self._drop_mirrored_score()
        if not is_softmax and not (is_sigmoid and self.shape == (1,)):
            raise _unsupported("scores each class against the rest, where one softmax is needed")
        self.classes = classes

    def _drop_mirrored_score(self) -> None:
        """Keep only the second of the last two scores if they are -s and s, as in a binary logistic regression."""
        weight, bias = self.weights[-1]
        if np.allclose(weight[0], -weight[1], rtol=1e-9, atol=0) and np.isclose(bias[0], -bias[1], rtol=1e-9):
            self.weights[-1] = (weight[1:], bias[1:])
            self._layers[-2] = Dense(units=1)
            self.shape = (1,)
            self._layer_shape = (1,)

    def add(self, layer: Layer) -> None:
        """Append a layer. A window over one dimension becomes one over an image of height 1."""
        if self.gives_probabilities:
            raise _unsupported("has a layer after its softmax")
        if not isinstance(layer, Dropout):
            if not self.weights and not isinstance(layer, Dense | Conv):
                raise _unsupported("does not begin with a layer that has weights")
            self._flush_pending()
        is_one_dimensional = isinstance(layer, Window) and len(self.shape) == 2
        if is_one_dimensional:
            self._ensure_shape((self.shape[0], 1, self.shape[1]))
        else:
            self._ensure_shape(self.shape or (1,))
        self._layers.append(layer)
        self._layer_shape = shape_after(layer, self._layer_shape)
        if math.prod(self._layer_shape) > limits.LAYER_VALUES:
            raise _unsupported(f"has more than {limits.LAYER_VALUES:,} values for a row in one layer")
        if isinstance(layer, Window | Dense):
            self.shape = self._layer_shape[::2] if is_one_dimensional else self._layer_shape

    def weighted(self, layer: Dense | Conv, weight: np.ndarray) -> None:
        """Append a layer with these weights and zero biases, and fold a pending affine map into it if possible."""
        if weight.shape != (layer.units, self.shape[0], *getattr(layer, "kernel", ())):
            raise _unsupported(f"has weights of shape {list(weight.shape)} for values of shape {list(self.shape)}")
        self._count_work(weight.size)
        bias = np.zeros(layer.units)
        if self._pending:
            scale, shift = self._pending
            if isinstance(layer, Dense):
                bias = weight @ shift
                weight = weight * scale
                self._pending = None
            elif not self.weights and not np.ptp(scale) and not np.ptp(shift):
                # Padding keeps a shift out of a convolution's bias, so a uniform one becomes the inputs' centre.
                self.centre = float(-shift[0] / scale[0])
                weight = weight * scale[0]
                self._pending = None
        self.add(layer)
        self.weights.append((weight, bias))

    def affine(self, scale: ArrayLike, shift: ArrayLike) -> None:
        """Apply `value * scale + shift` to each value, by folding it into the last layer or leaving it pending."""
        if self.gives_probabilities:
            raise _unsupported("has a layer after its softmax")
        if not self.has_weights:
            return
        scales = np.broadcast_to(scale, (1, *self.shape)).reshape(-1)
        shifts = np.broadcast_to(shift, (1, *self.shape)).reshape(-1)
        if self._pending:
            earlier_scales, earlier_shifts = self._pending
            shifts = earlier_shifts * scales + shifts
            scales = earlier_scales * scales
        self._pending = (scales, shifts)

        if not self._layers or not isinstance(self._layers[-1], Dense | Conv):
            return
        if by_channel := self._by_channel(self._layer_shape[0]):
            channel_scales, channel_shifts = by_channel
            weight, bias = self.weights[-1]
            self._count_work(weight.size)
            self.weights[-1] = ((weight.T * channel_scales).T, bias * channel_scales + channel_shifts)
            self._pending = None

    def _flush_pending(self) -> None:
        """Turn an affine map that no neighbouring layer can absorb into a 1x1 convolution of its own."""
        if not self._pending:
            return
        by_channel = self._by_channel(self.shape[0]) if len(self.shape) >= 2 and self.shape[0] <= 512 else []
        if not by_channel:
            raise _unsupported("has a scale or a shift that no layer beside it takes up")
        channel_scales, channel_shifts = by_channel
        self._pending = None
        self.add(Conv(units=self.shape[0], kernel=(1, 1)))
        self.weights.append((np.diag(channel_scales)[..., None, None], channel_shifts))

    def _by_channel(self, channels: int) -> list[np.ndarray]:
        """Return the pending scale and shift of each channel, or an empty list if either varies within a channel."""
        parts = [part.reshape(channels, -1) for part in self._pending or ()]
        return [] if any(np.ptp(part, axis=1).any() for part in parts) else [part[:, 0] for part in parts]

    def _ensure_shape(self, shape: Shape) -> None:
        if shape != self._layer_shape:
            self._layers.append(Reshape(shape=shape))
            self._layer_shape = shape

    def _count_work(self, weights: int) -> None:
        """Bound the work of an import, since a small file can name one large constant many times."""
        self._work += weights
        if self._work > 8 * limits.PARAMETERS or len(self._layers) > limits.LAYERS:
            raise _unsupported(f"has more than {limits.PARAMETERS:,} weights or {limits.LAYERS} layers")


def _unsupported(why: str) -> JobError:
    return JobError(("model.file", f"the network {why}; change that and export it again"))
