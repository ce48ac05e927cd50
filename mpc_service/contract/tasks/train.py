"""`task: train`: fit a model, score it on a holdout, and release it or keep it as shares."""

from mpc_service.contract.errors import JobError, required
from mpc_service.contract.kinds.base import ModelKind, TableRows
from mpc_service.contract.kinds.regression import newton_key
from mpc_service.contract.models.cards import FIXED_KEYS, Opened, Output
from mpc_service.contract.models.layers import clipping_slack
from mpc_service.contract.plan.disclosure import COUNTS, FAULTS, metric_lines, model_lines, stopping_lines
from mpc_service.contract.plan.outputs import EVENTS, fault_outputs, verdict_of
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.mechanisms import noise_standard_deviation
from mpc_service.contract.results.result import Result
from mpc_service.contract.tasks.additions import additions_of, check_additions, further_fits_of
from mpc_service.contract.tasks.base import exact_outputs
from mpc_service.contract.tasks.with_model import (
    MORE_SIGNAL,
    ModelTask,
    add_exact_metrics,
    add_model,
    add_noisy_metrics,
    check_inherited_keys,
    scoring_outputs,
)


class Train(ModelTask):
    """Train a new model, or go on from a stored one."""

    name = "train"
    unused_keys = ("statistics",)

    def needs_stored_model(self, kind: ModelKind | None) -> bool:
        """Return False, since training can always start afresh."""
        return False

    def check_plan(self, plan: Plan) -> None:
        """Check that the plan says how to train, and that the model's kind and any stored model allow it."""
        job = plan.job
        training = job.training
        check_inherited_keys(plan, FIXED_KEYS)
        if stored := plan.stored:
            if stored.by_newton or not stored.net or plan.model.by_newton:
                raise JobError(("model.id", "only a model that is trained by epochs can go on; train a new one"))
            if job.privacy and stored.holders:
                raise JobError(("model.id", "private training starts only from a released model; release it first"))
        if (key := newton_key(job)) and not plan.model.by_newton:
            raise JobError((key, "this needs Newton's method, and the job is fitted by gradient descent; remove it"))
        descends = training.epochs and training.batch_size and training.learning_rate
        if job.privacy and not training.clip:
            descends = False
        if not (plan.model.by_newton or descends or plan.model.kind.own_steps(plan.model.settings)):
            raise JobError(("training", "the plan does not say how to train"))
        if (
            job.privacy
            and not plan.model.is_federated
            and (not plan.model.network.is_dense or training.optimizer == "adam")
        ):
            message = "private training on shares has only dense layers with relu or tanh, and no Adam; use federated"
            raise JobError(("training.mode", message))
        if job.privacy and _usable_clip(plan) <= 0:
            message = (
                "on shares, the room for this model's rounding takes up all of it; raise it, or use mode: federated"
            )
            raise JobError(("training.clip", message))
        plan.model.kind.check_limits(job, plan.design, TableRows(plan.layout.size, plan.largest_table))
        check_additions(plan)

    def outputs(self, plan: Plan) -> dict[str, Output]:
        """Lay out the faults, the metrics, the gate's verdict and the model."""
        outputs = exact_outputs(plan)
        if plan.job.privacy:
            outputs |= scoring_outputs(plan)
            outputs |= {"fault:diverged": Output(()), "rows": Output(())}
        else:
            outputs |= fault_outputs(plan.model.kind.training_faults(plan.model.card))
            outputs |= scoring_outputs(plan)
            if plan.job.training.epochs:
                outputs["learnt"] = Output(())
            if _counts_events(plan):
                outputs[EVENTS] = Output(())
        for addition in additions_of(plan.job):
            outputs |= addition.outputs(plan)
        outputs |= verdict_of(plan)
        if plan.releases_model:
            outputs |= plan.model.shape.findings
        return outputs

    def disclose(self, plan: Plan) -> list[str]:
        """Name the model and the metrics and, under privacy, the noisy sums that every party sees."""
        if not plan.job.privacy:
            events = ["How many training rows are positive, or have an event."] if _counts_events(plan) else []
            added = [line for addition in additions_of(plan.job) for line in addition.disclose(plan)]
            passes = [] if plan.job.imputes_multiply else stopping_lines(plan, "the fit")
            for fits in further_fits_of(plan):
                passes += stopping_lines(fits.plan, fits.what)
            return [*model_lines(plan), *metric_lines(plan), *added, *passes, *events, COUNTS, FAULTS]
        if plan.releases_model:
            lines = [f"The model's {plan.model.parameters:,} weights, from noisy gradients."]
        else:
            lines = ["No weight of the model, which stays as shares at the parties."]
        other_holders = [name for name in plan.topology.holders if name not in plan.parties]
        to_all = f"To {' and to '.join(['every party', *other_holders])} too"
        lines.append(f"{to_all}: a noisy count of the rows, and each column's noisy mean and standard deviation.")
        if plan.model.is_federated:
            lines.append(f"{to_all}: each step's noisy sum of gradients, and so the model.")
        if plan.job.data.holdout:
            lines.append("Noisy sums over the held-out rows, which give the metrics.")
            if plan.format >= 7 and plan.only_sums and plan.design.classes == 2:
                lines.append(f"{to_all}: a noisy histogram of the held-out rows' scores.")
        return lines

    def assemble(self, result: Result, plan: Plan, opened: Opened) -> None:
        """Add the model and its metrics, with a warning if it has learnt little."""
        add_model(result, plan, opened)
        if plan.job.release == "none":
            result.warnings.append(f"The model stays as shares at {', '.join(plan.topology.holders)}.")
        if plan.job.privacy:
            if opened["rows"] < 20 * noise_standard_deviation(plan, "means"):
                result.warnings.append(
                    f"The noise is large beside the number of rows, so the model may be mostly noise. {MORE_SIGNAL}"
                )
            add_noisy_metrics(result, plan, opened)
            return
        if "learnt" in opened and not opened["learnt"]:
            result.warnings.append(
                "On its training rows the model does no better than one that ignores the features. "
                "Try more epochs, or another learning rate."
            )
        if plan.format >= 5:
            model = required(result.model)
            model.rows = int(opened["tallies"][0])
            model.events = int(opened[EVENTS]) if _counts_events(plan) else None
        add_exact_metrics(result, plan, opened)
        for addition in additions_of(plan.job):
            addition.assemble(result, plan, opened)


def clipping_notes(plan: Plan) -> list[str]:
    """Announce it if a private job on shares clips its gradients to well below the norm that it names."""
    if not (plan.job.privacy and plan.job.trains) or _usable_clip(plan) >= 0.9 * plan.model.clipping_norm:
        return []
    return [
        f"To leave room for rounding on shares, gradients are clipped to {_usable_clip(plan):.2g}, while the noise is "
        f"that for {plan.model.clipping_norm:g}. Raise training.clip, or use mode: federated."
    ]


def _usable_clip(plan: Plan) -> float:
    """Give the norm to which a private job clips a row's gradient."""
    model = plan.model
    return model.clipping_norm - (0 if model.is_federated else clipping_slack(sum(model.network.widths[1:])))


def _counts_events(plan: Plan) -> bool:
    return plan.format >= 5 and (plan.design.classes == 2 or bool(plan.design.survival))
