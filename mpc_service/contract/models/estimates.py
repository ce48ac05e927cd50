"""A regression's table of coefficients, its contrasts and its tests, with Wald intervals and p-values."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import special

from mpc_service.contract.models.fitted import ChiSquareTest, Contrast, Estimates

Floats = NDArray[np.float64]

_LARGEST_EXPONENT = 709  # Whose exponential a float can hold.


def estimates_table(
    names: list[str], values: Floats, errors: Floats | None, degrees_of_freedom: float, has_ratios: bool
) -> Estimates:
    """Tabulate coefficients in raw units. A figure is null if it is not finite, or its standard error is unknown."""
    coefficients = dict(zip(names, values.tolist(), strict=True))
    intercept = coefficients.pop("intercept", None)
    is_known = np.ones(len(names), bool) if errors is None else errors > 0

    def by_name(figures: np.ndarray) -> dict[str, object]:
        is_valid = is_known & np.isfinite(np.column_stack([figures])).all(1)
        rows = zip(names, figures.tolist(), is_valid, strict=True)
        return {name: figure if valid else None for name, figure, valid in rows}

    columns = {}
    with np.errstate(all="ignore"):
        if has_ratios:
            columns["ratios"] = by_name(np.exp(values))
        if errors is not None:
            margin = special.stdtrit(degrees_of_freedom, 0.975) * errors
            columns["standard_errors"] = by_name(errors)
            columns["intervals"] = by_name(np.column_stack([values - margin, values + margin]))
            columns["p_values"] = by_name(2 * special.stdtr(degrees_of_freedom, -np.abs(values / errors)))
    return Estimates.model_validate({"intercept": intercept, "coefficients": coefficients, **columns})


def add_ratio_intervals(table: Estimates, separated: list[str]) -> None:
    """Add the intervals of a table's ratios. One is null if it is not finite, or its coefficient is separated."""
    if table.ratios is None or table.intervals is None:
        return
    table.ratio_intervals = dict.fromkeys(table.intervals)
    for name, interval in table.intervals.items():
        if interval and name not in separated and interval[1] < _LARGEST_EXPONENT:
            table.ratio_intervals[name] = math.exp(interval[0]), math.exp(interval[1])


def contrast_of(estimate: float, error: float, degrees_of_freedom: float) -> Contrast:
    """Give an estimate its interval and p-value, unless its standard error is unknown."""
    if not error > 0:
        return Contrast(estimate=estimate, standard_error=None, interval=None, p=None)
    margin = float(special.stdtrit(degrees_of_freedom, 0.975)) * error
    p = float(2 * special.stdtr(degrees_of_freedom, -abs(estimate / error)))
    return Contrast(estimate=estimate, standard_error=error, interval=(estimate - margin, estimate + margin), p=p)


def chi_square_test(statistic: float, count: int, degrees_of_freedom: float = math.inf) -> ChiSquareTest:
    """Test `count` coefficients. If their covariance has finite degrees of freedom, p is that of the F test."""
    if math.isinf(degrees_of_freedom):
        p = special.chdtrc(count, statistic)
    else:
        p = special.fdtrc(count, degrees_of_freedom, statistic / count)
    return ChiSquareTest(chi2=statistic, df=count, p=float(p))
