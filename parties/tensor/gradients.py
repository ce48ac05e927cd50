"""Autograd functions that take the place of CrypTen's, as one registered rule for each operation.

CrypTen's own stay only for the operations that move or add values. Its others run its approximations in their forward
pass, or compute gradients that nothing needs.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from parties.engine import approximate, approximate_tanh, ordering, ring32
from parties.engine.arithmetic import open_masked
from parties.engine.ring import Ring
from parties.engine.windows import Windows
from parties.tensor.patches import crypten
from parties.tensor.secret import SecretTensor, UnsupportedOperationError, pooling

# A rule gives an operation's result, and the backward function from the result's gradient to the operands'.
Backward = Callable[[SecretTensor], Any]
Rule = Callable[..., tuple[SecretTensor, Backward]]
Gradients = tuple[SecretTensor | None, SecretTensor | None]

# Those without a function are made of other operations, which autograd follows.
FUNCTIONS: dict[str, Any] = dict.fromkeys(["conv2d", "max_pool2d"])


def _register(name: str, rule: Rule) -> None:
    """Wrap a rule as CrypTen's autograd function for the operation of that name."""

    class Function(crypten.gradients.AutogradFunction):
        @staticmethod
        def forward(ctx: Any, *args: Any, **kwargs: Any) -> SecretTensor:
            result, backward = rule(*args, **kwargs)
            ctx.save_for_backward(backward)
            return result

        @staticmethod
        def backward(ctx: Any, gradient: SecretTensor) -> Any:
            return ctx.saved_tensors[0](gradient)

    Function.name = name
    FUNCTIONS[name] = Function


def _rule_for(operation: Callable[..., Any] | str) -> Callable[[Rule], None]:
    """Register the decorated rule for a method of SecretTensor, or for the operation of this name."""
    name = operation if isinstance(operation, str) else operation.__name__
    return lambda rule: _register(name, rule)


def _elementwise(method: Callable[..., Any], derivative: Callable[[SecretTensor, SecretTensor], SecretTensor]) -> None:
    """Register the rule for an elementwise function y = f(x), given its derivative in terms of x and y."""

    @_rule_for(method)
    def rule(x: SecretTensor, *args: Any, **kwargs: Any) -> tuple[SecretTensor, Backward]:
        y = method(x, *args, **kwargs)
        return y, lambda gradient: derivative(x, y) * gradient


def _without_gradient(method: Callable[..., Any]) -> None:
    """Make an operation raise where a gradient is needed, so that none is silently lost."""

    @_rule_for(method)
    def rule(*_: Any, **__: Any) -> tuple[SecretTensor, Backward]:
        raise UnsupportedOperationError(f"gradient of {method.__name__}")


_elementwise(SecretTensor.square, lambda x, _: x * 2)
_elementwise(SecretTensor.abs, lambda x, _: x.gt(0) - x.lt(0))
_elementwise(SecretTensor.sigmoid, lambda _, y: y - y.square())
_elementwise(SecretTensor.exp, lambda _, y: y)
_elementwise(SecretTensor.tanh, lambda _, y: y.square().neg() + 1)
_elementwise(SecretTensor.reciprocal, lambda _, y: y.square().neg())
_elementwise(SecretTensor.log, lambda x, _: x.reciprocal())
_elementwise(SecretTensor.sqrt, lambda x, _: x.inv_sqrt() * 0.5)
_elementwise(SecretTensor.inv_sqrt, lambda _, y: y.square() * y * -0.5)

_without_gradient(SecretTensor.clamp)
_without_gradient(SecretTensor.confined)
_without_gradient(SecretTensor.rowwise_dot)
_without_gradient(SecretTensor.gated)
_without_gradient(SecretTensor.inverse)
_without_gradient(SecretTensor.logistic)
_without_gradient(SecretTensor.magnitude)
_without_gradient(SecretTensor.reciprocal_and_log)
_without_gradient(SecretTensor.settled)
_without_gradient(SecretTensor.softmax_with_logs)
_without_gradient(SecretTensor.approximate_probabilities)
_without_gradient(SecretTensor.sort_by_first)
_without_gradient(SecretTensor.words)
_without_gradient(SecretTensor.wrapped_into_range)


def _needs_gradient(operand: Any) -> bool:
    return isinstance(operand, SecretTensor) and operand.requires_grad


def _unbroadcast(gradient: SecretTensor, operand: SecretTensor) -> SecretTensor:
    """Sum a gradient over the dimensions along which the operand was broadcast."""
    total: SecretTensor = crypten.gradients._inverse_broadcast(gradient, operand.size())
    return total


@_rule_for(SecretTensor.at)
def _at(x: SecretTensor, precision: int) -> tuple[SecretTensor, Backward]:
    return x.at(precision), lambda gradient: gradient.clone()


@_rule_for(SecretTensor.masked)
def _masked(x: SecretTensor) -> tuple[SecretTensor, Backward]:
    return x.masked(), lambda gradient: gradient.clone()


