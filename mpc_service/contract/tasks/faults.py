"""Turns the fault flags that a job opened into an error that names the cause and the fix."""

import numpy as np

from mpc_service.contract import limits
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.kinds.regression import Regression
from mpc_service.contract.models.cards import Opened
from mpc_service.contract.models.scaling import fewest_rows, padded_size
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.tasks.additions import additions_of


def raise_fault(plan: Plan, opened: Opened) -> None:
    """Raise the error for the first fault whose flag is set, if any is."""
    for addition in additions_of(plan.job):
        addition.raise_fault(plan, opened)
    _raise_table_fault(plan, opened)
    _raise_fitting_fault(plan, opened)


def _flagged_columns(plan: Plan, flags: np.ndarray) -> str:
    """Name each column that has a flagged group, once."""
    names = [repr(plan.design.groups[index].column) for index in np.flatnonzero(flags)]
    return ", ".join(dict.fromkeys(names))


def _raise_table_fault(plan: Plan, opened: Opened) -> None:
    """Raise if the pooled table does not suit the job."""
    design = plan.design
    label = plan.job.data.label.column if plan.job.data.label else ""
    rows = "training rows" if plan.job.trains else "rows"
    if "fault:range" in opened and opened["fault:range"].any():
        names = _flagged_columns(plan, opened["fault:range"])
        raise InputError(
            f"The values of {names} fill too little of the declared range to keep their digits. "
            "Declare a range nearer to the values."
        )
    is_too_narrow, is_too_uneven = opened.get("fault:weights", (False, False))
    if is_too_narrow:
        raise InputError(
            "The weights fill too little of their declared range to keep their digits. Give data.weights a range "
            "whose top is nearer to them."
        )
    if is_too_uneven:
        raise InputError(
            "Some coefficient rests only on rows with a tiny part of the mean weight, which leaves it and its standard "
            "error too few digits. Raise the bottom of the range of data.weights, or leave those rows out."
        )
    if "fault:far" in opened and opened["fault:far"].any():
        names = _flagged_columns(plan, opened["fault:far"])
        raise InputError(
            f"The data set does not fit the model: values of {names} lie over 2,048 standard deviations from those "
            "that it was trained on. Check their units."
        )
    if opened.get("fault:rows") and not plan.job.trains:
        raise InputError("No row is left for the model. Check the rules and the missing values.")
    if opened.get("fault:events"):
        raise InputError(f"There are no events in the {rows}. Check data.label's event, positive and range.")
    if opened.get("fault:times"):
        raise InputError(
            f"Exact curves have room for {limits.CURVE_CELLS:,} event times over their number of groups, and "
            f"{label!r} has more. Set data.label.step."
        )
    if opened.get("fault:tied"):
        raise InputError(
            f"All times in {label!r} are tied, so the {rows} have no order. Check that column, and shorten any "
            "data.label.step."
        )
    if opened.get("fault:rows") and plan.is_large:
        raise InputError(
            f"A job on tables this large needs at least {fewest_rows(padded_size(plan.layout.size)):,} training rows, "
            "and more than it has coefficients. Use fewer rules, or have the owners offer smaller tables."
        )
    if opened.get("fault:rows"):
        raise InputError(
            "There are too few training rows for this model. Use fewer features or rules, or set model.l2."
        )
    if opened.get("fault:label"):
        single_class = ", a single class" if design.classes else ""
        raise InputError(
            f"The label {label!r} is the same in all {rows}{single_class}. Check its values and range in the job."
        )
    if "fault:class" in opened and opened["fault:class"].any():
        absent = [design.class_names[place] for place in np.flatnonzero(opened["fault:class"])]
        raise InputError(f"No training row has {label!r} equal to {', '.join(absent)}. Remove that from its values.")


def _raise_fitting_fault(plan: Plan, opened: Opened) -> None:
    """Raise if the fit itself failed."""
    if opened.get("fault:collinear"):
        raise ServiceError("The table is too nearly singular to fit. Leave out some related columns, or set model.l2.")
    if opened.get("fault:groups"):
        raise InputError("All training rows are in one group, which gives no standard errors. Check data.group.")
    if "fault:outlier" in opened and opened["fault:outlier"].any():
        raise InputError(
            f"A few far outliers in {_flagged_columns(plan, opened['fault:outlier'])} leave the other values too few "
            "digits for the fit. Correct them, list them under data.missing, declare a narrower range, to which they "
            "are then clamped, or set transform: log."
        )
    if opened.get("fault:separation") or opened.get("fault:newton"):
        kind = plan.model.kind
        assert isinstance(kind, Regression)
        failure = f"Newton's method did not converge in {plan.model.steps} iterations"
        if opened.get("fault:separation"):
            remedy = kind.separation_remedy(plan.model.card)
            cause = f"in all or part of the table {kind.separation}"
            raise ServiceError(f"{failure}, because {cause}, so that no finite fit exists. {remedy}")
        raise ServiceError(f"{failure}. {kind.divergence_remedy()}")
    if opened.get("fault:diverged"):
        section = "model" if plan.model.settings.learning_rate else "training"
        rate = plan.model.settings.learning_rate or plan.job.training.learning_rate
        message = (
            f"Training diverged at the learning rate {rate:g}. Set {section}.learning_rate to a tenth of that or less."
        )
        if plan.job.privacy:
            message += " On few rows the noise alone can do this; then use more rows or a larger epsilon."
        raise ServiceError(message)
