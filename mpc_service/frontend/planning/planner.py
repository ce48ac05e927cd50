"""Completes a job from the parties' published schemas and the defaults, or says all that is wrong with it."""

from datetime import datetime
from typing import NamedTuple

from mpc_service.contract import limits
from mpc_service.contract.errors import JobError, required
from mpc_service.contract.job.contributions import Contributed
from mpc_service.contract.job.declarations import CONTRIBUTORS
from mpc_service.contract.job.design import Design, Survival
from mpc_service.contract.job.parsing import validated
from mpc_service.contract.job.resolved import ResolvedJob, ResolvedSurvivalLabel
from mpc_service.contract.job.schema import Schema, is_complete
from mpc_service.contract.job.sections import ModelSettings
from mpc_service.contract.job.signatures import SignedJob
from mpc_service.contract.kinds import kind_named
from mpc_service.contract.kinds.nearest import baseline_card
from mpc_service.contract.members.roster import Roster
from mpc_service.contract.models.cards import BASELINE, Card
from mpc_service.contract.models.layers import Net
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.plan.roles import filler_for, role_notes
from mpc_service.contract.privacy.mechanisms import calibrate
from mpc_service.contract.tasks.opening import check_outputs
from mpc_service.contract.tasks.train import clipping_notes
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.validation.expansion import inherit, with_strata
from mpc_service.contract.validation.formula_jobs import without_idle_operands
from mpc_service.contract.validation.plans import check_plan
from mpc_service.contract.validation.propensity_jobs import propensity_job, reported_as_propensity
from mpc_service.contract.validation.roles import checked_roles
from mpc_service.frontend.planning.columns import Columns
from mpc_service.frontend.planning.formula_choices import with_planned_formula
from mpc_service.frontend.planning.language_defaults import row_tokens, with_language_defaults, with_learning_rate
from mpc_service.frontend.planning.private_defaults import private_training, with_colluders, with_privacy_defaults
from mpc_service.frontend.planning.reading_notes import reading_notes

_MAX_FAULTS = 50
_HARMLESS_STEP = 1e-3


class Origin(NamedTuple):
    """What a plan says of the request that it came from."""

    id: str
    requester: str
    expires: datetime
    signed: SignedJob | None = None


