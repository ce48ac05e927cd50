"""`task: evaluate`: score a stored, imported or baseline model on all the owners' rows."""

from mpc_service.contract.errors import Faults
from mpc_service.contract.job.sections import BaseJob
from mpc_service.contract.models.cards import FIXED_KEYS, Opened, Output
from mpc_service.contract.plan.disclosure import COUNTS, FAULTS, metric_lines
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.results.result import Result
from mpc_service.contract.tasks.base import exact_outputs
from mpc_service.contract.tasks.with_model import (
    ModelTask,
    add_exact_metrics,
    add_model,
    add_noisy_metrics,
    check_inherited_keys,
    scoring_outputs,
)


class Evaluate(ModelTask):
    """Give a model's metrics, and nothing of the model."""

    name = "evaluate"
    unused_keys = ("statistics", "data.holdout", "data.group", "data.weights", "training")

    def faults(self, job: BaseJob) -> Faults:
        """Refuse a privacy unit of several rows, which scoring on shares cannot bound."""
        yield from super().faults(job)
        # Without a label the job names a stored model, which may turn out to be a language model.
        if job.privacy and job.privacy.unit and job.data.split == "rows" and job.data.label:
            yield "privacy.unit", "evaluating on shares bounds single rows only; remove this"

    def check_plan(self, plan: Plan) -> None:
        """Check that the columns are those that the model was trained on."""
        check_inherited_keys(plan, FIXED_KEYS)

    def outputs(self, plan: Plan) -> dict[str, Output]:
        """Lay out the tallies, the faults and the metrics."""
        return exact_outputs(plan) | scoring_outputs(plan)

    def disclose(self, plan: Plan) -> list[str]:
        """Name the metrics."""
        if not plan.job.privacy:
            return [*metric_lines(plan), COUNTS, FAULTS]
        lines = ["Noisy sums over the rows, which give the metrics."]
        if plan.design.label:
            lines.append("The standard deviation of the label in the rows that the model was trained on.")
        return lines

    def assemble(self, result: Result, plan: Plan, opened: Opened) -> None:
        """Add the metrics."""
        add_model(result, plan, opened)
        if plan.job.privacy:
            add_noisy_metrics(result, plan, opened)
        else:
            add_exact_metrics(result, plan, opened)
