"""The defaults of a private job. They follow from the job, the sizes and the model's shape, and never from a row."""

import math

from mpc_service.contract.errors import required
from mpc_service.contract.job.design import Design
from mpc_service.contract.job.parsing import validated
from mpc_service.contract.job.resolved import ResolvedJob
from mpc_service.contract.job.schema import Schema
from mpc_service.contract.job.sections import Privacy, Training
from mpc_service.contract.kinds.layered import ADAM_RATE
from mpc_service.contract.models.layers import Net
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.coalitions import most_colluders, total_variance, trusts_its_core, why_only_one
from mpc_service.contract.privacy.mechanisms import default_delta
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.validation.signed_jobs import default_mode

_ROWS_PER_UNIT = 10
_NOTABLE_VARIANCE = 2  # As a multiple of a trusted curator's. With a dealer the noise stays below it.
_BATCHES = 25  # In a federated epoch.
_FEDERATED_EPOCHS = 20
_SHARED_EPOCHS = 40
# By whether the model has hidden layers and whether it has classes: the federated rate, and the rate on shares.
_LEARNING_RATES = {
    (False, False): (0.5, 1.0),
    (False, True): (0.5, 3.0),
    (True, False): (1.0, 2.0),
    (True, True): (4.0, 6.0),
}


def with_privacy_defaults(job: Job, privacy: Privacy, schemas: dict[str, Schema], rows: int) -> Job:
    """Fill in what the job's `privacy` section leaves open, so that it fits the owners' budgets."""
    by_rows = job.data.split == "rows"
    budgets = [schema.budget for schema in schemas.values() if schema.budget]
    group = job.data.group or (privacy.unit if by_rows else None)
    delta = min([default_delta(rows), *(budget.delta for budget in budgets if budget.epsilon)])
    defaults = {
        "delta": delta if job.model else None,
        "sites": max([1, *(budget.sites for budget in budgets if by_rows)]),
        "rows_per_unit": _ROWS_PER_UNIT if group else 1,
    }
    filled = {
        "privacy": defaults | privacy.model_dump(exclude_none=True),
        "data": job.data.model_dump() | {"group": group},
    }
    return validated(Job, job.model_dump() | filled)


def with_colluders(plan: Plan) -> Plan:
    """Fill in the most colluders that the topology allows, if the job names none, and announce what that means."""
    privacy = required(plan.job.privacy)
    if privacy.colluders:
        return plan
    topology = plan.topology
    colluders = most_colluders(topology)
    notes = list(plan.notes)
    if trusts_its_core(topology):
        notes.append(f"privacy.colluders is 1, since {why_only_one(topology)}.")
    if (variance := total_variance(plan)) > _NOTABLE_VARIANCE:
        notes.append(
            f"By default the guarantee holds against {colluders} of the {len(topology.owners)} parties together, so "
            f"the noise has {variance:g} times the variance that a trusted curator would add. A lower "
            "privacy.colluders needs less, if the owners' budgets allow it, and so does a dealer that is no party."
        )
    job = plan.job.model_copy(update={"privacy": privacy.model_copy(update={"colluders": colluders})})
    return plan.model_copy(update={"job": job, "notes": notes})


def private_training(job: ResolvedJob, rows: int, has_contributions: bool, net: Net) -> Training:
    """Fill in the mode and the hyperparameters of DP-SGD that the job leaves open."""
    design = Design.of(job)
    given = job.training
    is_deep = len(net.weights) > 1

    mode = given.mode or default_mode(job, has_contributions)

    federated_rate, shared_rate = _LEARNING_RATES[is_deep, bool(design.classes)]
    if mode == "federated":
        epochs = _FEDERATED_EPOCHS
        rate = federated_rate
        batch = math.ceil(rows * (1 - job.data.holdout_fraction) / _BATCHES)
    else:
        epochs = _SHARED_EPOCHS
        rate = shared_rate
        batch = rows  # On shares there is no amplification by sampling, so full batches need the least noise.
    if net.convolves:
        rate *= 2

    # A regression's clipping norm is about the norm of a unit's inputs, so that few gradients are clipped and the
    # coefficients keep their meaning. Those of an embedding have none, and its many inputs would need much noise.
    if is_deep or job.data.embedded:
        clip = 1.0
    else:
        widths = {group.column: group.width for group in design.features}
        input_norm = math.sqrt(1 + sum(widths.values()))
        clip = round(min(8, input_norm) * (1.5 if job.data.group else 1), 1)
    defaults = {
        "mode": mode,
        "epochs": epochs,
        "batch_size": batch,
        "learning_rate": ADAM_RATE if given.optimizer == "adam" else rate,
        "clip": clip,
    }
    return Training.model_validate(defaults | given.model_dump(exclude_none=True))
