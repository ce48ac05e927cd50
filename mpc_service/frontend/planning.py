"""Completes a job from the parties' published schemas and the defaults, or says all that is wrong with it."""

import math
from datetime import datetime
from typing import NamedTuple

from pydantic import ValidationError

from mpc_service.contract import limits
from mpc_service.contract.contributions import Contributed
from mpc_service.contract.design import Design, declared
from mpc_service.contract.errors import JobError
from mpc_service.contract.job import CONTRIBUTORS, Job, Model, Training
from mpc_service.contract.mechanisms import calibrate
from mpc_service.contract.outputs import check_outputs
from mpc_service.contract.parsing import explain
from mpc_service.contract.plan import Plan, suits_newton
from mpc_service.contract.schema import Schema
from mpc_service.contract.signed_jobs import SignedJob
from mpc_service.frontend.columns import Columns
from mpc_service.frontend.private_defaults import private_training, with_privacy_defaults

_DESCENT_STEPS = 1000  # What the default number of epochs aims for.
_MOST_DEFAULT_EPOCHS = 40


class Origin(NamedTuple):
    """What a plan says of the request that it came from."""

    id: str
    requester: str
    expires: datetime
    signed: SignedJob | None = None


def make_plan(
    origin: Origin, job: Job, catalogues: dict[str, dict[str, Schema]], contributed: Contributed | None = None
) -> Plan:
    holders = contributed.terms.parties if contributed else []
    if not job.data.contributions or job.data.split == "columns":
        contributed, holders = None, []
    parties = _parties(job, catalogues, holders)
    schemas = {party: schema for party in parties if (schema := catalogues.get(party, {}).get(job.data.dataset))}
    rows = {party: schemas[party].rows if party in schemas else 0 for party in parties}
    if contributed:
        schemas[CONTRIBUTORS] = contributed.terms.schema_at(contributed.rows)
    sizes = [schema.rows for schema in schemas.values()]
    size = min(sizes) if job.data.split == "columns" else sum(sizes)
    if job.privacy:
        job = with_privacy_defaults(job, schemas, size)
    columns = Columns(job, schemas)
    completed = {"features": columns.features(), "label": columns.label(), "exposure": columns.exposure()}
    owners = columns.owners()
    if columns.faults:
        raise JobError(*list(dict.fromkeys(columns.faults))[:50])
    data = job.data.model_dump() | {"parties": parties, "exclude": []} | completed
    try:
        job = Job.model_validate(job.model_dump() | {"data": data})
    except ValidationError as error:
        raise explain(error) from None
    notes = columns.notes
    if model := job.model:
        if model.kind == "mlp":
            model = Model(kind="mlp", l2=model.l2, hidden=model.hidden or [64], activation=model.activation or "relu")
        job = job.model_copy(update={"model": model})
        training, more = (private_training(job, size, bool(contributed)), []) if job.privacy else _training(job, size)
        job, notes = job.model_copy(update={"training": training}), notes + more
    plan = Plan(job=job, rows=rows, owners=owners, contributed=contributed, notes=notes, **origin._asdict())
    if job.privacy:
        plan = plan.model_copy(update={"noise": calibrate(plan)})
    check_outputs(plan)
    return plan


def _parties(job: Job, catalogues: dict[str, dict[str, Schema]], holders: list[str]) -> list[str]:
    """`holders` have shares of contributed rows."""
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
    if not 2 <= len(parties) <= limits.PARTIES:
        raise JobError(
            ("data.parties", f"a job takes 2 to {limits.PARTIES} parties, and {name!r} has {len(parties)}; change that")
        )
    if absent := [party for party in holders if party not in parties]:
        message = f"contributed rows need {', '.join(absent)}; add that, or set data.contributions to false"
        raise JobError(("data.parties", message))
    return list(parties)


def _training(job: Job, rows: int) -> tuple[Training, list[str]]:
    """Newton's method wherever it applies, unless the job sets what only gradient descent has."""
    given, design, model = job.training, Design.of(job), declared(job.model)
    if given.iterations:
        return given, []
    notes = []
    if model.kind != "mlp":
        if given.asks_for_descent:
            reason = "the job sets epochs, batch_size or learning_rate"
        elif not suits_newton(design, rows) and model.kind != "poisson":
            reason = "it is too large for Newton's method"
        else:
            # A rare label takes about one more step each time that the rows grow e-fold.
            return Training(
                mode=given.mode, iterations=max(13, round(math.log(rows)) + 8) if model.kind != "linear" else 2
            ), []
        notes.append(f"Fitted by gradient descent, approximately and without standard errors, because {reason}.")
    batch_size = given.batch_size or min(128, max(16, rows // 32))
    epochs = min(_MOST_DEFAULT_EPOCHS, math.ceil(_DESCENT_STEPS * batch_size / (rows * (1 - job.data.holdout_share))))
    # A squared error's curvature grows with the width of the layers, and nothing saturates to tame a large step.
    rate = 0.1 if design.classes else min(0.03, 0.5 / design.inputs, 1.5 / max(model.hidden or [1]))
    return Training(
        mode=given.mode, epochs=given.epochs or epochs, batch_size=batch_size, learning_rate=given.learning_rate or rate
    ), notes
