"""The changes that encoding can make to an owner's values, which a job accounts for column by column.

This is the one list of them. An owner's node refuses to make a change that is not on it, the parties count each on
shares, and `contract.results.account` reports the counts.
"""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from mpc_service.contract.job.data_section import Data
from mpc_service.contract.job.declarations import NumberFeature, NumberLabel, SurvivalLabel
from mpc_service.contract.job.expressions.intervals import values_of
from mpc_service.contract.job.resolved import (
    EncodedFeature,
    ResolvedArray,
    ResolvedCategory,
    ResolvedSurvivalLabel,
)
from mpc_service.contract.levels import level_key
from mpc_service.contract.plan.plan import Plan

ChangeKind = Literal["imputed", "omitted", "merged", "clamped", "rounded", "undefined"]

# An exact statistic keeps about 11 digits of a column's range. A value below this part of it has under three left.
FAINT = 1e-9


class Change(NamedTuple):
    """One way in which the values of one column can be changed.

    Attributes:
        column: The column's name, as the job has it, or the text of an expression in `data.where`.
        kind: A missing value is `imputed` in a model, and `omitted` from a statistic. A value that a category does not
            list is `merged` into its level "(other)". One outside its range is `clamped`. A survival time is `rounded`
            to its step, and so is a number that is too small beside its range for a statistic to keep its digits.
            An expression is `undefined` where it divides by zero, say, and then gives a missing value. That can take
            its row out, so this kind alone is counted before rows are dropped or held out.
        width: How many values each row has in the column.
    """

    column: str
    kind: ChangeKind
    width: int = 1


def changes_of(plan: Plan) -> list[Change]:
    """List every change that the job can make to a value, in the order of its columns."""
    job = plan.job
    if not job.reads_rows:
        return []
    changes: list[Change] = []
    for name, feature in job.encoded_features.items():
        changes += _of_feature(plan, name, feature)
    changes += _of_label(plan)
    if job.data.weight_column:
        changes.append(Change(job.data.weight_column.column, "clamped"))
    return changes + [Change(name, "undefined") for name in can_be_undefined(job.data)]


def owner_of(plan: Plan, change: Change) -> str:
    """Name the party that makes a change, under a column split."""
    rule = plan.job.data.rule_expressions.get(change.column) if change.kind == "undefined" else None
    return plan.owner(rule.columns[0] if rule else change.column)


def is_derived(data: Data, column: str) -> bool:
    """Tell whether a column's values are judged as derived ones, which a start's are too if its stop is derived.

    Such a value never fails a job, since that could tell of one person. If it does not fit, it is undefined.
    """
    label = data.label
    is_start = isinstance(label, SurvivalLabel) and column == label.start
    return any(map(data.expression_of, [column, label.column] if label and is_start else [column]))


def can_be_undefined(data: Data) -> list[str]:
    """List the derived columns that can be undefined or unfit for their role, and the rules that can be undefined."""
    if not data.expressions:
        return []
    names = [name for name, expression in data.derived_columns.items() if expression.is_partial]
    names += [name for name in data.declarations if is_derived(data, name) and not always_fits(data, name)]
    names += [text for text, expression in data.rule_expressions.items() if expression.is_partial]
    return list(dict.fromkeys(names))


def always_fits(data: Data, column: str) -> bool:
    """Tell whether a derived column's form shows that its declaration has a place for each of its values."""
    role = data.declarations[column]
    if isinstance(role, NumberFeature | NumberLabel) or role is data.offset or role is data.exposure:
        return True
    if getattr(role, "other", False):
        return True
    listed = {
        level_key(value) for key in ("values", "negative", "positive") for value in getattr(role, key, None) or []
    }
    expression = data.expression_of(column)
    values = values_of(expression, lambda _: None) if expression else None
    return values is not None and set(map(level_key, values)) <= listed


def imputed_columns(plan: Plan) -> list[str]:
    """List the features of a model that may have gaps to fill."""
    in_model = {group.column for group in plan.design.main_effects}
    return [change.column for change in changes_of(plan) if change.kind == "imputed" and change.column in in_model]


def counted_changes(plan: Plan) -> list[Change]:
    """List the changes whose pooled counts the job opens.

    Under privacy an exact count would be outside the guarantee. A prediction's are told to each owner alone.
    """
    if plan.format < 5 or plan.job.privacy or plan.job.predicts:
        return []
    return changes_of(plan)


def _of_feature(plan: Plan, name: str, feature: EncodedFeature) -> Iterator[Change]:
    job = plan.job
    if isinstance(feature, ResolvedArray) and name not in job.data.embedded:  # A gap in an array is an error.
        yield Change(name, "clamped", math.prod(feature.shape))
        return
    is_complete = name in plan.complete and not plan.contributed
    if not job.drops_incomplete_rows and name not in job.data.required and not is_complete:
        yield Change(name, "omitted" if job.statistics else "imputed")
    if isinstance(feature, ResolvedCategory):
        # A statistic shows "(other)" as a level of its own, whose count its table may have to hide.
        if feature.other and not job.statistics:
            yield Change(name, "merged")
        if plan.contributed:  # An upload can hold an index past the last value.
            yield Change(name, "clamped")
    elif name not in job.data.embedded:
        yield Change(name, "clamped")
        if job.statistics:
            yield Change(name, "rounded")


def _of_label(plan: Plan) -> Iterator[Change]:
    label = plan.job.data.label
    if label and plan.design.label:
        yield Change(label.column, "clamped")
    if isinstance(label, ResolvedSurvivalLabel):
        yield Change(label.column, "clamped")
        if label.step:
            yield Change(label.column, "rounded")
        for name, stratum in label.strata.items():
            if stratum.other:
                yield Change(name, "merged")
