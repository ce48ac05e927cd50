"""Runs a base model's frozen linear layers through oneDNN on a CPU.

torch multiplies with MKL, which reached half of oneDNN's speed on the AMD processor that was measured. A frozen layer
needs no gradient of its weights, so its backward pass is one more product of the same kind.
"""

import functools
import os
import time
from typing import Any

import torch

# oneDNN and torch each keep the kernels of 1,024 shapes, and every length of text has its own. That took over 0.6 GB.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
os.environ.setdefault("LRU_CACHE_CAPACITY", "32")

_TIMED_LAYERS = 32  # Together they are too large for a cache, as a model is.
_TIMED_WIDTH = 1024
_TIMED_TOKENS = 64
_EFFICIENCY = 0.85  # The part of a model's time that its products take.


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        context.weight = weight
        return _linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _linear(gradient, context.weight.t(), None), None, None


def use_onednn(model: torch.nn.Module) -> None:
    """Have every frozen linear layer of the model multiply with oneDNN, which torch has on every Linux."""
    from transformers.pytorch_utils import Conv1D  # A node that only quotes a job need not have transformers.

    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | Conv1D) and not layer.weight.requires_grad:
            weight = layer.weight.t() if isinstance(layer, Conv1D) else layer.weight
            layer.forward = functools.partial(_product, weight, layer.bias)  # type: ignore[method-assign]


def operations_per_second() -> float:
    """Measure how fast this node's processor would run a language model, with the threads that a job has."""
    weights = torch.ones(_TIMED_LAYERS, _TIMED_WIDTH, _TIMED_WIDTH)
    inputs = torch.ones(_TIMED_TOKENS, _TIMED_WIDTH)
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        for weight in weights:
            _linear(inputs, weight, None)
        seconds.append(time.perf_counter() - started)
    return _EFFICIENCY * 2 * _TIMED_TOKENS * weights.numel() / min(seconds)


def _product(weight: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor) -> Any:
    return _FrozenProduct.apply(inputs, weight, bias)


def _linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return product
