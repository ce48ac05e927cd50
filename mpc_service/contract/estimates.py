"""A regression's opened outputs, brought from the standardised table back to the units of the raw columns."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import special

from mpc_service.contract.design import level_name
from mpc_service.contract.outputs import (
    INVERSE_UNIT,
    Opened,
    intercept_divisor,
    padded_size,
    raw_scaling,
    table_precision,
    unused_levels,
)
from mpc_service.contract.plan import Plan
from mpc_service.contract.result import Estimates, FittedModel

Floats = NDArray[np.float64]


def add_estimates(model: FittedModel, plan: Plan, opened: Opened) -> list[str]:
    """Fill in `model`, and give the warnings that go with it."""
    design = plan.design
    names = np.array(["intercept", *design.input_names])
    groups = design.input_groups
    centres, gains = raw_scaling(plan, opened)
    is_linear, offsets = plan.model.kind == "linear", int(bool(plan.job.data.exposure))
    mean_count = centres[-1] if plan.is_poisson else 1  # The fit is of the counts over this.
    label_gain, label_centre = (gains[-1], centres[-1]) if is_linear else (1, math.log(mean_count))

    slopes = opened["weight:0"] * gains[groups] / label_gain
    slopes[:, :offsets] = 1
    values = np.column_stack([opened["bias:0"] / label_gain + label_centre - slopes @ centres[groups], slopes])
    if len(values) == design.classes:
        values = values[1:] - values[0]
    shown = np.array([True, *~unused_levels(plan, opened)[groups]])
    shown[1 : 1 + offsets] = False

    errors, freedom, warnings = None, math.inf, []
    if plan.by_newton:
        kept = opened["kept"] > 0
        rows, size = opened["tallies"][0], padded_size(plan.size)
        errors = opened["spread"] * [opened["intercept_scale"] * intercept_divisor(plan), *gains[groups]]
        errors[:, ~kept] = np.nan
        if is_linear:
            squares, freedom = max(float(opened["fit"]), 2.0**-40) * size, max(1, rows - kept.sum())
            scale = math.sqrt(squares / freedom / size) / label_gain
            model.log_likelihood = -rows / 2 * (math.log(2 * math.pi * squares / rows / label_gain**2) + 1)
            warnings += _rounding_warning(plan, opened, squares / rows, size / rows)
        else:
            scale = math.sqrt(INVERSE_UNIT / size / mean_count)
            model.log_likelihood = None if plan.is_poisson else float(opened["fit"])
            model.separated = names[opened["separated"].any(0) & kept].tolist()
        if plan.job.data.group:  # With the small-sample correction of Stata and statsmodels.
            model.groups = count = int(opened["groups"])
            correction = count / (count - 1) * (rows - 1) / max(1, rows - kept.sum() * len(values))
            scale = 2 * math.sqrt(correction / size) * (1 / label_gain if is_linear else INVERSE_UNIT)
            freedom = count - 1 if is_linear else freedom
            warnings += [f"With only {count} groups, clustered standard errors tend to be too small."] * (count < 30)
        errors *= scale
        model.redundant = names[shown & ~kept].tolist()
        model.converged = not model.separated

    tables = [
        _table(names[shown].tolist(), row[shown], None if errors is None else errors[place, shown], freedom, plan)
        for place, row in enumerate(values)
    ]
    if design.classes > 2:
        model.classes = {
            level_name(kind[0]): table for kind, table in zip(design.class_values[1:], tables, strict=True)
        }
    else:
        for field, value in tables[0]:
            setattr(model, field, value)
    if model.redundant:
        warnings.append(
            f"Left out as constant, or as redundant beside earlier columns: {', '.join(model.redundant)}. "
            "Each has the coefficient 0."
        )
    if model.separated:
        cause = "every count is 0" if plan.is_poisson else "the classes are separable"
        warnings.append(
            f"No finite estimate exists for {', '.join(model.separated)}, because {cause} there. "
            "Those figures show only a direction. To have finite ones, set model.l2 or merge rare levels."
        )
    return warnings


def _table(names: list[str], values: Floats, errors: Floats | None, freedom: float, plan: Plan) -> Estimates:
    table = Estimates(intercept=values[0], coefficients=dict(zip(names[1:], values[1:].tolist(), strict=True)))
    known = np.ones(len(names), bool) if errors is None else errors > 0

    def by_name(figures: np.ndarray) -> dict[str, object]:
        valid = known & np.isfinite(figures).reshape(len(names), -1).all(1)
        return {name: figure if ok else None for name, figure, ok in zip(names, figures.tolist(), valid, strict=True)}

    columns = {}
    with np.errstate(all="ignore"):
        if plan.model.kind != "linear":
            columns["ratios"] = by_name(np.exp(values))
        if errors is not None:
            margin = special.stdtrit(freedom, 0.975) * errors
            columns["standard_errors"] = by_name(errors)
            columns["intervals"] = by_name(np.column_stack([values - margin, values + margin]))
            columns["p_values"] = by_name(2 * special.stdtr(freedom, -np.abs(values / errors)))
    return Estimates.model_validate(table.model_dump() | columns)


def _rounding_warning(plan: Plan, opened: Opened, variance: float, padding: float) -> list[str]:
    """Rounding acts as noise on the label. It matters once it is within a fiftieth of the residuals."""
    weights = np.append(opened["weight:0"][0], 1)
    steps = np.maximum(2.0 ** -table_precision(plan), opened["gains"] * 2.0**-32)
    in_table = float(((weights * steps) ** 2).sum()) * 50**2 / 6
    in_solver = float((weights**2).sum()) * padding * 2.0**-40 * 50
    if variance > max(in_table, in_solver):
        return []
    return [
        "The fit is exact to near the limit of the arithmetic, so rounding shows in its standard errors, p-values and "
        "log-likelihood. Check whether the features determine the label, and whether a range is far wider than needed."
    ]
