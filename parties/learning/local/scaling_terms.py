"""What each row adds to the sums behind `local.noisy_scaling`, in the clear or on shares."""

import numpy as np

from mpc_service.contract.job.design import SPAN, Design, Group
from mpc_service.contract.privacy.mechanisms import SUM_PRECISION
from parties.learning.inputs import Floats
from parties.learning.local.either import Block, Either, Terms, at, cat, known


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


def frame_of(group: Group) -> tuple[float, float]:
    """Give the encoded value whose place is 0, and the distance from there to the place 1."""
    return (0, SPAN) if group.is_indicator else (group.middle, group.half)


def _places(design: Design, block: Block) -> Either:
    """Rescale each encoded value to its place in its range."""
    frames = np.array([frame_of(group) for group in design.groups], np.float64)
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
