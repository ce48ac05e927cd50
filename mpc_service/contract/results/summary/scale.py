"""The scale on which a model's effects are reported: as ratios if its kind has such, or else as coefficients."""

import math
from typing import NamedTuple

from mpc_service.contract.models.fitted import Interval
from mpc_service.contract.results.summary.formatting import estimate_text, ratio_text
from mpc_service.contract.results.summary.table import Line

_LARGEST_LOG_RATIO = 700  # A float cannot hold a much larger ratio.


class Scale(NamedTuple):
    """Turns coefficients and their linear combinations into the effects that a paper prints."""

    ratio_name: str | None

    @property
    def no_effect(self) -> float:
        """The effect that a coefficient of 0 stands for."""
        return 1 if self.ratio_name else 0

    def heading(self, has_intervals: bool = True) -> str:
        """Name a column of effects, such as "Odds ratio (95% CI)"."""
        name = (self.ratio_name or "coefficient").capitalize()
        return f"{name} (95% CI)" if has_intervals else name

    def line(self, label: str, coefficient: float | None, interval: Interval | None, *texts: str) -> Line:
        """Make a line whose first text is the effect of a coefficient, and whose further ones are `texts`."""
        if not self.ratio_name or coefficient is None:
            return Line(label, [estimate_text(coefficient, interval), *texts], value=coefficient, interval=interval)
        ratio = _ratio(coefficient)
        ratio_interval = (_ratio(interval[0]), _ratio(interval[1])) if interval else None
        return Line(label, [ratio_text(ratio, ratio_interval), *texts], value=ratio, interval=ratio_interval)


def _ratio(coefficient: float) -> float:
    return math.exp(min(max(coefficient, -_LARGEST_LOG_RATIO), _LARGEST_LOG_RATIO))
