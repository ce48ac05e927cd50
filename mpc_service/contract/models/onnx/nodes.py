"""Reads the attributes and the constants of an untrusted ONNX graph."""

from typing import Any, NoReturn

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mpc_service.contract.errors import JobError

Options = dict[str, Any]


def refuse(why: str) -> NoReturn:
    """Raise a JobError about the file."""
    raise JobError(("model.file", why)) from None


def options_of(node: onnx.NodeProto) -> Options:
    """Return a node's attributes by their names."""
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def values_of(tensor: onnx.TensorProto) -> np.ndarray:
    """Return a tensor's values, which must be in the file itself."""
    if tensor.data_location == tensor.EXTERNAL or tensor.external_data:
        refuse("its weights are in another file, which is never opened; export it with external_data=False")
    return numpy_helper.to_array(tensor)
