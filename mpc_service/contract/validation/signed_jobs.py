"""Checks that a plan adds nothing to a signed job but what honest planning fills in."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

from mpc_service.contract.job.declarations import PARTY, CategoryFeature, CategoryLabel, EmbeddedFeature
from mpc_service.contract.job.resolved import ResolvedJob
from mpc_service.contract.job.schema import Column, Schema, derived_column
from mpc_service.contract.kinds import KINDS, kind_named
from mpc_service.contract.levels import MARKS, Level, fold
from mpc_service.contract.members.signing import canonical
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.coalitions import colluders_of, most_colluders
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.validation.expansion import inherit, with_strata
from mpc_service.contract.validation.formula_jobs import PlannedChoices, with_formula, without_idle_operands
from mpc_service.contract.validation.propensity_jobs import propensity_job

Key = tuple[str, ...]

# All that planning may add to a job. A star stands for the name of a column.
_PLANNED_KEYS = {
    "gate",
    *(f"data.{role}.range" for role in ("exposure", "offset", "weights")),
    *(f"data.features.*.{key}" for key in ("range", "values", "other", "shape")),
    *(f"data.label.{key}" for key in ("range", "values", "strata.*.values", "strata.*.other")),
    *(f"model.{key}" for kind in KINDS.values() for key in kind.defaults),
    *(f"training.{key}" for key in ("iterations", "epochs", "batch_size", "learning_rate", "momentum")),
}
_PRIVATE_KEYS = {"privacy.sites", "privacy.rows_per_unit", "training.clip"}
_TEXT_KEYS = {"data.scored_rows", "privacy.tokens_per_unit", "training.steps"}
_BY_COLUMN = {("data", "features"), ("data", "label", "strata")}


def departure(asked: Job, plan: Plan) -> str | None:
    """Return the first key at which a plan does more than fill in what the job left open, or None if it has none."""
    planned = plan.job
    stored = plan.stored
    is_baseline = bool(asked.model and asked.model.examples)
    if asked.formula != planned.formula:
        return "formula"
    if plan.propensity and (not asked.data.propensity or departure(propensity_job(asked), plan.propensity)):
        return "data.weights"
    if stored and not is_baseline:
        asked = inherit(asked, stored)
    else:
        asked = with_strata(with_formula(asked, PlannedChoices(planned.data)))
    wanted = Job.of(asked).model_dump(exclude_none=True)
    given = Job.of(planned).model_dump(exclude_none=True)
    features = given["data"].get("features", {})
    if set(map(fold, wanted["data"]["exclude"])) & set(map(fold, features)):
        return "data.exclude"
    wanted["data"]["exclude"] = given["data"]["exclude"]
    if not _has_its_features(asked, list(features)):
        return "data.features"
    if features:
        declared = wanted["data"].get("features", {})
        wanted["data"]["features"] = {name: declared.get(name) or _undeclared(own) for name, own in features.items()}
    if changed := _departing_operand(asked, planned):
        return f"data.operands.{changed}"
    for document in (wanted, given):
        document["data"].pop("operands", None)
    if asked.model and planned.model and asked.model.examples != planned.model.examples:
        return "model.examples"
    strata = wanted["data"].get("label", {}).get("strata", {})
    if list(strata) != list(given["data"].get("label", {}).get("strata", {})):
        return "model.strata"
    for feature in [*wanted["data"].get("features", {}).values(), *strata.values()]:
        if "values" not in feature and not feature.get("other"):  # It then follows from the schemas, as they do.
            feature.pop("other", None)
    open_keys = _open_keys(asked, plan.format)
    if planned.privacy and colluders_of(plan) == most_colluders(plan.topology):  # Planning may fill in no fewer.
        open_keys.add(("privacy", "colluders"))
    if planned.privacy and planned.training.mode == default_mode(planned, bool(plan.contributed)):
        open_keys.add(("training", "mode"))
    return _difference(wanted, given, open_keys)


def default_mode(job: ResolvedJob, has_contributions: bool) -> Literal["federated", "shared"]:
    """Give the mode of private training that names none. It is federated wherever that is possible."""
    all_may_see_the_model = job.release == "analyst" or set(job.to_parties) == set(job.data.parties or [])
    can_be_federated = all_may_see_the_model and job.data.split == "rows" and not has_contributions
    return "federated" if can_be_federated else "shared"


def narrowing(asked: Job, planned: ResolvedJob, columns: list[str], schema: Schema) -> str | None:
    """Return the first key that planning filled in as no honest reading of this party's schema would, or None.

    `columns` are those that the party brings. A narrowed range, a chosen level or an ID among the features can single
    rows out.
    """
    choices = PlannedChoices(planned.data)
    asked = with_strata(with_formula(asked, choices))
    if choices.typed:  # The job gave these no type, which planning took from the schemas.
        features = {name: own for name, own in (asked.data.features or {}).items() if name not in choices.typed}
        asked = asked.model_copy(update={"data": asked.data.model_copy(update={"features": features})})
    own_columns = set(map(fold, columns))
    if key := _narrowed_operand(asked, planned, choices.listed, own_columns, schema):
        return key
    for name in planned.data.verbatim or []:
        published = schema.find(name)
        is_expected = asked.data.is_verbatim(name) or not published or published.verbatim or published.type == "empty"
        if fold(name) in own_columns and not is_expected:
            return "data.verbatim"
    for key, name, as_asked, as_planned in _declarations(asked, planned):
        published = schema.find(name) if fold(name) in own_columns else None
        if expression := planned.data.expression_of(name):
            published = derived_column(expression, planned.data.declared_range)
            if _is_made_up(as_asked, as_planned, published):
                return key
        if not published or isinstance(as_planned, EmbeddedFeature):
            continue
        if not as_asked and not asked.statistics and published.type in ("id", "date", "image"):
            return key
        if isinstance(as_planned, CategoryFeature | CategoryLabel) and not getattr(as_asked, "values", None):
            if not as_asked and published.type == "number" and not (asked.statistics and published.values):
                return f"{key}.type"
            if not published.values and published.type == "number" and not getattr(as_asked, "other", False):
                return f"{key}.values"
            if not _lists_all(as_planned, published, asked.data.missing_codes(name), planned.data.key_of(name)):
                return f"{key}.values"
        bounds = getattr(as_planned, "range", None)
        if not bounds or not published.range or getattr(as_asked, "range", None):
            continue
        # Machines differ in the last digits of a range that was inferred.
        slack = 1e-9 * (published.range[1] - published.range[0]) if expression else 0
        if bounds[0] > published.range[0] + slack or bounds[1] < published.range[1] - slack:
            return f"{key}.range"
    return None


def _departing_operand(asked: Job, planned: ResolvedJob) -> str | None:
    """Name an operand to which planning did more than give a type, a raw column's range, or the usual marks."""
    used = without_idle_operands(
        asked.model_copy(update={"data": planned.data.model_copy(update={"operands": asked.data.operands})})
    )
    for name in [*(used.data.operands or {}), *(planned.data.operands or {})]:
        wanted, given = asked.data.operand(name), planned.data.operand(name)
        filled: dict[str, object] = {"type": wanted.type or given.type}
        if not asked.data.declared_range(name) and not planned.data.expression_of(name):
            filled["range"] = given.range
        if not wanted.missing and not planned.data.expression_of(name):
            filled["missing"] = [code for code in given.missing if code in MARKS]
        if canonical(wanted.model_copy(update=filled).model_dump()) != canonical(given.model_dump()):
            return name
    return None


