"""Means and inverse scales from noisy sums, which every party learns. Rows give their values' places in their ranges.

A standard deviation is estimated from the mean absolute distance to the noisy mean. A mean square would drown in the
noise wherever the values fill a small part of their range.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mpc_service.contract.errors import InputError
from mpc_service.contract.job.design import SPAN
from mpc_service.contract.models.cards import Opened
from mpc_service.contract.models.layers import largest_input
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.mechanisms import noise_standard_deviation
from parties.learning.inputs import Floats
from parties.learning.local.blocks import INVERSE_SCALE_PRECISION, VALUE_PRECISION
from parties.learning.local.measured import Maker, of_distances, of_means
from parties.learning.local.progress import Progress
from parties.learning.local.scaling_terms import frame_of

_INDICATOR_INVERSE_SCALE = 1.5

# Records the named release as spent, and opens the noisy sums of a measure over the training rows, with so many cells.
# The measure may depend on values that were opened before.
OpenSums = Callable[[str, Maker, int, tuple[float, ...] | None], Floats]


class NoisyScaling(NamedTuple):
    """The noisy number of training rows, and each group's mean and inverse scale. All parties know them."""

    rows: float
    means: Floats
    inverse_scales: Floats


def noisy_scaling(plan: Plan, open_sums: OpenSums, progress: Progress, start: Opened | None) -> NoisyScaling:
    """Open the noisy sums that the scaling follows from, or take them from a checkpoint, and work it out.

    A model that goes on from a `start` keeps its scaling, if that keeps every input within bounds.
    """
    design = plan.design
    numbers = design.numbers
    middles, halves = np.array([frame_of(group) for group in design.groups]).T

    def opened(name: str, maker: Maker, cells: int, known: tuple[float, ...] | None = None) -> Floats:
        if progress.spent:  # A dealer has saved nothing, and needs nothing.
            progress.opened[name] = progress.saved.get(name, np.zeros(cells))
        else:
            progress.opened[name] = open_sums(name, maker, cells, known)
        return progress.opened[name]

    largest = largest_input(design)
    if start:
        for group, mean, inverse_scale in zip(design.groups, start["means"], start["gains"], strict=True):
            if abs(mean) > 2**19 or group.reach(mean) * abs(inverse_scale) > largest:
                raise InputError(f"the model scales {group.column!r} too steeply for private training; train a new one")
    progress.report("scaling", 0, 1)
    first = opened("means", of_means, 1 + len(halves) + len(numbers))
    noise = noise_standard_deviation(plan, "means")
    rows = float(np.clip(first[0], min(plan.layout.size, 3 * noise), plan.layout.size))
    if start:
        return NoisyScaling(rows, start["means"], start["gains"])
    counts = np.full(len(halves), rows)
    counts[numbers] = np.maximum(rows - first[1 + len(halves) :], min(rows, 3 * noise))
    places = np.clip(first[1 : 1 + len(halves)] / counts, [group.is_indicator - 1 for group in design.groups], 1)
    inverse_scales = np.full(len(halves), _INDICATOR_INVERSE_SCALE / SPAN)
    if numbers:
        distances = opened("deviations", of_distances, len(numbers), tuple(places.tolist()))
        spreads = (np.maximum(distances, 0) + noise_standard_deviation(plan, "deviations")) / counts[numbers]
        inverse_scales[numbers] = 1 / (np.minimum(spreads * math.sqrt(math.pi / 2), 1) * halves[numbers])
    inverse_scales = np.minimum(inverse_scales, largest / (2 * halves))
    inverse_scales = np.floor(inverse_scales * 2**INVERSE_SCALE_PRECISION) / 2**INVERSE_SCALE_PRECISION
    means = np.rint((middles + places * halves) * 2**VALUE_PRECISION) / 2**VALUE_PRECISION
    return NoisyScaling(rows, means, inverse_scales)
