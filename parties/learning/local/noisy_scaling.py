"""Means and inverse scales from noisy sums, which every party learns. Rows give their values' places in their ranges.

A standard deviation is estimated from the mean absolute distance to the noisy mean. A mean square would drown in the
noise wherever the values fill a small part of their range.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mpc_service.contract.errors import InputError
from mpc_service.contract.job.design import SPAN, Design, Group
from mpc_service.contract.models.cards import Opened
from mpc_service.contract.models.layers import largest_input
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.mechanisms import SUM_PRECISION, noise_standard_deviation
from parties.learning.inputs import Floats
from parties.learning.local.blocks import INVERSE_SCALE_PRECISION, VALUE_PRECISION
from parties.learning.local.either import Block, Either, Terms, at, cat, known
from parties.learning.local.progress import Progress
from parties.learning.local.sums import Measure

_INDICATOR_INVERSE_SCALE = 1.5

# Records the named release as spent, and opens the noisy sums of a measure over the training rows, with so many cells.
OpenSums = Callable[[str, Measure, int], Floats]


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
    middles, halves = np.array([_frame(group) for group in design.groups]).T

    def opened(name: str, measure: Measure, cells: int) -> Floats:
        if progress.spent:  # The dealer has saved nothing.
            progress.opened[name] = progress.saved.get(name, np.zeros(cells))
        else:
            progress.opened[name] = open_sums(name, measure, cells)
        return progress.opened[name]

    largest = largest_input(design)
    if start:
        for group, mean, inverse_scale in zip(design.groups, start["means"], start["gains"], strict=True):
            if abs(mean) > 2**19 or group.reach(mean) * abs(inverse_scale) > largest:
                raise InputError(f"the model scales {group.column!r} too steeply for private training; train a new one")
    progress.report("scaling", 0, 1)
    first = opened("means", lambda block: mean_terms(design, block), 1 + len(halves) + len(numbers))
    noise = noise_standard_deviation(plan, "means")
    rows = float(np.clip(first[0], min(plan.layout.size, 3 * noise), plan.layout.size))
    if start:
        return NoisyScaling(rows, start["means"], start["gains"])
    counts = np.full(len(halves), rows)
    counts[numbers] = np.maximum(rows - first[1 + len(halves) :], min(rows, 3 * noise))
    places = np.clip(first[1 : 1 + len(halves)] / counts, [group.is_indicator - 1 for group in design.groups], 1)
    inverse_scales = np.full(len(halves), _INDICATOR_INVERSE_SCALE / SPAN)
    if numbers:
        distances = opened("deviations", lambda block: distance_terms(design, places, block), len(numbers))
        spreads = (np.maximum(distances, 0) + noise_standard_deviation(plan, "deviations")) / counts[numbers]
        inverse_scales[numbers] = 1 / (np.minimum(spreads * math.sqrt(math.pi / 2), 1) * halves[numbers])
    inverse_scales = np.minimum(inverse_scales, largest / (2 * halves))
    inverse_scales = np.floor(inverse_scales * 2**INVERSE_SCALE_PRECISION) / 2**INVERSE_SCALE_PRECISION
    means = np.rint((middles + places * halves) * 2**VALUE_PRECISION) / 2**VALUE_PRECISION
    return NoisyScaling(rows, means, inverse_scales)


def mean_terms(design: Design, block: Block) -> Terms:
    """Give each row's terms for the means: 1, each group's place, and whether each number is missing.

    A column's squares add up to at most 1.
    """
    numbers = design.numbers
    places = _by_group(design.groups, _places(design, block)) * block.present[:, :-1]
    return Terms(block.weight, cat([block.weight, places, block.weight - block.present[:, numbers]]))


def distance_terms(design: Design, means: Floats, block: Block) -> Terms:
    """Give each number's absolute distance from its noisy mean, as a place and clamped to 1."""
    groups = design.groups
    group_of = design.column_groups
    numbers = design.numbers
    cells = np.flatnonzero(np.isin(group_of, numbers))
    distances = _places(design, block)[:, cells] - known(block.values, means[group_of[cells]], SUM_PRECISION)
    spreads = _by_group([groups[place] for place in numbers], distances.clamp(-1, 1).abs())
    return Terms(block.weight, spreads * block.present[:, numbers])


def _frame(group: Group) -> tuple[float, float]:
    """Give the encoded value whose place is 0, and the distance from there to the place 1."""
    return (0, SPAN) if group.is_indicator else (group.middle, group.half)


def _places(design: Design, block: Block) -> Either:
    """Rescale each encoded value to its place in its range."""
    frames = np.array([_frame(group) for group in design.groups], np.float64)
    middles, halves = frames[design.column_groups].T
    return at(at(block.values[:, 1 : 1 + len(halves)], SUM_PRECISION) * (1 / halves), SUM_PRECISION) - middles / halves


def _by_group(groups: list[Group], cells: Either) -> Either:
    """Reduce cells to one column for each group. An array's row gives the mean of its cells."""
    if cells.shape[1] == len(groups):
        return cells
    ends = np.cumsum([group.width for group in groups]).tolist()
    return cat(
        [cells[:, end - group.width : end].mean(1, keepdim=True) for group, end in zip(groups, ends, strict=True)]
    )