def _narrowed_operand(
    asked: Job, planned: ResolvedJob, listed: list[str], own_columns: set[str], schema: Schema
) -> str | None:
    """Check the ranges that planning gave this party's operands, and the levels of those that it `listed`."""
    for name, operand in (planned.data.operands or {}).items():
        published = schema.find(name)
        if fold(name) not in own_columns or not published or published.type == "empty":
            continue
        if operand.range and not asked.data.declared_range(name):
            low, high = published.range or (-math.inf, math.inf)
            if operand.range[0] > low or operand.range[1] < high:
                return f"data.operands.{name}.range"
        levels = CategoryFeature(type="category", values=operand.values)
        key = planned.data.key_of(name)
        if name in listed and not (
            published.values and _lists_all(levels, published, planned.data.missing_codes(name), key)
        ):
            return f"data.operands.{name}.values"
    return None


def _is_made_up(as_asked: object, as_planned: object, inferred: Column) -> bool:
    """Tell whether a derived column has a range or values that neither the job nor its expression gives."""
    filled = [key for key in ("range", "values") if getattr(as_planned, key, None) and not getattr(as_asked, key, None)]
    return any(getattr(inferred, key) is None for key in filled)


def _declarations(asked: Job, planned: ResolvedJob) -> Iterator[tuple[str, str, object, object]]:
    """Yield each planned column's key and name, its declaration in the job if it has one, and that in the plan."""
    declared = {fold(name): feature for name, feature in (asked.data.features or {}).items()}
    for name, feature in (planned.data.features or {}).items():
        yield f"data.features.{name}", name, declared.get(fold(name)), feature
    if label := planned.data.label:
        yield "data.label", label.column, asked.data.label, label
    for role, given in planned.data.numbers_by_role.items():
        yield f"data.{role}", given.column, asked.data.numbers_by_role.get(role), given
    declared_strata = getattr(asked.data.label, "strata", {})
    for name, stratum in getattr(planned.data.label, "strata", {}).items():
        yield f"model.strata.{name}", name, declared_strata.get(name), stratum


