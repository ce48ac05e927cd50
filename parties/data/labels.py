"""Checks the columns of an owner's label, each as its role in the label requires."""

from collections.abc import Callable

import numpy as np

from mpc_service.common.reading.cells import Cells
from mpc_service.contract.errors import required
from mpc_service.contract.job.resolved import ResolvedNumber, ResolvedSurvivalLabel
from mpc_service.contract.plan.plan import Plan
from parties.data.columns import Checker, Column
from parties.data.texts import check_text


def check_label(plan: Plan, checker: Checker, cells_of: Callable[[str], Cells]) -> Column:
    """Check the label's column that `checker` names. A survival label has a time, an event, any start and strata."""
    name = checker.name
    cells = cells_of(name)
    if text := plan.job.data.text_label:
        return check_text(checker, cells, is_chat=text.type == "chat")
    if number := plan.design.label:
        return checker.number(cells, ResolvedNumber(type="number", range=number.bounds))
    label = plan.job.data.label
    if not isinstance(label, ResolvedSurvivalLabel):
        return checker.classes(cells, plan.design.class_values)
    if name == label.column:
        return checker.times(cells, label, bool(plan.job.privacy))
    if name == label.start:
        return checker.starts(cells, cells_of(label.column), label)
    if name == label.event and required(plan.design.survival).causes:
        return _competing_events(checker, cells, label)
    if name == label.event:
        event = checker.classes(cells, [label.negative, label.positive])
        return event._replace(raw=lambda rows: event.raw(rows)[:, 1:])
    stratum = label.strata[name]
    checker = checker._replace(codes=[*checker.codes, *stratum.missing])
    return checker.classes(cells, [[value] for value in stratum.values], stratum.other)


def _competing_events(checker: Checker, cells: Cells, label: ResolvedSurvivalLabel) -> Column:
    """Give an indicator of an event of any cause, and then one for each cause."""
    ending = checker.classes(cells, [label.negative, *([cause] for cause in label.positive)])
    # The first indicator, that of censoring, becomes that of an event of any cause.
    any_then_each = np.eye(1 + len(label.positive))
    any_then_each[:, 0] = 1 - any_then_each[:, 0]
    return ending._replace(raw=lambda rows: ending.raw(rows) @ any_then_each)
