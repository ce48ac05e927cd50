"""Every change that is made to CrypTen 0.4.1."""

import inspect
import sys
import types
from typing import Any

# CrypTen's ONNX importer, which is never used here, reads this module of torch's at import. Newer torch lacks it.
_registration = types.ModuleType("torch.onnx._internal.registration")
vars(_registration)["registry"] = None
sys.modules.setdefault(_registration.__name__, _registration)

import crypten  # noqa: E402
from crypten.common import functions  # noqa: E402
from crypten.gradients import FUNCTION_REGISTRY  # noqa: E402

# CrypTen wraps every attribute read in a look-up of its validation mode. That is slow, and the mode decrypts.
crypten.CrypTensor.__getattribute__ = inspect.getclosurevars(crypten.CrypTensor.__getattribute__).nonlocals[
    "getattr_function"
]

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
