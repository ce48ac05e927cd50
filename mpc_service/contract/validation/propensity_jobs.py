"""The job that a propensity model stands for. Planning completes it like any other, and each node checks it so."""

import contextlib
from collections.abc import Iterator

from mpc_service.contract.errors import JobError, required
from mpc_service.contract.job.parsing import validated
from mpc_service.contract.job.sections import BaseJob
from mpc_service.contract.kinds.logistic import LogisticRegression
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.validation.draft import Job

_ROW_KEYS = {"dataset", "parties", "contributions", "missing", "incomplete", "where"}
_COLUMN_KEYS = {"features", "derive", "operands", "verbatim"}
_PLANNED_KEYS = {*_COLUMN_KEYS, "label", "interactions"}
_PASS_KEYS = {"iterations", "early_stopping"}
_KEY = "data.weights.propensity"


def propensity_job(job: BaseJob) -> Job:
    """Give the logistic regression of a job's treatment, with that job's rules, declarations and passes."""
    data = job.data.model_dump(include=_ROW_KEYS | _COLUMN_KEYS) | {"holdout": 0}
    training = job.training.model_dump(include=_PASS_KEYS)
    model = {"kind": LogisticRegression.name}
    with reported_as_propensity():
        return validated(Job, {"formula": job.data.propensity, "data": data, "model": model, "training": training})


def check_propensity_job(plan: Plan) -> None:
    """Raise unless the plan has a propensity model just if its job asks for one, and then that very model."""
    if bool(plan.propensity_job) != bool(plan.job.data.propensity):
        raise JobError((_KEY, "the plan and its job disagree on whether there is a propensity model"))
    if not plan.propensity_job:
        return
    planned = {"data": _PLANNED_KEYS, "training": _PASS_KEYS}
    data = plan.job.data.model_copy(update=dict.fromkeys(_COLUMN_KEYS - {"derive"}))
    wanted = propensity_job(plan.job.model_copy(update={"data": data}))
    if wanted.model_dump(exclude=planned) != plan.propensity_job.model_dump(exclude=planned):
        raise JobError((_KEY, "the plan's propensity model is not the one that its job asks for"))
    if not required(plan.propensity).model.by_newton:
        raise JobError((_KEY, "the propensity model is too large for Newton's method; use fewer terms"))


@contextlib.contextmanager
def reported_as_propensity() -> Iterator[None]:
    """Report the faults of the propensity model's formula under the key at which the analyst wrote it."""
    try:
        yield
    except JobError as error:
        raise JobError(*((_KEY if key == "formula" else key, message) for key, message in error.faults)) from None
