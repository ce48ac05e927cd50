"""`task: train` and `task: evaluate` for a language model. Both consist of noisy sums over the owners' texts."""

from mpc_service.contract.errors import JobError, required
from mpc_service.contract.kinds.base import TableRows
from mpc_service.contract.models.cards import FIXED_KEYS, Opened, Output
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.plan.texts import PERPLEXITY_SUMS
from mpc_service.contract.privacy.mechanisms import SUM_PRECISION
from mpc_service.contract.results.perplexity import noisy_perplexity, perplexity_notes
from mpc_service.contract.results.result import Result
from mpc_service.contract.tasks.with_model import INTERRUPTED_METRICS, ModelTask, add_model, check_inherited_keys


class _TextTask(ModelTask):
    """Scores a language model, and opens whatever adapter it has trained."""

    def check_plan(self, plan: Plan) -> None:
        """Check that every owner can run the model on its own rows, and that the plan leaves nothing open."""
        job = plan.job
        check_inherited_keys(plan, FIXED_KEYS)
        plan.model.kind.check_limits(job, plan.design, TableRows(plan.layout.size, plan.largest_table))
        if plan.stored and plan.stored.holders:
            raise JobError(("model.id", "only an adapter that was released to the analyst can be used again"))
        if plan.stored and plan.stored.settings.model_copy(update={"id": plan.stored.id}) != plan.model.settings:
            raise JobError(("model", "the plan's settings are not those of its adapter"))
        if job.is_scored:
            required(job.data.scored_rows)
            required(required(job.privacy).tokens_per_unit)
        training = job.training
        if job.trains and not (training.steps and training.batch_size and training.learning_rate and training.clip):
            raise JobError(("training", "the plan does not say how to train"))
        if job.trains and not plan.model.is_federated:
            raise JobError(("training.mode", "a language model's training is federated"))

    def outputs(self, plan: Plan) -> dict[str, Output]:
        """Lay out the sums of the perplexity, and any new adapter."""
        outputs = {"metrics": Output((PERPLEXITY_SUMS,), SUM_PRECISION)} if plan.job.is_scored else {}
        if plan.job.trains:
            outputs |= {"fault:diverged": Output(()), **plan.model.shape.findings}
        return outputs

    def disclose(self, plan: Plan) -> list[str]:
        """Name the adapter and the noisy sums."""
        lines = []
        if plan.job.trains:
            lines.append(plan.model.kind.disclosure(plan.model.card))
            lines.append(
                f"To {', '.join(plan.topology.signers)} too: each step's noisy sum of gradients, and so the adapter."
            )
            lines.append(
                "A passage that several privacy units share is protected less, and the model may repeat it word for "
                "word."
            )
        if plan.job.is_scored:
            rows = "the held-out rows" if plan.job.trains else "the rows"
            lines.append(f"Noisy sums over {rows}, which give the perplexity.")
        return lines

    def assemble(self, result: Result, plan: Plan, opened: Opened) -> None:
        """Add the model and its perplexity."""
        add_model(result, plan, opened)
        if not plan.job.is_scored:
            return
        if not opened["metrics"].any():
            result.warnings.append(INTERRUPTED_METRICS)
            return
        result.metrics = noisy_perplexity(plan, opened["metrics"])
        if result.metrics:
            result.warnings += perplexity_notes(plan, opened["metrics"])
        else:
            result.warnings.append(
                "The scored tokens are too few beside the noise to give a perplexity. Score or hold out more rows or, "
                "if the texts are short, lower privacy.tokens_per_unit."
            )


class FineTune(_TextTask):
    """Train a new adapter, or go on from a released one."""

    name = "train"
    unused_keys = ("statistics",)


class ScoreTexts(_TextTask):
    """Give the perplexity of a base model or of an adapter, and nothing else."""

    name = "evaluate"
    unused_keys = ("statistics", "data.holdout", "training")
