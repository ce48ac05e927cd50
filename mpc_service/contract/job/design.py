"""The design matrix: how a job's columns become the columns of the secret-shared table.

That table has a weight (1 for a row, 0 for padding), the model's inputs, and any label: one column for a number, and
one for each class otherwise. `Survival` has the columns of a survival label.

An owner encodes a value as (value - origin) / unit, within SPAN of zero. The pooled mean is then subtracted on shares,
and the rest multiplied by an inverse scale near the reciprocal of the pooled standard deviation.

Trees need only the order of a number's values, which standardising would lose beside an outlier. They take the log code
of the encoded value: its signed logarithm, again within SPAN of zero. That keeps the same digits at every magnitude.
"""

import itertools
import math
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from mpc_service.contract import limits
from mpc_service.contract.errors import JobError
from mpc_service.contract.job.declarations import NO_TERM, BinaryLabel, TextLabel
from mpc_service.contract.job.resolved import (
    EncodedFeature,
    ResolvedCategory,
    ResolvedJob,
    ResolvedNumber,
    ResolvedNumberLabel,
    ResolvedSurvivalLabel,
)
from mpc_service.contract.levels import Level, fold, level_key

SPAN = 1024.0
TICK_BITS = 19  # No table has fewer fractional bits, unless it is private.
_LOG_CODE_FLOOR = 2.0**-100  # The log code tells values from the origin down to this, or this part of a range below 1.
_TIME_DIGITS = 11  # Exact times keep this many digits of the top of their range, which two columns can hold.


@dataclass(frozen=True)
class Group:
    """Adjacent columns of the table that are standardised together: an array's cells, or else a single column."""

    name: str
    column: str
    kind: Literal["number", "array", "level", "other", "missing"]
    bounds: tuple[float, float] = (0, 1)
    width: int = 1
    is_embedded: bool = False
    factors: tuple[int, int] | None = None  # For an interaction: the groups, by index, whose product it is.
    label: str | None = None  # What people are shown in place of the name, if that has a last bin in it.
    is_log_coded: bool = False
    term: str | None = None  # The term of the model that it belongs to, if that is not named by its column.
    reference: str | None = None  # For a level, the reference level of its column.

    @property
    def origin(self) -> float:
        """The raw value that is encoded as zero, which is the point of the range nearest to zero."""
        return min(max(0.0, self.bounds[0]), self.bounds[1])

    @property
    def unit(self) -> float:
        """The raw size of one encoded unit, which puts the far end of the range at SPAN from zero."""
        return max(self.origin - self.bounds[0], self.bounds[1] - self.origin) / SPAN

    @property
    def half(self) -> float:
        """Half the width of the range, in encoded units."""
        return (self.bounds[1] - self.bounds[0]) / 2 / self.unit

    @property
    def middle(self) -> float:
        """The midpoint of the range, encoded."""
        return self.encoded(self.bounds[0]) + self.half

    def reach(self, mean: float) -> float:
        """Return the largest distance between an encoded value and an encoded mean."""
        return abs(self.middle - mean) + self.half

    def encoded(self, value: float) -> float:
        """Convert a raw value to encoded units, and then to its log code if the group has one."""
        encoded = (value - self.origin) / self.unit
        return float(self.log_code(encoded)) if self.is_log_coded else encoded

    @property
    def log_floor(self) -> float:
        """The encoded magnitude below which the log code stops being logarithmic, and goes to zero."""
        return _LOG_CODE_FLOOR * min(SPAN, 1 / self.unit)

    @property
    def log_gain(self) -> float:
        """What the log code rises by when a magnitude grows e-fold."""
        return SPAN / (math.log(SPAN) - math.log(self.log_floor))

    def log_code(self, encoded: ArrayLike) -> np.ndarray:
        """Give the log codes of encoded values."""
        logarithms = np.log(np.abs(encoded) + self.log_floor) - math.log(self.log_floor)
        return np.asarray(np.sign(encoded) * logarithms * self.log_gain)

    def from_log_code(self, codes: np.ndarray) -> np.ndarray:
        """Give the raw distances from the origin that log codes stand for. A code past the range is infinitely far."""
        logarithms = np.where(np.abs(codes) > SPAN + 1, np.inf, np.abs(codes) / self.log_gain)
        magnitudes = np.exp(logarithms + math.log(self.log_floor)) * -np.expm1(-logarithms)
        return np.asarray(np.copysign(magnitudes, codes) * self.unit)

    @property
    def is_indicator(self) -> bool:
        """Whether the column is a dummy variable, which holds only 0 and 1."""
        return self.kind not in ("number", "array")


