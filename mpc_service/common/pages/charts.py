"""Draws the plots of a result, each as SVG."""

import math
import textwrap
from typing import Any

from mpc_service.common.pages.plots import log_axis, shorten, svg
from mpc_service.common.process import one_line
from mpc_service.contract.results.result import Metrics
from mpc_service.contract.results.summary.curves import Curves
from mpc_service.contract.results.summary.descriptive import Stage
from mpc_service.contract.results.summary.formatting import LEFT_OUT, NOT_AVAILABLE, NOT_ESTIMABLE, count_text
from mpc_service.contract.results.summary.inference import GOOD_BALANCE
from mpc_service.contract.results.summary.table import Layout, Line, Row

MAX_PLOT_ROWS = 40  # A forest plot or a bar chart with more rows than this would be unreadable.
_MAX_LEGEND_ENTRIES = 10
_WIDEST_RATIO = 100  # A ratio beyond this or its reciprocal does not stretch the axis, and gets an arrow.
_INK = "#17324d"
_LINE_STYLES = ("-", "--", "-.", ":")  # Curves must differ in black and white too.
_LETTER_POINTS = 6  # About the width of a letter.
_BOX_LETTERS = 40
_IN_PLACE_OF_EFFECTS = (LEFT_OUT, NOT_AVAILABLE, NOT_ESTIMABLE)


def forest(layout: Layout) -> str | None:
    """Draw the effects of a table as a forest plot, with the table's own lines and units.

    There is none for a single effect, or for too many.
    """
    lines = _plotted_lines(layout.lines)
    effects = [line for line in lines if line.value is not None and (line.interval or line.value != layout.no_effect)]
    if layout.no_effect is None or len(effects) < 2 or len(lines) > MAX_PLOT_ROWS:
        return None
    ends = [end for line in effects for end in (*(line.interval or ()), line.value) if end is not None]
    left, right = _axis_ends([*ends, layout.no_effect], is_logarithmic=bool(layout.no_effect))
    label_points = _LETTER_POINTS * max(len(shorten(line.label)) for line in lines) + 20

    def draw(axes: Any) -> None:
        for row, line in enumerate(lines):
            _write_beside(axes, shorten(line.label), row, 0, 12 * line.is_indented - label_points)
            if line.texts:
                _write_beside(axes, line.texts[0], row, 1, 10)
            _draw_effect(axes, row, line, left, right, is_reference=line not in effects)
        axes.axvline(layout.no_effect, color="grey", linestyle=":")
        axes.set(xlabel=layout.headings[0], xlim=(left, right), ylim=(len(lines) - 0.5, -0.5), yticks=[])
        axes.spines["left"].set_visible(False)
        if layout.no_effect:
            axes.set_xscale("log")
            log_axis(axes.xaxis)

    return svg(draw, height=0.7 + 0.23 * len(lines), width=7.2)


def _plotted_lines(lines: list[Line]) -> list[Line]:
    """Keep the lines that have an effect or say why they lack one, and the names of their terms."""
    kept = []
    term = None
    for line in lines:
        has_effect = line.value is not None or any(text in _IN_PLACE_OF_EFFECTS for text in line.texts[:1])
        if not line.is_indented:
            term = None if has_effect else line
        if has_effect:
            kept += [term, line] if term else [line]
            term = None
    return kept


def _axis_ends(values: list[float], is_logarithmic: bool) -> tuple[float, float]:
    if is_logarithmic:
        values = [value for value in values if 1 / _WIDEST_RATIO <= value <= _WIDEST_RATIO]
    low, high = min(values), max(values)
    if not is_logarithmic:
        margin = 0.06 * (high - low) or 1
        return low - margin, high + margin
    factor = (high / low) ** 0.06 if high > low else 2
    return low / factor, high * factor


