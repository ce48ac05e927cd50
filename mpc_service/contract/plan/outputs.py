"""The names and layouts of what a job opens. Each task in `contract.tasks` puts its own outputs together from these."""

from mpc_service.contract.models.cards import Output
from mpc_service.contract.models.query_inputs import prediction_width
from mpc_service.contract.plan.plan import Plan

FAULT = "fault:"  # If any output with this prefix is set, all without it are zero.
WITHHELD = "withheld"  # Whether the model failed the gate. Its findings are then zero.
CHANGES = "changes"  # For each of `changes.counted_changes`, how many values it touched: in training, and held out.
EVENTS = "events"  # Among the training rows: those of the positive class, or those with an event.
KEPT = "kept:"  # Before the name of a finding that stays as shares.
SHOWN = ":shown"  # After the name of an exact statistic: which of its cells have enough rows to be opened.
EXACT_PRECISION = 40
TEST = ":test"  # After the name of exact survival curves: the sums of the log-rank test.
TICKS = ":ticks"  # After the name of curves over exact times: the tick of each time that is shown, and 0 for the rest.
SALT_BYTES = 32  # A share ends in this many random bytes.
PREDICTION_PRECISION = 30
SLOPE_PRECISION = 20
SLOPE_PASSES = 30  # After these, the logistic regression for a calibration slope gives up.
# The predicted probabilities at which the ROC curve has its points, and at which calibration's bins part.
ROC_GRID = [0.01, 0.025, *(step / 20 for step in range(1, 20)), 0.975, 0.99]
CALIBRATION_GRID = [step / 10 for step in range(1, 10)]


def predictions_of(plan: Plan) -> dict[str, Output]:
    """Lay out the predictions, each of which goes to one party alone.

    Each of that party's row slots has a flag for whether it has a prediction, and then the prediction.
    """
    width = 1 + prediction_width(plan.model.card) if plan.job.model else 0
    return {
        f"predictions:{party}": Output((plan.rows[party], width), PREDICTION_PRECISION)
        for party in plan.prediction_recipients
    }


def kept_of(plan: Plan) -> dict[str, Output]:
    """Lay out the findings that the parties keep as shares. Under a gate they are dropped if the model passes."""
    if plan.job.release != "none" and not plan.job.gate:
        return {}
    return {KEPT + name: output for name, output in plan.model.shape.findings.items()}


def verdict_of(plan: Plan) -> dict[str, Output]:
    """Lay out the gate's verdict, which is opened to every party as well as to the job's recipients."""
    return {WITHHELD: Output(())} if plan.job.gate else {}


def scopes_of(plan: Plan) -> list[str]:
    """List the scopes that have metrics: "" for all rows, and then each party if the job asks for that."""
    return ["", *(plan.sources if plan.job.by_party else [])]


def has_calibration_slope(plan: Plan) -> bool:
    """Tell whether the exact metrics have a calibration slope, which takes a regression of its own."""
    job = plan.job
    if plan.format < 6 or job.privacy or not job.is_scored:
        return False
    is_number = bool(plan.design.label) and not plan.model.kind.predicts_logarithm
    return (is_number or plan.design.classes == 2) and bool(job.task == "evaluate" or job.data.folds or job.formula)


def slope_stops_early(plan: Plan) -> bool:
    """Tell whether that regression opens stopping bits. It opens none in a job that fixes the number of its passes."""
    is_iterative = has_calibration_slope(plan) and plan.design.classes == 2
    return is_iterative and (plan.model.stops_early or not plan.model.by_newton)


def metric_sums(plan: Plan) -> dict[str, Output]:
    """Lay out the sums from which one scope's exact metrics follow.

    The sums of losses and of squares are divided by the padded size. "wild" flags a residual that is too large to
    square, and "chances" holds the sum of the predicted probabilities in each calibration bin. "slope" is the
    calibration slope itself, and "has_slope" flags that it exists.
    """
    design = plan.design
    whole = Output(())
    fine = Output((), 40)
    slope = {"slope": Output((), SLOPE_PRECISION), "has_slope": whole} if has_calibration_slope(plan) else {}
    if design.survival:
        return dict.fromkeys(["rows", "events", "pairs", "concordant"], whole)
    if design.label:
        return {"rows": whole, "squared_error": fine, "squared_deviation": fine, "wild": whole} | slope
    outputs = {"confusion": Output((design.classes, design.classes)), "loss": fine}
    if design.classes == 2:
        outputs["rank_sum"] = whole
        outputs["roc"] = Output((2, len(ROC_GRID)))
        outputs["chances"] = Output((1 + len(CALIBRATION_GRID),), 20)
    if plan.format >= 3:  # These can be shown where the confusion matrix is not.
        outputs["rows"] = whole
        outputs["correct"] = whole
        if design.classes == 2:
            outputs["positives"] = whole
    if plan.format >= 6 and design.classes == 2:
        outputs["brier"] = fine
    return outputs | slope


def table_faults(plan: Plan) -> dict[str, Output]:
    """The flags by which a job without privacy reports that its table cannot be used."""
    design = plan.design
    faults: dict[str, tuple[int, ...]] = {}
    if plan.layout.shared_rows and plan.format == 2:  # Since then it is checked with the disclosure limits.
        faults["few"] = (len(plan.parties),)
    if design.survival:
        faults["events"] = ()
        if design.survival.is_exact and not plan.job.model:
            faults["times"] = ()
    if plan.job.model:
        if design.survival and plan.format < 4:  # Since then only Cox's fit, which sorts the times, checks this.
            faults["tied"] = ()
        faults["far" if plan.stored else "range"] = (len(design.groups),)
        faults["rows"] = ()
    if design.classes or (plan.job.trains and design.label):
        faults["label"] = ()
    return fault_outputs(faults)


def fault_outputs(shapes: dict[str, tuple[int, ...]]) -> dict[str, Output]:
    """Name and lay out flags of those shapes."""
    return {FAULT + name: Output(shape) for name, shape in shapes.items()}