def _lists_all(
    planned: CategoryFeature | CategoryLabel, published: Column, codes: list[Level], key: Callable[[Level], str]
) -> bool:
    """Whether the planned values have all that planning would have taken from this schema."""
    listed = [*(planned.values or []), *getattr(planned, "missing", []), *codes]
    return set(map(key, listed)) >= set(map(key, published.values or []))


def _has_its_features(asked: Job, features: list[str]) -> bool:
    """Tell whether the planned features are those that the job asks for.

    Their order counts, since it decides which of two redundant columns is left out.
    """
    declared = list(asked.data.features or {})
    if not asked.statistics:
        return not (declared or asked.formula or asked.data.text_label) or declared == features
    # The columns of statistics need no declaring, and a bare count gets the party's name as its one column.
    named = [name for statistic in asked.statistics.values() for name in [*statistic.measured, statistic.by] if name]
    needed = set(map(fold, [*declared, *named])) or {PARTY}
    return features[: len(declared)] == declared and set(map(fold, features)) == needed


def _undeclared(planned: dict[str, Any]) -> dict[str, Any]:
    """What a feature that the job did not declare amounts to: a plain column of the planned type.

    Planning may give it marks for a missing value from the fixed list, but no code that could be one person's value.
    """
    if planned["type"] == "array":
        return {"type": "array"}
    marks = [code for code in planned.get("missing", []) if code in MARKS]
    return {"type": "category" if planned["type"] == "category" else "number", "missing": marks}


def _open_keys(asked: Job, plan_format: int) -> set[Key]:
    """List the keys that planning may add to this job."""
    keys = set(_PLANNED_KEYS)
    if asked.reads_rows:
        keys.add("data.parties")
    if not (asked.model and asked.model.id):  # A stored model has its own.
        keys.add("data.verbatim")
    if not asked.training.iterations:
        keys.add("training.early_stopping")
    if asked.privacy or plan_format < 4:  # Earlier plans had no exact times.
        keys.add("data.label.step")
    if asked.privacy:
        keys |= _PRIVATE_KEYS
        if asked.model:
            keys.add("privacy.delta")
        if asked.privacy.unit:  # The job is valid only if the group is that unit.
            keys.add("data.group")
    if asked.data.text_label:
        keys |= _TEXT_KEYS
    if asked.model and asked.model.kind and kind_named(asked.model.kind).is_baseline:
        keys.add("model.id")
    return {tuple(key.split(".")) for key in keys}


def _difference(wanted: dict[str, Any], given: dict[str, Any], open_keys: set[Key], path: Key = ()) -> str | None:
    """Return the first key at which two documents differ, or None. Only `open_keys` may be in the plan alone."""
    for key in {**wanted, **given}:
        inner = (*path, "*" if path in _BY_COLUMN else key)
        if key not in wanted:
            if inner not in open_keys:
                return key
        elif isinstance(wanted[key], dict) and isinstance(given.get(key), dict):
            if changed := _difference(wanted[key], given[key], open_keys, inner):
                return f"{key}.{changed}"
        elif canonical(wanted[key]) != canonical(given.get(key)):  # To Python, 0 is False. To a job, it is not.
            return key
    return None