def _draw_effect(axes: Any, row: int, line: Line, left: float, right: float, is_reference: bool) -> None:
    """Draw an effect and its interval, with an arrow where they leave the axis."""
    if line.value is None:
        return
    low, high = line.interval or (line.value, line.value)
    if low < right and high > left:
        axes.hlines(row, max(low, left), min(high, right), color=_INK)
    if left <= line.value <= right:
        axes.plot(line.value, row, "s", color=_INK, markersize=5, markerfacecolor="white" if is_reference else _INK)
    for leaves, end, arrow in ((low < left, left, "<"), (high > right, right, ">")):
        if leaves:
            axes.plot(end, row, arrow, color=_INK, markersize=5, clip_on=False)


def _write_beside(axes: Any, text: str, row: int, side: int, points: float) -> None:
    """Write a text so many points to the right of the axes' left side (0) or right side (1)."""
    place = {"xycoords": ("axes fraction", "data"), "textcoords": "offset points"}
    axes.annotate(text, (side, row), (points, 0), va="center", **place)


def bars(rows: list[Row], x_label: str) -> str | None:
    """Draw a bar for the first cell of each row of a table, with any interval from its second cell.

    There is no chart if the table has too many rows, or no value.
    """
    if len(rows) > MAX_PLOT_ROWS or all(cells[0] is None for _, cells in rows):
        return None

    def draw(axes: Any) -> None:
        for row, (_, (value, *others)) in enumerate(rows):
            if value is not None:
                axes.barh(row, value, color="#9cc3e6")
            if others and isinstance(others[0], tuple):
                axes.hlines(row, *others[0], color=_INK)
        _name_rows(axes, rows, x_label)

    return svg(draw, height=0.8 + 0.24 * len(rows))


def balance(rows: list[Row]) -> str | None:
    """Plot each covariate's standardised mean difference before and after weighting."""
    if len(rows) > MAX_PLOT_ROWS:
        return None

    def draw(axes: Any) -> None:
        for column, (label, colour) in enumerate([("Before weighting", "white"), ("After weighting", _INK)]):
            values = [math.nan if cells[column] is None else cells[column] for _, cells in rows]
            axes.plot(values, range(len(rows)), "o", color=_INK, markerfacecolor=colour, label=label)
        axes.axvspan(-GOOD_BALANCE, GOOD_BALANCE, color="grey", alpha=0.15, linewidth=0)
        axes.axvline(0, color="grey", linestyle=":")
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
        _name_rows(axes, rows, "Standardised mean difference")

    return svg(draw, height=1.1 + 0.24 * len(rows), width=5.6)


def _name_rows(axes: Any, rows: list[Row], x_label: str) -> None:
    axes.set_yticks(range(len(rows)), [shorten(name) for name, _ in rows])
    axes.set(xlabel=x_label, ylim=(len(rows) - 0.5, -0.5))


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
            legend.append(shorten(name) + ("" if metrics.auc is None else f" AUC {metrics.auc:.3f}"))
        _diagonal(axes, "1 - specificity", "Sensitivity")
        axes.legend(lines, legend, loc="lower right")

    return svg(draw)


def calibration(metrics: Metrics) -> str:
    """Plot the observed share of positives against the predicted probability, for each bin that has rows."""

    def draw(axes: Any) -> None:
        shown = [part for part in metrics.calibration or [] if part.predicted is not None]
        axes.plot([part.predicted for part in shown], [part.observed for part in shown], marker="o")
        _diagonal(axes, "Predicted probability", "Observed proportion")

    return svg(draw)


def _diagonal(axes: Any, x_label: str, y_label: str) -> None:
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.set(xlabel=x_label, ylabel=y_label)


