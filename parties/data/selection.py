"""Selects an owner's rows: those that pass a job's rules, those that are held out, and their secret order."""

import hashlib
import math

import numpy as np

from mpc_service.common.reading.cells import Cells, Flags, Index
from mpc_service.contract.job.data_section import Data
from mpc_service.contract.job.declarations import Rule
from parties.data.faults import FaultHandler
from parties.engine.randomness import KEY_BYTES, Stream


def rows_passing(rule: Rule, cells: Cells, data: Data, checked: Flags, on_fault: FaultHandler) -> Flags:
    """Return which rows pass a rule on the column `cells`. A missing value never does.

    A text where the rule needs a number or a date is a fault, but only in the rows that are `checked`.
    """
    passes = ~cells.missing(data.missing_codes(rule.column))
    if rule.bounds:
        numbers = cells.days if rule.is_on_dates else cells.numbers
        is_text = (passes & np.isnan(numbers))[cells.codes] & checked
        if is_text.any():
            on_fault(
                is_text,
                f"column {rule.column!r} holds text where a rule expects {'dates' if rule.is_on_dates else 'numbers'}; "
                "correct the file, or list that text under data.missing",
                cells.evidence(is_text),
            )
        passes &= (numbers >= rule.bounds[0]) & (numbers <= rule.bounds[1])
    if rule.among:
        passes &= cells.among(rule.among)
    passes &= ~cells.among(rule.not_in or [])
    return passes[cells.codes]


def shuffled(count: int, secret: str) -> Index:
    """Return a random permutation of range(count), which is the same whenever `secret` is."""
    return seeded_stream(secret).permutation(count)


def fixed_size_holdout(usable: Flags, groups: Index | None, share: float, secret: str) -> Flags:
    """Hold out a fixed `share` of the usable rows, sampled without replacement.

    With `groups`, whole groups are taken in a random order, for as long as they fit in that share.
    """
    if not share:
        return np.zeros(len(usable), bool)
    units = np.arange(len(usable)) if groups is None else groups
    order = shuffled(int(units.max()) + 1, secret)
    unit_sizes = np.bincount(units, usable)
    is_held = np.zeros(len(order), bool)
    is_held[order] = np.cumsum(unit_sizes[order]) <= math.ceil(usable.sum() * share)
    return is_held[units] & usable


def bernoulli_holdout(usable: Flags, groups: Index | None, share: float, secret: str) -> Flags:
    """Hold out each usable row, or each group, independently with the probability `share` (Bernoulli sampling).

    Differential privacy needs this, so that the side on which one unit falls depends on no other unit.
    """
    is_held = seeded_stream(secret).draw(usable.shape, np.uint32) < share * 2**32
    if groups is not None:
        is_held = is_held[groups]
    return is_held & usable


def seeded_stream(secret: str) -> Stream:
    """Return a pseudorandom stream whose key is derived from `secret`."""
    return Stream(hashlib.sha256(secret.encode()).digest()[:KEY_BYTES])
