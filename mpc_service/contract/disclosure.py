"""What a job opens and to whom, in plain words. `contract.outputs` has the same for the machines."""

from mpc_service.contract.plan import Plan

_COUNTS = "How many rows were used, held out or dropped, and how many values were filled in or clamped, in all."
_FAULTS = "Whether the fit failed and why, and which column, if any, does not fit the job."


def opened(plan: Plan, least_count: int | None = None) -> list[str]:
    """An owner knows its own `least_count`."""
    job = plan.job
    if job.task == "release":
        return _model(plan)
    if job.privacy:
        lines = _noisy(plan)
    elif job.statistics:
        lines = _statistics(plan, least_count)
    else:
        lines = [*(_model(plan) if plan.trains else []), *_scores(plan), *[_COUNTS] * (job.task != "predict"), _FAULTS]
    if job.gate:
        lines.append(
            f"To every party and the front end too: whether the loss attack's AUC, over all parties' rows, is clearly "
            f"below {job.gate:g}. If it is not, nothing of the model is opened, and it stays as shares."
        )
    if plan.stored and plan.stored.holders:
        lines.append(
            f"What is trained from {plan.stored.id} gives that model away."
            if plan.trains
            else f"The job counts as {plan.size:,} queries to {plan.stored.id}. Enough of those can copy it."
        )
    linking = (
        "How many IDs the parties have in common, but not which. Every member learns that number, and the "
        "dealer also how many any two parties share."
    )
    return lines + [linking] * plan.by_columns


def recipients(plan: Plan) -> str:
    if plan.job.task == "predict" and not plan.by_columns:
        return "Each party gets the predictions for its own rows. The analyst learns only the cost."
    if not plan.job.to_parties:
        return "The analyst who asks, the front end's operator, and its admins."
    return (
        f"The nodes of {', '.join(plan.job.to_parties)} alone. "
        "The analyst learns the cost, whether it failed, and which column, if any, does not fit."
    )


def _statistics(plan: Plan, least_count: int | None) -> list[str]:
    least = "rows than an owner allows" if least_count is None else f"than {least_count:,} rows"
    curves = "A survival curve opens the events and the rows at risk at each time, so single events show in it."
    return [
        "The exact statistics, with the counts, means and variances that they follow from. A quantile opens the "
        "two values around it.",
        *[curves] * bool(plan.design.survival),
        f"No cell of fewer {least}, though the others can give one away.",
        "How many rows were used and how many values clamped, and which column, if any, does not fit.",
    ]


def _noisy(plan: Plan) -> list[str]:
    if plan.job.statistics:
        return ["The sums that the statistics follow from, each with noise."]
    if not plan.trains:
        scale = ["The deviation of the label in the rows that the model was trained on."] * bool(plan.design.label)
        return ["Noisy sums over the rows, which give the metrics.", *scale]
    model = f"The model's {plan.parameters:,} weights, from noisy gradients."
    return [
        model if plan.releases_model else "No weight of the model, which stays as shares at the parties.",
        "To every party too: a noisy count of the rows, and each column's noisy mean and deviation.",
        *["To every party too: each step's noisy sum of gradients, and so the model."] * plan.is_federated,
        *["Noisy sums over the held-out rows, which give the metrics."] * bool(plan.job.data.holdout),
    ]


def _model(plan: Plan) -> list[str]:
    card = plan.card
    if not plan.releases_model:
        return ["Nothing of the model, which stays as shares at the parties."]
    if card.by_newton:
        model = f"The model's {card.parameters:,} coefficients, with their standard errors and how well they fit."
    elif card.net:
        model = f"The model's {card.parameters:,} weights."
    else:
        model = (
            "Every tree's splits and leaves, and each column's gain. A threshold is one row's value, or between two."
        )
    return [
        model,
        "The mean and the deviation of each column, over all parties. For a category, that is each value's share.",
        *["How many groups the training rows form."] * ("groups" in card.findings),
    ]


def _scores(plan: Plan) -> list[str]:
    if plan.job.task == "predict":
        linked = " The recipients thereby see WHICH OF THEIR IDS MATCHED, and learn about those people's other columns."
        return [f"A prediction for each row.{linked * plan.by_columns}"]
    if not plan.job.is_scored:
        return []
    design = plan.design
    if design.classes:
        curves = ", AUC, and counts and mean chances on a grid" * (design.classes == 2)
        what = f"confusion matrix, log loss{curves}"
    else:
        what = "concordance and number of events" if design.survival else "error and R2, and the label's deviation"
    rows = "the held-out rows" if plan.trains else "all the rows"
    apart = ", and on EACH PARTY by itself. One with too few rows is hidden, but the rest give it away"
    return [f"The model's {what} on {rows}{apart * plan.job.by_party}."]
