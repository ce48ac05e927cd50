"""The scales and fixed-point precisions at which a model is fitted, and the way back to raw units."""

import numpy as np
from numpy.typing import NDArray

from mpc_service.contract.job.design import SPAN, Design
from mpc_service.contract.models.cards import Card, Opened

INPUT_PRECISION = 12  # Of a layer's inputs in private training.
INVERSE_UNIT = 2.0**16  # Inverse Hessians are held in multiples of this, since they can pass the engine's range.
# A column is redundant if the earlier ones leave less of its variance than 2 to this, times the slots for each row.
REDUNDANT_BITS = -26
UNUSED_MEAN = 1e-6  # An indicator whose encoded mean is below this was never set.
# A constant input has an inverse scale of 0. An offset or an exposure takes this instead, since new rows' must count.
CONSTANT_OFFSET_SCALE = 2.0**-4


def raw_scaling(card: Card, opened: Opened) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return for each group the centre and the inverse scale that standardise its raw values.

    A group with a log code is not standardised. It has its origin, and 1.
    """
    groups = card.design.groups
    units, origins = np.array([(group.unit, group.origin) for group in groups]).T
    is_log_coded = [group.is_log_coded for group in groups]
    return origins + opened["means"] * units, np.where(is_log_coded, 1, opened["gains"] / units)


def unused_levels(card: Card, opened: Opened) -> NDArray[np.bool_]:
    """Tell for each group of features whether it is a level for missing or unlisted values that no training row has."""
    spare = np.array([group.kind in ("missing", "other") for group in card.design.features])
    return np.asarray(spare & (np.abs(opened["means"][: len(spare)]) < UNUSED_MEAN) & (not card.job.privacy))


def absent_references(card: Card, opened: Opened) -> dict[str, list[str]]:
    """Find each column whose reference level no training row has, and name the indicators that its rows do have."""
    if card.job.privacy:  # Noisy means show no empty level.
        return {}
    features = card.design.features
    absent = {}
    for column in card.design.references:
        means = {
            group.name: float(opened["means"][place])
            for place, group in enumerate(features)
            if group.column == column and group.kind in ("level", "other", "missing") and not group.factors
        }
        if np.isclose(sum(means.values()), SPAN, rtol=1e-8):  # That is less than one row of the largest job.
            absent[column] = [name for name, mean in means.items() if mean >= UNUSED_MEAN]
    return absent


def padded_size(rows: int) -> int:
    """The power of two that sums over `rows` rows are divided by, which costs no digits."""
    return 1 << (rows - 1).bit_length()


def likelihood_unit(size: int) -> int:
    """The unit in which a logistic log-likelihood is opened. Over more than 2^21 slots it could pass the range."""
    return max(1, size >> 21)


def fewest_rows(size: int) -> int:
    """The fewest training rows that keep their digits in a large job's sums over this padded size."""
    return size >> 15


def table_precision(card: Card, rows: int) -> int:
    """The table's fractional bits. For Newton's method, the most that lets sums of squares over all rows be exact."""
    if card.job.privacy:
        return INPUT_PRECISION
    return min(24, (61 - padded_size(rows).bit_length()) // 2) if card.by_newton else 20


def intercept_divisor(card: Card) -> float:
    """Return the divisor that keeps the raw intercept's weights on the standardised coefficients within range."""
    return float(combination_divisors(card.design, np.eye(1, 1 + card.design.inputs))[0])


def combination_divisors(design: Design, multipliers: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return such a divisor for each row of multipliers of the raw coefficients, whose first is the intercept."""
    origins = np.array([group.origin for group in design.features])
    units = np.array([group.unit for group in design.features])
    at_origins = (multipliers[:, 1 : 1 + len(units)] - multipliers[:, :1] * origins) / units
    return np.asarray(np.abs(np.column_stack([SPAN * multipliers[:, 0], at_origins])).max(1))
