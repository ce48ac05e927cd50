"""Works out exact curves of survival and of cumulative incidence from their opened counts."""

from collections.abc import Iterator

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.job.design import level_name
from mpc_service.contract.models.cards import Opened
from mpc_service.contract.plan.outputs import SHOWN, TEST, TICKS
from mpc_service.contract.privacy.disclosure_limits import ENFORCED
from mpc_service.contract.stats import incidence, survival
from mpc_service.contract.stats.tables import Floats, Tabulation
from mpc_service.contract.stats.values import Incidence, StatisticResult


def read_curves(table: Tabulation, opened: Opened, output: str) -> tuple[StatisticResult, list[str]]:
    """Make curves from exact cells, which hold each cause's events at each time and then the rows at risk."""
    label = required(table.survival)
    cells, shown = (opened[name].reshape(table.lines, -1, table.times) for name in (output, output + SHOWN))
    usable = np.where((shown > 0) & (cells[:, -1:] > 0), cells, np.nan).swapaxes(0, 1)
    if table.has_exact_times:
        ticks = opened[output + TICKS]
        usable = usable[..., ticks > 0]
        times = [level_name(label.time_of(tick)) for tick in ticks[ticks > 0]]
    else:
        times = required(table.kind.keys(table))
    by_cause, at_risk = usable[:-1], usable[-1]
    events = by_cause.sum(0)

    alive, ends = survival.kaplan_meier(events, at_risk)
    sums = opened.get(output + TEST)
    result = StatisticResult(
        value=table.keyed(alive, times),
        confidence=table.keyed(ends, times),
        at_risk=table.keyed(at_risk, times),
        log_rank=None if sums is None else survival.log_rank(sums[:, 0], sums[:, 1:]),
    )
    warnings = list(_early_ends(table, opened, output))
    if table.kind.is_by_cause:
        result.causes = {
            cause: _incidence(table, times, own, events, at_risk)
            for cause, own in zip(label.causes, by_cause, strict=True)
        }
        warnings += _reach_of_tests(table, times, at_risk, result.causes)
    return result, warnings


def _incidence(table: Tabulation, times: list[str], own: Floats, events: Floats, at_risk: Floats) -> Incidence:
    value, error, ends = (table.keyed(figures, times) for figures in incidence.aalen_johansen(own, events, at_risk))
    lines, steps = _tested(at_risk)
    tested = np.ix_(lines, steps)
    test = incidence.gray(own[tested], events[tested], at_risk[tested]) if len(lines) > 1 else None
    return Incidence(value=value, standard_error=error, confidence=ends, gray=test)


def _tested(at_risk: Floats) -> tuple[np.ndarray, np.ndarray]:
    """Give the places of the lines that have a curve, and of the times at which all of those are shown."""
    is_shown = ~np.isnan(at_risk)
    lines = np.flatnonzero(is_shown.any(1))
    return lines, np.flatnonzero(is_shown[lines].all(0))


def _reach_of_tests(
    table: Tabulation, times: list[str], at_risk: Floats, causes: dict[str, Incidence]
) -> Iterator[str]:
    """Say which times and groups Gray's tests cover, since the counts that are hidden play no part in them."""
    if not table.by:
        return
    if untested := [cause for cause, curves in causes.items() if not curves.gray]:
        yield (
            f"{table.name!r} has no Gray's test for cause {', '.join(untested)}: no such event is shown while two "
            "groups have curves."
        )
    if len(untested) < len(causes):
        lines, steps = _tested(at_risk)
        left_out = ", ".join(repr(level) for line, level in enumerate(table.by.levels) if line not in lines)
        yield (
            f"Gray's tests of {table.name!r} cover the events up to time {times[steps[-1]]}, the last that all its "
            f"curves show{f', and leave out the groups without a curve: {left_out}' if left_out else ''}."
        )


def _early_ends(table: Tabulation, opened: Opened, output: str) -> Iterator[str]:
    if table.has_exact_times and opened[ENFORCED]:
        yield (
            f"Under the disclosure limits the curves of {table.name!r} end at the first time with too few events, "
            "which exact times nearly always have. Set data.label.step to get longer curves."
        )
    elif not opened[output + SHOWN].all():
        yield f"The curves of {table.name!r} end where fewer rows than an owner's least_count are at risk."
