"""`task: predict`: give owners a model's prediction for each of their rows."""

from mpc_service.contract.errors import JobError
from mpc_service.contract.models.cards import FIXED_KEYS, Opened, Output
from mpc_service.contract.plan.disclosure import FAULTS
from mpc_service.contract.plan.outputs import fault_outputs
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.results.result import Result
from mpc_service.contract.tasks.with_model import ModelTask, add_model, check_inherited_keys


class Predict(ModelTask):
    """Give owners a model's predictions, as `contract.plan.outputs.predictions_of` lays them out."""

    name = "predict"
    unused_keys = ("statistics", "data.holdout", "data.group", "data.weights", "training", "privacy", "by_party")

    def check_plan(self, plan: Plan) -> None:
        """Check the columns, and that only parties that bring rows get predictions."""
        job = plan.job
        if plan.by_columns != bool(job.to_parties):
            fix = "list the parties that get them" if plan.by_columns else "each owner gets its own, so remove this"
            raise JobError(("release", f"predictions never go to the analyst; {fix}"))
        check_inherited_keys(plan, [key for key in FIXED_KEYS if key != "label"])
        if job.data.label:
            raise JobError(("data.label", "this comes from the stored model; remove it"))
        if plan.contributed or not set(job.to_parties) <= set(plan.sources):
            raise JobError(("release", "only a party that brings rows can get their predictions"))

    def purpose(self, plan: Plan) -> str:
        """Name the kind of model."""
        return f"predict with a {plan.model.kind.title}"

    def outputs(self, plan: Plan) -> dict[str, Output]:
        """Lay out what the analyst gets, which has no counts.

        Counts would answer any question that `where` can put, past the owners' limits.
        """
        return fault_outputs({"far": (len(plan.design.groups),)})

    def disclose(self, plan: Plan) -> list[str]:
        """Name the predictions, and what they tell of linked rows."""
        predictions = "A prediction for each row."
        if plan.by_columns:
            predictions += (
                " The recipients thereby see WHICH OF THEIR IDS MATCHED, and learn about those people's other columns."
            )
        return [predictions, FAULTS]

    def assemble(self, result: Result, plan: Plan, opened: Opened) -> None:
        """Say where the predictions are."""
        add_model(result, plan, opened)
        recipients = ", ".join(plan.prediction_recipients)
        result.warnings.append(f"The predictions are in results/{plan.id}/predictions.csv at {recipients}.")
        result.warnings.append(
            "Unknown levels, missing values and numbers outside the model's ranges are counted for their owner alone: "
            "in its log, and in warnings.txt beside any predictions. Read that before using them."
        )
