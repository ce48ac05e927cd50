"""A network as a chain of layers. Each works on one row at a time, so no network can mix rows."""

import itertools
import math
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from mpc_service.contract import limits
from mpc_service.contract.errors import JobError
from mpc_service.contract.job.design import Design

ACTIVATION_CAP = 16.0  # Private training clamps a hidden layer's input to this, which bounds a row's gradient.
CLIPPED_PRECISION = 20  # The fractional bits of an output's gradient, once it is clipped.
INPUT_SQUARES = 2.0**21  # The most that a row's squared inputs to a dense layer may then add up to.

Shape = tuple[int, ...]
Size = Annotated[int, Field(ge=1, le=limits.LAYER_VALUES)]
Margin = Annotated[int, Field(ge=0, le=64)]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Window(_Part):
    """The geometry of a convolution or a pooling, which slides over arrays of channels, height and width."""

    kernel: tuple[Size, Size]
    stride: tuple[Size, Size] = (1, 1)
    padding: tuple[Margin, Margin] = (0, 0)

    def places(self, shape: Shape) -> Shape:
        """Return the height and width of the output for an input of that shape, or raise a JobError if it has none."""
        sides = zip(shape[1:], self.kernel, self.stride, self.padding, strict=False)
        places = tuple((side + 2 * margin - kernel) // stride + 1 for side, kernel, stride, margin in sides)
        is_overpadded = any(margin >= kernel for margin, kernel in zip(self.padding, self.kernel, strict=True))
        if len(shape) != 3 or min(places) < 1 or is_overpadded:
            message = (
                f"a window of {list(self.kernel)} with padding {list(self.padding)} does not fit values of shape "
                f"{list(shape)}; use fewer or smaller ones, and put an image's channels first"
            )
            raise JobError(("model", message))
        return places


class Dense(_Part):
    """A fully connected layer with biases."""

    op: Literal["dense"] = "dense"
    units: Annotated[int, Field(ge=1, le=4096)]


class Conv(Window):
    """A two-dimensional convolution with biases, and with `units` output channels."""

    op: Literal["conv"] = "conv"
    units: Size


class Pool(Window):
    """Average or maximum pooling within each channel."""

    op: Literal["average", "max"]


class Activation(_Part):
    """An elementwise activation function. `cap` clamps each value to within ACTIVATION_CAP of zero."""

    op: Literal["relu", "tanh", "sigmoid", "cap"]


class Dropout(_Part):
    """A layer that zeroes each value with the probability `rate` during training."""

    op: Literal["dropout"] = "dropout"
    rate: Annotated[float, Field(gt=0, le=0.9)]


class Reshape(_Part):
    """A layer that gives each row's values another shape."""

    op: Literal["reshape"] = "reshape"
    shape: Annotated[tuple[Size, ...], Field(min_length=1, max_length=3)]


Layer = Annotated[Dense | Conv | Pool | Activation | Dropout | Reshape, Field(discriminator="op")]


def shape_after(layer: Layer, shape: Shape) -> Shape:
    """Return the shape of a row after a layer, or raise a JobError if the layer cannot take that shape."""
    if isinstance(layer, Window):
        return (layer.units if isinstance(layer, Conv) else shape[0], *layer.places(shape))
    if isinstance(layer, Dense) and len(shape) == 1:
        return (layer.units,)
    if isinstance(layer, Reshape) and math.prod(layer.shape) == math.prod(shape):
        return layer.shape
    if isinstance(layer, Activation | Dropout):
        return shape
    raise JobError(("model", f"a {layer.op} layer does not fit values of shape {list(shape)}; flatten each row first"))


class Net(_Part):
    """The architecture of a feed-forward network, without its weights. A regression is a net of one dense layer."""

    inputs: Size
    layers: Annotated[list[Layer], Field(min_length=1)]

    @cached_property
    def shapes(self) -> list[Shape]:
        """The shape of one row before each layer, and after the last."""
        shapes: list[Shape] = [(self.inputs,)]
        for layer in self.layers:
            shapes.append(shape_after(layer, shapes[-1]))
        return shapes

    @cached_property
    def weights(self) -> list[Shape]:
        """The shape of the weights of each layer that has some. The first axis is its units, which also have biases."""
        return [
            (layer.units, shape[0], *getattr(layer, "kernel", ()))
            for layer, shape in zip(self.layers, self.shapes, strict=False)
            if isinstance(layer, Dense | Conv)
        ]

    @property
    def parameters(self) -> int:
        """The number of weights and biases."""
        return sum(math.prod(shape) + shape[0] for shape in self.weights)

    @property
    def scores(self) -> int:
        """How many scores the last layer gives for a row."""
        return self.shapes[-1][0]

    @property
    def widths(self) -> list[int]:
        """The inputs, and the units or channels of each layer that has weights."""
        return [self.inputs, *(shape[0] for shape in self.weights)]

    @property
    def row_values(self) -> list[int]:
        """How many values the input and each layer hold for a row, with windows unfolded as in im2col."""
        counts = [self.inputs]
        for layer, (before, after) in zip(self.layers, itertools.pairwise(self.shapes), strict=True):
            count = math.prod(after)
            if isinstance(layer, Window):
                unfolded = before[0] * math.prod(after[1:]) * math.prod(layer.kernel)
                count = max(count, unfolded)
            counts.append(count)
        return counts

    @property
    def convolves(self) -> bool:
        """Whether any layer is a convolution."""
        return any(isinstance(layer, Conv) for layer in self.layers)

    @property
    def is_dense(self) -> bool:
        """Whether it is a plain multilayer perceptron: dense layers, with ReLU or tanh between each two."""
        ops = [layer.op for layer in self.layers if layer.op != "cap"]
        return set(ops[::2]) == {"dense"} == {ops[-1]} and set(ops[1::2]) <= {"relu", "tanh"}

    def for_training(self, is_private: bool) -> "Net":
        """Adapt the network to a way of training.

        A private network has no dropout, and a cap wherever a hidden layer's input could be unbounded. Any other has
        no cap.
        """
        layers: list[Layer] = []
        is_bounded = True
        for layer in self.layers:
            if layer.op == "cap" or (is_private and layer.op == "dropout"):
                continue
            if isinstance(layer, Dense | Conv):
                if is_private and not is_bounded:
                    layers.append(Activation(op="cap"))
                is_bounded = False
            elif layer.op in ("tanh", "sigmoid"):
                is_bounded = True
            layers.append(layer)
        return Net(inputs=self.inputs, layers=layers)

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        if len(self.layers) > limits.LAYERS:
            raise JobError(("model", f"it has {len(self.layers):,} layers and the limit is {limits.LAYERS}; use fewer"))
        if (
            not self.weights
            or not isinstance(self.layers[-1], Dense | Conv | Reshape | Pool)
            or len(self.shapes[-1]) > 1
        ):
            raise JobError(("model", "a network needs a layer with weights, and must end in a flat row of scores"))
        for what, size, limit in [
            ("values for a row in one layer", max(map(math.prod, self.shapes)), limits.LAYER_VALUES),
            ("values for a row in all layers and windows", sum(self.row_values), limits.NETWORK_VALUES),
            ("inputs to one unit", max(math.prod(shape[1:]) for shape in self.weights), limits.FAN_IN),
            ("uses of one value", max(math.prod(shape) // shape[1] for shape in self.weights), limits.FAN_OUT),
        ]:
            if size > limit:
                raise JobError(("model", f"it has {size:,} {what} and the limit is {limit:,}; make it smaller"))
        return self


def largest_input(design: Design) -> float:
    """Return the magnitude to which private training clamps a standardised input."""
    return min(128, 0.99 * math.sqrt(INPUT_SQUARES / design.inputs))


def check_fit(net: Net, design: Design, by_newton: bool = False) -> None:
    """Raise a JobError unless the network takes the design's inputs, and gives the scores that its label needs."""
    if design.classes == 2:
        allowed_scores = [1, 2]
    elif by_newton:  # The first class is the reference, and has no score. Classes in order share one.
        allowed_scores = [1, max(1, design.classes - 1)]
    else:
        allowed_scores = [max(1, design.classes)]
    if net.inputs != design.inputs or net.scores not in allowed_scores:
        message = (
            f"the network takes {net.inputs:,} inputs to {net.scores:,} outputs, and the job's features "
            f"and label give {design.inputs:,} and {allowed_scores[-1]}; make them agree"
        )
        raise JobError(("model", message))


def clipping_slack(units: int) -> float:
    """Bound what rounding on shares can add to the norm of a clipped gradient, for that many units in all layers.

    Truncating an output's gradient can lengthen it, by less than a unit in each place. So rows are clipped to that much
    less than the job's norm.
    """
    return math.sqrt((INPUT_SQUARES + 1) * units) * 2.0**-CLIPPED_PRECISION
