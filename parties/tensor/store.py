"""Secret-shares the parties' inputs, stores secret rows, and saves and restores shares for checkpoints."""

from dataclasses import replace

import numpy as np

from parties.engine.fixed import Fixed
from parties.engine.inputs import share_rows, share_sum
from parties.engine.private import Private
from parties.engine.ring import Array, Ring, blank, encode
from parties.engine.shared import Shared
from parties.engine.stays_behind import StaysBehind
from parties.engine.storage import InputRows, MaskedRows
from parties.tensor.context import SESSION
from parties.tensor.secret import SecretTensor


def shared_rows(private: Private, precision: int, run: slice | None = None) -> SecretTensor:
    """Secret-share the owners' stacked rows, or a run of them. Their words have that many fractional bits."""
    return SecretTensor(Fixed(share_rows(SESSION.get(), private, run or slice(None)), precision, precision))


def input_rows(private: Private) -> InputRows:
    """Make an empty store for the owners' stacked rows."""
    return InputRows(SESSION.get(), private)


def summed_over_owners(private: Private, precision: int) -> SecretTensor:
    """Secret-share the sum of the owners' arrays, of which each has one."""
    return SecretTensor(Fixed(share_sum(SESSION.get(), private), precision, precision))


def opened_to_core(tag: str, tensor: SecretTensor) -> Ring:
    """Disclose a tensor's words, at its own scale. See `Session.open_to_core`. A dry run gets zeros."""
    ring = tensor.number.ring
    return ring.session.open_to_core(tag, ring.share)


def known_to_parties(values: Array, precision: int) -> SecretTensor:
    """Share values that every party has and the dealer lacks. Unlike for a public constant, no cost depends on them."""
    return words_known_to_parties(encode(values, precision), precision)


def words_known_to_parties(words: Ring, precision: int) -> SecretTensor:
    """Do as `known_to_parties` does, for values that are encoded already."""
    return SecretTensor(Fixed(Shared.public(SESSION.get(), words), precision, precision))


def times_known_to_parties(tensor: SecretTensor, factor: float, bits: int) -> SecretTensor:
    """Multiply by a factor that every party has and the dealer lacks, rounded to `bits` fractional bits."""
    encoded = encode(factor, bits)
    product = tensor.number.linear(lambda share: share * encoded)
    return SecretTensor(replace(product, scale=product.scale + bits))


def share_of(tensor: SecretTensor) -> Ring:
    """Return this node's share of a settled tensor, flat and with its precision in front, for a checkpoint."""
    return np.concatenate([[tensor.number.precision], tensor.number.ring.share.reshape(-1)])


def restore_share(tensor: SecretTensor, saved: Ring | None) -> None:
    """Put back what `share_of` gave. No opening comes with it, so the value's next use masks it afresh."""
    session = SESSION.get()
    shape = tensor.number.shape
    precision = tensor.number.precision
    if session.is_dealer:
        share = blank(shape)
    elif saved is not None and saved[0] == precision:
        share = saved[1:].reshape(shape)
    else:
        raise ValueError("the checkpoint does not fit the job")
    tensor.number = Fixed(Shared(session, share), precision, precision)


class RowStore(StaysBehind):
    """A secret matrix whose rows are ready to be multiplied whenever they are read."""

    def __init__(self, rows: int, width: int, precision: int) -> None:
        self.rows = rows
        self.width = width
        self.precision = precision
        self._masked = MaskedRows(SESSION.get(), rows, width)

    def append(self, block: SecretTensor) -> None:
        """Mask and store the next rows, at the store's precision."""
        self._masked.append(block.number.at(self.precision).ring)

    def read(self, index: slice | Ring) -> SecretTensor:
        """Return these rows with their opening, without a message."""
        return SecretTensor(Fixed(self._masked.read(index), self.precision, self.precision))
