"""The tensor type. Its methods follow torch's, with the ranges and errors of `engine.fixed` and `engine.functions`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch

from parties.engine import approximate, approximate_tanh, fixed, functions, inverse, logistic, ordering, ring32
from parties.engine.arithmetic import open_masked
from parties.engine.bilinear import BATCHED_MATMUL, ELEMENTWISE, MATMUL, ROWWISE, Bilinear
from parties.engine.comparison import Bit
from parties.engine.fixed import LIMIT, LIMIT_BITS, Fixed
from parties.engine.functions import RangeReduction
from parties.engine.inputs import share_known
from parties.engine.ring import Array, Ring, encode
from parties.engine.windows import Windows
from parties.tensor.context import SESSION
from parties.tensor.patches import STOCK_OPERATIONS, crypten

DEFAULT_PRECISION = 20

Operand: TypeAlias = "SecretTensor | torch.Tensor | Array | float"


class UnsupportedOperationError(Exception):
    """An operation of CrypTen's or torch's was asked for that this backend does not have."""

    def __init__(self, name: str) -> None:
        super().__init__(f"The secure backend has no operation {name!r}.")


class SecretTensor(crypten.CrypTensor):
    """A secret-shared tensor of fixed-point numbers, which CrypTen's autograd, modules and optimisers can work on.

    Nothing here reveals a value: results leave only through `node.release`. The costs are stated in `parties.engine`.
    """

    __array_ufunc__ = None  # numpy must leave `array * secret` to this class.
    __hash__ = object.__hash__

    def __init__(
        self, data: Any, requires_grad: bool = False, src: int | None = None, precision: int = DEFAULT_PRECISION
    ) -> None:
        """Make a public constant or, with `src`, share that party's private input. The others pass only its shape."""
        super().__init__(requires_grad)
        if isinstance(data, Fixed):
            self.number = data
        elif src is None:
            self.number = Fixed.public(SESSION.get(), _plain(data), precision)
        else:
            ring = share_known(SESSION.get(), src, encode(_plain(data)[None], precision))
            self.number = Fixed(ring.rearrange(lambda rows: rows[0, ...]), precision, precision)

    def __getattribute__(self, name: str) -> Any:
        if name in _UNTRACKED or (name in _OWN and not _SWITCHES["AUTOGRAD_ENABLED"]):  # CrypTen's look-up is slow.
            return _attribute(self, name)
        if name in _LACKING or name.removesuffix("_") in _LACKING:
            raise UnsupportedOperationError(name)
        return super().__getattribute__(name)

    def __repr__(self) -> str:
        return f"SecretTensor(shape={self.number.shape})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Send another worker the number alone, without any graph of autograd's."""
        return SecretTensor, (self.number,)

    # Shape

    def size(self, dim: int | None = None) -> Any:
        """Return the public shape, or the length of one dimension."""
        return torch.Size(self.number.shape) if dim is None else self.number.shape[dim]

    def dim(self) -> int:
        """Return the number of dimensions."""
        return len(self.number.shape)

    def nelement(self) -> int:
        """Return the number of elements."""
        return math.prod(self.number.shape)

    def __len__(self) -> int:
        return self.number.shape[0]

    @property
    def data(self) -> torch.Tensor:
        """Zeros of this tensor's shape. CrypTen's autograd reads no more than the shape from them."""
        return torch.zeros(self.number.shape)

    @property
    def device(self) -> torch.device:
        """The device that holds the shares, which is always the CPU."""
        return torch.device("cpu")

    def clone(self) -> "SecretTensor":
        """Return a new tensor with the same secret. No share is copied, since a secret never changes."""
        return SecretTensor(self.number)

    def copy_(self, other: "SecretTensor") -> "SecretTensor":
        """Make this tensor hold the other's secret, at the other's precision."""
        self.number = other.number
        return self

    def index(self, key: Any) -> "SecretTensor":
        """Select elements by a public index, as numpy does."""
        return self._rearranged(lambda ring: np.asarray(ring[key]))

    def __getitem__(self, key: Any) -> "SecretTensor":
        return self.index(key)

    def t(self) -> "SecretTensor":
        """Transpose a matrix."""
        return self._rearranged(np.transpose)

    def transpose(self, first: int, second: int) -> "SecretTensor":
        """Swap two dimensions."""
        return self._rearranged(lambda ring: ring.swapaxes(first, second))

    def reshape(self, *shape: Any) -> "SecretTensor":
        """Give the same elements another shape."""
        return self._rearranged(lambda ring: ring.reshape(*shape))

    def squeeze(self, dim: int | None = None) -> "SecretTensor":
        """Remove `dim` if its length is 1 or, without it, every dimension of length 1."""
        return self._rearranged(lambda ring: ring.squeeze(dim) if dim is None or ring.shape[dim] == 1 else ring)

    def unsqueeze(self, dim: int) -> "SecretTensor":
        """Insert a dimension of length 1."""
        return self._rearranged(lambda ring: np.expand_dims(ring, dim))

    def expand(self, shape: Sequence[int]) -> "SecretTensor":
        """Broadcast to this shape, without copying."""
        return self._rearranged(lambda ring: np.broadcast_to(ring, tuple(shape)))

    @staticmethod
    def cat(tensors: Sequence["SecretTensor"], dim: int = 0) -> "SecretTensor":
        """Concatenate tensors along a dimension."""
        return SecretTensor(fixed.concatenate([tensor.number for tensor in tensors], dim))

    # Precision

    def at(self, precision: int) -> "SecretTensor":
        """Rescale to this many fractional bits, at most 40. A result has the highest precision of its operands."""
        return SecretTensor(self.number.at(precision))

    def words(self, precision: int) -> "SecretTensor":
        """Give the whole numbers that stand for the values at this precision. They may pass the limit on magnitudes."""
        return SecretTensor(Fixed(self.number.at(precision).ring, 0, 0))

    def settled(self) -> "SecretTensor":
        """Do any pending truncation, to the tensor's own precision."""
        return SecretTensor(self.number.settled())

    def wrapped_into_range(self, precision: int) -> "SecretTensor":
        """Rescale as `at` does, and turn what has overflowed into some value in range.

        Comparisons and functions are right on that value. Magnitudes below 2^18 keep theirs.
        """
        return SecretTensor(self.number.wrapped_into_range(precision))

    @staticmethod
    def settle(tensors: Sequence["SecretTensor"], approximately: bool = False) -> None:
        """Do together, in place, the pending truncations that adding to these tensors would do one by one.

        The approximate way rounds locally, and has the range of `engine.ring32.settle`.
        """
        settle = ring32.settle if approximately else fixed.settle
        numbers = settle([tensor.number for tensor in tensors])
        for tensor, number in zip(tensors, numbers, strict=True):
            tensor.number = number

    @staticmethod
    def approximate_sum(terms: Sequence["SecretTensor"], precision: int) -> "SecretTensor":
        """Add up terms that are each rounded locally to `precision`. See `engine.ring32.rounded_sum`."""
        return SecretTensor(ring32.rounded_sum([term.number for term in terms], precision))

    def masked(self) -> "SecretTensor":
        """Give the values their masked opening now, which pays before a tensor is repeated and then multiplied."""
        number = self.number.settled()
        open_masked(number.ring)
        return SecretTensor(number)

    # Arithmetic

    def neg(self) -> "SecretTensor":
        """Negate each element."""
        return SecretTensor(-self.number)

    def add(self, other: Operand) -> "SecretTensor":
        """Add a secret or public operand, with broadcasting."""
        return SecretTensor(self.number + _operand(other))

    def sub(self, other: Operand) -> "SecretTensor":
        """Subtract a secret or public operand, with broadcasting."""
        return SecretTensor(self.number - _operand(other))

    def mul(self, other: Operand, bound: float = LIMIT) -> "SecretTensor":
        """Multiply elementwise. A `bound` on the result's magnitude can make a precise product exact and cheaper."""
        return self._times(other, ELEMENTWISE, bound)

    def matmul(self, other: Operand, bound: float = LIMIT) -> "SecretTensor":
        """Multiply by a secret or public matrix, or a stack of them by another. `bound` is as for `mul`."""
        return self._times(other, BATCHED_MATMUL if self.dim() == 3 else MATMUL, bound)

    def dense_layer(
        self,
        weight: "SecretTensor",
        bias: "SecretTensor",
        *,
        gain: "SecretTensor | None" = None,
        after_relu: bool = False,
        before_relu: bool = False,
    ) -> "SecretTensor":
        """Apply a dense layer in a step of SGD. The weight's gradient is only for an approximate `settle`.

        That gradient is also multiplied by any `gain`. Next to an `approximate_relu`, what goes to it is in 32-bit
        words: the result if the layer comes before it, and the input's gradient if it comes after.
        """
        if not before_relu:
            return self.matmul(weight.t()) + bias
        product = ring32.narrow_matmul(self.number, weight.t().number, approximate.PRECISION)
        (offsets,) = ring32.narrowed([bias.number], approximate.PRECISION)
        return SecretTensor(Fixed(product.ring + offsets, product.scale, weight.number.precision))

    def rowwise_dot(self, other: "SecretTensor", bound: float) -> "SecretTensor":
        """Compute the dot product of each row with the other's same row. `bound` is as for `mul`."""
        return self._times(other, ROWWISE, bound)

    def inverse(
        self, min_eigenvalue: float, max_eigenvalue: float, error: float, unit: float
    ) -> tuple["SecretTensor", "SecretTensor"]:
        """Invert a symmetric matrix, divide by `unit`, and check the result. See `engine.inverse.invert`."""
        inverted, margin = inverse.invert(self.number, min_eigenvalue, max_eigenvalue, error, unit)
        return SecretTensor(inverted), SecretTensor(margin)

    def div(self, other: Operand) -> "SecretTensor":
        """Divide elementwise, by multiplying with the reciprocal."""
        return self.mul(other.reciprocal() if isinstance(other, SecretTensor) else 1 / _plain(other))

    def square(self) -> "SecretTensor":
        """Square each element, which opens it only once."""
        return self.mul(self)

    def sum(self, dim: int | None = None, keepdim: bool = False) -> "SecretTensor":
        """Sum along `dim`, or over all elements, without a message."""
        return SecretTensor(self.number.linear(lambda ring: np.asarray(ring.sum(dim, keepdims=keepdim))))

    def mean(self, dim: int | None = None, keepdim: bool = False) -> "SecretTensor":
        """Average along `dim`, or over all elements.

        The sum on the way may pass the limit on magnitudes by as much as the precision is below 40 bits.
        """
        count = self.nelement() if dim is None else self.size(dim)
        power = 2.0 ** (count - 1).bit_length()
        total = SecretTensor(self.number.truncate_pending()).sum(dim, keepdim)
        shrunk = (total.number * (1 / power)).settled()
        return SecretTensor(shrunk * (power / count))

    def __add__(self, other: Operand) -> "SecretTensor":
        return self.add(other)

    def __sub__(self, other: Operand) -> "SecretTensor":
        return self.sub(other)

    def __mul__(self, other: Operand) -> "SecretTensor":
        return self.mul(other)

    def __matmul__(self, other: Operand) -> "SecretTensor":
        return self.matmul(other)

    def __truediv__(self, other: Operand) -> "SecretTensor":
        return self.div(other)

    def __rtruediv__(self, other: float) -> "SecretTensor":
        return self.reciprocal() * other

    # Order

    def lt(self, other: Operand) -> "SecretTensor":
        """Give a secret 1 where the element is less than the operand, and 0 elsewhere."""
        return self._bits(self._below(other))

    def ge(self, other: Operand) -> "SecretTensor":
        """Give a secret 1 where the element is at least the operand, and 0 elsewhere."""
        return self._bits(~self._below(other))

    def gt(self, other: Operand) -> "SecretTensor":
        """Give a secret 1 where the element is greater than the operand, and 0 elsewhere."""
        return self._bits(ordering.negative(-self.number + _operand(other)))

    def le(self, other: Operand) -> "SecretTensor":
        """Give a secret 1 where the element is at most the operand, and 0 elsewhere."""
        return self._bits(~ordering.negative(-self.number + _operand(other)))

    __lt__ = lt
    __ge__ = ge
    __gt__ = gt
    __le__ = le

    def gated(self, bit: Bit) -> "SecretTensor":
        """Keep the elements where the secret bit is set, and give exactly 0 elsewhere."""
        return SecretTensor(ordering.select(bit, self.number))

    def relu(self) -> "SecretTensor":
        """Compute max(x, 0) exactly."""
        return self.gated(self.positive())

    def approximate_relu(self) -> "SecretTensor":
        """Compute the cheaper ReLU of training steps, within the range of `engine.approximate.relu`."""
        return SecretTensor(approximate.relu(self.number)[0])

    def positive(self) -> Bit:
        """Test whether each value is above 0, and give the bits in the form that `gated` takes."""
        return ~self._below(2.0**-self.number.precision)

    def abs(self) -> "SecretTensor":
        """Compute each element's absolute value."""
        return self.relu() * 2 - self

    def clamp(self, low: float, high: float, limit_bits: int = LIMIT_BITS) -> "SecretTensor":
        """Replace each element, whose magnitude is below 2^limit_bits, by the nearest number from `low` to `high`."""
        return SecretTensor(ordering.clamp(self.number, low, high, limit_bits))

    def confined(self, low: float, high: float, precision: int, gate: Bit | None = None) -> tuple["SecretTensor", Bit]:
        """Clamp so that the result is in range even after an overflow. See `engine.ring32.confined`.

        The bit says whether each value was at least `low`, and can be another call's `gate`.
        """
        number, reached = ring32.confined(self.number, low, high, precision, gate)
        return SecretTensor(number), reached

    def amax(self, dim: int) -> "SecretTensor":
        """Find the maximum along `dim`, which is kept with length 1."""
        return self._along(dim, lambda number: ordering.maximum(number)[0])

    def sort_by_first(self) -> "SecretTensor":
        """Sort obliviously along the last dimension, so that `self[0]` ascends."""
        return SecretTensor(ordering.sort_by_first(self.number))

    # Images, by row, channel, height and width

    def unfolded(self, windows: Windows) -> "SecretTensor":
        """Extract every window of the images (im2col). See `Windows.unfold`."""
        return self._rearranged(windows.unfold)

    def conv2d(
        self, weight: "SecretTensor", stride: Any = 1, padding: Any = 0, dilation: int = 1, groups: int = 1
    ) -> "SecretTensor":
        """Convolve images with secret kernels, as one matrix product. The images are masked before unfolding."""
        if (dilation, groups) != (1, 1):
            raise UnsupportedOperationError("conv2d with dilation or groups")
        windows = self.masked().unfolded(Windows.of(weight.shape[2:], stride, padding))
        flat = weight.reshape(len(weight), -1).t()
        outputs = windows.reshape(-1, len(flat)) @ flat
        return _channels_first(outputs.reshape(*windows.shape[:3], -1))

    def avg_pool2d(self, kernel: Any, stride: Any = None, padding: Any = 0, ceil_mode: bool = False) -> "SecretTensor":
        """Average each window of the images. Padding counts as zeros."""
        windows = pooling(kernel, stride, padding, ceil_mode)
        sums = self.number.linear(lambda ring: functools.reduce(np.add, windows.parts(windows.unfold(ring))))
        return _channels_first(SecretTensor(sums)) * (1 / math.prod(windows.kernel))

    def max_pool2d(self, kernel: Any, stride: Any = None, padding: Any = 0, ceil_mode: bool = False) -> "SecretTensor":
        """Take the maximum of each window of the images. With padding, magnitudes must be below half of LIMIT."""
        windows = pooling(kernel, stride, padding, ceil_mode)
        lift = LIMIT / 2 if any(windows.padding) else 0.0  # Puts every value above the zeros of the padding.
        lifted = (self + lift).at(self.number.precision).unfolded(windows)
        maxima = lifted.reshape(*lifted.shape[:4], -1).amax(-1).squeeze(-1)
        return _channels_first(maxima) - lift

    # Smooth functions

    def sigmoid(self) -> "SecretTensor":
        """Compute the logistic function of each element."""
        return SecretTensor(functions.sigmoid(self.number))

    def logistic(self, terms: int = logistic.TERMS) -> tuple["SecretTensor", ...]:
        """Compute the sigmoid, its derivative and the softplus together. See `engine.logistic`."""
        return tuple(map(SecretTensor, logistic.logistic(self.number, terms)))

    def exp(self) -> "SecretTensor":
        """Compute the exponential of each element, after clamping it to `engine.functions.EXP_RANGE`."""
        return SecretTensor(functions.exp(self.number))

    def tanh(self) -> "SecretTensor":
        """Compute the hyperbolic tangent of each element."""
        return SecretTensor(functions.tanh(self.number))

    def approximate_tanh(self) -> "SecretTensor":
        """Compute the cheaper tanh of training steps, with the range and error of `engine.approximate_tanh`."""
        return SecretTensor(approximate_tanh.tanh(self.number)[0])

    def softmax(self, dim: int) -> "SecretTensor":
        """Turn logits into probabilities along `dim`."""
        return self._along(dim, functions.softmax)

    def approximate_probabilities(self, weight: "SecretTensor") -> "SecretTensor":
        """Turn logits into approximate probabilities for a training step, times each row's weight.

        That is the sigmoid of a single column, or each row's softmax. See `engine.approximate`.
        """
        if self.size(1) > approximate.MAX_SOFTMAX_CLASSES:
            return self.softmax(1) * weight
        if self.size(1) > 1:
            return SecretTensor(approximate.softmax(self.number, weight.number))
        return SecretTensor(approximate.sigmoid(self.number, weight.number))

    def log_softmax(self, dim: int) -> "SecretTensor":
        """Turn logits into log-probabilities along `dim`."""
        return self._along(dim, functions.log_softmax)

    def softmax_with_logs(self) -> tuple["SecretTensor", ...]:
        """Turn logits into probabilities and log-probabilities, along the last dimension."""
        return tuple(map(SecretTensor, functions.softmax_with_logs(self.number)))

    def reciprocal_and_log(self) -> tuple["SecretTensor", "SecretTensor"]:
        """Compute 1 / x and the logarithm of positive values, which share most of their work."""
        reduction = RangeReduction(self.number, 1 - fixed.LIMIT_BITS)
        return SecretTensor(reduction.reciprocal()), SecretTensor(reduction.log())

    def reciprocal(self, is_signed: bool = True) -> "SecretTensor":
        """Compute 1 / x, or 0 where that is too large to hold. Values known not to be negative take fewer rounds."""
        if is_signed:
            return SecretTensor(functions.reciprocal(self.number))
        return SecretTensor(functions.positive_reciprocal(self.number))

    def log(self) -> "SecretTensor":
        """Compute the natural logarithm. It is arbitrary for an element that is not positive."""
        return SecretTensor(RangeReduction(self.number).log())

    def sqrt(self) -> "SecretTensor":
        """Compute the square root. It is 0 for an element that is not positive."""
        return SecretTensor(RangeReduction(self.number).sqrt())

    def inv_sqrt(self, floor_bits: int = -64) -> "SecretTensor":
        """Compute 1 / sqrt(x). It is exactly 0 below 2^floor_bits."""
        return SecretTensor(RangeReduction(self.number, floor_bits).inv_sqrt())

    def magnitude(self, floor_bits: int) -> tuple["SecretTensor", "SecretTensor"]:
        """Return the power of two at or below each value, and its reciprocal. Both are 0 below 2^floor_bits."""
        reduction = RangeReduction(self.number, floor_bits)
        return SecretTensor(reduction.power(1)), SecretTensor(reduction.power(-1))

    def _rearranged(self, move: Callable[[Ring], Ring]) -> "SecretTensor":
        return SecretTensor(self.number.rearrange(move))

    def _times(self, other: Operand, product: Bilinear, bound: float) -> "SecretTensor":
        return SecretTensor(self.number.times(_operand(other), product, bound))

    def _below(self, other: Operand) -> Bit:
        if isinstance(other, int | float):
            return ordering.below(self.number, [other]).rearrange(lambda bits: bits[0, ...])
        return ordering.negative(self.number - _operand(other))

    def _bits(self, bit: Bit) -> "SecretTensor":
        return SecretTensor(ordering.as_number(bit, self.number.precision))

    def _along(self, dim: int, function: Callable[[Fixed], Fixed]) -> "SecretTensor":
        """Apply along `dim` a function that works along the last axis."""
        swapped = self.number.settled().rearrange(lambda ring: ring.swapaxes(dim, -1))
        return SecretTensor(function(swapped)).transpose(dim, -1)


