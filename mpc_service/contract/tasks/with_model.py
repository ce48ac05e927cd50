"""What the tasks that train or use a model have in common."""

from collections.abc import Iterable

from mpc_service.contract.errors import Faults, JobError
from mpc_service.contract.job.sections import BaseJob, ModelSettings
from mpc_service.contract.kinds import KINDS, kind_named, kinds_for
from mpc_service.contract.kinds.base import ModelKind
from mpc_service.contract.kinds.regression import Regression
from mpc_service.contract.models.cards import Opened, Output
from mpc_service.contract.models.fitted import FittedModel
from mpc_service.contract.models.scaling import REDUNDANT_BITS, padded_size
from mpc_service.contract.plan.outputs import metric_sums, scopes_of
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.disclosure_limits import HIDDEN
from mpc_service.contract.privacy.guarantee import capping_note
from mpc_service.contract.privacy.mechanisms import SUM_PRECISION
from mpc_service.contract.results.account import last_bin_note
from mpc_service.contract.results.metrics import (
    exact_metrics,
    missing_metrics,
    missing_slopes,
    noisy_metrics,
    noisy_notes,
)
from mpc_service.contract.results.result import DataCounts, Result
from mpc_service.contract.tasks.base import Task, add_tallies

_PLAIN_TOLERANCE = 2.0**-22  # A column that comes this near to others is redundant for any purpose.

MORE_SIGNAL = "Use more rows, fewer features or a larger epsilon."
INTERRUPTED_METRICS = (
    "There are no metrics, because the job was interrupted while it summed them, and a second try would have spent "
    "their epsilon twice."
)


class ModelTask(Task):
    """A task whose job has a `model` section."""

    def required_keys(self, job: BaseJob) -> list[str]:
        """List the keys that the job must give. A stored model brings its own label."""
        if job.model and job.model.id:
            return ["model"]
        return ["data.label", "model"]

    def faults(self, job: BaseJob) -> Faults:
        """Check that the job says where its model comes from, and that its keys suit the model's kind."""
        if not job.model:
            return
        kind = kind_named(job.model.kind) if job.model.kind else None
        if not job.model.id and self.needs_stored_model(kind):
            yield "model.id", f"task: {self.name} is of a stored model; give its id"
        if kind:
            yield from _kind_faults(job, job.model, kind)
        elif not job.model.id:
            yield "model.kind", "this is required; add it, or the id of a stored model"

    def needs_stored_model(self, kind: ModelKind | None) -> bool:
        """Whether a model of that kind must be given by its ID. Some need no training first."""
        return not (kind and (kind.is_baseline or kind.is_imported or kind.is_pretrained))

    def purpose(self, plan: Plan) -> str:
        """Name the task and the kind of model."""
        return f"{self.name} a {plan.model.kind.title}"


def _kind_faults(job: BaseJob, settings: ModelSettings, kind: ModelKind) -> Faults:
    for key, value in settings:
        takers = [other.name for other in KINDS.values() if key in other.keys]
        if value is not None and takers and key not in kind.keys:
            yield f"model.{key}", f"this belongs to kind: {' or '.join(takers)}; remove it or change the kind"
    label = job.data.label
    if label and label.type not in kind.label_types:
        fitting = " or ".join(other.name for other in kinds_for(label.type))
        yield "model", f"kind {kind.name} cannot learn a {label.type} label; use {fitting}"
    if settings.class_weight and label and label.type not in ("binary", "category"):
        yield "model.class_weight", "this is for a label of classes; remove it"
    for key in ("offset", "weights"):
        if getattr(job.data, key) and not isinstance(kind, Regression):
            yield f"data.{key}", f"this is for a regression, and not for kind: {kind.name}; remove it"
    if job.data.exposure and not kind.takes_exposure:
        fitting = " or ".join(other.name for other in KINDS.values() if other.takes_exposure)
        yield "data.exposure", f"this is for kind: {fitting}; remove it"
    if job.trains and job.privacy and not kind.trains_privately:
        fitting = ", ".join(other.name for other in KINDS.values() if other.trains_privately)
        yield "privacy", f"kind: {kind.name} has no private training; use {fitting}"
    yield from kind.faults(job, settings)


def check_inherited_keys(plan: Plan, keys: Iterable[str]) -> None:
    """Raise unless these keys of `data` are as the stored model was trained with, if there is one."""
    if not plan.stored:
        return
    for key in keys:
        wanted = getattr(plan.stored.job.data, key)
        given = getattr(plan.job.data, key)
        if given != wanted or (key == "features" and list(given or {}) != list(wanted or {})):
            raise JobError((f"data.{key}", "this comes from the stored model; remove it"))