@dataclass(frozen=True)
class Survival:
    """The columns of a survival label.

    A time is held as its tick: its place, counted from 1, among the multiples of `step` in the label's range. Exact
    times are multiples of a tiny power of ten. A tick takes two columns, each of TICK_BITS fractional bits, so that the
    table holds it without rounding. A row that was followed beyond the range has the last tick, and is not `WITHIN`.
    """

    HIGH: ClassVar[int] = 0
    LOW: ClassVar[int] = 1
    WITHIN: ClassVar[int] = 2
    EVENT: ClassVar[int] = 3
    START: ClassVar[int] = 4  # The high column of a start's tick, if there is one. The strata's levels come last.
    CAUSE: ClassVar[int] = 4  # The first cause's indicator. A label with causes has no starts and no strata.

    step: float
    is_exact: bool
    first: int  # The multiple of the step that has the tick 1.
    ticks: int  # The last tick.
    has_starts: bool
    strata: list[int]  # The number of levels of each stratifying column.
    columns: list[str]  # The raw column behind each of the label's columns in the table.
    causes: tuple[str, ...] = ()  # The event's positive values, if the job tells them apart as competing risks.

    @classmethod
    def of(cls, label: ResolvedSurvivalLabel, by_cause: bool = False) -> Self:
        """Lay out a label, or raise a JobError if its step is too short or it has too many strata."""
        furthest = max(map(abs, label.range))
        shortest = float(Decimal(1).scaleb(Decimal(furthest).adjusted() + 1 - _TIME_DIGITS))
        if label.step and label.step < shortest:
            raise JobError(
                ("data.label.step", f"the shortest for this range is {shortest:g}; leave it out to get that")
            )
        strata = [len(feature.values) + feature.other for feature in label.strata.values()]
        if math.prod(strata) > limits.STRATA:
            raise JobError(("model.strata", f"the limit is {limits.STRATA:,} strata; use fewer levels"))
        step = label.step or shortest
        first, last = (int(steps_of(end / step)) for end in label.range)
        starts = [label.start] * 2 if label.start else []
        levels = [name for name, count in zip(label.strata, strata, strict=True) for _ in range(count)]
        causes = tuple(map(level_name, label.positive)) if by_cause else ()
        columns = [*[label.column] * 3, *[label.event] * (1 + len(causes)), *starts, *levels]
        return cls(step, not label.step, first, last - first + 1, bool(starts), strata, columns, causes)

    @property
    def first_level(self) -> int:
        """The place of the strata's first level among the label's columns."""
        return len(self.columns) - sum(self.strata)

    def ticks_of(self, times: np.ndarray) -> np.ndarray:
        """Give the ticks of raw times, which are rounded up to the step. One before the range has the tick 0."""
        multiples = np.rint(times / self.step) if self.is_exact else steps_of(times / self.step)
        return np.asarray(np.clip(multiples - self.first + 1, 0, self.ticks))

    def time_of(self, tick: float) -> float:
        """Give the raw time of a tick."""
        return float(f"{(self.first + tick - 1) * self.step:.14g}")


def steps_of(ratios: ArrayLike) -> np.ndarray:
    """Round times, given in steps, up to whole steps. A ratio that is whole but for rounding error stays as it is."""
    return np.asarray(np.ceil(np.subtract(ratios, 1e-12 * np.abs(ratios))))


