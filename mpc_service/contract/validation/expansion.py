"""What a draft job stands for before planning: the keys of its stored model, and its strata as part of its label."""

from typing import Any

from mpc_service.contract.errors import JobError, required
from mpc_service.contract.job.declarations import CategoryFeature, Feature, SurvivalLabel
from mpc_service.contract.job.parsing import validated
from mpc_service.contract.job.serving import Serving
from mpc_service.contract.levels import fold
from mpc_service.contract.models.cards import FIXED_KEYS, Card
from mpc_service.contract.validation.draft import Job

_DEFAULT_KEYS = ("missing", "verbatim", "where", "split", "id")
_TRAINING_KEYS = {"l2", "class_weight"}


def inherit(job: Job, card: Card) -> Job:
    """Complete a job with the model's settings and the columns that it leaves to its stored model."""
    given = job.model_dump(exclude_unset=True)
    asked = required(job.model).model_dump(exclude_defaults=True)
    model = card.settings.model_dump() | {"id": card.id}
    for key, value in asked.items():
        if job.trains and key in _TRAINING_KEYS:
            model[key] = value
        elif model.get(key) != value:
            raise JobError((f"model.{key}", "this comes from the stored model; remove it"))
    if job.serves:
        job = job.model_copy(update={"serve": _serving(job, card)})
        given["serve"] = required(job.serve).model_dump()
    if not job.reads_rows:
        return validated(Job, given | {"model": model})

    given_data = given.get("data", {})
    inherited_keys = {*FIXED_KEYS, *_DEFAULT_KEYS}
    if given_data.get("split") == "rows":
        inherited_keys.remove("id")
    if job.serves:  # The people to look up are by default those that the model was trained on.
        inherited_keys.add("dataset")
    inherited_keys |= _matching_keys(job, card, given_data)
    data = card.job.data.model_dump(include=inherited_keys) | given_data
    for key in ("derive", "operands"):
        if inherited := card.job.data.model_dump(include={key}).get(key):
            data[key] = inherited | (given_data.get(key) or {})
    if job.predicts:
        data["label"] = None
    return validated(Job, given | {"model": model, "data": data})


def _serving(job: Job, card: Card) -> Serving:
    """Settle whether an endpoint has lookups. By default linked rows do, unless one party holds the model whole."""
    terms = job.serve or Serving()
    lookup = terms.lookup
    if lookup is None:
        is_linked = card.job.data.split == "columns" and len(card.holders) != 1
        lookup = job.data.split == "columns" or is_linked or not terms.predict
    if not lookup and not card.holders:
        raise JobError(("model.id", f"{card.id} is released, so predict with its file; only lookups need an endpoint"))
    return terms.model_copy(update={"lookup": lookup})


def _matching_keys(job: Job, card: Card, given_data: dict[str, Any]) -> set[str]:
    """List the keys by which the job matches people as its model's training did, unless it says otherwise."""
    trained = card.job.data
    if any(given_data.get(key, getattr(trained, key)) != getattr(trained, key) for key in ("split", "distinct")):
        return set()
    if trained.distinct and job.predicts:  # Every row gets a prediction.
        return set()
    if given_data.get("match", trained.match) != trained.match or given_data.get("id", trained.id) != trained.id:
        return {"distinct", "match"}
    return {"distinct", "match", "agree", "unlinkable"}


def with_strata(job: Job) -> Job:
    """Move the model's strata into the survival label, along with any declarations of them among the features."""
    label = job.data.label
    features = dict(job.data.features or {})
    if not (job.model and job.model.strata and isinstance(label, SurvivalLabel)):
        return job
    strata: dict[str, Feature] = dict(label.strata)
    for name in job.model.strata:
        spelling = next((key for key in features if fold(key) == fold(name)), name)
        declared = features.pop(spelling, strata.get(name))
        if declared and not isinstance(declared, CategoryFeature):
            raise JobError((f"data.features.{name}", "a stratum is a category; declare it as one, or leave it out"))
        strata[name] = declared or CategoryFeature(type="category")
    if job.data.features and not features:
        raise JobError(("data.features", "these are all strata; add a feature"))
    stratified = label.model_copy(update={"strata": strata})
    data = job.data.model_copy(update={"label": stratified, "features": features or None})
    return job.model_copy(update={"data": data})