@_rule_for(SecretTensor.expand)
def _expand(x: SecretTensor, shape: Any) -> tuple[SecretTensor, Backward]:
    return x.expand(shape), lambda gradient: _unbroadcast(gradient.clone(), x)


@_rule_for(SecretTensor.index)
def _index(x: SecretTensor, key: Any) -> tuple[SecretTensor, Backward]:
    def scatter(ring: Ring) -> Ring:
        scattered = np.zeros(x.shape, np.int64)
        np.add.at(scattered, key, ring)
        return scattered

    return x.index(key), lambda gradient: SecretTensor(gradient.number.linear(scatter))


@_rule_for("cat")  # CrypTen's metaclass intercepts `SecretTensor.cat`.
def _cat(tensors: list[SecretTensor], dim: int = 0) -> tuple[SecretTensor, Backward]:
    ends = np.cumsum([tensor.size(dim) for tensor in tensors])
    before = (slice(None),) * (dim % tensors[0].dim())
    keys = [(*before, slice(end - tensor.size(dim), end)) for tensor, end in zip(tensors, ends, strict=True)]
    return SecretTensor.cat(tensors, dim), lambda gradient: [gradient[key] for key in keys]


@_rule_for(SecretTensor.mul)
def _mul(x: SecretTensor, other: Any, **options: float) -> tuple[SecretTensor, Backward]:
    def backward(gradient: SecretTensor) -> Gradients:
        of_x = _unbroadcast(gradient * other, x) if _needs_gradient(x) else None
        of_other = _unbroadcast(gradient * x, other) if _needs_gradient(other) else None
        return of_x, of_other

    return x.mul(other, **options), backward


@_rule_for(SecretTensor.matmul)
def _matmul(x: SecretTensor, other: Any, **options: float) -> tuple[SecretTensor, Backward]:
    def backward(gradient: SecretTensor) -> Gradients:
        of_x = gradient @ other.transpose(1, 0) if _needs_gradient(x) else None
        of_other = (gradient.t() @ x).t() if _needs_gradient(other) else None
        return of_x, of_other

    return x.matmul(other, **options), backward


@_rule_for(SecretTensor.dense_layer)
def _dense_layer(
    x: SecretTensor,
    weight: SecretTensor,
    bias: SecretTensor,
    *,
    gain: SecretTensor | None = None,
    after_relu: bool = False,
    before_relu: bool = False,
) -> tuple[SecretTensor, Backward]:
    def backward(gradient: SecretTensor) -> tuple[SecretTensor | None, ...]:
        open_masked(gradient.number.truncate_pending().ring)  # Both products use it.
        if not _needs_gradient(x):
            of_x = None
        elif after_relu:
            of_x = SecretTensor(approximate.relu_gradient(gradient.number, weight.number))
        else:
            of_x = gradient @ weight
        scaled = gradient if gain is None else gradient * gain
        of_weight = ring32.narrow_matmul(scaled.t().number, x.number, weight.number.precision)
        return of_x, SecretTensor(of_weight), gradient.sum(0)

    return x.dense_layer(weight, bias, before_relu=before_relu), backward


@_rule_for(SecretTensor.div)
def _div(x: SecretTensor, other: Any) -> tuple[SecretTensor, Backward]:
    inverse = other.reciprocal() if isinstance(other, SecretTensor) else 1 / other
    y = x * inverse

    def backward(gradient: SecretTensor) -> Gradients:
        of_x = _unbroadcast(gradient * inverse, x) if _needs_gradient(x) else None
        of_other = _unbroadcast(gradient * inverse * y, other).neg() if _needs_gradient(other) else None
        return of_x, of_other

    return y, backward


@_rule_for(SecretTensor.relu)
def _relu(x: SecretTensor) -> tuple[SecretTensor, Backward]:
    is_positive = x.positive()
    return x.gated(is_positive), lambda gradient: gradient.gated(is_positive)


@_rule_for(SecretTensor.approximate_relu)
def _approximate_relu(x: SecretTensor) -> tuple[SecretTensor, Backward]:
    values, backward = approximate.relu(x.number)
    return SecretTensor(values), lambda gradient: SecretTensor(backward(gradient.number))


@_rule_for(SecretTensor.approximate_tanh)
def _approximate_tanh(x: SecretTensor) -> tuple[SecretTensor, Backward]:
    values, backward = approximate_tanh.tanh(x.number)
    return SecretTensor(values), lambda gradient: SecretTensor(backward(gradient.number))


@_rule_for(SecretTensor.amax)
def _amax(x: SecretTensor, dim: int) -> tuple[SecretTensor, Backward]:
    """Of equal values, one gets the whole gradient."""
    largest, move_to_maximum = ordering.maximum(x.transpose(dim, -1).number)

    def backward(gradient: SecretTensor) -> SecretTensor:
        moved = move_to_maximum(gradient.transpose(dim, -1).number)
        return SecretTensor(moved).transpose(dim, -1)

    return SecretTensor(largest).transpose(dim, -1), backward


