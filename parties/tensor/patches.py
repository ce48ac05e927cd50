"""Every change that is made to CrypTen 0.4.1."""

import inspect
import sys
import types
from typing import Any

# CrypTen's importer of models is never used here. It fails to load beside a newer torch, and its onnx takes a second.
_importer = types.ModuleType("crypten.nn.onnx_converter")
vars(_importer).update(dict.fromkeys(["from_onnx", "from_pytorch", "from_tensorflow", "TF_AND_TF2ONNX"]))
sys.modules.setdefault(_importer.__name__, _importer)

import crypten  # noqa: E402
from crypten.common import functions  # noqa: E402
from crypten.gradients import FUNCTION_REGISTRY  # noqa: E402

# CrypTen wraps every attribute read in a look-up of its validation mode. That is slow, and the mode decrypts.
crypten.CrypTensor.__getattribute__ = inspect.getclosurevars(crypten.CrypTensor.__getattribute__).nonlocals[
    "getattr_function"
]

crypten.optim.SGD.step.hooked = True  # Or torch wraps each step for its profiler, at twice the cost of a small one.

# All that a CrypTensor can inherit or be lent by autograd. Those versions are approximations or edit raw shares.
STOCK_OPERATIONS = frozenset(
    [
        *FUNCTION_REGISTRY,
        *(name for module in functions.__all__ for name in getattr(functions, module).__all__),
        *crypten.CrypTensor.REQUIRED_FUNCTIONS,
        *("__pow__", "conv_transpose1d", "conv_transpose2d", "get_plain_text", "rand", "shallow_copy"),
    ]
)


def install(tensor_type: type, gradients: dict[str, Any]) -> None:
    """Make `tensor_type` CrypTen's default, with `gradients` in place of CrypTen's functions of those names."""
    crypten.register_cryptensor("engine")(tensor_type)
    crypten.set_default_cryptensor_type("engine")
    FUNCTION_REGISTRY.update(gradients)


__all__ = ["STOCK_OPERATIONS", "crypten", "install"]
