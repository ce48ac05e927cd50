"""Who gets a job's outputs and what they hold, in plain words. Each task in `contract.tasks` adds its own lines."""

from mpc_service.contract.plan.outputs import SLOPE_PASSES, has_calibration_slope, slope_stops_early
from mpc_service.contract.plan.plan import Plan

WITHOUT_PRIVACY = (
    "No noise is added, so these figures can give single people's values away, alone or beside other results. The "
    "disclosure limits stop accidents and plain tricks. Only differential privacy stops a determined analyst."
)


COUNTS = (
    "How many rows were used, held out or dropped, and how many values of each column were imputed, merged, clamped or "
    "rounded, over all parties."
)
FAULTS = "Whether the fit failed and why, and which column, if any, does not fit the job."


def stopping_lines(plan: Plan, fit: str) -> list[str]:
    """Say that the number of passes of the fit with this plan is disclosed, if the data decide it."""
    return [_passes_line(fit, plan.model.steps)] if plan.model.stops_early else []


def _passes_line(fit: str, most: int) -> str:
    return (
        f"To every party, the dealer and the front end too: how many passes {fit} takes, from 1 to {most}. "
        "Each pass opens one bit, which says whether it was the last."
    )


def model_lines(plan: Plan) -> list[str]:
    """Say what a job without noise opens of its model."""
    if not plan.releases_model:
        return ["Nothing of the model, which stays as shares at the parties."]
    lines = [
        plan.model.kind.disclosure(plan.model.card),
        "The mean and the standard deviation of each column, over all parties. "
        "For a category, that is each value's share.",
    ]
    if "groups" in plan.model.shape.findings:
        lines.append("How many groups the training rows form.")
    return lines


def metric_lines(plan: Plan) -> list[str]:
    """Say which exact metrics a job opens, and of which rows."""
    if not plan.job.is_scored:
        return []
    design = plan.design
    if design.classes == 2:
        brier = "Brier score, " if plan.format >= 6 else ""
        what = f"confusion matrix, log loss, {brier}AUC, and counts and mean probabilities on a grid"
    elif design.classes:
        what = "confusion matrix, log loss"
    elif design.survival:
        what = "concordance and number of events"
    else:
        what = "error and R2, and the label's standard deviation"
    if has_calibration_slope(plan):
        what = f"calibration slope, {what}"
    rows = "the held-out rows" if plan.job.trains else "all the rows"
    if plan.job.data.folds:
        rows = "all the rows, each predicted by a fit that left it out"
    if plan.job.by_party:
        rows += ", and on EACH PARTY by itself. One with too few rows is hidden, but the rest can give it away"
    passes = [_passes_line("the fit of the calibration slope", SLOPE_PASSES)] if slope_stops_early(plan) else []
    return [f"The model's {what} on {rows}.", *passes]


def recipients(plan: Plan) -> str:
    """Say who gets the job's outputs, and what the analyst learns if that is someone else."""
    if plan.job.serves:
        return "Each caller gets the answers to its own queries. The analyst learns that the endpoint has opened."
    if plan.job.predicts and not plan.by_columns:
        return "Each party gets the predictions for its own rows. The analyst learns only the cost."
    if not plan.job.to_parties:
        copies = " The parties too, as far as all their policies allow." if plan.format >= 6 else ""
        return f"The analyst who asks, the front end's operator, and its admins.{copies}"
    return (
        f"The nodes of {', '.join(plan.job.to_parties)} alone. "
        "The analyst learns the cost, whether it failed, and which column, if any, does not fit."
    )
