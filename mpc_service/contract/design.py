"""How a job's columns become the columns of the table on shares.

That table has a weight (1 for a row, 0 for padding), the model's inputs, and the label: one column for a number, and
one for each class otherwise. An owner encodes a value as (value - origin) / unit, within SPAN of zero. The pooled mean
is then taken off on shares, and the rest multiplied by a gain near the reciprocal of the pooled deviation.
"""

import math
from dataclasses import dataclass
from typing import Literal, Self, TypeVar

import numpy as np

from mpc_service.contract.errors import JobError
from mpc_service.contract.job import ArrayFeature, BinaryLabel, CategoryFeature, Feature, Job, NumberLabel
from mpc_service.contract.levels import Level, level_key

SPAN = 1024.0

Declared = TypeVar("Declared")


@dataclass(frozen=True)
class Group:
    """Neighbouring columns of the table that share a mean and a gain: an array's cells, or else just one."""

    name: str
    column: str
    kind: Literal["number", "array", "level", "other", "missing"]
    bounds: tuple[float, float] = (0, 1)
    width: int = 1

    @property
    def origin(self) -> float:
        """The point of the range nearest to zero."""
        return min(max(0.0, self.bounds[0]), self.bounds[1])

    @property
    def unit(self) -> float:
        return max(self.origin - self.bounds[0], self.bounds[1] - self.origin) / SPAN

    @property
    def is_indicator(self) -> bool:
        return self.kind not in ("number", "array")


@dataclass(frozen=True)
class Design:
    features: list[Group]
    label: Group | None  # For a number.
    class_values: list[list[Level]]  # For classes: the label's values that mean each.

    @classmethod
    def of(cls, job: Job) -> Self:
        data, label = job.data, job.data.label
        features = [
            group
            for column, feature in declared(data.features).items()
            for group in _groups(column, feature, data.incomplete == "impute", job.training.iterations is not None)
        ]
        if not features:
            raise JobError(("data.features", "no feature has more than one value; add one that does"))
        if isinstance(label, NumberLabel):
            return cls(features, Group(label.column, label.column, "number", declared(label.range)), [])
        if isinstance(label, BinaryLabel):
            return cls(features, None, [list(label.negative), list(label.positive)])
        return cls(features, None, [[value] for value in declared(label.values)])

    @property
    def groups(self) -> list[Group]:
        return [*self.features, *([self.label] if self.label else [])]

    @property
    def classes(self) -> int:
        return len(self.class_values)

    @property
    def inputs(self) -> int:
        return sum(group.width for group in self.features)

    @property
    def width(self) -> int:
        return 1 + self.inputs + max(1, self.classes)

    @property
    def input_groups(self) -> np.ndarray:
        """For each input, the index of its group."""
        return np.repeat(np.arange(len(self.features)), [group.width for group in self.features])

    @property
    def input_names(self) -> list[str]:
        return [
            group.name if group.kind != "array" else f"{group.name}[{cell}]"
            for group in self.features
            for cell in range(group.width)
        ]


def declared(value: Declared | None) -> Declared:
    """A part of a job that planning has filled in."""
    if value is None:
        raise JobError(("job", "the plan leaves out a feature, range, shape or list of values"))
    return value


def level_name(value: Level) -> str:
    return value.strip() if isinstance(value, str) else level_key(value)


def _groups(column: str, feature: Feature, imputes: bool, cell_by_cell: bool) -> list[Group]:
    if isinstance(feature, CategoryFeature):
        groups = [Group(f"{column}={level_name(value)}", column, "level") for value in declared(feature.values)[1:]]
        groups += [Group(f"{column}=(other)", column, "other")] * feature.other
        return groups + [Group(f"{column}=(missing)", column, "missing")] * imputes
    if not isinstance(feature, ArrayFeature):
        return [Group(column, column, "number", declared(feature.range))]
    cells = math.prod(declared(feature.shape))
    if cell_by_cell:
        return [Group(f"{column}[{cell}]", column, "number", declared(feature.range)) for cell in range(cells)]
    return [Group(column, column, "array", declared(feature.range), cells)]
