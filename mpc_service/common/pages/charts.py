"""Draws the plots of a result, each as SVG."""

import math
from typing import Any

from mpc_service.common.pages.plots import log_axis, shorten, svg
from mpc_service.contract.results.result import Metrics
from mpc_service.contract.results.summary import Cell
from mpc_service.contract.stats.values import StatisticResult

MAX_PLOT_ROWS = 40  # A forest plot or a bar chart with more rows than this would be unreadable.
_MAX_LOG_RATIO = 14  # A ratio of over a million, or under a millionth, would leave any axis.
_MAX_LEGEND_ENTRIES = 10

Point = tuple[str, Cell, Cell]  # A name, a value and its interval.


def forest(points: list[Point], last_column: str) -> str | None:
    """Draw a forest plot of coefficients, or return None if there are none or too many.

    If the last column of their table is a ratio, such as the odds ratio, it shows those ratios on a logarithmic axis.
    """
    if not 0 < len(points) <= MAX_PLOT_ROWS:
        return None
    unit = "per level, or per standard deviation"
    numbers = [number for _, value, interval in points for number in _numbers(value, interval)]
    if last_column.endswith("ratio") and all(abs(number) < _MAX_LOG_RATIO for number in numbers):
        ratios: list[Point] = [(name, _exp(value), _exp(interval)) for name, value, interval in points]
        return _dots(ratios, f"{last_column} {unit}", reference=1)
    return _dots(points, f"coefficient {unit}", reference=0)


def bars(rows: list[tuple[str, list[Cell]]], x_label: str) -> str | None:
    """Draw a bar for the first cell of each row of a table, with any interval from its second cell.

    There is no chart if the table has too many rows, or no value.
    """
    points: list[Point] = [(name, cells[0], cells[1] if len(cells) > 1 else None) for name, cells in rows]
    if len(points) > MAX_PLOT_ROWS or all(value is None for _, value, _ in points):
        return None
    return _dots(points, x_label, reference=None)


def roc(curves: dict[str, Metrics]) -> str:
    """Plot the ROC curves of named models on one pair of axes, with each AUC in the legend."""

    def draw(axes: Any) -> None:
        lines = []
        legend = []
        for name, metrics in curves.items():
            points = metrics.roc or []
            false_positive_rates = [1, *(point.false_positive_rate for point in points), 0]
            true_positive_rates = [1, *(point.true_positive_rate for point in points), 0]
            lines += axes.plot(false_positive_rates, true_positive_rates, marker=".")
            legend.append(f"{shorten(name)} AUC {metrics.auc:.3f}")
        _diagonal(axes, "false positive rate", "true positive rate")
        axes.legend(lines, legend, loc="lower right")

    return svg(draw)


def calibration(metrics: Metrics) -> str:
    """Plot the observed share of positives against the predicted probability, for each bin that has rows."""

    def draw(axes: Any) -> None:
        shown = [part for part in metrics.calibration or [] if part.predicted is not None]
        axes.plot([part.predicted for part in shown], [part.observed for part in shown], marker="o")
        _diagonal(axes, "predicted probability", "share that was positive")

    return svg(draw)


def survival(statistic: StatisticResult) -> str:
    """Plot a Kaplan-Meier curve for each group, with the band of its intervals."""
    values: Any = statistic.value
    bands: Any = statistic.interval or statistic.confidence
    if not any(isinstance(curve, dict) for curve in values.values()):  # The statistic has no groups.
        values = {"all": values}
        bands = {"all": bands}
    labels = statistic.labels[0] if statistic.labels else {}
    curves = {name: curve for name, curve in values.items() if curve}

    def draw(axes: Any) -> None:
        lines = []
        for name, curve in curves.items():
            times = [float(time) for time in curve]
            surviving = [math.nan if share is None else share for share in curve.values()]
            lines += axes.step([min(0, times[0]), *times], [1, *surviving], where="post")
            band = (bands or {}).get(name) or {}
            intervals = [band.get(time) or (math.nan, math.nan) for time in curve]
            lows, highs = zip(*intervals, strict=True)
            axes.fill_between(times, lows, highs, step="post", alpha=0.15, color=lines[-1].get_color(), lw=0)
        axes.set(xlabel="time", ylabel="share without the event", ylim=(0, 1.02))
        if 1 < len(lines) <= _MAX_LEGEND_ENTRIES:
            axes.legend(lines, [shorten(labels.get(name, name)) for name in curves], loc="lower left")

    return svg(draw, width=6)


def _dots(points: list[Point], x_label: str, reference: float | None) -> str:
    """Draw a row for each point, as a dot beside a line at `reference` or, if that is None, as a bar.

    A reference of 1 is for ratios, and makes the axis logarithmic.
    """

    def draw(axes: Any) -> None:
        for row, (_, value, interval) in enumerate(points):
            if value is not None and reference is None:
                axes.barh(row, value, color="#9cc3e6")
            elif value is not None:
                axes.plot(value, row, "s", color="C0", markersize=5)
            if isinstance(interval, tuple):
                axes.hlines(row, *interval, color="#17324d")
        axes.set_yticks(range(len(points)), [shorten(name) for name, *_ in points])
        axes.set(xlabel=x_label, ylim=(len(points) - 0.5, -0.5))
        if reference is not None:
            axes.axvline(reference, color="grey", linestyle=":")
        if reference:
            axes.set_xscale("log")
            log_axis(axes.xaxis)

    return svg(draw, height=0.8 + 0.24 * len(points), width=6.4 if reference is not None else 4.6)


def _diagonal(axes: Any, x_label: str, y_label: str) -> None:
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.set(xlabel=x_label, ylabel=y_label)


def _numbers(*cells: Cell) -> list[float]:
    """Return the values and the ends of the intervals among the cells."""
    numbers: list[float] = []
    for cell in cells:
        if isinstance(cell, tuple):
            numbers.extend(cell)
        elif cell is not None:
            numbers.append(cell)
    return numbers


def _exp(cell: Cell) -> Cell:
    if cell is None:
        return None
    if isinstance(cell, tuple):
        return math.exp(cell[0]), math.exp(cell[1])
    return math.exp(cell)
