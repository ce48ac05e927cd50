"""The sets of rows that a job's figures describe, term by term. The disclosure limits count the rows in each.

A category has one set for each level, a label one for each class, and an interaction one for each pair of its factors'
sets. A number has two: the rows above the bottom of its range, and those below the top. These are the levels of a 0/1
column, and they also show when a narrow range clamps all rows but a few to one value.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from mpc_service.contract.errors import required
from mpc_service.contract.job.declarations import Rule
from mpc_service.contract.job.design import Group, Survival, bin_edges
from mpc_service.contract.job.expressions.implied_rules import RuleIfPresent, implied_rules
from mpc_service.contract.job.resolved import ResolvedCategory, ResolvedNumber, ResolvedSurvivalLabel
from mpc_service.contract.levels import Level, fold, is_number, level_key
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.expression_sets import expression_sets

# In encoded units. A value that is this near to an end of its range counts as being at that end.
END_SLACK = 2.0**-16


@dataclass(frozen=True)
class Factor:
    """One column of the owners' tables, and the sets into which it divides the rows.

    `levels` has a reference level and then one indicator for each other. `classes` has an indicator for every set.
    `events` has whether a survival time is within its range, and its event. Its sets are the events within the range,
    and the other rows. An `expression` has those of `expression_sets`, which its owner works out.
    """

    column: str
    kind: Literal["levels", "classes", "number", "events", "expression"]
    places: list[int]  # Its columns among the inputs and the label of the pooled table.
    ruled_out: list[bool]  # For each set, whether a rule on this same column empties it whatever the data are.
    has_missing_level: bool = False
    group: int = 0  # For a number, its place among the design's groups.
    ends: tuple[float, float] = (0, 0)  # For a number, the ends of its range after any transform.
    filled: tuple[int, ...] = ()  # For an expression, the places of the sets that may not be empty.

    @property
    def crossed(self) -> int:
        """How many of its sets an interaction has cells for. The level of missing values is last, and has none."""
        return len(self.ruled_out) - self.has_missing_level


@dataclass(frozen=True)
class Term:
    """A main effect, the label or an interaction. An array whose cells are single inputs has one term for each."""

    name: str
    factors: tuple[Factor] | tuple[Factor, Factor]

    @property
    def ruled_out(self) -> NDArray[np.bool_]:
        """For each of the term's sets, whether the job's rules empty it whatever the data are."""
        if len(self.factors) == 1:
            return np.array(self.factors[0].ruled_out)
        left, right = (factor.ruled_out[: factor.crossed] for factor in self.factors)
        return np.logical_or.outer(left, right).reshape(-1)

    @property
    def must_be_filled(self) -> NDArray[np.bool_]:
        """For each of the term's sets, whether it is too small even if no offered row belongs to it."""
        return np.isin(np.arange(len(self.ruled_out)), self.factors[0].filled)


def terms_of(plan: Plan) -> list[Term]:
    """List the terms whose sets must be large enough for the job to go on.

    Statistics and metrics are tables, whose small cells are suppressed instead.
    """
    if plan.job.privacy or not (plan.job.trains or plan.job.statistics):
        return []
    terms = [Term(factor.column, (factor,)) for factor in label_factors(plan)]
    if not plan.job.trains:
        return terms + _expression_terms(plan)
    features = list(_feature_factors(plan))
    terms += [Term(factor.column, (factor,)) for factor in features]
    by_column = {fold(factor.column): factor for factor in features}
    for left, right in plan.job.data.interactions:
        terms.append(Term(f"{left}:{right}", (by_column[fold(left)], by_column[fold(right)])))
    return terms + _expression_terms(plan)


def _expression_terms(plan: Plan) -> list[Term]:
    terms = []
    for column, sets in expression_sets(plan).items():
        filled = tuple(place for place, own in enumerate(sets) if own.must_be_filled)
        terms.append(Term(column, (Factor(column, "expression", [], [False] * len(sets), filled=filled),)))
    return terms


def label_factors(plan: Plan) -> Iterator[Factor]:
    """Yield the factor of the label or, for a survival label, those of its events and of each stratifying column."""
    design, label = plan.design, plan.job.data.label
    first = design.inputs
    if isinstance(label, ResolvedSurvivalLabel):
        yield Factor(label.event, "events", [first + Survival.WITHIN, first + Survival.EVENT], [False, False])
        first += required(design.survival).first_level
        for column, stratum in label.strata.items():
            ruled_out = _levels_ruled_out(stratum, _rules_on(plan, column), plan.job.data.key_of(column))
            yield Factor(column, "classes", list(range(first, first + len(ruled_out))), ruled_out)
            first += len(ruled_out)
    elif label and design.label:
        number = ResolvedNumber(type="number", range=design.label.bounds)
        yield _number_factor(plan, label.column, number, len(design.features), first)
    elif label:
        rules = _rules_on(plan, label.column)
        key = plan.job.data.key_of(label.column)
        ruled_out = [not any(_passes(value, rules, key) for value in values) for values in design.class_values]
        yield Factor(label.column, "classes", list(range(first, first + design.classes)), ruled_out)