def make_plan(
    origin: Origin,
    job: Job,
    catalogues: dict[str, dict[str, Schema]],
    contributed: Contributed | None = None,
    source: Card | Net | None = None,
    roster: Roster | None = None,
) -> Plan:
    """Resolve a draft job into a plan that can run.

    `catalogues` has each party's schemas by data set. `source` is the stored model that the job names, or the layers of
    its file. Without a `roster` the plan names no roles, so every party holds shares and the member `dealer` deals.
    """
    signed_job = job if origin.signed else None
    stored = source if isinstance(source, Card) else None
    graph = source if isinstance(source, Net) else None
    computing = [member.name for member in roster.computing] if roster else list(catalogues)
    if stored:
        job = inherit(job, stored)
    if stored and not job.reads_rows:
        members = stored.keepers + (filler_for(stored.keepers, computing) if job.serves else [])
        plan = Plan(job=job.resolved(), rows=dict.fromkeys(members, 0), stored=stored, **origin._asdict())
        plan = _with_roles(plan, roster, signed_job)
        check_plan(plan)
        return plan

    if not job.data.contributions or job.data.split == "columns" or job.predicts or job.data.text_label:
        contributed = None
    parties = _parties(job, catalogues, contributed.terms.parties if contributed else [])
    schemas = {party: schema for party in parties if (schema := catalogues.get(party, {}).get(job.data.dataset))}
    everyone = list(dict.fromkeys([*parties, *(stored.keepers if stored else [])]))
    if stored:
        everyone += filler_for(everyone, computing)
    rows = {party: schemas[party].rows if party in schemas else 0 for party in everyone}
    if contributed:
        schemas[CONTRIBUTORS] = contributed.terms.schema_at(contributed.rows)
    sizes = [schema.rows for schema in schemas.values()]
    size = min(sizes) if job.data.split == "columns" else sum(sizes)

    propensity, propensity_notes = _planned_propensity(job, parties, schemas, size)
    holdout_notes = _holdout_notes(job)
    formula_notes: list[str] = []
    if not stored:
        job, formula_notes = with_planned_formula(job, schemas)
        job = with_strata(job)
    if job.privacy:
        job = with_privacy_defaults(job, job.privacy, schemas, size)
    resolved, owners, notes = _with_columns(job, parties, schemas, is_stored=bool(stored))
    if resolved.data.text_label:
        resolved, text_notes = with_language_defaults(resolved, size)
        notes += text_notes
    elif resolved.trains:
        net = stored.net if stored else graph
        resolved, training_notes = _with_training(resolved, size, bool(contributed), net)
        notes += training_notes
    elif resolved.model and kind_named(resolved.model.kind).is_baseline:
        resolved = resolved.model_copy(update={"model": resolved.model.model_copy(update={"id": BASELINE})})
        stored = baseline_card(resolved)

    notes = holdout_notes + formula_notes + notes + _rounding_notes(resolved) + reading_notes(resolved.data, schemas)
    plan = Plan(
        job=resolved,
        rows=rows,
        owners=owners,
        contributed=contributed,
        stored=stored,
        graph=graph,
        notes=notes + [note for note in propensity_notes if note not in notes],
        propensity_job=propensity,
        complete=_complete_features(resolved, schemas),
        row_tokens=row_tokens(resolved, schemas) if resolved.data.text_label else None,
        date_keys=_date_keys(resolved, schemas[parties[0]]) if resolved.serves and parties[0] in schemas else None,
        **origin._asdict(),
    )
    plan = _with_roles(plan, roster, signed_job)
    check_plan(plan)
    if resolved.privacy:
        plan = with_colluders(plan)
        plan = plan.model_copy(update={"noise": calibrate(plan), "notes": plan.notes + clipping_notes(plan)})
    if resolved.data.text_label and resolved.trains:
        plan = with_learning_rate(plan, job)
    check_outputs(plan)
    return plan


def _with_roles(plan: Plan, roster: Roster | None, signed_job: Job | None) -> Plan:
    if not roster or len(plan.parties) < 2:  # `check_plan` refuses a single party.
        return plan
    plan = plan.model_copy(update={"roles": checked_roles(plan, roster, signed_job)})
    return plan.model_copy(update={"notes": plan.notes + role_notes(plan)})


def _planned_propensity(
    job: Job, parties: list[str], schemas: dict[str, Schema], rows: int
) -> tuple[ResolvedJob | None, list[str]]:
    """Resolve the job's propensity model, if it has one, and give its notes."""
    if not job.data.propensity:
        return None, []
    with reported_as_propensity():
        draft, formula_notes = with_planned_formula(propensity_job(job), schemas)
        ungated = {party: schema.model_copy(update={"gate": None}) for party, schema in schemas.items()}
        resolved, _, notes = _with_columns(draft, parties, ungated, is_stored=False)
        resolved, _ = _with_training(resolved, rows, has_contributions=False, net=None)
    formula_notes = [f"In the propensity model: {note}" for note in formula_notes]
    return resolved, formula_notes + notes + reading_notes(resolved.data, schemas)


def _complete_features(job: ResolvedJob, schemas: dict[str, Schema]) -> list[str]:
    """List the features that no owner has to impute, which makes a job cheaper."""
    complete = []
    for name in job.data.features or {}:
        owners = [schema for party, schema in schemas.items() if party != CONTRIBUTORS and schema.find(name)]
        if (
            owners
            and not job.data.expression_of(name)
            and all(is_complete(job.data, name, schema) for schema in owners)
        ):
            complete.append(name)
    return complete


def _date_keys(job: ResolvedJob, schema: Schema) -> list[str]:
    return [name for name in job.data.keys if (column := schema.find(name)) and column.type == "date"]


