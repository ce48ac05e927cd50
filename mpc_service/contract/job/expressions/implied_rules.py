"""Finds the rules on single columns that an expression of `data.where` implies, as far as its form shows them.

The disclosure limits need them to tell which levels and bins the job itself has emptied.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

from mpc_service.contract.job.declarations import Rule
from mpc_service.contract.job.expressions.expression import Expression
from mpc_service.contract.job.expressions.operations import Step


class RuleIfPresent(Rule):
    """A rule that a missing value passes, as it does `not coalesce(ward in ["icu"], false)`."""


def implied_rules(expression: Expression, is_text: Callable[[str], bool]) -> list[Rule]:
    """List rules that every row passes in which the expression is true. One may ask only that a value be present.

    `is_text` tells whether a column is derived as a text.
    """
    return list(_implied(expression, len(expression.steps) - 1, True, is_text))


def _implied(expression: Expression, place: int, holds: bool, is_text: Callable[[str], bool]) -> Iterator[Rule]:
    """Yield what follows from the step at `place` being true or, unless it `holds`, false."""
    steps = expression.steps
    step = steps[place]
    listed = "among" if holds else "not_in"
    for name in _names(expression, place):
        yield _rule(name, among=[int(holds)])
    if step.operation == "not":
        yield from _implied(expression, step.inputs[0], not holds, is_text)
    elif step.operation == ("and" if holds else "or"):
        for own in step.inputs:
            yield from _implied(expression, own, holds, is_text)
    elif step.operation == "coalesce" and _is_false(steps[step.inputs[1]]):
        test = step.inputs[0]
        rules = _implied(expression, test, holds, is_text)
        if holds:
            yield from rules
        elif steps[test].operation in ("among", "in"):
            yield from (RuleIfPresent.model_construct(**dict(rule)) for rule in rules)
    elif step.operation == "among":
        yield _rule(step.column, **{listed: list(step.values)})
    elif step.operation == "blank" and not holds:
        yield _rule(step.column)
    elif step.operation == "is_missing" and not holds:
        yield from map(_rule, _names(expression, step.inputs[0]))
    elif step.operation == "in":
        for name in _names(expression, step.inputs[0]):
            values = [expression.levels[int(own)] for own in step.values] if is_text(name) else list(step.values)
            yield _rule(name, **{listed: values})
    elif step.operation == "<":
        for own, other, is_left in ((*step.inputs, True), (*step.inputs[::-1], False)):
            if steps[other].operation == "constant":
                is_upper = is_left == holds
                bound = steps[other].values[0]
                if holds:  # The comparison is then a strict one.
                    bound = math.nextafter(bound, -math.inf if is_upper else math.inf)
                key = "at_most" if is_upper else "at_least"
                yield from (_rule(name, **{key: bound}) for name in _names(expression, own))


def _is_false(step: Step) -> bool:
    return step.operation == "constant" and step.values[0] == 0


def _names(expression: Expression, place: int) -> list[str]:
    """Name the raw or derived columns whose values a step gives."""
    step = expression.steps[place]
    raw = [step.column] if step.operation == "number" else []
    return raw + [name for name, own in expression.derived if own == place]


def _rule(column: str, **conditions: Any) -> Rule:
    return Rule.model_construct(column=column, **conditions)
