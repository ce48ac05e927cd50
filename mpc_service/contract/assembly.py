"""From the parties' shares of the outputs to a result and an ONNX model, at whoever receives them."""

from collections.abc import Sequence

import numpy as np

from mpc_service.contract.design import level_name
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.estimates import add_estimates
from mpc_service.contract.guarantee import capping_note, guarantee_of
from mpc_service.contract.mechanisms import deviation_of
from mpc_service.contract.outputs import TALLIES, Opened, reconstruct
from mpc_service.contract.plan import Plan
from mpc_service.contract.result import DataCounts, FittedModel, Result
from mpc_service.contract.scores import exact_metrics, noisy_metrics
from mpc_service.contract.statistics import read_statistics


def assemble(plan: Plan, shares: Sequence[bytes]) -> tuple[Result, bytes]:
    """Raises, with the cause and the mend, if the job found no sound model."""
    from mpc_service.contract.export import export_model  # Importing onnx would double every command's start.

    opened = reconstruct(plan, shares)
    _raise_fault(plan, opened)
    if plan.by_columns:
        plan = plan.linked(int(opened["matches"]))
    result = Result(id=plan.id, parties=plan.parties, privacy=guarantee_of(plan), warnings=list(plan.notes))
    if plan.job.statistics:
        result.statistics, warnings = read_statistics(plan, opened)
        result.warnings += warnings
    else:
        result.model = FittedModel(id=plan.model_id, kind=plan.model.kind)
        if plan.model.kind == "mlp":
            result.model.layers = plan.layers
        elif plan.releases_model:
            result.warnings += add_estimates(result.model, plan, opened)
    if not plan.job.privacy:
        _add_exact(result, plan, opened)
    elif plan.job.model:
        _add_noisy(result, plan, opened)
    return result, export_model(plan, opened) if plan.releases_model else b""


def _add_exact(result: Result, plan: Plan, opened: Opened) -> None:
    tally, warnings = dict(zip(TALLIES, map(int, opened["tallies"]), strict=True)), result.warnings
    if "learnt" in opened and not opened["learnt"]:
        warnings.append(
            "On its training rows the model does no better than one that ignores the features. "
            "Try more epochs, or another learning rate."
        )
    if tally["clamped"]:
        warnings.append(f"{tally['clamped']:,} values lay outside their columns' ranges and were clamped.")
    if plan.job.data.holdout and not tally["holdout"]:
        warnings.append("No row was held out, so there are no metrics. Check data.holdout.")
    elif opened.get("wild"):
        warnings.append("A holdout row was missed by over 1,024 deviations of the label, too far to give RMSE and R2.")
    result.rows = tally["training"] + tally["holdout"] or None
    result.metrics = exact_metrics(plan, opened, tally["holdout"]) if tally["holdout"] else None
    if plan.job.model:  # Beside statistics, small counts are hidden, so these would not be true.
        result.data = DataCounts(
            dropped_rows=tally["dropped"],
            imputed_cells=tally["imputed"],
            clamped_cells=tally["clamped"],
            matched_rows=plan.matches,
            contributed_rows=plan.contributed and plan.contributed.rows,
        )


def _add_noisy(result: Result, plan: Plan, opened: Opened) -> None:
    warnings, mend = result.warnings, "Use more rows, fewer features or a larger epsilon."
    if not plan.releases_model:
        warnings.append(f"The model stays as shares at {', '.join(plan.parties)}.")
    elif plan.model.kind != "mlp":
        warnings.append("Noise and clipping shift these coefficients, so they have no standard errors.")
    if opened["rows"] < 20 * deviation_of(plan, "means"):
        warnings.append(f"The noise is large beside the number of rows, so the model may be mostly noise. {mend}")
    if plan.job.data.holdout:
        result.metrics = metrics = noisy_metrics(plan, opened)
        warnings += capping_note(plan, "metrics")
        if not metrics:
            warnings.append("The holdout is too small beside the noise to give metrics. Hold out more rows.")
        elif (metrics.auc_interval or [1])[0] < 0.5 or (metrics.r2 or 1) < 0:
            warnings.append(f"On the holdout the model is not clearly better than guessing. {mend}")


def _raise_fault(plan: Plan, opened: Opened) -> None:
    design, label = plan.design, "".join(plan.job.data.labels)
    if "fault:few" in opened and opened["fault:few"].any():
        parties = ", ".join(plan.parties[rank] for rank in np.flatnonzero(opened["fault:few"]))
        raise InputError(
            f"The job has fewer training rows than the policy of {parties} asks for. Hold out or drop fewer."
        )
    if "fault:range" in opened and opened["fault:range"].any():
        names = dict.fromkeys(repr(design.groups[place].column) for place in np.flatnonzero(opened["fault:range"]))
        raise InputError(
            f"The values of {', '.join(names)} fill too little of the declared range to keep their digits. "
            "Declare a range nearer to the values."
        )
    if opened.get("fault:rows"):
        raise InputError(
            "There are too few training rows for this model. Use fewer features or rules, or set model.l2."
        )
    if opened.get("fault:label"):
        raise InputError(
            f"The label {label!r} is the same in all training rows. Check its values and range in the job."
        )
    if "fault:class" in opened and opened["fault:class"].any():
        absent = [level_name(design.class_values[place][0]) for place in np.flatnonzero(opened["fault:class"])]
        raise InputError(f"No training row has {label!r} equal to {', '.join(absent)}. Remove that from its values.")
    if opened.get("fault:collinear"):
        raise ServiceError("The table is too nearly singular to fit. Leave out some related columns, or set model.l2.")
    if opened.get("fault:groups"):
        raise InputError("All training rows are in one group, which gives no standard errors. Check data.group.")
    if opened.get("fault:newton") and plan.is_poisson:
        raise ServiceError(
            f"Newton's method did not converge in {plan.steps} iterations. Raise training.iterations, narrow the "
            "ranges of features with far outliers, or set model.l2."
        )
    if opened.get("fault:newton"):
        raise ServiceError(
            f"Newton's method did not converge in {plan.steps} iterations, most likely because the features separate "
            "the classes, so that no finite fit exists. Set model.l2 (1 is usual), or raise training.iterations."
        )
    if opened.get("fault:diverged"):
        raise ServiceError(
            f"Training diverged at the learning rate {plan.job.training.learning_rate:g}. "
            "Set training.learning_rate to a tenth of that or less."
        )
