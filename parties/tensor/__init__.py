"""The CrypTen backend: a CrypTensor whose arithmetic is the engine's. Import CrypTen from here, where it is patched."""

from parties.tensor import gradients
from parties.tensor.context import computing
from parties.tensor.patches import crypten, install
from parties.tensor.secret import SecretTensor, UnsupportedOperationError
from parties.tensor.store import RowStore, pool_rows

install(SecretTensor, gradients.FUNCTIONS)

__all__ = ["RowStore", "SecretTensor", "UnsupportedOperationError", "computing", "crypten", "pool_rows"]