@dataclass(frozen=True)
class Design:
    """The columns of a job's secret-shared table, as they follow from its declarations."""

    features: list[Group]
    label: Group | None  # Only a numeric label has a group.
    class_values: list[list[Level]]  # For classes: the label's values that mean each.
    imputes: bool
    survival: Survival | None = None

    @classmethod
    def of(cls, job: ResolvedJob, log_codes: bool = False) -> Self:
        """Expand the job's features, interactions and label into columns. `log_codes` are for features' numbers."""
        data = job.data
        imputes = data.incomplete == "impute"
        if data.text_label:  # No text goes on shares, so a language model's table has no columns.
            return cls([], None, [], imputes)
        by_newton = job.training.iterations is not None
        embedded = data.embedded

        features = []
        for column, feature in job.encoded_features.items():
            term = feature.term if isinstance(feature, ResolvedNumber) else None
            for group in _groups(column, feature, imputes, cell_by_cell=by_newton):
                is_log_coded = log_codes and not group.is_indicator
                features.append(replace(group, is_embedded=column in embedded, is_log_coded=is_log_coded, term=term))
        if not features:
            raise JobError(("data.features", "no feature has more than one value; add one that does"))
        features += [product for pair in data.interactions for product in _interaction_groups(features, pair)]
        if len({group.name for group in features}) < len(features):
            message = "two of the model's inputs would have one name; rename or remove a column"
            raise JobError(("data.features", message))

        label = data.label
        if label is None:
            return cls(features, None, [], imputes)
        if isinstance(label, ResolvedNumberLabel):
            return cls(features, Group(label.column, label.column, "number", label.range), [], imputes)
        if isinstance(label, ResolvedSurvivalLabel):
            by_cause = any(statistic.kind == "incidence" for statistic in job.statistics.values())
            return cls(features, None, [], imputes, Survival.of(label, by_cause))
        if isinstance(label, BinaryLabel):
            return cls(features, None, [list(label.negative), list(label.positive)], imputes)
        assert not isinstance(label, TextLabel)
        return cls(features, None, [[value] for value in label.values], imputes)

    @property
    def groups(self) -> list[Group]:
        """All that is standardised: the features, and then the label if it is a number."""
        if self.label:
            return [*self.features, self.label]
        return list(self.features)

    @property
    def main_effects(self) -> list[Group]:
        """The main effects, which come from one column each. The interactions follow them in `features`."""
        return [group for group in self.features if not group.factors]

    @property
    def nullable(self) -> list[int]:
        """The indices of the main effects whose missing values are imputed with the mean."""
        return [
            place
            for place, group in enumerate(self.main_effects)
            if (group.kind == "number" or group.is_embedded) and self.imputes
        ]

    @property
    def factor_columns(self) -> np.ndarray:
        """The indices of the two inputs that each interaction multiplies, in an array of shape (2, interactions)."""
        starts = np.cumsum([0, *(group.width for group in self.features)])
        pairs = np.array([group.factors for group in self.features if group.factors], int)
        return np.asarray(starts[pairs.reshape(-1, 2).T])

    @property
    def classes(self) -> int:
        """The number of the label's classes, which is 0 unless the job is a classification."""
        return len(self.class_values)

    @property
    def inputs(self) -> int:
        """The number of the model's inputs."""
        return sum(group.width for group in self.features)

    @property
    def label_width(self) -> int:
        """The number of columns that the label takes in the table."""
        return 1 if self.label else self.unscaled_label_width

    @property
    def unscaled_label_width(self) -> int:
        """The number of the label's columns that are not standardised."""
        return len(self.survival.columns) if self.survival else self.classes

    @property
    def class_names(self) -> list[str]:
        """The name of each class, which is the first of the values that stand for it."""
        return [level_name(values[0]) for values in self.class_values]

    @property
    def width(self) -> int:
        """The number of columns in the table: the weight, the inputs and the label."""
        return 1 + self.inputs + self.label_width

    @property
    def terms(self) -> dict[str, list[int]]:
        """The indices of the inputs that make up each term of the model, such as a category's levels, by its name."""
        terms: dict[str, list[int]] = {}
        for place, index in enumerate(self.input_groups):
            group = self.features[index]
            factors = [self.features[factor] for factor in group.factors] if group.factors else [group]
            terms.setdefault(":".join(factor.term or factor.column for factor in factors), []).append(place)
        terms.pop(NO_TERM, None)
        return terms

    @property
    def references(self) -> dict[str, str]:
        """The reference level of each term that is a category or a binned number, by the term's name."""
        levels = [group for group in self.features if group.column != NO_TERM]
        return {group.column: group.reference for group in levels if group.reference is not None}

    @property
    def input_groups(self) -> np.ndarray:
        """For each input, the index of its group."""
        return np.repeat(np.arange(len(self.features)), [group.width for group in self.features])

    @property
    def column_groups(self) -> np.ndarray:
        """For each input and then for a numeric label, the index of its group."""
        return np.repeat(np.arange(len(self.groups)), [group.width for group in self.groups])

    @property
    def numbers(self) -> list[int]:
        """The indices of the groups that are not indicators."""
        return [place for place, group in enumerate(self.groups) if not group.is_indicator]

    @property
    def input_names(self) -> list[str]:
        """The name of each input, as a table of coefficients shows it."""
        return [
            group.name if group.kind != "array" else f"{group.name}[{cell}]"
            for group in self.features
            for cell in range(group.width)
        ]