def _holdout_notes(job: Job) -> list[str]:
    """Announce the default holdout to whoever writes a formula, since in R or statsmodels that fits all the rows.

    So too for a language model, of whose holdout only a sample is scored.
    """
    if (
        not (job.formula or job.data.text_label)
        or "holdout" in job.data.model_fields_set
        or not job.data.holdout_fraction
    ):
        return []
    return [
        f"By default {job.data.holdout_fraction:.0%} of the rows are held out at random for the metrics, and are not "
        "fitted. Set data.holdout: 0 to fit them all."
    ]


def _rounding_notes(job: ResolvedJob) -> list[str]:
    """Announce the resolution of exact times, if their range is so wide that it could tie different ones."""
    label = job.data.label
    if not isinstance(label, ResolvedSurvivalLabel) or label.step:
        return []
    step = Survival.of(label).step
    if step < _HARMLESS_STEP:
        return []
    return [f"Times in {label.column!r} are rounded to multiples of {step:g}. A narrower data.label.range keeps more."]


def _with_columns(
    job: Job, parties: list[str], schemas: dict[str, Schema], is_stored: bool
) -> tuple[ResolvedJob, dict[str, str], list[str]]:
    """The job with its columns and its gate filled in from the schemas, who brings each column, and any notes."""
    columns = Columns(job, schemas)
    completed = {"features": columns.features(), "label": columns.label(), **columns.numbers_by_role()}
    owners = columns.owners()
    completed["operands"] = columns.operands()
    if faults := list(dict.fromkeys(columns.remarks.faults))[:_MAX_FAULTS]:
        if is_stored:
            faults.insert(0, ("data.dataset", f"{job.data.dataset!r} does not fit the model; name one that does"))
        raise JobError(*faults)
    data = job.data.model_dump() | {"parties": parties, "exclude": [], "verbatim": columns.verbatim()} | completed
    owners_gates = [schema.gate for schema in schemas.values() if schema.gate and job.can_be_gated]
    gate = job.gate or min(owners_gates, default=None)
    resolved = without_idle_operands(validated(Job, job.model_dump() | {"data": data, "gate": gate})).resolved()
    return resolved, owners, columns.remarks.notes


def _with_training(
    job: ResolvedJob, rows: int, has_contributions: bool, net: Net | None
) -> tuple[ResolvedJob, list[str]]:
    """The job with the defaults of its model's kind and of its training, and the notes that announce them."""
    given = required(job.model)
    kind = kind_named(given.kind)
    settings = ModelSettings.model_validate(kind.defaults | given.model_dump(exclude_none=True))
    job = job.model_copy(update={"model": settings})
    if job.privacy:
        net = net or required(kind.layers(job, Design.of(job)))
        return job.model_copy(update={"training": private_training(job, rows, has_contributions, net)}), []
    training, notes = kind.default_training(job, rows, net)
    return job.model_copy(update={"training": training}), notes


def _parties(job: Job, catalogues: dict[str, dict[str, Schema]], holders: list[str]) -> list[str]:
    """Choose the job's parties and check them. The `holders` have shares of contributed rows, and must take part."""
    name = job.data.dataset
    offering = sorted({party for party, catalogue in catalogues.items() if name in catalogue} | set(holders))
    if not offering:
        names = sorted({dataset for catalogue in catalogues.values() for dataset in catalogue})
        raise JobError(("data.dataset", f"no party offers {name!r}; choose from: {', '.join(names) or 'none yet'}"))
    parties = job.data.parties or offering
    if lacking := [party for party in parties if party not in offering]:
        raise JobError(
            ("data.parties", f"{name!r} is not offered by {', '.join(lacking)}; choose from {', '.join(offering)}")
        )
    if len(parties) > limits.PARTIES:
        raise JobError(("data.parties", f"a job takes 2 to {limits.PARTIES} parties, and {name!r} has more; name some"))
    if absent := [party for party in holders if party not in parties]:
        message = f"contributed rows need {', '.join(absent)}; add that, or set data.contributions to false"
        raise JobError(("data.parties", message))
    return list(parties)
