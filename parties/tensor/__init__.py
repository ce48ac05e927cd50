"""The CrypTen backend: a CrypTensor whose arithmetic is the engine's. Import CrypTen from here, where it is patched."""

from parties.tensor import gradients
from parties.tensor.buffers import (
    WORD_PRECISION,
    SecretBuffer,
    each_positive,
    from_untrusted_shares,
    from_words,
    kept_where,
    linear,
    padded,
    private_permutation,
    reaches,
)
from parties.tensor.context import alike, computing, is_dry_run, publish_bit
from parties.tensor.joins import Join, partners_rows
from parties.tensor.patches import crypten, install
from parties.tensor.products import ExactMoments, ExactRows, OwnedRowStore, SharedRowStore
from parties.tensor.secret import SecretTensor, UnsupportedOperationError
from parties.tensor.sorting import Order, Runs, gaps_reach, running_sums
from parties.tensor.store import (
    RowStore,
    input_rows,
    known_to_parties,
    opened_to_core,
    restore_share,
    share_of,
    shared_rows,
    summed_over_owners,
    times_known_to_parties,
    words_known_to_parties,
)

install(SecretTensor, gradients.FUNCTIONS)

__all__ = [
    "WORD_PRECISION",
    "ExactMoments",
    "ExactRows",
    "Join",
    "Order",
    "OwnedRowStore",
    "RowStore",
    "Runs",
    "SecretBuffer",
    "SecretTensor",
    "SharedRowStore",
    "UnsupportedOperationError",
    "alike",
    "computing",
    "crypten",
    "each_positive",
    "from_untrusted_shares",
    "from_words",
    "gaps_reach",
    "input_rows",
    "is_dry_run",
    "kept_where",
    "known_to_parties",
    "linear",
    "opened_to_core",
    "padded",
    "partners_rows",
    "private_permutation",
    "publish_bit",
    "reaches",
    "restore_share",
    "running_sums",
    "share_of",
    "shared_rows",
    "summed_over_owners",
    "times_known_to_parties",
    "words_known_to_parties",
]
