"""Which of a job's keys go together. No key is ever ignored."""

from mpc_service.contract.errors import Faults
from mpc_service.contract.job.sections import BaseJob, Privacy
from mpc_service.contract.levels import fold
from mpc_service.contract.tasks import task_of
from mpc_service.contract.tasks.additions import addition_faults
from mpc_service.contract.validation.expressions import expression_faults
from mpc_service.contract.validation.matching import matching_faults

_MOST_BATCH_ROWS = 4096  # Without privacy.
_LEAST_CLIP = 0.25  # For a table, whose gradients are in fixed point.


def faults_of(job: BaseJob) -> Faults:
    """Find every key that is missing, has no use, or does not suit the others."""
    task = task_of(job)
    data = job.data
    given = {f"data.{key}": value for key, value in data} | dict(job)
    given["training"] = job.training.model_dump(exclude_none=True)
    for key in task.required_keys(job):
        if not given[key] and not (job.formula and key == "data.label"):
            yield key, "this is required; add it"
    for key in task.unused_keys:
        if given[key]:
            yield key, f"task: {job.task} has no use for this; remove it"
    # Predictions are labelled by an ID under either split.
    if bool(data.id) != (data.split == "columns") and not (data.id and job.predicts):
        yield "data", "split: columns and id, the key that links the rows, go together; give both or neither"
    if faults := list(expression_faults(job)):
        yield from faults
        return  # The other checks would stumble over them.
    yield from task.faults(job)
    yield from addition_faults(job)
    yield from _privacy_faults(job, job.privacy) if job.privacy else _exact_faults(job)
    yield from matching_faults(job)
    yield from _gate_faults(job)
    yield from _text_key_faults(job)
    if job.serve and not job.serves:
        yield "serve", f"task: {job.task} has no use for this; remove it, or write task: serve"
    if job.release == "none" and not job.trains:
        yield "release", "only a model that is being trained can stay as shares; name a recipient"
    if job.by_party and (data.split == "columns" or job.privacy or not job.is_scored):
        yield "by_party", "this needs a row split with a holdout, and no privacy; remove it"


def _exact_faults(job: BaseJob) -> Faults:
    training = job.training
    if training.mode == "federated":
        yield "training.mode", "gradients reveal rows, so federated needs privacy; add it"
    if training.clip or (training.batch_size or 0) > _MOST_BATCH_ROWS:
        yield "training", f"clip, and a batch_size over {_MOST_BATCH_ROWS:,}, are only for jobs with privacy"


def _privacy_faults(job: BaseJob, privacy: Privacy) -> Faults:
    data = job.data
    if data.seed is not None:
        yield "data.seed", "others could repeat a seeded draw, so privacy allows none; remove it"
    elif job.training.iterations:
        length = "steps" if data.text_label else "epochs"
        yield "training.iterations", f"private training is by gradient descent; set {length} instead"
    elif data.group and (data.id or fold(data.group) != fold(privacy.unit or "")):
        yield "data.group", "under privacy the unit groups the rows; name this as privacy.unit"
    for key in ("dropout", "class_weight"):
        if job.trains and getattr(job.model, key, None):
            yield f"model.{key}", "private training lacks this; remove it"


def _text_key_faults(job: BaseJob) -> Faults:
    """Refuse the keys of a language model where they have no use."""
    data = job.data
    if not data.label and job.model and job.model.id:  # This is checked once the stored model has given its label.
        return
    scoring = {"data.scored_rows": data.scored_rows}
    if job.privacy:
        scoring["privacy.tokens_per_unit"] = job.privacy.tokens_per_unit
    if not (data.text_label and job.is_scored):
        for key in filter(scoring.get, scoring):
            yield key, "this is for the perplexity of a language model, which this job has none of; remove it"
    if data.text_label:
        return
    if data.prompt:
        yield f"data.features.{data.prompt}.encoder", "this is required; add it"
    if job.training.steps:
        yield "training.steps", "this is for kind: language; give training.epochs instead"
    if (job.training.clip or _LEAST_CLIP) < _LEAST_CLIP:
        yield "training.clip", f"it should be greater than or equal to {_LEAST_CLIP}"


def _gate_faults(job: BaseJob) -> Faults:
    if not job.gate:
        return
    if not job.can_be_gated:
        yield "gate", "this is for training without privacy that releases its model; remove it"
    elif not job.data.holdout_fraction:
        yield (
            "data.holdout",
            "the release gate, which the job or an owner's policy sets, compares with rows that are held out at "
            "random; give a share like 0.2",
        )
