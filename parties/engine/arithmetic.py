"""Multiplication and truncation. All that these open is a value plus a mask that hides nothing else."""

import operator

import numpy as np

from parties.engine.bilinear import Bilinear
from parties.engine.ring import Array, Ring, blank, high_bits
from parties.engine.session import Session
from parties.engine.shared import Opening, Shared

_OFFSET_BITS = 62


def open_masked(*values: Shared, bits: int = 64) -> list[Opening]:
    """Return each value's masked opening. Those that have none over `bits` bits get one, in one round, and keep it.

    A value whose lower 32 bits are open already, as truncation leaves them, opens only its upper half.

    Cost: rounds=1, opened=(4 if is_half_open else 8)*n
    """
    pending = [value for value in dict.fromkeys(values) if not value.opened(bits)]
    if pending:
        session = pending[0].session
        masks = [session.mask(value.shape, np.int32 if value.opened(32) else value.share.dtype) for value in pending]
        if session.is_dealer:
            opened = [blank(mask.shape, mask.dtype) for mask in masks]
        else:
            masked_shares = [np.add(_unopened_part(value), mask) for value, mask in zip(pending, masks, strict=True)]
            opened = session.open("mask", masked_shares)
        for value, masked, mask in zip(pending, opened, masks, strict=True):
            if lower := value.opened(32):
                masked = lower.masked if session.is_dealer else _add_upper_half(masked, lower.masked)
                mask = _add_upper_half(mask, lower.mask)
            value.opening = Opening(masked, mask)
    return [value.opening for value in values if value.opening]


def _unopened_part(value: Shared) -> Array:
    """Return the share or, if its lower half is open, the upper half of what that opening leaves unexplained."""
    lower = value.opened(32)
    if not lower:
        return value.share
    rest = np.asarray(np.add(value.share, lower.mask))
    if value.session.is_leader:
        rest -= lower.masked
    rest >>= 32
    return rest.astype(np.int32)


def _add_upper_half(upper: Array, lower: Ring) -> Ring:
    whole = np.asarray(np.left_shift(upper, 32, dtype=np.int64))
    whole += lower
    return whole


def multiply(left: Shared, right: Shared, product: Bilinear) -> Shared:
    """Multiply two secrets with a Beaver triple, exactly in the ring of their words.

    With x = X - a and y = Y - b, xy = Xy - aY + ab, and the dealer deals ab. An operand that has its opening is not
    opened again. See Beaver, "Efficient Multiparty Protocols Using Circuit Randomization" (CRYPTO 1991).
    With n elements in the result:

    Cost: rounds=1, opened=8*(n_left+n_right), dealt=8*n
    """
    session = left.session
    shape = product.shape(left.shape, right.shape)
    term = product_term(left, right, product)
    mask_product = session.deal(term.view, shape, term.dtype)
    if session.is_dealer:
        return Shared(session, blank(shape, term.dtype))
    term += mask_product
    return Shared(session, term)


def product_term(left: Shared, right: Shared, product: Bilinear) -> Array:
    """Give this node's term of a product: the dealer's ab, or a party's share of Xy - aY. They add up to it.

    Cost: rounds=1, opened=8*(n_left+n_right)
    """
    first, second = open_masked(left, right)
    if left.session.is_dealer:
        return np.asarray(product.apply(first.mask, second.mask))
    term = np.asarray(product.apply(first.masked, right.share))
    term -= product.apply(first.mask, second.masked)
    return term


def truncate(*requests: tuple[Shared, int]) -> list[Shared]:
    """Divide each secret x by its 2^k with probabilistic truncation, all in one round.

    The magnitude of x must be below 2^62, and k from 1 to 62. The result is unbiased, and less than one unit off.

    c = x + 2^62 + r is opened. As x + 2^62 has no top bit, the sum wrapped exactly if r has one and c has none.
    The wrap touches only the top k bits of the result, so what is left of c is an opening of the others.

    This is a variant of the truncation modulo 2^k in Escudero, Ghosh, Keller, Rachuri and Scholl, "Improved Primitives
    for MPC over Mixed Arithmetic-Binary Circuits" (CRYPTO 2020). Here the dealer supplies the parts of r.

    Cost: rounds=1, opened=8*n, dealt=(12 if k <= 32 else 16)*n
    """
    session = requests[0][0].session
    masks = [session.mask((value.share.size,)) for value, _ in requests]
    if session.is_dealer:
        opened = [blank(mask.shape) for mask in masks]
    else:
        masked_shares = [mask + value.share.reshape(-1) for (value, _), mask in zip(requests, masks, strict=True)]
        opened = session.open("truncate", masked_shares)
    results = []
    for (value, bits), masked, mask in zip(requests, opened, masks, strict=True):
        flat = _shift_opened(session, masked, mask, bits)
        results.append(flat.rearrange(operator.methodcaller("reshape", value.shape)))
    return results


def _shift_opened(session: Session, masked: Ring, mask: Ring, bits: int) -> Shared:
    """Finish a truncation, once `masked` = x + r is open."""
    mask_high = session.deal(lambda: high_bits(mask, bits), mask.shape)
    # Only the lowest `bits` bits of these shares survive the shift below, so 32 may be enough.
    mask_top_bit = session.deal(lambda: high_bits(mask, 63), mask.shape, np.int32 if bits <= 32 else np.int64)
    if session.is_dealer:
        return Shared(session, masked, Opening(masked, mask_high, 64 - bits))
    masked += 1 << _OFFSET_BITS
    public = high_bits(masked, bits)
    public -= 1 << (_OFFSET_BITS - bits)
    share = np.left_shift(mask_top_bit * (masked >= 0), 64 - bits, dtype=np.int64)  # Undoes the wrap.
    share -= mask_high
    if session.is_leader:
        share += public
    return Shared(session, share, Opening(public, mask_high, 64 - bits))