def step_curves(curves: Curves, time_name: str) -> str | None:
    """Plot each group's survival or incidence, with the band of its intervals and its numbers at risk below."""
    landmarks = curves.landmarks
    if not landmarks:
        return None
    groups = {name: points for name, points in curves.points.items() if points}
    is_named = len(groups) <= _MAX_LEGEND_ENTRIES
    counted = groups if is_named and curves.has_numbers_at_risk else {}
    is_survival = curves.cause is None

    def draw(axes: Any) -> None:
        lines = []
        for place, points in enumerate(groups.values()):
            known = {float(time): point for time, point in points.items() if point.value is not None}
            times = [min([0, *known]), *known]
            values = [int(is_survival), *(point.value for point in known.values())]
            lines += axes.step(times, values, where="post", linestyle=_LINE_STYLES[place % len(_LINE_STYLES)])
            lows, highs = ([(own.interval or (math.nan,) * 2)[end] for own in known.values()] for end in (0, 1))
            axes.fill_between(times[1:], lows, highs, step="post", alpha=0.15, color=lines[-1].get_color(), lw=0)
        axes.set(xlabel=shorten(time_name), ylabel="Survival" if is_survival else "Cumulative incidence")
        axes.set_ylim(0, 1.02 if is_survival else None)
        axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
        if len(groups) > 1 and is_named:
            axes.legend(lines, list(map(shorten, groups)), loc="lower left" if is_survival else "upper left")
        if counted:
            axes.set_xticks(list(map(float, landmarks)), [f"{float(time):.6g}" for time in landmarks])
            _write_below(axes, "At risk", 0, 0, weight="bold")
        for row, (name, points) in enumerate(counted.items(), 1):
            _write_below(axes, shorten(name), 0, row, color=lines[row - 1].get_color())
            for time in landmarks:
                at_risk = points[time].at_risk if time in points else None
                _write_below(
                    axes, NOT_AVAILABLE if at_risk is None else count_text(at_risk), float(time), row, is_time=True
                )

    return svg(draw, height=3.6 + 0.2 * (len(counted) + bool(counted)), width=7)


def _write_below(axes: Any, text: str, x: float, row: int, is_time: bool = False, **style: str) -> None:
    """Write in a row of the table under the time axis: at a time, or else to the left of the axes."""
    offset = (0 if is_time else -16, -44 - 14 * row)
    place = {"xycoords": ("data" if is_time else "axes fraction", "axes fraction"), "textcoords": "offset points"}
    axes.annotate(text, (x, 0), offset, ha="center" if is_time else "right", annotation_clip=False, **place, **style)


def flow_chart(stages: list[Stage]) -> str:
    """Draw the selection of the cohort: a column of boxes with the rows that are left, and the exclusions beside it."""
    boxes: list[list[str]] = []
    for stage in stages:
        if boxes:
            boxes.append([f"Excluded, {_size(stage.excluded)}"])
        boxes.append([*(line for step in stage.steps for line in _wrapped(step)), _size(stage.rows)])
    heights = [len(lines) + 1.0 for lines in boxes]  # In lines of text.
    tops = [sum(heights[:place]) - 0.3 * place for place in range(len(boxes))]
    total = tops[-1] + heights[-1]
    stem, side = 0.33, 0.62

    def draw(axes: Any) -> None:
        frame = {"boxstyle": "square,pad=0.45", "facecolor": "white", "edgecolor": _INK}
        arrow = {"arrowstyle": "-|>", "color": _INK, "shrinkA": 0, "shrinkB": 0}
        for place, (lines, top, height) in enumerate(zip(boxes, tops, heights, strict=True)):
            middle = top + height / 2
            if place % 2:
                axes.annotate("", (side - 0.01, middle), (stem, middle), arrowprops=arrow)
                axes.text(side, middle, lines[0], va="center", bbox=frame)
                continue
            if place:
                axes.annotate("", (stem, top), (stem, tops[place - 2] + 1), arrowprops=arrow, zorder=1)
            axes.text(stem, middle, "\n".join(lines), ha="center", va="center", bbox=frame)
        axes.set(xlim=(0, 1), ylim=(total, 0))
        axes.set_axis_off()

    return svg(draw, height=0.15 + 0.175 * total, width=5.6)


def _size(rows: int | None) -> str:
    return "n hidden" if rows is None else f"n = {count_text(rows)}"


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(one_line(text), _BOX_LETTERS, max_lines=4, placeholder=" …")