@_rule_for(SecretTensor.unfolded)
def _unfolded(x: SecretTensor, windows: Windows) -> tuple[SecretTensor, Backward]:
    def backward(gradient: SecretTensor) -> SecretTensor:
        return SecretTensor(gradient.number.linear(lambda ring: windows.fold(ring, x.shape)))

    return x.unfolded(windows), backward


@_rule_for(SecretTensor.avg_pool2d)
def _avg_pool2d(x: SecretTensor, *args: Any, **options: Any) -> tuple[SecretTensor, Backward]:
    windows = pooling(*args, **options)

    def spread(ring: Ring) -> Ring:
        each = np.moveaxis(ring, 1, 3)[..., None, None]
        return windows.fold(np.broadcast_to(each, (*each.shape[:4], *windows.kernel)), x.shape)

    def backward(gradient: SecretTensor) -> SecretTensor:
        per_element = gradient * (1 / np.prod(windows.kernel))
        if windows.kernel == windows.stride:  # Each value is only copied, so it is masked before that.
            return SecretTensor(per_element.masked().number.rearrange(spread))
        return SecretTensor(per_element.number.linear(spread))

    return x.avg_pool2d(*args, **options), backward


@_rule_for(SecretTensor.softmax)
def _softmax(x: SecretTensor, dim: int) -> tuple[SecretTensor, Backward]:
    y = x.softmax(dim)
    return y, lambda gradient: y * (gradient - (gradient * y).sum(dim, keepdim=True))


@_rule_for(SecretTensor.log_softmax)
def _log_softmax(x: SecretTensor, dim: int) -> tuple[SecretTensor, Backward]:
    return x.log_softmax(dim), lambda gradient: gradient - x.softmax(dim) * gradient.sum(dim, keepdim=True)


def _mean_loss(
    terms: Callable[[], SecretTensor],
    derivative: Callable[[], SecretTensor],
    rows: int,
    skip_forward: bool,
    approximately: bool,
) -> tuple[SecretTensor, Backward]:
    """Give the mean of a loss's terms over the rows, and its backward function. Targets get no gradient.

    Training needs only a loss's gradient, so `skip_forward` gives 0 for its value. The approximate gradient has the
    range of `engine.approximate`, and the gradient that is passed to its backward function must be a public number.
    """
    loss = SecretTensor(0) if skip_forward else terms().reshape(rows, -1).sum(1).mean()
    if approximately:
        return loss, lambda factor: (SecretTensor(approximate.scaled(derivative().number, factor / rows)), None)
    return loss, lambda gradient: (derivative() * (gradient / rows), None)


@_rule_for("cross_entropy")
def _cross_entropy(
    x: SecretTensor, target: SecretTensor, skip_forward: bool = False, approximately: bool = False
) -> tuple[SecretTensor, Backward]:
    """A row of `target` is one-hot, or all zero for a row that does not count."""

    def terms() -> SecretTensor:
        return (x.log_softmax(1) * target).neg()

    def derivative() -> SecretTensor:
        weight = SecretTensor(target.masked().number.rearrange(lambda ring: ring.sum(1, keepdims=True)))
        probabilities = x.approximate_probabilities(weight) if approximately else x.softmax(1) * weight
        return probabilities - target

    return _mean_loss(terms, derivative, len(x), skip_forward, approximately)


@_rule_for("binary_cross_entropy_with_logits")
def _binary_cross_entropy_with_logits(
    x: SecretTensor, target: SecretTensor, *, weight: Any = 1, skip_forward: bool = False, approximately: bool = False
) -> tuple[SecretTensor, Backward]:
    def terms() -> SecretTensor:
        column = x.reshape(-1, 1)
        log_negative = SecretTensor.cat([column * 0, column], 1).log_softmax(1)[:, 0].reshape(x.shape)
        losses: SecretTensor = (log_negative + x * target).neg() * weight
        return losses

    def derivative() -> SecretTensor:
        if approximately:  # `weight` is then a tensor, in which a row has 1, or 0 along with its target.
            return x.approximate_probabilities(weight) - target
        residuals: SecretTensor = (x.sigmoid() - target) * weight
        return residuals

    return _mean_loss(terms, derivative, x.nelement(), skip_forward, approximately)


@_rule_for("mse_loss")
def _mse_loss(
    x: SecretTensor, target: SecretTensor, *, weight: Any = 1, skip_forward: bool = False, approximately: bool = False
) -> tuple[SecretTensor, Backward]:
    return _mean_loss(
        terms=lambda: (x - target).square() * weight,
        derivative=lambda: (x - target) * weight * 2,
        rows=x.nelement(),
        skip_forward=skip_forward,
        approximately=approximately,
    )
