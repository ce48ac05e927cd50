"""From the parties' shares of the outputs to a result and an ONNX model, at whoever receives them."""

import math
from collections.abc import Sequence

import numpy as np

from mpc_service.contract.design import level_name
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.estimates import add_estimates
from mpc_service.contract.outputs import TALLIES, Opened, padded_size, reconstruct
from mpc_service.contract.plan import Plan
from mpc_service.contract.result import DataCounts, FittedModel, Metrics, Result


def assemble(plan: Plan, shares: Sequence[bytes]) -> tuple[Result, bytes]:
    """Raises, with the cause and the mend, if the job found no sound model."""
    from mpc_service.contract.export import export_model  # Importing onnx would double every command's start.

    opened = reconstruct(plan, shares)
    _raise_fault(plan, opened)
    if plan.by_columns:
        plan = plan.linked(int(opened["matches"]))
    tally = dict(zip(TALLIES, map(int, opened["tallies"]), strict=True))
    warnings = list(plan.notes)
    model = FittedModel(id=f"model-{plan.id.removeprefix('job-')}", kind=plan.job.model.kind)
    if model.kind == "mlp":
        model.layers = plan.layers
    else:
        warnings += add_estimates(model, plan, opened)
    if not plan.by_newton and not opened["learnt"]:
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
    result = Result(
        id=plan.id,
        parties=plan.parties,
        rows=tally["training"] + tally["holdout"],
        model=model,
        metrics=_metrics(plan, opened, tally["holdout"]) if tally["holdout"] else None,
        data=DataCounts(
            dropped_rows=tally["dropped"],
            imputed_cells=tally["imputed"],
            clamped_cells=tally["clamped"],
            matched_rows=plan.matches,
            contributed_rows=plan.contributed and plan.contributed.rows,
        ),
        warnings=warnings,
    )
    return result, export_model(plan, opened)


def _raise_fault(plan: Plan, opened: Opened) -> None:
    design, label = plan.design, plan.job.data.label.column
    if "fault:few" in opened and opened["fault:few"].any():
        parties = ", ".join(plan.parties[rank] for rank in np.flatnonzero(opened["fault:few"]))
        raise InputError(
            f"The job has fewer training rows than the policy of {parties} asks for. Hold out or drop fewer."
        )
    if opened["fault:range"].any():
        names = dict.fromkeys(repr(design.groups[place].column) for place in np.flatnonzero(opened["fault:range"]))
        raise InputError(
            f"The values of {', '.join(names)} fill too little of the declared range to keep their digits. "
            "Declare a range nearer to the values."
        )
    if opened["fault:rows"]:
        raise InputError(
            "There are too few training rows for this model. Use fewer features or rules, or set model.l2."
        )
    if opened["fault:label"]:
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


def _metrics(plan: Plan, opened: Opened, rows: int) -> Metrics:
    metrics = Metrics(rows=rows)
    if label := plan.design.label:
        if not opened["wild"]:
            error, deviation = max(0.0, float(opened["squared_error"])), float(opened["squared_deviation"])
            mean_square = error * padded_size(plan.slots("holdout")) / rows
            metrics.rmse = math.sqrt(mean_square) * label.unit / float(opened["gains"][-1])
            metrics.r2 = 1 - error / deviation if deviation > 1e-9 else None
        return metrics
    metrics.accuracy = float(opened["correct"]) / rows
    if "positives" in opened:
        metrics.positives = positives = int(opened["positives"])
        if pairs := positives * (rows - positives):
            metrics.auc = auc = (float(opened["rank_sum"]) - positives * (positives - 1)) / (2 * pairs)
            excess = (positives - 1) * (auc / (2 - auc) - auc**2) + (rows - positives - 1) * (
                2 / (1 + auc) - 1
            ) * auc**2
            margin = 1.959964 * math.sqrt(max(0.0, auc * (1 - auc) + excess) / pairs)
            metrics.auc_interval = max(0.0, auc - margin), min(1.0, auc + margin)
    return metrics
