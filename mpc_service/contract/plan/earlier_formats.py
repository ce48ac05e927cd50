"""What plans of earlier formats opened. None of them runs any more, but their results can still be verified.

The outputs of formats 2 to 4 differ so little from today's that `contract.plan.outputs` and the kinds list them.
"""

import numpy as np

from mpc_service.contract.models.cards import TALLIES, Opened, Output
from mpc_service.contract.plan.plan import Plan


def first_outputs(plan: Plan) -> dict[str, Output]:
    """Lay out all that a plan of format 1 opened. The names and their order are those of stored results."""
    design = plan.design
    values = plan.model.shape.values
    findings = plan.model.shape.findings
    scalar = Output(())

    outputs = {}
    if plan.layout.shared_rows:
        outputs["fault:few"] = Output((len(plan.parties),))
    outputs |= {"fault:range": Output((len(design.groups),)), "fault:rows": scalar, "fault:label": scalar}
    outputs |= {"tallies": Output((len(TALLIES),)), "means": values["means"], "gains": values["gains"]}
    if plan.by_columns:
        outputs["matches"] = scalar
    outputs |= values

    if plan.model.by_newton:
        outputs["fault:collinear"] = scalar
        outputs |= {name: findings[name] for name in ("kept", "spread", "intercept_scale", "fit")}
        if plan.job.data.group:
            outputs |= {"fault:groups": scalar, "groups": scalar}
        if design.classes:
            outputs |= {"fault:class": Output((design.classes,)), "fault:newton": scalar}
            outputs["separated"] = findings["separated"]
    else:
        outputs |= {"fault:diverged": scalar, "learnt": scalar}

    if plan.job.data.holdout and design.classes:
        outputs["correct"] = scalar
        if design.classes == 2:
            outputs |= {"positives": scalar, "rank_sum": scalar}
    elif plan.job.data.holdout:
        outputs |= {"/squared_error": Output((), 40), "/squared_deviation": Output((), 40), "/wild": scalar}
    return outputs


def upgraded(plan: Plan, opened: Opened, size: int, holdout_size: int) -> Opened:
    """Add to an earlier format's outputs those that the present format also opens. The two sizes are padded ones."""
    if plan.format == 1:
        return opened | _added_since_format_1(plan, opened, size, holdout_size)
    if plan.format >= 3:
        return opened
    added: Opened = {}
    for name, confusion in opened.items():
        if name.endswith("/confusion"):
            scope = name.removesuffix("confusion")
            added |= {f"{scope}rows": confusion.sum(), f"{scope}correct": np.trace(confusion)}
            if len(confusion) == 2:
                added[f"{scope}positives"] = confusion[1].sum()
    return opened | added


def _added_since_format_1(plan: Plan, opened: Opened, size: int, holdout_size: int) -> Opened:
    added = {
        "size": np.array(size, np.float64),
        "label_gain": opened["gains"][-1],  # The label's inverse scale.
        "/rows": opened["tallies"][1],
    }
    added |= {f"/{name}": opened[name] for name in ("correct", "positives", "rank_sum") if name in opened}
    if plan.design.label and plan.job.data.holdout:
        added["/squared_error"] = opened["/squared_error"] * (holdout_size / size)
        added["/squared_deviation"] = opened["/squared_deviation"] * (holdout_size / size / 4)
    return added
