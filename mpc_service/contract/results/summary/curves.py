"""Survival and cumulative incidence curves, with their numbers at risk."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from mpc_service.contract.models.fitted import Interval
from mpc_service.contract.results.summary.formatting import NOT_AVAILABLE, count_text
from mpc_service.contract.results.summary.inference import chi_square_phrase
from mpc_service.contract.results.summary.table import INTERVAL, Layout, Line, Row, Table
from mpc_service.contract.stats.values import StatisticResult

_LANDMARKS = 6  # About so many times have their numbers at risk printed.
_LEAST_GAP = 1 / 12  # The part of the time axis that lies between two of them, so that their numbers do not overlap.


class Point(NamedTuple):
    """A curve's figures at one time. They are null once the curve has ended."""

    value: float | None
    interval: Interval | None
    at_risk: int | None


class Curves(NamedTuple):
    """The curves of one plot: those of survival, or those of one cause's incidence.

    Attributes:
        cause: The cause, or None for survival.
        points: Each group's points by their times, which are the same in all groups. Without groups, its name is "all".
        test: A sentence with the test between the groups, if there is one.
    """

    cause: str | None
    points: dict[str, dict[str, Point]]
    test: str | None

    @property
    def has_numbers_at_risk(self) -> bool:
        """Whether the curves are exact. Under privacy they have no numbers at risk."""
        return any(point.at_risk is not None for own in self.points.values() for point in own.values())

    @property
    def landmarks(self) -> list[str]:
        """A few of the curves' own times, about evenly spaced. The numbers at risk are known at no other."""
        times = list(
            dict.fromkeys(t for own in self.points.values() for t, point in own.items() if point.value is not None)
        )
        times.sort(key=float)
        if len(times) <= 2:
            return times
        first, last = float(times[0]), float(times[-1])
        spacing = _round_above((last - first) / _LANDMARKS)
        chosen = [times[0]]
        for time in times[1:]:
            previous = float(chosen[-1])
            passes_a_multiple = math.floor(float(time) / spacing + 1e-9) > math.floor(previous / spacing + 1e-9)
            if passes_a_multiple and float(time) - previous >= (last - first) * _LEAST_GAP:
                chosen.append(time)
        return chosen


def _round_above(length: float) -> float:
    power = 10.0 ** math.floor(math.log10(length))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= length * (1 - 1e-9))


def curves_of(statistic: StatisticResult, by: str | None) -> list[Curves]:
    """Read the survival curves of a statistic or, if it has causes, the incidence curves of each."""
    labels = statistic.labels[0] if statistic.labels and by else {}

    def grouped(figures: Any) -> dict[str, Any]:
        if not by:
            return {"all": figures or {}}
        return {f"{by}={labels.get(level, level)}": own or {} for level, own in (figures or {}).items()}

    def points(values: Any, intervals: Any) -> dict[str, dict[str, Point]]:
        ends = grouped(intervals)
        at_risk = grouped(statistic.at_risk)
        return {
            group: {
                time: Point(value, ends.get(group, {}).get(time), _whole(at_risk.get(group, {}).get(time)))
                for time, value in own.items()
            }
            for group, own in grouped(values).items()
        }

    if statistic.causes is None:
        sentence = None
        if test := statistic.log_rank:
            sentence = f"Log-rank test: {chi_square_phrase(test.chi_square, test.freedom, test.p_value)}."
        return [Curves(None, points(statistic.value, statistic.interval or statistic.confidence), sentence)]
    curves = []
    for cause, own in statistic.causes.items():
        gray = own.gray
        sentence = f"Gray's test for {cause}: {chi_square_phrase(gray.chi2, gray.df, gray.p)}." if gray else None
        curves.append(Curves(cause, points(own.value, own.confidence), sentence))
    return curves


def _whole(count: float | None) -> int | None:
    return None if count is None else round(count)


def curves_table(all_curves: list[Curves], time_name: str, is_noisy: bool) -> Table:
    """Tabulate curves at every time, and lay them out at their landmarks."""
    is_survival = all(curves.cause is None for curves in all_curves)
    rows: list[Row] = []
    lines = []
    for curves in all_curves:
        landmarks = curves.landmarks
        for group, points in curves.points.items():
            name = group if curves.cause is None else f"{curves.cause}  {group}"
            rows += [(name, [float(time), own.at_risk, own.value, own.interval]) for time, own in points.items()]
            lines.append(Line(group if curves.cause is None else f"Cause {curves.cause}, {group}"))
            for time in landmarks:
                point = points.get(time, Point(None, None, None))
                at_risk = [] if is_noisy else [NOT_AVAILABLE if point.at_risk is None else count_text(point.at_risk)]
                lines.append(Line(f"{time_name} {time}", [_percentages(point), *at_risk], is_indented=True))

    what = "survival" if is_survival else "incidence"
    headings = (
        [f"{what.capitalize()}, % (95% interval)"] if is_noisy else [f"{what.capitalize()}, % (95% CI)", "At risk"]
    )
    layout = Layout(headings, lines, list(_notes(all_curves, is_noisy)))
    title = "Kaplan-Meier estimates of survival" if is_survival else "Cumulative incidence under competing risks"
    return Table(["time", "at risk", what, INTERVAL], rows, title=title, layout=layout)


def _percentages(point: Point) -> str:
    if point.value is None:
        return NOT_AVAILABLE
    if not point.interval:
        return f"{100 * point.value:.1f}"
    low, high = point.interval
    return f"{100 * point.value:.1f} ({100 * low:.1f} to {100 * high:.1f})"


def _notes(all_curves: list[Curves], is_noisy: bool) -> Iterator[str]:
    yield from (curves.test for curves in all_curves if curves.test)
    if is_noisy:
        yield "Under privacy there are no numbers at risk."
    else:
        yield "The rows at risk are counted before the events of that time or, if times are rounded, of that step."
    yield "The CSV file has every time."