def level_name(value: Level) -> str:
    """Spell a category's value as results show it."""
    return value.strip() if isinstance(value, str) else level_key(value)


def bin_edges(feature: ResolvedNumber) -> list[float]:
    """List the edges of a binned feature, with the ends of its range if they lie beyond the declared edges.

    The last bin includes its upper edge.
    """
    edges = list(feature.bins or [])
    low, high = feature.range
    if low < edges[0]:
        edges.insert(0, low)
    if high > edges[-1]:
        edges.append(high)
    return edges


def bin_keys(edges: list[float]) -> list[str]:
    """Name the bins between some edges, as results key them. Every key is half open, the last bin's too."""
    return [f"[{start},{stop})" for start, stop in itertools.pairwise(map(level_key, edges))]


def closed(key: str) -> str:
    """Turn the key of a last bin into its true name, which includes the upper edge."""
    return f"{key.removesuffix(')')}]"


def _interaction_groups(features: list[Group], pair: tuple[str, str]) -> list[Group]:
    """Make a group for each product of the two columns' groups.

    A missing category counts as its reference level here, beside its own main effect.
    """
    sides = [
        [place for place, group in enumerate(features) if fold(group.column) == fold(name) and group.kind != "missing"]
        for name in pair
    ]
    for name, places in zip(pair, sides, strict=True):
        if not places or features[places[0]].kind == "array" or features[places[0]].name.endswith("[0]"):
            raise JobError(("data.interactions", f"{name!r} is not a number or a category among the features; add it"))
    squares_a_category = sides[0] == sides[1] and features[sides[0][0]].is_indicator
    if math.prod(map(len, sides)) > limits.COLUMNS // 10 or squares_a_category:
        raise JobError(("data.interactions", f"{pair[0]!r} and {pair[1]!r} are one category, or have too many levels"))
    products = []
    for factors in itertools.product(sides[0], sides[1]):
        left, right = (features[place] for place in factors)
        corners = [first * second for first in left.bounds for second in right.bounds]
        name = f"{left.name}:{right.name}"
        is_level = left.is_indicator and right.is_indicator
        bounds = (min(corners), max(corners))
        label = f"{left.label or left.name}:{right.label or right.name}" if left.label or right.label else None
        products.append(Group(name, name, "level" if is_level else "number", bounds, factors=factors, label=label))
    return products


def _groups(column: str, feature: EncodedFeature, imputes: bool, cell_by_cell: bool) -> list[Group]:
    """Expand one feature into groups. The first level or bin is the reference, and gets no indicator."""
    missing_level = [Group(f"{column}=(missing)", column, "missing")] if imputes else []
    if isinstance(feature, ResolvedCategory):
        reference, *levels = map(level_name, feature.values)
        groups = [Group(f"{column}={level}", column, "level", reference=reference) for level in levels]
        if feature.other:
            groups.append(Group(f"{column}=(other)", column, "other", reference=reference))
        return groups + missing_level
    if isinstance(feature, ResolvedNumber):
        if feature.bins:
            keys = bin_keys(bin_edges(feature))
            groups = [Group(f"{column}={key}", column, "level", reference=keys[0]) for key in keys[1:]]
            if groups:
                groups[-1] = replace(groups[-1], label=closed(groups[-1].name))
            return groups + missing_level
        if not feature.transform:
            return [Group(column, column, "number", feature.range)]
        # Rounded outward, since machines differ in a logarithm's last digit and all nodes need the same numbers.
        low, high = (math.log(end) * 1024 for end in feature.range)
        return [Group(f"log({column})", column, "number", (math.floor(low) / 1024, math.ceil(high) / 1024))]
    cells = math.prod(feature.shape)
    if cell_by_cell:
        return [Group(f"{column}[{cell}]", column, "number", feature.range) for cell in range(cells)]
    return [Group(column, column, "array", feature.range, cells)]
