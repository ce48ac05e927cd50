"""A network's layers as `crypten.nn` modules, on given weights."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from mpc_service.contract.models.layers import ACTIVATION_CAP, Conv, Dense, Dropout, Layer, Net, Pool, Reshape
from parties.engine.randomness import Stream
from parties.learning.table.pooled import Outputs
from parties.tensor import SecretTensor, crypten


class _Function(crypten.nn.Module):  # type: ignore[misc]
    """A module without parameters that applies a function."""

    def __init__(self, function: Callable[[SecretTensor], SecretTensor]) -> None:
        super().__init__()
        self._function = function

    def forward(self, inputs: SecretTensor) -> SecretTensor:
        return self._function(inputs)


class _SgdLinear(crypten.nn.Linear):  # type: ignore[misc]
    """A dense layer whose weights' gradient is only for `optimisers.Sgd`. See `SecretTensor.dense_layer`."""

    gain: SecretTensor | None = None
    after_relu = False
    before_relu = False

    def __init__(self, inputs: int, units: int, is_in_step: Callable[[], bool]) -> None:
        super().__init__(inputs, units)
        self._is_in_step = is_in_step

    def forward(self, inputs: SecretTensor) -> SecretTensor:
        if not self._is_in_step():  # The activations are then exact.
            return inputs.dense_layer(self.weight, self.bias)
        neighbours = {"after_relu": self.after_relu, "before_relu": self.before_relu}
        return inputs.dense_layer(self.weight, self.bias, gain=self.gain, **neighbours)


class Modules:
    """A network as a chain of CrypTen modules. `parameters` has its weights and biases by name, for an optimiser."""

    def __init__(
        self,
        net: Net,
        values: Outputs,
        is_approximate: bool = False,
        for_sgd: bool = False,
        first_gain: SecretTensor | None = None,
    ) -> None:
        """If the modules are `for_sgd`, a `first_gain` multiplies the gradient of the first layer's weights."""
        self._for_sgd = for_sgd
        self._first_gain = first_gain
        self.parameters = Outputs()
        self._values = values
        self._net = net
        self._is_approximate = is_approximate
        self._dropout_stream: Stream | None = None
        modules = [self._module(layer) for layer in net.layers]
        is_narrow_relu = [False, *(is_approximate and layer.op == "relu" for layer in net.layers), False]
        for place, module in enumerate(modules):
            if isinstance(module, _SgdLinear):
                module.after_relu = is_narrow_relu[place]
                module.before_relu = is_narrow_relu[place + 2]
        self._chain = crypten.nn.Sequential(*modules)
        for module in self._chain.modules():
            module.encrypted = True

    def __call__(self, inputs: SecretTensor, dropout_stream: Stream | None = None) -> SecretTensor:
        """Apply the network to a block of inputs.

        A step of training passes the public randomness for dropout, and then also gets the approximate activations.
        """
        self._dropout_stream = dropout_stream
        outputs: SecretTensor = self._chain(inputs)
        return outputs

    @functools.singledispatchmethod
    def _module(self, layer: Layer) -> Any:
        """Make the module for a layer. A type without a rule of its own is an activation."""
        if layer.op == "tanh":
            return _Function(lambda x: x.approximate_tanh() if self._dropout_stream else x.tanh())
        if layer.op == "cap":
            return _Function(lambda x: x.clamp(-ACTIVATION_CAP, ACTIVATION_CAP))
        if layer.op == "relu" and self._is_approximate:
            return _Function(lambda x: x.approximate_relu() if self._dropout_stream else x.relu())
        return crypten.nn.ReLU() if layer.op == "relu" else crypten.nn.Sigmoid()

    @_module.register
    def _pooling(self, layer: Pool) -> Any:
        pool = crypten.nn.MaxPool2d if layer.op == "max" else crypten.nn.AvgPool2d
        return pool(layer.kernel, layer.stride, layer.padding)

    @_module.register
    def _reshaping(self, layer: Reshape) -> Any:
        return _Function(lambda x: x.reshape(len(x), *layer.shape))

    @_module.register
    def _dropout(self, layer: Dropout) -> Any:
        return _Function(lambda x: self._dropped(x, layer.rate))

    @_module.register
    def _weighted(self, layer: Dense | Conv) -> Any:
        number = len(self.parameters) // 2  # Each earlier layer with weights has added a weight and a bias.
        inputs = self._net.weights[number][1]
        if isinstance(layer, Dense) and self._for_sgd:
            module = _SgdLinear(inputs, layer.units, lambda: bool(self._dropout_stream))
            module.gain = None if number else self._first_gain
        elif isinstance(layer, Dense):
            module = crypten.nn.Linear(inputs, layer.units)
        else:
            module = crypten.nn.Conv2d(inputs, layer.units, layer.kernel, layer.stride, layer.padding)
        for name in ("weight", "bias"):
            tensor = SecretTensor(self._values[f"{name}:{number}"].number, requires_grad=True)
            module.set_parameter(name, self.parameters.setdefault(f"{name}:{number}", tensor))
        return module

    def _dropped(self, values: SecretTensor, rate: float) -> SecretTensor:
        if not self._dropout_stream:
            return values
        is_kept = self._dropout_stream.draw(values.shape, np.uint32) >= rate * 2**32
        return values * is_kept * (1 / (1 - rate))
