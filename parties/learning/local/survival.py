"""What each row's survival label says, from its columns as `contract.job.design.Survival` lays them out."""

import numpy as np

from mpc_service.contract.job.design import TICK_BITS, Survival
from parties.learning.inputs import Floats
from parties.learning.local.either import Either, at, reaches


def keys_in_the_clear(survival: Survival, label: Floats) -> tuple[np.ndarray, np.ndarray, Floats]:
    """Give the combined keys of an owner's exits and entries, and its events."""
    words = np.rint(label * word_units(survival)).astype(np.int64)
    strata = (words[:, survival.first_level :] @ stratum_numbers(survival)) << 2 * TICK_BITS
    exits = strata + (words[:, Survival.HIGH] << TICK_BITS) + words[:, Survival.LOW]
    entries = strata
    if survival.has_starts:
        entries = strata + (words[:, Survival.START] << TICK_BITS) + words[:, Survival.START + 1]
    return exits, entries, label[:, Survival.WITHIN] * label[:, Survival.EVENT]


def at_risk(survival: Survival, label: Either, weight: Either) -> Either:
    """Flag whether each row is still at risk at each step, and last whether it outlasts them all.

    This is for a curve's few steps, whose ticks fit the low column.
    """
    tick = 2.0**-TICK_BITS
    last_reached = label[:, [Survival.LOW]] + (weight - label[:, [Survival.WITHIN]]) * tick
    thresholds = (np.arange(1, survival.ticks + 2) - 0.5) * tick
    return reaches(last_reached, thresholds.tolist()) * at(weight, 0)


def events(label: Either, is_at_risk: Either, column: int) -> Either:
    """Flag whether each row has the event of a label's `column` at each step. `is_at_risk` is what `at_risk` gave."""
    return (is_at_risk[:, :-1] - is_at_risk[:, 1:]) * at(label[:, [column]], 0)


def word_units(survival: Survival) -> np.ndarray:
    """Give what takes each of the label's columns to a whole number."""
    units = np.ones(len(survival.columns))
    units[[Survival.HIGH, Survival.LOW]] = 2**TICK_BITS
    if survival.has_starts:
        units[Survival.START : survival.first_level] = 2**TICK_BITS
    return units


def stratum_numbers(survival: Survival) -> np.ndarray:
    """Give what each level adds to the number of a row's stratum."""
    strides = np.cumprod([1, *survival.strata])
    by_column = [np.arange(levels) * stride for levels, stride in zip(survival.strata, strides, strict=False)]
    return np.concatenate([np.zeros(0, np.int64), *by_column])