def pooling(kernel: Any, stride: Any = None, padding: Any = 0, ceil_mode: bool = False) -> Windows:
    """Turn the arguments of torch's pooling functions into the geometry of their windows."""
    if ceil_mode:
        raise UnsupportedOperationError("pooling with ceil_mode")
    return Windows.of(kernel, stride or kernel, padding)


def _channels_first(images: SecretTensor) -> SecretTensor:
    return images.transpose(2, 3).transpose(1, 2)


def _plain(values: Any) -> Array:
    return np.asarray(values.detach().numpy() if isinstance(values, torch.Tensor) else values, np.float64)


def _operand(other: Operand) -> Fixed | Array | int:
    if isinstance(other, SecretTensor):
        return other.number
    if isinstance(other, int):
        return other
    return _plain(other)


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any) -> NoReturn:
        raise UnsupportedOperationError(name)

    return refuse


# The losses exist only as autograd functions, in `gradients`.
_LOSSES = {"cross_entropy", "binary_cross_entropy_with_logits"}
_LACKING = STOCK_OPERATIONS - set(vars(SecretTensor)) - _LOSSES - {"__rsub__"}

# What `SecretTensor.__getattribute__` needs in order to skip CrypTen's look-up where autograd has nothing to record.
_attribute = object.__getattribute__
_SWITCHES = vars(crypten.CrypTensor)  # A live view, in which CrypTen turns autograd on and off.
_OWN = frozenset(vars(SecretTensor))
_UNTRACKED = frozenset(["number", "size", "dim", "nelement", "copy_", *crypten.CrypTensor.PROTECTED_ATTRIBUTES])

for _name in _LACKING:
    if _name.startswith("__"):  # Python looks operators up on the class.
        setattr(SecretTensor, _name, _refusal(_name))
