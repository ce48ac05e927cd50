"""Renders matplotlib figures as SVG in one style, for pages and files."""

import io
import threading
import warnings
from collections.abc import Callable
from typing import Any

from mpc_service.common.process import one_line

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "plot",
    "text.parse_math": False,  # A name with dollar signs stays text.
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])
_drawing = threading.Lock()  # The style is process-wide.


def svg(draw: Callable[[Any], object], height: float = 3.6, width: float = 4.4) -> str:
    """Return the SVG of a figure on whose matplotlib axes `draw` has drawn. The sizes are in inches."""
    import matplotlib
    from matplotlib.figure import Figure

    with _drawing, matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure((width, height), layout="constrained")
        draw(figure.subplots())
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=_NO_METADATA)
    return text.getvalue()


def shorten(name: str) -> str:
    """Return a name that a user chose as one line, with its middle cut out if it is too long for a plot."""
    text = one_line(name)
    if len(text) <= 32:
        return text
    return f"{text[:20]}…{text[-11:]}"


def log_axis(axis: Any) -> None:
    """Label a logarithmic axis with plain numbers, since matplotlib's own labels are formulas.

    An axis with a short range also gets ticks between the powers of ten.
    """
    from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

    low, high = axis.get_view_interval()
    if high < 5 * low:
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    elif high < 300 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    else:
        axis.set_major_locator(LogLocator(subs=(1,)))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(lambda value, _: f"{value:g}")