def scoring_outputs(plan: Plan) -> dict[str, Output]:
    """Lay out what the metrics follow from, if the job has any."""
    if not plan.job.is_scored:
        return {}
    outputs = {"label_gain": Output((), 18)} if plan.design.label else {}
    if plan.job.privacy:
        sums = {0: 5 if plan.format >= 5 else 4, 2: 6}.get(plan.design.classes, 2)
        return outputs | {"metrics": Output((sums,), SUM_PRECISION)}
    for scope in scopes_of(plan):
        outputs |= {f"{scope}/{name}": output for name, output in metric_sums(plan).items()}
    return outputs


def add_model(result: Result, plan: Plan, opened: Opened) -> None:
    """Name the model in the result, with its figures if the job releases it."""
    kind = plan.model.kind
    card = plan.model.card
    result.model = FittedModel(id=card.id, kind=kind.name)
    kind.describe_structure(result.model, card)
    if plan.releases_model:
        result.warnings += kind.summarise(result.model, card, opened)
    if plan.format >= 7 and plan.job.trains and result.model.redundant:
        result.warnings += _thin_selection_note(plan, int(opened["tallies"][0]))
    if plan.format >= 5 and (result.model.coefficients or result.model.classes):
        result.labels = {group.name: group.label for group in card.design.features if group.label} or None
        result.warnings += last_bin_note(result.labels or {})


def _thin_selection_note(plan: Plan, rows: int) -> list[str]:
    """Warn if the job used so few of the slots that a column may have been left out which is not redundant."""
    tolerance = 2.0**REDUNDANT_BITS * padded_size(plan.layout.size) / max(1, rows)
    if tolerance < _PLAIN_TOLERANCE:
        return []
    return [
        f"The job used few of the published rows, so a column counted as redundant if the earlier ones explained all "
        f"but {tolerance:.0e} of its variance. A real term, such as a high power, may have been left out, which moves "
        "the other coefficients. Centre the columns before taking powers or products, or ask for smaller data sets."
    ]


def add_exact_metrics(result: Result, plan: Plan, opened: Opened) -> None:
    """Add the counts of rows and cells, and the metrics of a job without privacy."""
    tallies = add_tallies(result, opened)
    if plan.job.data.holdout and not tallies["holdout"]:
        result.warnings.append("No row was held out, so there are no metrics. Check data.holdout.")
    elif opened.get("/wild"):
        result.warnings.append(
            "A holdout row was missed by over 1,024 standard deviations of the label, too far to give RMSE and R2."
        )
    result.metrics = exact_metrics(plan, opened, "")
    if result.metrics and not opened.get("/wild"):
        result.warnings += missing_metrics(plan, result.metrics)
    if plan.job.by_party:
        result.metrics_by_party = {party: exact_metrics(plan, opened, party) for party in scopes_of(plan)[1:]}
        hidden = [party for party, metrics in result.metrics_by_party.items() if not metrics]
        if hidden and result.metrics:
            result.warnings.append(
                f"Metrics are hidden for {', '.join(hidden)}: a party has fewer rows than an owner's least_count."
            )
    result.warnings += missing_slopes(plan, {"": result.metrics} | (result.metrics_by_party or {}))
    shown = {name: count for name, count in tallies.items() if count != HIDDEN}
    result.data = DataCounts(
        dropped_rows=shown.get("dropped"),
        imputed_cells=shown.get("imputed"),
        clamped_cells=shown.get("clamped"),
        matched_rows=plan.matches,
        contributed_rows=plan.contributed.rows if plan.contributed else None,
    )


def add_noisy_metrics(result: Result, plan: Plan, opened: Opened) -> None:
    """Add the metrics of a private job, if it has any."""
    if not plan.job.is_scored:
        return
    if plan.format >= 7 and plan.only_sums and not opened["metrics"].any():
        result.warnings.append(INTERRUPTED_METRICS)
        return
    metrics = noisy_metrics(plan, opened)
    result.metrics = metrics
    result.warnings += capping_note(plan, "metrics")
    if not metrics:
        result.warnings.append("The rows are too few beside the noise to give metrics. Score or hold out more.")
        return
    result.warnings += noisy_notes(plan, opened, metrics)
    if (metrics.auc_interval and metrics.auc_interval[0] < 0.5) or (metrics.r2 and metrics.r2 < 0):
        result.warnings.append(f"On the holdout the model is not clearly better than guessing. {MORE_SIGNAL}")
