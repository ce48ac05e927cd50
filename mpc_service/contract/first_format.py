"""What plans of format 1 opened. None runs any more, but their results can still be verified."""

from mpc_service.contract.cards import TALLIES, Opened, Output
from mpc_service.contract.plan import Plan


def outputs_of(plan: Plan) -> dict[str, Output]:
    design, values, findings, whole = plan.design, plan.card.values, plan.card.findings, Output(())
    outputs = {"fault:few": Output((len(plan.parties),))} if plan.shared_rows else {}
    outputs |= {"fault:range": Output((len(design.groups),)), "fault:rows": whole, "fault:label": whole}
    outputs |= {"tallies": Output((len(TALLIES),)), "means": values["means"], "gains": values["gains"]}
    outputs |= ({"matches": whole} if plan.by_columns else {}) | values
    if plan.by_newton:
        outputs["fault:collinear"] = whole
        outputs |= {name: findings[name] for name in ("kept", "spread", "intercept_scale", "fit")}
        outputs |= {"fault:groups": whole, "groups": whole} if plan.job.data.group else {}
        if design.classes:
            outputs |= {"fault:class": Output((design.classes,)), "fault:newton": whole}
            outputs["separated"] = findings["separated"]
    else:
        outputs |= {"fault:diverged": whole, "learnt": whole}
    if plan.job.data.holdout and design.classes:
        outputs |= {"correct": whole} | ({"positives": whole, "rank_sum": whole} if design.classes == 2 else {})
    elif plan.job.data.holdout:
        outputs |= {"/squared_error": Output((), 40), "/squared_deviation": Output((), 40), "/wild": whole}
    return outputs


def upgraded(plan: Plan, opened: Opened, size: int, holdout_size: int) -> Opened:
    """With what is opened besides since. The sizes are padded."""
    more = {"size": opened["tallies"][0] * 0 + size, "label_gain": opened["gains"][-1], "/rows": opened["tallies"][1]}
    if plan.design.label and plan.job.data.holdout:
        more["/squared_error"] = opened["/squared_error"] * (holdout_size / size)
        more["/squared_deviation"] = opened["/squared_deviation"] * (holdout_size / size / 4)
    return opened | more
