"""The CrypTen backend: a CrypTensor whose arithmetic is the engine's. Import CrypTen from here, where it is patched."""

from parties.tensor import gradients
from parties.tensor.context import alike, computing, own_rank
from parties.tensor.patches import crypten, install
from parties.tensor.secret import SecretTensor, UnsupportedOperationError
from parties.tensor.store import RowStore, pool_rows, restore_share, share_of

install(SecretTensor, gradients.FUNCTIONS)

__all__ = [
    "RowStore",
    "SecretTensor",
    "UnsupportedOperationError",
    "alike",
    "computing",
    "crypten",
    "own_rank",
    "pool_rows",
    "restore_share",
    "share_of",
]