def number_ends(feature: ResolvedNumber) -> tuple[float, float]:
    """Return the ends of a number's range after any transform.

    Decimal's logarithm is the same to the last bit on every node, as a threshold on shares must be.
    """
    low, high = feature.range
    if feature.transform:
        return float(Decimal(low).ln()), float(Decimal(high).ln())
    return low, high


def encoded_ends(group: Group, ends: tuple[float, float]) -> tuple[float, float]:
    """Return the encoded thresholds over which a value is off the bottom of its range, and under which off the top."""
    return group.encoded(ends[0]) + END_SLACK, group.encoded(ends[1]) - END_SLACK


def raw_ends(group: Group, ends: tuple[float, float]) -> tuple[float, float]:
    """Return the thresholds of `encoded_ends` in raw units."""
    if not group.is_log_coded:
        return ends[0] + END_SLACK * group.unit, ends[1] - END_SLACK * group.unit
    bottom, top = group.origin + group.from_log_code(np.array(encoded_ends(group, ends)))
    return bottom, top


def _feature_factors(plan: Plan) -> Iterator[Factor]:
    design, features = plan.design, plan.job.encoded_features
    starts = np.cumsum([0, *(group.width for group in design.main_effects)]).tolist()
    for column, numbered in itertools.groupby(enumerate(design.main_effects), lambda pair: pair[1].column):
        groups = dict(numbered)
        feature = features[column]
        if isinstance(feature, ResolvedCategory) or (isinstance(feature, ResolvedNumber) and feature.bins):
            rules = _rules_on(plan, column)
            if isinstance(feature, ResolvedCategory):
                ruled_out = _levels_ruled_out(feature, rules, plan.job.data.key_of(column))
            else:
                ruled_out = _bins_ruled_out(feature, rules)
            if design.imputes:
                ruled_out.append(any(not isinstance(rule, RuleIfPresent) for rule in rules))
            yield Factor(column, "levels", [starts[index] for index in groups], ruled_out, design.imputes)
            continue
        number = feature if isinstance(feature, ResolvedNumber) else ResolvedNumber(type="number", range=feature.range)
        for index, group in groups.items():
            if group.kind == "number" and not group.is_embedded:
                yield _number_factor(plan, column, number, index, starts[index])


def _number_factor(plan: Plan, column: str, feature: ResolvedNumber, group: int, place: int) -> Factor:
    low, high = feature.range
    minimum, maximum = _allowed_interval(_rules_on(plan, column))
    return Factor(column, "number", [place], [maximum <= low, minimum >= high], group=group, ends=number_ends(feature))


def _rules_on(plan: Plan, column: str) -> list[Rule]:
    """List the rules that can empty a set of this column.

    A rule on a contributed number cannot, since rounding may let a row through.
    """
    questions = plan.contributed.terms.columns if plan.contributed else {}
    if any(fold(name) == fold(column) and asked.type == "number" for name, asked in questions.items()):
        return []
    data = plan.job.data
    rules = [rule for rule in data.where if isinstance(rule, Rule)]
    for expression in data.rule_expressions.values():
        rules += implied_rules(expression, lambda name: getattr(data.expression_of(name), "type", None) == "text")
    return [rule for rule in rules if fold(rule.column) == fold(column)]


def _levels_ruled_out(feature: ResolvedCategory, rules: Sequence[Rule], key: Callable[[Level], str]) -> list[bool]:
    values = feature.values
    ruled_out = [not _passes(value, rules, key) for value in values]
    if feature.other:
        listed = set(map(key, values))
        ruled_out.append(any(rule.among and set(map(key, rule.among)) <= listed for rule in rules))
    return ruled_out


def _bins_ruled_out(feature: ResolvedNumber, rules: Sequence[Rule]) -> list[bool]:
    """Tell for each bin whether the rules empty it. The outer bins also hold the values that are clamped."""
    minimum, maximum = _allowed_interval(rules)
    edges = [-math.inf, *bin_edges(feature)[1:-1], math.inf]
    return [maximum < start or minimum >= stop for start, stop in itertools.pairwise(edges)]


def _passes(value: Level, rules: Sequence[Rule], key: Callable[[Level], str]) -> bool:
    level = key(value)
    for rule in rules:
        if (rule.among and level not in map(key, rule.among)) or level in map(key, rule.not_in or []):
            return False
    minimum, maximum = _allowed_interval(rules)
    return not is_number(value) or minimum <= float(level) <= maximum


def _allowed_interval(rules: Sequence[Rule]) -> tuple[float, float]:
    """An interval that holds every number that passes the rules."""
    intervals = [(-math.inf, math.inf)]
    for rule in rules:
        if rule.bounds and not rule.is_on_dates:
            intervals.append(rule.bounds)
        if numbers := [float(level_key(value)) for value in rule.among or [] if is_number(value)]:
            intervals.append((min(numbers), max(numbers)))
    return max(low for low, _ in intervals), min(high for _, high in intervals)
